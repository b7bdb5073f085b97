"""The `fi-core` command."""

import importlib.metadata
import re
import sys

import pytest
import torch
from click.testing import CliRunner

import fi_core
from fi_core import examples
from fi_core.cli import main
from fi_core.jit import builder, cache
from runtime_support import EXAMPLES, PLUGINS, Sandbox, needs_compilers, tiny_spec

TINY = tiny_spec()
ONE_NORM = """
    import functools
    import torch
    from fi_core.ops import rmsnorm

    def serve():
        rmsnorm(torch.empty(3, 64, device="meta"), torch.empty(64, device="meta"))

    def idle():
        pass

    EXAMPLES = {"norm": lambda make: functools.partial(rmsnorm, make.normal(3, 64), make.normal(64))}
"""


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    sandbox = Sandbox(tmp_path, monkeypatch)
    sandbox.write("one_norm.py", ONE_NORM)
    yield sandbox
    sys.modules.pop("one_norm", None)


@pytest.fixture
def install(monkeypatch):
    """Replace the installed plug-ins with (name, module) pairs."""

    def install(*pairs):
        ours = importlib.metadata.EntryPoints(importlib.metadata.EntryPoint(*pair, examples.GROUP) for pair in pairs)
        real = importlib.metadata.entry_points
        monkeypatch.setattr(
            importlib.metadata, "entry_points", lambda **by: ours if by == {"group": examples.GROUP} else real(**by)
        )

    return install


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def row(output, name):
    [line] = (line for line in output.splitlines() if line.startswith(f"  {name}  "))
    return line.strip()


def test_check_runs_each_example_once(install, device):
    install(*PLUGINS.items(), *PLUGINS.items())
    output = run("check", "--device", device)
    assert all(row(output, name).endswith("ok") for name in EXAMPLES)
    assert ("(triton)" if device.type == "cuda" else "reference") in row(output, "core: RMS norm")
    assert f"{len(EXAMPLES)} of {len(EXAMPLES)} passed on {device}" in output


def test_check_names_what_is_broken_and_goes_on(sandbox, install):
    sandbox.write("bad_examples.py", "EXAMPLES = {'raises': lambda make: 1 / 0, 'idle': lambda make: print}")
    install(("absent", "no_such_module"), ("bad", "bad_examples"), ("good", "one_norm"))
    output = run("check", "--device", "cpu", status=1)
    assert row(output, "absent: plug-in no_such_module").endswith("FAILED") and "ModuleNotFoundError" in output
    assert row(output, "bad: raises").endswith("FAILED") and "ZeroDivisionError" in output
    assert row(output, "bad: idle").endswith("FAILED") and "called no operator" in output
    assert row(output, "good: norm").endswith("ok") and "1 of 4 passed" in output


def test_check_fails_on_a_wrong_result(sandbox, install, monkeypatch):
    install(("good", "one_norm"))
    operator = fi_core.OPERATORS["rmsnorm"]
    monkeypatch.setattr(operator, "_run", lambda arguments: arguments[-1].copy_(arguments[0]))
    output = run("check", "--device", "cpu", status=1)
    assert row(output, "good: norm").endswith("FAILED") and "times the allowed error" in output


def test_check_refuses_an_unknown_device_and_an_empty_list(install):
    install()
    assert "Invalid value for '--device'" in run("check", "--device", "gpu", status=2)
    assert "no package lists its examples" in run("check", status=1)


@needs_compilers
def test_doctor_passes_a_sound_installation(sandbox, install):
    install(*PLUGINS.items())
    output = run("doctor")
    assert torch.__version__ in row(output, "torch") and str(sandbox.cache) in row(output, "Cache")
    assert all(row(output, name).endswith("ok") for name in ("Triton", "TVM-FFI", "C compiler", "Plug-in core"))
    assert "sm_" in row(output, "GPU 0") if torch.cuda.is_available() else "none" in row(output, "GPU")


@needs_compilers
def test_doctor_names_each_fault_and_its_remedy(sandbox, install, monkeypatch):
    install(("absent", "no_such_module"))
    sandbox.at_python_start("import sys; sys.modules['cutlass'] = sys.modules['triton'] = None")
    sandbox.cache.parent.write_text("")
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("FI_CORE_BUNDLES", str(sandbox.root / "typo"))
    output = run("doctor", status=1)
    for name, status, remedy in [
        ("Plug-in absent", "FAILED", "reinstall"),
        ("Triton", "FAILED", "pip install triton"),
        ("CuTe DSL", "warning", "pip install nvidia-cutlass-dsl"),
        ("C compiler", "FAILED", "CC"),
        ("Cache", "warning", "FLASHINFER_WORKSPACE_BASE"),
        ("Bundle", "FAILED", "FI_CORE_BUNDLES"),
    ]:
        assert row(output, name).endswith(status) and re.search(f"^{name}: .*{remedy}", output, re.MULTILINE)


@needs_compilers
def test_doctor_needs_no_compiler_when_jit_is_disabled(sandbox, monkeypatch):
    monkeypatch.setenv("CC", "false")
    monkeypatch.setenv("FLASHINFER_DISABLE_JIT", "1")
    assert row(run("doctor"), "C compiler").endswith("warning")


def built(folder):
    return sorted((entry.spec.name, entry.spec.arch) for entry in map(cache.read, cache.entry_folders(folder)))


@needs_compilers
def test_build_takes_specs_and_files_even_with_jit_disabled(sandbox, monkeypatch):
    monkeypatch.setenv("FLASHINFER_DISABLE_JIT", "1")
    log = sandbox.root / "specs.jsonl"
    log.write_text(f"{TINY.json}\n\n{TINY.json}\n")
    output = run("build", "--spec", tiny_spec(80).json, "--spec", TINY.json, "--specs", log)
    assert built(sandbox.cache) == [("scale", 80), ("scale", 90)] and f"{sandbox.cache}: 2" in output


@needs_compilers
def test_build_dry_runs_a_function_for_each_card(sandbox):
    run("build", "one_norm:serve", "--card", "a100", "--card", "h100", "--bundle", sandbox.root / "bundle")
    assert built(sandbox.root / "bundle") == [("norm", 80), ("norm", 90)] and not sandbox.cache.exists()


@needs_compilers
def test_build_defaults_to_the_installed_examples(sandbox, install):
    install(("good", "one_norm"))
    run("build", "--card", "l40s")
    assert built(sandbox.cache) == [("norm", 89)]


@needs_compilers
@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--spec", "{}"], 2, "is not the JSON of a spec"),
        (["--spec", "norm"], 2, "is not the JSON of a spec"),
        (["--spec", TINY.json, "--card", "h100"], 2, "--card does not apply"),
        (["--spec", fi_core.Spec("no_such_module:f", 90, {}).json], 1, "no_such_module is not installed"),
        (["--spec", TINY.json, "--bundle", f"{__file__}/bundle"], 1, "cannot write kernels"),
        (["--card", "h100", "one_norm:absent"], 2, "cannot import one_norm:absent"),
        (["--card", "h100", "one_norm"], 2, "must name a function"),
        (["--card", "h100", "one_norm:idle"], 1, "nothing to build"),
        (["--card", "v100"], 2, "'v100' is not one of"),
        ([], 2, "name one with --card"),
    ],
)
def test_build_explains_bad_input(sandbox, monkeypatch, arguments, status, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert message in run("build", *arguments, status=status)


@needs_compilers
def test_cache_list_and_clear_touch_only_what_is_ours(sandbox):
    assert f"{sandbox.cache}: 0" in run("cache", "list") and f"{sandbox.cache}: 0" in run("cache", "clear")
    whole, damaged = fi_core.build([TINY, tiny_spec(80)])
    damaged.library.write_text("")
    foreign = [sandbox.cache / "notes.txt", sandbox.cache / "models" / cache.MANIFEST]
    for file in foreign:
        file.parent.mkdir(exist_ok=True)
        file.write_text("")

    listing = run("cache", "list")
    assert "triton 3." in row(listing, whole.folder.name) and "built again when needed: 1" in listing
    assert listing == run("cache", "list", sandbox.cache)
    assert f"{sandbox.cache}: 2" in run("cache", "clear")
    assert builder.find(TINY) is None
    assert {path for path in sandbox.cache.rglob("*") if path.is_file()} == set(foreign)

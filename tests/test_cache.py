"""The kernel cache and bundles under races, crashes, damage and missing compilers."""

import re
import shlex
import shutil
import warnings

import pytest
import torch

import fi_core
from fi_core import KernelUnavailableError, build, settings
from fi_core.examples import Inputs, compare, specs_of
from fi_core.gpu import redirect
from fi_core.jit import builder, cache
from runtime_support import (
    EXAMPLES,
    Sandbox,
    needs_compilers,
    output_of,
    run_in_fresh_process,
    start_python,
    tiny_spec,
)

pytestmark = needs_compilers
TINY = tiny_spec()
NORM, PREFILL = EXAMPLES["core: RMS norm"], EXAMPLES["attention: ragged prefill, size 64"]


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    return Sandbox(tmp_path, monkeypatch)


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def on_event(sandbox, event, action):
    """Make build workers run `action` just before they do `event` to a file in the cache."""
    sandbox.at_python_start(f"""
        import errno, os, signal, sys
        def hook(event, arguments):
            if event == {event!r} and {str(sandbox.cache)!r} in str(arguments):
                {action}
        sys.addaudithook(hook)
    """)


def test_eight_racing_processes_compile_once(sandbox):
    arrivals, compiles = sandbox.root / "arrivals", sandbox.root / "compiles"
    # Whoever starts the compiler waits there until all eight have missed the cache.
    sandbox.at_python_start(f"""
        import os, sys, time
        def note(file):
            with open(file, "a") as log:
                log.write(".")
        def hook(event, arguments):
            if event == "import" and arguments[0] == "jinja2":
                note({str(compiles)!r})
                for _ in range(1200):
                    if os.path.getsize({str(arrivals)!r}) < 8:
                        time.sleep(0.1)
        if any(word.endswith("worker.py") for word in sys.orig_argv):
            note({str(arrivals)!r})
            sys.addaudithook(hook)
    """)
    code = "import sys, fi_core; print(fi_core.build([fi_core.Spec.from_json(sys.argv[1])])[0].library)"
    outputs = [output_of(process) for process in [start_python("-c", code, TINY.json) for _ in range(8)]]
    assert all(str(builder.find(TINY).library) in output for output in outputs)
    assert (len(arrivals.read_text()), len(compiles.read_text())) == (8, 1)


@pytest.mark.parametrize("event", ["shutil.copyfile", "os.rename"])
def test_a_builder_killed_half_way_leaves_no_entry_and_no_lock(sandbox, event):
    on_event(sandbox, event, "os.kill(os.getpid(), signal.SIGKILL)")
    with pytest.raises(KernelUnavailableError, match=r"building scale \(sm_90\) failed"):
        build([TINY])
    assert builder.find(TINY) is None and cache.entry_folders(sandbox.cache)
    sandbox.at_python_start("")
    [entry] = build([TINY])
    assert cache.entry_folders(sandbox.cache) == [entry.folder]


@pytest.mark.parametrize("name", [cache.LIBRARY, cache.MANIFEST])
def test_a_truncated_entry_is_built_again(sandbox, name):
    [entry] = build([TINY])
    whole = (entry.folder / name).read_bytes()
    (entry.folder / name).write_bytes(whole[: len(whole) // 2])
    assert builder.find(TINY) is None
    assert build([TINY]) == [entry]


@pytest.mark.parametrize("fault", ["not a folder", "EROFS", "ENOSPC"])
def test_a_cache_that_cannot_be_written_costs_one_warning(sandbox, fault):
    # Permissions do not bind root, so the system's refusals are injected.
    if fault == "not a folder":
        sandbox.cache.parent.write_text("")
    else:
        event = "os.mkdir" if fault == "EROFS" else "shutil.copyfile"
        on_event(sandbox, event, f"raise OSError(errno.{fault}, os.strerror(errno.{fault}))")
    with pytest.warns(RuntimeWarning, match="cannot write kernels.*FLASHINFER_WORKSPACE_BASE") as caught:
        entries = build([TINY]) + build([TINY, tiny_spec(80)])
    assert len(caught) == 1 and entries[0] == entries[1]
    assert all(cache.read(entry.folder) for entry in entries) and not cache.entry_folders(sandbox.cache)


def test_paths_may_hold_spaces_and_shell_characters(tmp_path, monkeypatch):
    root = tmp_path / "my $HOME 'folder' (é) #1; &"
    sandbox = Sandbox(root, monkeypatch)
    monkeypatch.setattr("tempfile.tempdir", str(root))
    monkeypatch.setenv("TMPDIR", str(root))
    [entry] = build([TINY])
    assert entry.folder.parent == sandbox.cache == root / ".cache/fi-core"


def test_only_a_change_to_an_imported_file_rebuilds(sandbox):
    [first] = build([TINY])
    before = snapshot(sandbox.cache)
    sandbox.write("tiny/unrelated.py", "x = 1")
    sandbox.write("tiny/__init__.py", "raise ImportError('builds do not run this file')")
    assert build([TINY]) == [first] and snapshot(sandbox.cache) == before
    sandbox.set_offset(1234)
    [second] = build([TINY])
    assert second.folder != first.folder and second.library.read_bytes() != first.library.read_bytes()


def test_a_file_that_changes_during_the_build_is_not_cached_under_its_old_key(sandbox):
    sandbox.write(
        "tiny/offset.py", "OFFSET = __import__('triton').language.constexpr(1)\nopen(__file__, 'a').write('#')"
    )
    with pytest.raises(KernelUnavailableError, match="source changed during the build"):
        build([TINY])
    assert not cache.entry_folders(sandbox.cache)


def test_a_kernel_that_fails_is_explained_and_the_others_are_kept(sandbox):
    sandbox.write("tiny/faulty.py", "raise ImportError('a typo in the kernel')")
    with pytest.raises(KernelUnavailableError, match=r"(?s)building wrong \(sm_90\) failed.*a typo in the kernel"):
        build([fi_core.Spec("tiny.faulty:wrong", 90, {}), TINY])
    assert builder.find(TINY)


def test_a_moved_bundle_serves_with_jit_disabled_and_is_never_written(sandbox, monkeypatch):
    build([TINY], sandbox.root / "built")
    bundle = (sandbox.root / "built").rename(sandbox.root / "moved here")
    shutil.copytree(sandbox.modules, sandbox.root / "installed elsewhere")
    monkeypatch.syspath_prepend(sandbox.root / "installed elsewhere")
    monkeypatch.setenv("FI_CORE_BUNDLES", f"{sandbox.root / 'absent'}:{bundle}")
    monkeypatch.setenv("FLASHINFER_DISABLE_JIT", "1")
    before = snapshot(bundle)
    [entry] = build([TINY])
    assert entry.folder.parent == bundle
    assert snapshot(bundle) == before and not sandbox.cache.exists()


def test_a_miss_with_jit_disabled_gives_a_command_that_builds_the_kernel(sandbox, monkeypatch):
    monkeypatch.setenv("FLASHINFER_DISABLE_JIT", "1")
    with pytest.raises(KernelUnavailableError, match=r"the kernel scale \(sm_90\)") as miss:
        build([TINY])
    [command] = re.findall(r"^ +fi-core (.*)$", str(miss.value), re.MULTILINE)
    bundle = sandbox.root / "bundle"
    output_of(start_python("-m", "fi_core", *(bundle if word == "FOLDER" else word for word in shlex.split(command))))
    monkeypatch.setenv("FI_CORE_BUNDLES", str(bundle))
    assert build([TINY])[0].folder.parent == bundle


@pytest.mark.parametrize("off", ["0", ""])
def test_zero_or_nothing_turns_a_setting_off(sandbox, monkeypatch, off):
    for name in ("FLASHINFER_DISABLE_JIT", "FI_CORE_BUNDLES", "FI_CORE_RECORD_SPECS", "MAX_JOBS"):
        monkeypatch.setenv(name, off)
    assert (settings.jit_disabled(), settings.bundle_folders(), settings.spec_log()) == (False, [], None)
    assert settings.build_jobs() > 0


def test_a_bad_job_count_is_named(sandbox, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "many")
    with pytest.raises(ValueError, match="MAX_JOBS is 'many'"):
        build([TINY])


def _run_norm():
    assert compare(NORM, "cuda").error_ratio <= 1


@pytest.mark.gpu
def test_recorded_specs_make_a_bundle_that_runs_with_no_compiler(sandbox):
    log, bundle = sandbox.root / "specs.jsonl", sandbox.root / "bundle"
    run_in_fresh_process(_run_norm, FI_CORE_RECORD_SPECS=log)
    build(map(fi_core.Spec.from_json, log.read_text().splitlines()), bundle)
    shutil.rmtree(sandbox.cache)
    sandbox.at_python_start("import sys; sys.modules['cutlass'] = sys.modules['ninja'] = None")
    run_in_fresh_process(_run_norm, FI_CORE_BUNDLES=bundle, FLASHINFER_DISABLE_JIT=1, CC="false")
    assert not sandbox.cache.exists()


CUTE_FAULTS = {
    "hidden": "import sys; sys.modules['cutlass'] = None",
    "crashing": "import os, sys; sys.addaudithook(lambda e, a: e == 'import' and a[0] == 'cutlass' and os._exit(139))",
    "incompatible": """
        import importlib.machinery, importlib.util, sys
        for name in ("cutlass", "cutlass.cute"):
            sys.modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    """,
}
on_hopper = pytest.mark.skipif(
    torch.cuda.is_available() and fi_core.card_of("cuda").arch != 90, reason="only Hopper has CuTe DSL kernels"
)


class ChoosingGpu(fi_core.Gpu):
    """Finds out for real which kernels it has, but launches none."""

    def __init__(self):
        super().__init__(fi_core.CARDS["h100"])
        self.chosen = []

    def launch(self, spec, grid, *arguments):
        self.chosen.append(spec)


def _prefill_specs(mode):
    if mode == "dry":
        return specs_of(PREFILL, "h100")
    if mode == "gpu":
        comparison = compare(PREFILL, "cuda")
        assert comparison.error_ratio <= 1
        return comparison.specs
    gpu = ChoosingGpu()
    with redirect(lambda _: gpu):
        PREFILL(Inputs("meta"))()
    return gpu.chosen


def _prefill_twice(mode, compilers, warning_count):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert {spec.compiler for spec in _prefill_specs(mode)} == compilers
    assert sum("pip install nvidia-cutlass-dsl" in str(warning.message) for warning in caught) == warning_count


@pytest.mark.parametrize(
    ("mode", "fault"), [("dry", "hidden"), ("dry", "crashing"), *(("choose", fault) for fault in CUTE_FAULTS)]
)
def test_without_cute_dsl_the_general_kernels_are_chosen_after_one_warning(sandbox, mode, fault):
    sandbox.at_python_start(CUTE_FAULTS[fault])
    run_in_fresh_process(_prefill_twice, mode, {"triton"}, 1)


@pytest.mark.gpu
@on_hopper
def test_without_cute_dsl_results_are_right(sandbox):
    for fault in ("hidden", "incompatible"):
        sandbox.at_python_start(CUTE_FAULTS[fault])
        run_in_fresh_process(_prefill_twice, "gpu", {"triton"}, 1)


@pytest.mark.parametrize("mode", ["dry", pytest.param("gpu", marks=[pytest.mark.gpu, on_hopper])])
def test_without_cute_dsl_its_cached_kernels_are_still_used(tmp_path, monkeypatch, mode):
    if failure := builder.import_failure("cutlass.cute"):
        pytest.skip(f"needs CuTe DSL to fill the cache: {failure}")
    entries = build(specs_of(PREFILL, "h100" if mode == "dry" else fi_core.card_of("cuda")))
    sandbox = Sandbox(tmp_path, monkeypatch)
    for entry in entries:
        shutil.copytree(entry.folder, sandbox.cache / entry.folder.name)
    sandbox.at_python_start(CUTE_FAULTS["hidden"])
    run_in_fresh_process(_prefill_twice, mode, {"cute", "triton"}, 0)

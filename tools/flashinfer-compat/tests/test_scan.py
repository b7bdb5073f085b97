import zipfile

import pytest
from click.testing import CliRunner

from fi_compat.__main__ import main

ENGINE = {
    "toy/lazy.py": """
gemm = lazy_import("flashinfer.gemm", "mm_bf16")
""",
    "toy/fine.py": """
import flashinfer.sampling as sampling
from flashinfer import BatchMLAPagedAttentionWrapper, top_k
try:
    from flashinfer.absent import optional
except ImportError:
    optional = None

def step(x, wrapper, other):
    sampling.softmax(x, temperature=1.0)
    wrapper.run(query=x, ckv_scale=1.0)
    other.run(anything=wrapper._kv_indices_buf)
    return optional(x, anything=1)

def shadowed(top_k):
    return top_k.bit_length()
""",
    "toy/wrong.py": """
import flashinfer
from flashinfer import BatchMLAPagedAttentionWrapper, eager_name
from toy import lazy as flashinfer_calls
from toy.lazy import gemm

class Layer:
    def __init__(self):
        from flashinfer.norm import rmsnorm as norm, lazy_name
        self.norm = norm

    def forward(self, x):
        options = {"in_a_dict": 1}
        self.norm(x, x, eps=1, **options)
        gemm(x, x, passed_on=1)
        flashinfer_calls.gemm(x, x, by_module=1)
        flashinfer.silu_and_mul(x, x, x, x)
        self.wrapper.run(of_a_method=self.wrapper._attribute)
        try:
            flashinfer.rope.reraised
        except AttributeError:
            raise RuntimeError
        try:
            flashinfer.rope.not_an_import
        except ImportError:
            pass
        try:
            from flashinfer.rope import not_an_attribute
        except (AttributeError, ModuleNotFoundError):
            pass
""",
}
GAPS = {
    "flashinfer.eager_name",
    "flashinfer.norm.lazy_name",
    "flashinfer.norm.rmsnorm(in_a_dict=)",
    "flashinfer.gemm.mm_bf16(passed_on=)",
    "flashinfer.gemm.mm_bf16(by_module=)",
    "flashinfer.silu_and_mul(4 positionals)",
    "<wrapper>.run(of_a_method=)",
    "<wrapper>._attribute",
    "flashinfer.rope.reraised",
    "flashinfer.rope.not_an_import",
    "flashinfer.rope.not_an_attribute",
}


def check(*arguments):
    result = CliRunner().invoke(main, ["check", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, {line.split(": ")[1] for line in result.output.splitlines() if "UNRESOLVED" in line}


@pytest.fixture
def wheel(tmp_path):
    with zipfile.ZipFile(tmp_path / "toy.whl", "w") as archive:
        for name, text in ENGINE.items():
            archive.writestr(name, text)
        archive.extractall(tmp_path / "source")
    return tmp_path / "toy.whl"


@pytest.mark.parametrize("name", ["toy.whl", "source"])
def test_it_finds_exactly_the_gaps(wheel, name):
    result = check(wheel.with_name(name))
    assert result == (1, GAPS)


@pytest.mark.parametrize(
    ("scope", "expected"), [("names = ['*']", (1, {"flashinfer.eager_name"})), ("files = ['toy/w*']", (0, set()))]
)
def test_only_an_excuse_for_its_file_covers_an_import_at_load(wheel, scope, expected):
    excuses = wheel.with_name("excuses.toml")
    excuses.write_text(f"[[excuse]]\nwhy = 'Made up'\nreached = false\n{scope}\n")
    result = check(wheel, "--excuses", excuses)
    assert result == expected


@pytest.mark.parametrize("file", ["vllm/models/nemotron_h/nvidia/model.py", "sglang/kernels/ops/gemm/bmm.py"])
def test_a_new_gap_in_what_common_models_load_is_not_excused(tmp_path, file):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("from flashinfer import new_name")
    result = check(tmp_path)
    assert result == (1, {"flashinfer.new_name"})


@pytest.mark.parametrize("name", [".", "notes.txt"])
def test_a_path_without_an_engine_does_not_pass(tmp_path, name):
    (tmp_path / "notes.txt").write_text("flashinfer")
    result = check(tmp_path / name)
    assert result == (2, set())

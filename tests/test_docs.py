import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_examples(page):
    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(example, namespace)
    return namespace


def test_the_readme_example_prints_what_it_says(capsys):
    out = run_examples("README.md")["out"]
    assert f"# {capsys.readouterr().out}" in (ROOT / "README.md").read_text()
    assert out.isfinite().all() and out.any()


@pytest.mark.parametrize("page", ["attention.md", "attention-wrappers.md", "attention-functions.md"])
def test_the_attention_examples_run(page):
    out = run_examples(f"docs/{page}")["out"]
    assert out.shape[1:] == (32, 128) and out.isfinite().all() and out.any()


@pytest.mark.parametrize(("page", "name"), [("mla", "out"), ("mla", "sparse"), ("indexer", "out")])
def test_the_examples_of_latent_attention_run(page, name):
    out = run_examples(f"docs/{page}.md")[name]
    assert out.shape[1:] == (16, 512) and out.isfinite().all() and out.any()


def test_the_examples_of_flashinfers_mla_names_agree():
    names = run_examples("docs/mla-adapters.md")
    assert names["out"].any()
    torch.testing.assert_close(names["same"][:, 0], names["out"], rtol=2**-6, atol=2**-6)


@pytest.mark.parametrize(
    ("page", "shape"),
    [
        ("docs/gemm.md", (5, 64)),
        ("docs/gemm-adapters.md", (4, 256)),
        ("docs/moe.md", (5, 256)),
        ("docs/moe-adapters.md", (4, 256)),
        ("packages/fi-gemm/README.md", (8, 512)),
        ("packages/fi-moe/README.md", (5, 256)),
    ],
)
def test_the_examples_of_products_and_experts_run(page, shape):
    out = run_examples(page)["out"]
    assert out.shape == shape and out.isfinite().all() and out.any(1).all()


@pytest.mark.parametrize(
    ("page", "name"), [("norms", "x"), ("rope", "out"), ("sampling", "probs"), ("top-k", "values")]
)
def test_the_examples_of_the_small_operators_run(page, name):
    result = run_examples(f"docs/{page}.md")[name]
    assert result.isfinite().all() and result.any()


def test_the_quantisation_example_restores_its_weight():
    names = run_examples("docs/quantization.md")
    assert (names["restored"] - names["w"]).norm() < 0.15 * names["w"].norm()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", ["out", "verified"])
def test_the_examples_of_the_delta_rules_steps_run(name):
    out = run_examples("docs/recurrent.md")[name]
    assert out.isfinite().all() and out.any()

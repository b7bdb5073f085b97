"""Small batches of short whole prompts, for which Hopper runs the general kernel with no planner."""

import pytest
import torch

import fi_core
from attention_cases import E4M3, Case, Config
from fi_attention import attention

RAGGED = Config("ragged", 2, None, 128)
CSR = Config("csr", 2, 16, 128, sinks=True, soft_cap=True, device_scales=True)
TABLE = Config("table", 2, 16, 64, index=torch.int64, mask="offsets", out_dtype=E4M3)


@pytest.fixture
def device(kernel_device):
    if kernel_device.type == "cuda" and fi_core.card_of(kernel_device).arch != 90:
        pytest.skip("needs a Hopper GPU")
    return kernel_device


def short_case(config, device, **options):
    """It has too many tiles for the Hopper kernel to need no planner. The interpreter's card is tiny."""
    lengths, kv_heads = ([70, 0, 9, *[20] * 8], 16) if device.type == "cuda" else ([70, 0, 9], 1)
    room = 1 + sum(-(-length // 16) for length in lengths) if config.form == "csr" else None
    case = Case(config, lengths, lengths, device, kv_heads=kv_heads, padding=18, room=room, **options)
    with fi_core.dry_run("h100" if device.type == "cuda" else fi_core.CARDS["h100"]._replace(sm_count=2)) as specs:
        attention(case.q, case.k, case.v, case.batch, **case.options())
    assert {spec.name for spec in specs} == {"attend_directly"}
    return case


@pytest.mark.parametrize(
    ("config", "causal", "window", "layout"),
    [
        (RAGGED, True, None, "dense"),
        (RAGGED, False, None, "misaligned"),
        (CSR, True, 20, "head_major"),
        (TABLE, False, None, "gaps"),
    ],
    ids=str,
)
def test_values(config, causal, window, layout, device):
    short_case(config, device, window=window, layout=layout).check(causal=causal, out_scale=1.5)


@pytest.mark.parametrize(
    ("config", "name", "entry", "value", "request_hit"),
    [
        (RAGGED, "kv_indptr", 0, -1, 0),
        (CSR, "page_ids", 5, 2**31 - 1, 0),
        (CSR, "last_page_len", 2, 17, 2),
        (TABLE, "kv_lens", 2, 2**32 + 5, 2),
    ],
    ids=str,
)
def test_a_bad_index_spoils_only_its_request(config, name, entry, value, request_hit, device):
    case = short_case(config, device)
    getattr(case.batch, name)[entry] = value
    case.check_fault(name, [request_hit])


def test_a_bad_q_indptr_spoils_every_row(device):
    case = short_case(RAGGED, device)
    case.batch.q_indptr[1] = 5000
    out, lse = case.run()
    with pytest.raises(ValueError, match="attention: q_indptr"):
        fi_core.check_errors(wait=True)
    assert out.isnan().all() and lse.isnan().all()

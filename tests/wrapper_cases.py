"""Runs the cases of attention through FlashInfer's wrappers."""

import numpy as np
import pytest
import torch

from attention_cases import DECODE, PREFILL, RAGGED, Case
from fi_attention import (
    BatchDecodeWithPagedKVCacheWrapper,
    BatchPrefillWithPagedKVCacheWrapper,
    BatchPrefillWithRaggedKVCacheWrapper,
)

CPU, CUDA, META = map(torch.device, ("cpu", "cuda", "meta"))
CONFIGS = {"decode": DECODE, "paged": PREFILL, "ragged": RAGGED}
WRAPPERS = {
    "decode": BatchDecodeWithPagedKVCacheWrapper,
    "paged": BatchPrefillWithPagedKVCacheWrapper,
    "ragged": BatchPrefillWithRaggedKVCacheWrapper,
}
each_kind = pytest.mark.parametrize("kind", WRAPPERS)
paged_kinds = pytest.mark.parametrize("kind", ["decode", "paged"])
prefill_kinds = pytest.mark.parametrize("kind", ["paged", "ragged"])


def make_case(kind, device, q_lens=(40, 0, 3, 9), kv_lens=(70, 5, 0, 300), changes=None, **options):
    config = CONFIGS[kind]._replace(**changes or {})
    return Case(config, 1 if kind == "decode" else q_lens, kv_lens, device, **options)


def tables_of(case, device=None):
    return [table.to(device, copy=True) for table in case.batch[1:] if table is not None]


def make_wrapper(kind, device, kv_layout="NHD", buffers=None, **options):
    arguments = () if buffers is None else (True, False, *buffers) if kind == "decode" else (True, *buffers)
    return WRAPPERS[kind](torch.empty(0, dtype=torch.uint8, device=device), kv_layout, *arguments, **options)


def flat_mask(case, packed=False):
    """The case's mask as FlashInfer takes it, packed by NumPy."""
    parts = [allowed.flatten().cpu() for allowed in case.allowed]
    if packed:
        parts = [torch.from_numpy(np.packbits(part.numpy(), bitorder="little")) for part in parts]
    return torch.cat(parts)


def plan_options(case):
    """Only what the case has, since some wrappers lack some options."""
    config = case.config
    options = {
        "q_data_type": config.dtype,
        "kv_data_type": config.kv_dtype,
        "o_data_type": config.out_dtype,
        "window_left": case.window,
        "logits_soft_cap": case.soft_cap,
        "custom_mask": flat_mask(case) if config.mask else None,
    }
    return {name: value for name, value in options.items() if value is not None}


def plan(wrapper, case, tables=None, **options):
    config = case.config
    sizes = (case.heads, case.kv_heads, config.size, config.page_size)
    wrapper.plan(*(tables or tables_of(case, CPU)), *filter(None, sizes), **plan_options(case) | options)


def planned(kind, case, **options):
    wrapper = make_wrapper(kind, case.device)
    plan(wrapper, case, **options)
    return wrapper


def inputs_of(case):
    return (case.q, (case.k, case.v)) if case.config.page_size else (case.q, case.k, case.v)


def run(wrapper, case, *args, **options):
    sinks = {} if case.sinks is None else {"sinks": case.sinks}
    return wrapper.run(*inputs_of(case), *args, **{"return_lse": True} | sinks | options)


def graph_mode(kind, device, **options):
    """A case whose tables are the buffers of a wrapper, with room for `later_cases`."""
    case = roomy_case(kind, device, [150] * 4, [150] * 4)
    buffers = [table for table in case.batch[1:] if table is not None]
    return case, make_wrapper(kind, device, buffers=buffers, **options)


def roomy_case(kind, device, q_lens, kv_lens, changes=None):
    padding = 0 if kind == "decode" else 600 - sum(q_lens)
    return make_case(kind, device, q_lens, kv_lens, changes, padding=padding, room=8000 if kind == "ragged" else 500)


def later_cases(kind, device):
    yield roomy_case(kind, device, [30, 1, 0, 9], [7000, 3, 70, 0])
    yield roomy_case(kind, device, [0, 0, 0, 0], [0, 0, 0, 0])
    yield roomy_case(kind, device, [1, 1, 597, 1], [900, 16, 600, 17])


def causal_if_prefill(kind):
    return {} if kind == "decode" else {"causal": True}


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)

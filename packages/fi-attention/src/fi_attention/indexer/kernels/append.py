import triton
import triton.language as tl

from fi_attention.indexer.kernels.pages import key_at, keys_in, scale_at
from fi_core.kernels.block_scaling import quantize_blocks
from fi_core.kernels.parts import at, report, wait_for_inputs

RUN = tl.constexpr(8)  # features of a thread


@triton.jit
def append_keys(keys, slots, cache, errors, TOKENS: tl.constexpr):
    SIZE: tl.constexpr = keys.shape[1]
    PAGE_SIZE: tl.constexpr = keys_in(cache.shape[1], SIZE)
    run = tl.arange(0, TOKENS * SIZE // RUN)
    token, start = tl.program_id(0) * TOKENS + run // (SIZE // RUN), run % (SIZE // RUN) * RUN
    columns, present = start[:, None] + tl.arange(0, RUN)[None, :], token < keys.shape[0]
    wait_for_inputs()
    values = tl.load(at(keys, (token[:, None], columns)), present[:, None], 0.0)
    slot = tl.load(at(slots, (token,)), present, -1)
    page, place = slot // PAGE_SIZE, slot % PAGE_SIZE
    has_slot = (slot >= 0) & (page < cache.shape[0])
    report(errors, "slots", (slot != -1) & ~has_slot)
    data, scales = quantize_blocks(values.to(tl.float32), None, "fp8_1x128", 448.0, SIZE)
    tl.store(key_at(cache, page[:, None], place[:, None], columns, SIZE), data, has_slot[:, None])
    tl.store(scale_at(cache, page, place, SIZE), scales, has_slot & (start == 0))

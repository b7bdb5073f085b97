"""Puts rows into shared memory as fp16, for products with an FP8 cache.

A tile is a stack of blocks, 64 columns wide. Four lanes share a row of a block, and each ends up with 16 columns.
"""

from cutlass import cute

from fi_attention.gqa.kernels.cute_rows import queries_as_fp16
from fi_core.kernels.cute_parts import BOX_COLUMNS, ROW_BYTES, chunk_of, load_shared, store_shared, widen_fp8


def own_chunks(tile, row):
    return [chunk_of(tile, row, 2 * (cute.arch.lane_idx() & 3) + half) for half in range(2)]


def store_widened(dtype, own, offset, words):
    """Spread 16 FP8 values over the lane's `own` chunks, `offset` bytes on."""
    for half in range(2):
        store_shared(own[half] + offset, widen_fp8(dtype, words[2 * half : 2 * half + 2]))


def convert_query(dtype, tile, rows, size, row):
    """In place. FP8 queries arrive 128 columns wide, in every other block. Returns the factor for the row's scores."""
    blocks, block_bytes = range(size // BOX_COLUMNS), rows * ROW_BYTES
    sources = targets = [chunk + block * block_bytes for block in blocks for chunk in own_chunks(tile, row)]
    if dtype.width == 8:
        member = cute.arch.lane_idx() & 3
        sources = [chunk_of(tile, row, block % 2 * 4 + member) + block // 2 * 2 * block_bytes for block in blocks]
    words, factor = queries_as_fp16(dtype, [word for source in sources for word in load_shared(source)])
    cute.arch.sync_warp()
    for index, target in enumerate(targets):
        store_shared(target, words[4 * index : 4 * index + 4])
    return factor

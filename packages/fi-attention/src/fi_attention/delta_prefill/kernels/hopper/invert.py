"""The inverse of `I - lower` for a chunk, in fp16 like the general kernel's. Each of four warps finds 16 rows.

A block is 16 x 16, as a lane's four words: upper left, lower left, upper right, lower right.
"""

from cutlass import Float16, Float32, Int32, cute

from fi_core.kernels.cute_parts import (
    chunk_of,
    load_matrices,
    multiply_add,
    pack_pair,
    pick,
    store_matrices,
    transpose_block,
)

BLOCKS = 4
_ONE = 0x3C00


def block_at(tile, row, column):
    """The address that a lane gives to load or store a block."""
    lane = cute.arch.lane_idx()
    return chunk_of(tile, 16 * row + (lane & 15), 2 * column + (lane >> 4))


def pack(dtype, sums):
    return [pack_pair(dtype, *sums[index : index + 2]) for index in range(0, len(sums), 2)]


def _zeros(count):
    return [Float32(0.0)] * count


def _multiply(left, right, sums):
    """`right` was loaded transposed."""
    return [*multiply_add(Float16, left, right[:2], sums[:4]), *multiply_add(Float16, left, right[2:], sums[4:])]


def _multiply_halves(left, right):
    """Two products of 8 x 8 at once. The `right` ones are transposed."""
    return pack(Float16, multiply_add(Float16, [left[0], Int32(0), Int32(0), left[1]], right, _zeros(4)))


def _identity():
    """A lane's word of the 8 x 8 one, and the row and the first column of that word."""
    row, column = cute.arch.lane_idx() >> 2, 2 * (cute.arch.lane_idx() & 3)
    return pick(row >> 1 == column >> 1, _ONE << 16 * (row & 1), 0), row, column


def _invert_diagonal(address):
    """In place, from diagonal parts that double in size. The block's own diagonal does not matter."""
    (identity, row, column), words, flipped = _identity(), load_matrices(address), load_matrices(address, True)
    inverse = [identity | pick(row == column + 1, word & 0xFFFF, 0) for word in words[::3]]
    for level in (1, 2):
        joined = _multiply_halves(_multiply_halves(inverse, flipped[::3]), [transpose_block(x) for x in inverse])
        inverse = [pick(row >> level ^ 1 == column >> level, *pair) for pair in zip(joined, inverse, strict=True)]
    _, partial = _multiply_halves([Int32(0), inverse[1]], [Int32(0), flipped[1]])
    _, corner = _multiply_halves([Int32(0), partial], [Int32(0), transpose_block(inverse[0])])
    store_matrices(address, [inverse[0], corner, Int32(0), inverse[1]])


def invert(lower, inverse, warp, meet):
    """Each warp has stored its own rows of `lower`. `meet` waits for the others."""
    cute.arch.sync_warp()
    _invert_diagonal(block_at(lower, warp, warp))
    meet()
    # With D the inverses on the diagonal, block j of a row is (I[j] + sum of row[k] @ lower[k, j] for k > j) @ D[j].
    row, (identity, _, _) = {}, _identity()
    for column in reversed(range(BLOCKS)):
        sums = _zeros(8)
        for inner, words in row.items():
            sums = _multiply(words, load_matrices(block_at(lower, inner, column), True), sums)
        words = pack(Float16, sums)
        words[::3] = [pick(warp == column, identity, word) for word in words[::3]]
        sums = _multiply(words, load_matrices(block_at(lower, column, column), True), _zeros(8))
        row[column] = pack(Float16, sums)
        store_matrices(block_at(inverse, warp, column), pack(inverse.value_type, sums))

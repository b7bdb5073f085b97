"""Triton's access to the records and partial results of `work`."""

import triton
import triton.language as tl

from fi_attention.gqa.kernels import work
from fi_core.kernels.formats import narrow
from fi_core.kernels.parts import at

UNSPLIT = tl.constexpr(work.UNSPLIT)


@triton.constexpr_function
def padded(size):
    return max(16, triton.next_power_of_2(size))


@triton.jit
def write_record(table, index, record, present, FIRST: tl.constexpr = 0):
    for word in tl.static_range(len(record)):
        tl.store(at(table, (index, FIRST + word)), tl.cast(record[word], tl.int32), present)


@triton.jit
def read_record(table, index, WORDS: tl.constexpr, FIRST: tl.constexpr = 0):
    record = ()
    for word in tl.static_range(WORDS):
        record += (tl.load(at(table, (index, FIRST + word))),)
    return record


@triton.jit
def store_rows(values, log_sums, rows, q_first, q_count, head, out, lse, GROUP: tl.constexpr):
    """Store finished rows of a tile. Its rows are (query, head in the group) pairs."""
    token, q_head, present = q_first + rows // GROUP, head * GROUP + rows % GROUP, rows < q_count * GROUP
    columns = tl.arange(0, values.shape[1])[None, :]
    place = at(out, (token[:, None], q_head[:, None], columns))
    tl.store(place, narrow(values, out), present[:, None] & (columns < out.shape[2]))
    if lse is not None:
        tl.store(at(lse, (token, q_head)), log_sums, present)


@triton.jit
def finite_or_zero(peak):
    """What to subtract from scores. With -inf, a row that has seen no key would become NaN."""
    return tl.where(peak == -float("inf"), 0.0, peak)

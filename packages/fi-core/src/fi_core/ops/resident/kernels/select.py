"""Top-k of a part of each row, with the winners in ascending order."""

import math

import cutlass
from cutlass import Boolean, Int32, Int64, const_expr, cute

from fi_core.kernels.cute_parts import load_bytes, load_or_zero, pick, report, running_sum, store_bytes
from fi_core.ops.resident.kernels.cluster import Cluster, RowKernel
from fi_core.ops.resident.kernels.cut import Cutter
from fi_core.ops.resident.kernels.lanes import MINUS_INFINITY, across_lanes, add, choose, value_of
from fi_core.ops.resident.kernels.layout import EACH, GROUP
from fi_core.ops.resident.kernels.memory import address_of
from fi_core.ops.resident.kernels.row import Row

_AT_ONCE = 4  # results of a lane, whose trips to the page table overlap


class Select(RowKernel):
    @cute.jit
    def __call__(
        self, clusters: Int32, blocks: Int32, warps: Int32, scores, starts, lengths, offsets, page_table, table_rows,
        table_starts, values, indices, mapped, last_wins, page_size, k, errors, stream,
    ):  # fmt: skip
        kernel = self.kernel(
            scores, starts, lengths, offsets, page_table, table_rows, table_starts, values, indices, mapped, last_wins,
            page_size, k, errors,
        )  # fmt: skip
        self.start(kernel, (clusters, blocks, warps), scores.shape[1], stream)

    @cute.kernel
    def kernel(
        self, scores, starts, lengths, offsets, page_table, table_rows, table_starts, values, indices, mapped,
        last_wins, page_size, k, errors,
    ):  # fmt: skip
        cluster, width = Cluster(self), scores.shape[1]
        number = Int64(cluster.index)
        start, table_row = _of_row(starts, number, 0), _of_row(table_rows, number, number)
        length = _of_row(lengths, number, width - start)
        shift = _of_row(offsets, number, 0) + _of_row(table_starts, number, 0)
        is_bad = _check(start, Int64(width), errors, "starts", Boolean(False))
        is_bad = _check(length, width - start, errors, "lengths", is_bad)
        if const_expr(offsets is not None):  # the row's indices must fit int32
            is_bad = _check(shift + Int64(2**31), Int64(2**32) - length, errors, "offsets", is_bad)
        if const_expr(page_table is not None):
            is_bad = _check(table_row, Int64(page_table.shape[0] - 1), errors, "table_rows", is_bad)
        length = pick(is_bad, 0, length)

        source = address_of(scores, number) + start * self.itemsize
        row = Row(cluster, scores.element_type, source, pick(length > k, length, 0))
        row.finish_loading()
        table = None if const_expr(page_table is None) else (page_table, table_row, page_size, errors)
        Choice(row, shift, table, values, indices, mapped).run(length, k, last_wins != 0)


def _of_row(vector, number, default):
    return Int64(default if vector is None else vector[number])


def _check(value, most, errors, argument, was_bad):
    is_bad = (value < 0) | (value > most)
    report(errors, argument, is_bad & ~was_bad)
    return is_bad | was_bad


class Choice:
    def __init__(self, row, shift, table, values, indices, mapped):
        self.row, self.cluster, self.lane, self.cutter = row, row.cluster, row.lane, Cutter(row, False)
        self.shift, self.table, self.values, self.indices, self.mapped = shift, table, values, indices, mapped

    @cute.jit
    def run(self, length, k, last_wins):
        if length <= k:
            threads = 32 * self.cluster.layout.warps
            for place in cutlass.range(32 * self.cluster.warp + self.lane, k, _AT_ONCE * threads, unroll=1):
                self.store_all(place, threads, k, length)
        else:
            cut, excess = self.cutter.top_k(k, *self.cutter.survey(k)[:2])
            if excess < 0:
                self.revive_nan()
                cut, excess = Int32(MINUS_INFINITY), length - k
            first, count = self.cutter.drop_ties(cut, excess, last_wins), self.list_winners(cut)
            for place in cutlass.range(self.lane, count, _AT_ONCE * 32, unroll=1):
                self.store_listed(place, count, first)

    def revive_nan(self):
        """Too few values are above `-inf`, so NaN must take part, as its equal."""

        def visit(state, step, values):
            inside = self.row.tokens - step * GROUP - EACH * self.lane
            self.row.write(step, [choose(i < inside, cute.arch.fmax(x, -math.inf), x) for i, x in enumerate(values)])
            return state

        self.row.fold(Int32(MINUS_INFINITY), visit, Int32(0))

    def list_winners(self, cut):
        """The warp writes their places, in 16 bits, over the values that it has read. Returns how many there are."""
        least = value_of(cut)

        def visit(listed, step, values):
            count = add([Int32(x >= least) for x in values])
            address = self.row.start + 2 * (listed + running_sum(count) - count)
            for index, value in enumerate(values):
                store_bytes("shared", address, 2, [step * GROUP + EACH * self.lane + index], value >= least)
                address += pick(value >= least, 2, 0)
            return listed + across_lanes("add", count)

        count = self.row.fold(cut, visit, Int32(0))
        cute.arch.sync_warp()
        return count

    def store_all(self, place, step, k, length):
        places = [place + turn * step for turn in range(_AT_ONCE)]
        self.store(places, k, [pick(place < length, place, -1) for place in places])

    def store_listed(self, place, count, first):
        places = [place + turn * 32 for turn in range(_AT_ONCE)]
        listed = [load_bytes("shared", self.row.start + 2 * cutlass.min(x, count - 1), 2)[0] for x in places]
        self.store([first + place for place in places], first + count, [self.row.first + x for x in listed])

    def store(self, places, end, indices):
        """All loads come before the stores. An index of -1 is padding, which a call with `values` never has."""
        size, outputs = self.row.itemsize, []
        if self.values is not None:
            sources = [self.row.source + Int64(cutlass.max(index, 0)) * size for index in indices]
            outputs.append((self.values, [load_bytes("global", source, size) for source in sources]))
        if self.indices is not None:
            outputs.append((self.indices, [[x, x >> 31][: self.indices.element_type.width // 32] for x in indices]))
        if self.mapped is not None:
            outputs.append((self.mapped, [[slot] for slot in self.slots(indices)]))
        for tensor, results in outputs:
            size = tensor.element_type.width // 8
            for place, words in zip(places, results, strict=True):
                address = address_of(tensor, self.cluster.index) + Int64(place) * tensor.stride[1] * size
                store_bytes("global", address, size, words, place < end)

    def slots(self, indices):
        if self.table is None:
            return [pick(index >= 0, self.shift + index, -1) for index in indices]
        found = [self.look_up(index) for index in indices]
        for index, (_, is_bad) in zip(indices, found, strict=True):
            report(self.table[-1], "page_table", is_bad & (index >= 0))
        return [pick(is_bad, -1, slot) for slot, is_bad in found]

    def look_up(self, index):
        """The slot, and whether there is none: for padding, a column outside the table, or a slot past int32."""
        page_table, table_row, page_size, _ = self.table
        page = Int32(cutlass.Uint32(index) // cutlass.Uint32(page_size))
        column, size = self.shift + page, page_table.element_type.width // 8
        is_bad = (index < 0) | (column < 0) | (column >= Int64(page_table.shape[1]))
        address, is_read = address_of(page_table, table_row) + column * page_table.stride[1] * size, Int32(~is_bad)
        entry = Int32(load_or_zero(address, is_read, 1))
        if size == 8:
            is_bad = is_bad | (Int32(load_or_zero(address + 4, is_read, 1)) != entry >> 31)
        slot = Int64(entry) * Int64(page_size) + Int64(index - page * page_size)
        return Int32(slot), is_bad | (Int64(Int32(slot)) != slot)

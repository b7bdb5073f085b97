"""Softmax, and the filters that write a whole row."""

import math

import cutlass
from cutlass import Float32, Int32, Int64, const_expr, cute

from fi_core.kernels.cute_parts import computed_here
from fi_core.ops.resident.kernels.cluster import Cluster, RowKernel
from fi_core.ops.resident.kernels.cut import Cutter
from fi_core.ops.resident.kernels.lanes import choose, inverse, value_of
from fi_core.ops.resident.kernels.layout import GROUP
from fi_core.ops.resident.kernels.memory import address_of, load_values, store_values
from fi_core.ops.resident.kernels.row import Row
from fi_core.ops.resident.kernels.settings import setting, top_k_of, weigher


class Filter(RowKernel):
    def __init__(self, form, **config):
        super().__init__(**config)
        self.form = form

    @cute.jit
    def __call__(
        self, clusters: Int32, blocks: Int32, warps: Int32, scores, temperature, temperatures, top_k, top_ks, top_p,
        top_ps, out, stream,
    ):  # fmt: skip
        kernel = self.kernel(scores, temperature, temperatures, top_k, top_ks, top_p, top_ps, out)
        self.start(kernel, (clusters, blocks, warps), scores.shape[1], stream)

    @cute.kernel
    def kernel(self, scores, temperature, temperatures, top_k, top_ks, top_p, top_ps, out):
        cluster, (rows, width) = Cluster(self), scores.shape
        row = Row(cluster, scores.element_type, address_of(scores, cluster.index), width)
        where = cluster.index, cluster.index, rows
        temperature = setting(Float32, temperature, temperatures, *where)
        k, p = top_k_of(setting(Int64, top_k, top_ks, *where), width), setting(Float32, top_p, top_ps, *where)
        row.finish_loading()
        Rewrite(row, self.form, out.element_type, address_of(out, cluster.index)).run(temperature, k, p)


class Rewrite:
    def __init__(self, row, form, dtype, target):
        self.row, self.form, self.dtype, self.target = row, form, dtype, target
        self.cutter = Cutter(row, form == "renorm")

    @cute.jit
    def cut(self, k, p):
        top, evidence, total = self.cutter.survey(k, wants_mass=~(p >= 1))
        cut = self.cutter.floor
        if k < self.row.length:
            cut = self.cutter.keep_top_k(k, top, evidence)
        if const_expr(self.form == "renorm"):
            if ~(p >= 1):
                cut = self.cutter.nucleus(cute.arch.fmax(p, 0.0), top, total)
        return cut

    def run(self, temperature, k, p):
        if self.form == "softmax":
            return self.softmax(choose(temperature > 0, inverse(temperature), 0.0))
        cut = self.cut(k, p)
        least = value_of(cut)
        if self.form == "mask":
            return self.store(lambda x: choose(x >= least, x, -math.inf))
        scale = inverse(self.row.mass(cut, lambda x: x))
        self.store(lambda x: choose(x >= least, x * scale, 0.0))

    def softmax(self, inverse_temperature):
        top, _, mass = self.cutter.survey(Int32(1), lambda top: weigher(top, inverse_temperature), True)
        weigh, scale = weigher(top, inverse_temperature), inverse(mass)
        self.store(lambda x: choose(x > -math.inf, weigh(x) * scale, 0.0))

    @cute.jit
    def store(self, result_of: cutlass.Constexpr):
        cute.arch.sync_warp()
        whole = self.row.whole_steps(self.target)
        for step in cutlass.range(whole, unroll=1):
            self._store_runs(step, 128 // self.dtype.width, result_of)
        for step in cutlass.range(whole, self.row.steps, unroll=1):
            self._store_runs(step, 1, result_of)

    def _store_runs(self, step, count, result_of):
        row, tokens = self.row, map(computed_here, self.row.runs(count))
        runs = [(x, load_values("shared", row.address(step, x), row.dtype, count)) for x in tokens]
        for token, values in runs:
            address = self.target + row.offset(step, token, self.dtype.width // 8)
            is_inside = step * GROUP + token < row.tokens if count == 1 else None
            store_values("global", address, self.dtype, [result_of(x) for x in values], is_inside)

"""The sampler. Groups race for the draw, and then the tokens of the winning group.

Top-p needs no cut of its own: a winner outside the nucleus rules out all that is no likelier, and the rest race again.
"""

import math

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, const_expr, cute

from fi_core.kernels.cute_parts import computed_here, pick, report
from fi_core.ops.resident.kernels.cluster import Cluster, RowKernel
from fi_core.ops.resident.kernels.cut import Cutter, is_extreme
from fi_core.ops.resident.kernels.lanes import (
    BEYOND,
    approximate,
    best_of,
    choose,
    inverse,
    key_of,
    sum_of_lanes,
    value_of,
)
from fi_core.ops.resident.kernels.layout import EACH, GROUP
from fi_core.ops.resident.kernels.memory import address_of, load_values
from fi_core.ops.resident.kernels.row import Row
from fi_core.ops.resident.kernels.settings import (
    Stream,
    as_they_are,
    log2_weigher,
    setting,
    top_k_of,
    waiting_time,
    weigher,
)

_agreed = cute.arch.vote_any_sync  # tells the compiler that all lanes branch alike


class Sample(RowKernel):
    def __init__(self, from_probs, **config):
        super().__init__(**config)
        self.from_probs = from_probs

    @cute.jit
    def __call__(
        self, clusters: Int32, blocks: Int32, warps: Int32, logits, indices, mask, temperature, temperatures, top_k,
        top_ks, top_p, top_ps, min_p, min_ps, joint, seed, seeds, offset, offsets, out, valid, logprobs, errors,
        stream,
    ):  # fmt: skip
        kernel = self.kernel(
            logits, indices, mask, temperature, temperatures, top_k, top_ks, top_p, top_ps, min_p, min_ps, joint, seed,
            seeds, offset, offsets, out, valid, logprobs, errors,
        )  # fmt: skip
        self.start(kernel, (clusters, blocks, warps), logits.shape[1], stream)

    @cute.kernel
    def kernel(
        self, logits, indices, mask, temperature, temperatures, top_k, top_ks, top_p, top_ps, min_p, min_ps, joint,
        seed, seeds, offset, offsets, out, valid, logprobs, errors,
    ):  # fmt: skip
        cluster, (rows, width), draws = Cluster(self), logits.shape, out.shape[0]
        named = cluster.index if const_expr(indices is None) else indices[Int64(cluster.index)]
        is_bad = (named < 0) | (named >= rows)
        report(errors, "indices", is_bad)
        number = pick(is_bad, 0, named)
        bits = None if const_expr(mask is None) else address_of(mask, number)
        row = Row(cluster, logits.element_type, address_of(logits, number), pick(is_bad, 0, width), bits)

        where = cluster.index, number, draws
        draw = Draw(
            row,
            self.from_probs,
            setting(Float32, temperature, temperatures, *where),
            top_k_of(setting(Int64, top_k, top_ks, *where), width),
            setting(Float32, top_p, top_ps, *where),
            setting(Float32, min_p, min_ps, *where),
            Stream(seed, seeds, offset, offsets, cluster.index, draws),
        )
        row.finish_loading()
        draw.run(joint != 0, out, valid, logprobs)


class Draw:
    def __init__(self, row, from_probs, temperature, k, p, min_p, stream):
        self.row, self.cluster, self.lane, self.stream = row, row.cluster, row.lane, stream
        self.from_probs, self.cutter = from_probs, Cutter(row, from_probs)
        self.is_greedy = Boolean(False) if from_probs else ~(temperature > 0)
        self.temperature = choose(self.is_greedy, 1.0, temperature)
        self.k, self.p = k, choose(self.is_greedy, 1.0, p)
        self.min_p = choose(self.is_greedy, 1.0, cute.arch.fmin(cute.arch.fmax(min_p, 0.0), 1.0))
        self.has_k, self.has_p = (k < row.length) & ~self.is_greedy, ~(self.p >= 1)
        self.first_group = row.first >> 8
        self.first_word = computed_here(self.group_word(Int32(0)))  # while the row loads

    def group_word(self, attempt):
        a, b, c, d = self.stream.words(-(2**31) + ((attempt >> 2 & 255) << 23) + self.first_group + self.lane)
        return pick(attempt & 2 == 0, pick(attempt & 1 == 0, a, b), pick(attempt & 1 == 0, c, d))

    def weigher(self, top):
        return as_they_are(top) if self.from_probs else weigher(top, inverse(self.temperature))

    def min_p_cut(self, top):
        if self.from_probs:
            return key_of(cute.arch.fmax(self.min_p * value_of(top), 0.0))
        drop = cute.arch.fmin(approximate("lg2", self.min_p), 0.0) * math.log(2) * self.temperature
        return pick(self.min_p >= 1, top, key_of(cute.arch.fmax(value_of(top) + drop, -math.inf)))

    @cute.jit
    def filter(self, joint, wants_whole):
        """The largest key, the cut of top-k and min-p, the weight of all, and that which top-p takes a share of.

        The weights are 0 where they are not wanted, or where the first race will give them.
        """
        top, cut, whole, total = Int32(BEYOND), self.cutter.floor, Float32(0), Float32(0)
        is_cut = self.has_k | (self.min_p > 0)
        if is_cut | (not self.from_probs):
            top, evidence, whole = self.cutter.survey(self.k, self.weigher, is_cut & (joint & self.has_p | wants_whole))
            if self.has_k:
                cut = self.cutter.keep_top_k(self.k, top, evidence)
            total = choose(joint, whole, 0.0)
            if self.min_p > 0:
                if self.has_p & ~joint:
                    total = self.row.mass(cut, self.weigher(top))
                cut = cutlass.max(cut, self.min_p_cut(top))
        return top, cut, whole, total

    def score(self, weight, word):
        """As an Int32. What has no weight never wins, and in a greedy row all else ties."""
        score = (weight * inverse(waiting_time(word))).bitcast(Int32)
        return pick(weight > 0, pick(self.is_greedy, 0, score), -1)

    def race_groups(self, top, cut, word):
        """The weight of what reaches `cut`, and the winning group."""
        masses = self.row.group_masses(cut, self.weigher(top))
        score, group = best_of([self.score(masses, word)], [self.first_group + self.lane])
        masses, scores, groups = self.cluster.share(sum_of_lanes(masses).bitcast(Int32), score, group)
        return self.cluster.total(masses), best_of(scores, groups)[1]

    def race_tokens(self, top, cut, step):
        """The winning token, and its key."""
        first, weigh = self.row.first + step * GROUP + EACH * self.lane, self.weigher(top)
        words = [word for quad in range(EACH // 4) for word in self.stream.words((first >> 2) + quad)]
        weights = [choose(x >= value_of(cut), weigh(x), 0.0) for x in self.row.read(step)]
        _, token = best_of(list(map(self.score, weights, words)), [first + index for index in range(EACH)])
        return token, key_of(load_values("shared", self.row.address(step, token & GROUP - 1), self.row.dtype, 1)[0])

    def key_of_winner(self, key, is_owner):
        [keys] = self.cluster.share(pick(is_owner, key, 0))
        return self.cluster.count(keys)

    @cute.jit
    def run(self, joint, out, valid, logprobs):
        top, cut, whole, total = self.filter(joint, logprobs is not None)
        token, key, is_owner = Int32(0), Int32(0), Boolean(self.cluster.warp == 0)
        attempt, word, is_open = Int32(0), self.first_word, Boolean(True)
        while is_open:
            mass, group = self.race_groups(top, cut, word)
            if const_expr(self.from_probs):
                if _agreed((attempt == 0) & (top == BEYOND) & is_extreme(key_of(mass))):
                    top = self.cutter.survey(self.k)[0]
                    mass, group = self.race_groups(top, cut, word)
            whole, total = choose(whole > 0, whole, mass), choose(total > 0, total, mass)
            is_open = _agreed(mass > 0)
            if is_open:
                is_owner = _agreed(Uint32(group - self.first_group) < Uint32(self.row.steps))
                if is_owner:
                    token, key = self.race_tokens(top, cut, group - self.first_group)
                is_open, attempt = self.has_p, attempt + 1
                if is_open:
                    cut = self.key_of_winner(key, is_owner) + 1
                    is_open = _agreed(cut <= top)
                if is_open:
                    mass = self.row.mass(cut, self.weigher(top))
                    is_open = _agreed((mass > 0) & ~(mass < self.p * total))
                if is_open:
                    word = self.group_word(attempt)
        if is_owner & (self.lane == 0):
            self.store(token, key, attempt > 0, top, whole, out, valid, logprobs)

    def store(self, token, key, is_valid, top, whole, out, valid, logprobs):
        index = Int64(self.cluster.index)
        out[index] = out.element_type(token)
        if valid is not None:
            valid[index] = valid.element_type(is_valid)
        if logprobs is not None:
            log2_weight = log2_weigher(top, inverse(self.temperature))(value_of(key))
            logprobs[index] = choose(is_valid, log2_weight * math.log(2) - cute.math.log(whole), math.nan)

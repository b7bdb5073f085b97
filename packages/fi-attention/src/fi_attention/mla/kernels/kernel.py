"""Hopper's latent attention kernel. It takes its pieces as the prefill kernel does, and reads each tile of keys once.

One warpgroup loads (`load`). One holds 64 rows of queries (`queries`), and turns each tile into weights (`scores`).
Two hold half of the result each, and multiply the weights by the same tile (`values`). As most of the queries are in
registers, most of shared memory is one ring of tiles. A piece's queries pass through that ring too.
"""

from functools import partial
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, Uint8, cute
from cutlass.experimental.cuda.tensor_map import TensorMap
from cutlass.experimental.primitives import prefetch_tensormap
from cutlass.memory import SmemAllocator

from fi_attention.gqa.kernels.cute_rows import product_dtype
from fi_attention.gqa.kernels.hopper.direct import Direct
from fi_attention.gqa.kernels.hopper.feed import Feed
from fi_attention.gqa.kernels.hopper.mailbox import SLOTS, make_mailbox
from fi_attention.gqa.kernels.work import Keys, Rule, Scoring
from fi_attention.mla.kernels.load import TileLoad, box_rows
from fi_attention.mla.kernels.scores import Scores
from fi_attention.mla.kernels.values import Values
from fi_core.kernels.cute_parts import BOX_COLUMNS, allocate_tiles, in_units, make_ring, row_map

# All that the SM has. The operands of a wgmma cannot use 26 of a thread's.
LOAD_REGISTERS, SCORE_REGISTERS, VALUE_REGISTERS = 40, 152, 160
HELD_COLUMNS = 384  # of the queries, in the registers that the scores leave
DRAFT_TOKENS = 8  # with no more queries in a request, its keys are read at one time only


class Shared(NamedTuple):
    tiles: Any  # (key, column, stage): the latent part, then the rope part
    weights: Any  # (row, key, stage)
    q_rest: Any  # the columns that are not held
    decays: Any  # (row, stage): by which the sums shrink before that tile
    factors: Any  # (row, slot of the mailbox): which finish that piece's sums
    filled: Any  # (byte, stage): a bit for each key that is not padding
    mail: Any
    ring: Any
    weighed: Any  # full when the scores are done with a step of the ring

    def tile(self, step):
        return self.tiles.iterator + self.tiles.layout((0, 0, self.ring.stage(step)))


class LatentAttention:
    rows = 64

    def __init__(self, group, alignment, keys, stages, requests_per_lane):
        self.group, self.alignment, self.keys, self.stages = group, alignment, keys, stages
        self.requests_per_lane, self.query_steps = requests_per_lane, self.rows // keys
        self.least_tiles = 2  # of a part of a split

    @cute.jit
    def __call__(
        self, blocks: Int32, grid_y: Int32, grid_z: Int32, q, q_rope, k, k_rope, kv_indptr, page_ids, last_page_len,
        kv_lens, sinks, device_scale, device_out_scale, out, lse, partials, errors: Int64, scale: Float32,
        out_scale: Float32, rope_scale, block: Int32, requests: Int32, q_indptr, plan, section: Int32, stream,
    ):  # fmt: skip
        keys = Keys(k, kv_indptr, page_ids, last_page_len, kv_lens, errors)
        rule = Rule(block, Int32(-1), None, None, None, None)
        scoring = Scoring(scale, out_scale, None, sinks, device_scale, device_out_scale)
        maps = [row_map(x, in_units(x)[-1], box_rows(self, k)) for x in (k, k if k_rope is None else k_rope)]
        self.kernel(
            *maps, q, q_rope, q_indptr, keys, k_rope, rule, scoring, rope_scale, out, lse, plan, partials, requests,
            section,
        ).launch(grid=(blocks, 1, 1), block=(512, 1, 1), min_blocks_per_mp=1, stream=stream, use_pdl=True)  # fmt: skip

    def allocate(self, dtype, width):
        allocator = SmemAllocator()
        swizzled = partial(allocate_tiles, allocator, dtype)

        def notes(dtype, *shape):
            return allocator.allocate_tensor(dtype, cute.make_layout(shape), 4)

        return Shared(
            tiles=swizzled(self.keys, width, self.stages),
            weights=swizzled(self.rows, self.keys, self.stages),
            q_rest=swizzled(self.rows, max(width - HELD_COLUMNS, BOX_COLUMNS)),
            decays=notes(Float32, self.rows, self.stages),
            factors=notes(Float32, self.rows, SLOTS),
            filled=notes(Uint8, self.keys // 8, self.stages),
            mail=make_mailbox(allocator),
            ring=make_ring(allocator, self.stages),
            weighed=make_ring(allocator, self.stages),
        )

    @cute.kernel
    def kernel(
        self, k_map: cutlass.GridConstant[TensorMap], rope_map: cutlass.GridConstant[TensorMap], q, q_rope, q_indptr,
        keys, k_rope, rule, scoring, rope_scale, out, lse, plan, partials, requests: Int32, section: Int32,
    ):  # fmt: skip
        """A `section` of 0 says that no planner has run."""
        heads, is_direct = q.shape[1] // self.group, section == 0
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        shared = self.allocate(product_dtype(keys.k), sum(part.shape[2] for part in (q, q_rope) if part is not None))
        if cute.arch.thread_idx()[0] == 0:
            shared.mail.ring.initialise(1, 1)
            shared.ring.initialise(4, 8)
            shared.weighed.initialise(4, 1)
            cute.arch.mbarrier_init_fence()
            prefetch_tensormap(k_map.get_ptr())
            prefetch_tensormap(rope_map.get_ptr())
        cute.arch.sync_threads()
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        head = Int32(0)
        if is_direct & (warp == 0):
            direct = Direct(self, q, q_indptr, keys, rule, requests)
            head = direct.write_piece(shared.mail.slot(0), plan, heads, partials.shape[0])

        is_decode = q.shape[0] <= DRAFT_TOKENS * requests
        inputs = (q, q_rope), keys, k_rope, (k_map, rope_map), is_decode
        if warp < 4:
            cute.arch.setmaxregister_decrease(LOAD_REGISTERS)
            load = TileLoad(self, shared, warp, *inputs)
            if warp == 0:
                Feed(shared.mail, load).lead(plan, heads, section, is_direct, head)
            else:
                Feed(shared.mail, load).follow()
            cute.arch.inline_ptx("cp.async.wait_all;")
        elif warp < 8:
            cute.arch.setmaxregister_increase(SCORE_REGISTERS)
            TileLoad(self, shared, warp - 4, *inputs).copy_first_queries()
            Scores(self, shared, warp - 4, q, keys, rule, scoring, rope_scale, lse, partials).run()
        else:
            cute.arch.setmaxregister_increase(VALUE_REGISTERS)
            Values(self, shared, warp - 8, out, partials).run()

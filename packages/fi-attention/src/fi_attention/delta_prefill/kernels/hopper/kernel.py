"""Hopper's kernel for heads of size 128. A block takes one head of a segment, and reads each token once.

One thread moves the tiles. One warpgroup solves each chunk (`solve`, `invert`), and two hold the state (`advance`).
Without an `output` it summarizes: then two blocks take each head, for what is written and for the transition.
"""

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, const_expr, cute
from cutlass.experimental.cuda.tensor_map import TensorMap
from cutlass.experimental.primitives import prefetch_tensormap

from fi_attention.delta_prefill.kernels.hopper.advance import State
from fi_attention.delta_prefill.kernels.hopper.shared import CHUNK, GATE_BYTES, SIZE, STAGES, allocate, start_of
from fi_attention.delta_prefill.kernels.hopper.solve import Solver
from fi_attention.delta_prefill.kernels.records import Segment
from fi_core.kernels.cute_parts import (
    BOX_COLUMNS,
    ceil_div,
    in_units,
    load_box,
    load_run,
    pick,
    row_coordinates,
    row_map,
    store_box,
)

MOVER_REGISTERS, SOLVER_REGISTERS, STATE_REGISTERS = 24, 104, 192
TILE_BYTES = 2 * CHUNK * SIZE


class Mover:
    def __init__(self, shared, segment, head, gates, **tensors):
        """Each of `tensors` comes with its descriptor."""
        self.shared, self.segment, self.head, self.gates, self.tensors = shared, segment, head, gates, tensors

    def span(self, step):
        return self.segment.first + CHUNK * step, cutlass.min(self.segment.count - CHUNK * step, CHUNK)

    def boxes(self, name, tiles, step):
        (tensor, descriptor), (first, count) = self.tensors[name], self.span(step)
        token_stride, head_stride = in_units(tensor)
        head = Int64(Uint32(self.head) // (self.gates.shape[0] // tensor.shape[1]))
        place = row_coordinates(Int64(first) * token_stride + head * head_stride, token_stride, count, CHUNK)
        tile = start_of(tiles, self.shared.ring.stage(step))
        return [(descriptor, (column, *place), tile + column * CHUNK) for column in range(0, SIZE, BOX_COLUMNS)]

    def load(self, name, step):
        for box in self.boxes(name, getattr(self.shared, name), step):
            load_box(*box, self.shared.ring.full(step))

    def load_all_but_values(self, step, has_values):
        names, (first, count) = ["k", "q"][: 1 + (self.shared.q is not None)], self.span(step)
        ring, size = self.shared.ring, GATE_BYTES * count
        tiles = len(names) + pick(has_values, 1, 0)
        cute.arch.mbarrier_arrive_and_expect_tx(ring.full(step), size + tiles * TILE_BYTES)
        source = self.gates[self.head, first, None].iterator.toint()
        load_run(source, size, start_of(self.shared.gates, ring.stage(step)), ring.full(step))
        for name in names:
            self.load(name, step)

    def store(self, step):
        for box in self.boxes("output", self.shared.v, step):
            store_box(*box)
        cute.arch.cp_async_bulk_commit_group()

    @cute.jit
    def run(self, steps, has_values):
        for step in cutlass.range(steps + STAGES, unroll=1):
            self.shared.ring.wait_empty(step)
            if step < steps:
                self.load_all_but_values(step, has_values)
            if const_expr(self.shared.q is not None):
                if step >= STAGES:
                    self.store(step - STAGES)
                    cute.arch.cp_async_bulk_wait_group(0, read=True)
            if (step < steps) & has_values:
                self.load("v", step)


class DeltaPrefill:
    def __init__(self, normalize):
        self.normalize = normalize

    @cute.jit
    def __call__(
        self, blocks: Int32, grid_y: Int32, grid_z: Int32, q, k, v, gates, chunks, segments, summaries, initial_state,
        output, final_state, checkpoints, scale: Float32, stream,
    ):  # fmt: skip
        tokens = [k if x is None else x for x in (q, k, v, output)]
        maps = [row_map(x, in_units(x)[0], CHUNK) for x in tokens]
        self.kernel(
            *maps, q, k, v, gates, chunks, segments, summaries, initial_state, output, final_state, checkpoints, scale
        ).launch(grid=(blocks, 1, 1), block=(512, 1, 1), min_blocks_per_mp=1, stream=stream, use_pdl=True)

    @cute.kernel
    def kernel(
        self, q_map: cutlass.GridConstant[TensorMap], k_map: cutlass.GridConstant[TensorMap],
        v_map: cutlass.GridConstant[TensorMap], output_map: cutlass.GridConstant[TensorMap], q, k, v, gates, chunks,
        segments, summaries, initial_state, output, final_state, checkpoints, scale: Float32,
    ):  # fmt: skip
        warp, shared = cute.arch.make_warp_uniform(cute.arch.warp_idx()), allocate(k.element_type, output is not None)
        if cute.arch.thread_idx()[0] == 0:
            initialise(shared, (q_map, k_map, v_map, output_map))
        cute.arch.sync_threads()
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        index, head, part = place_of_block(gates.shape[0], 1 + (output is None))
        segment = Segment(*(segments[index, word] for word in range(len(Segment._fields))))
        steps = cute.arch.make_warp_uniform(ceil_div(segment.count, CHUNK))
        if const_expr(output is None):
            steps *= segment.has_next

        if warp < 4:
            cute.arch.setmaxregister_decrease(MOVER_REGISTERS)
            if warp == 0:
                with cute.arch.elect_one():
                    tensors = dict(q=(q, q_map), k=(k, k_map), v=(v, v_map), output=(output, output_map))
                    Mover(shared, segment, head, gates, **tensors).run(steps, part == 0)
        elif warp < 8:
            cute.arch.setmaxregister_decrease(SOLVER_REGISTERS)
            Solver(shared, warp - 4, scale, self.normalize).run(segment.count, steps)
        else:
            cute.arch.setmaxregister_increase(STATE_REGISTERS)
            if const_expr(output is not None):
                states = summaries, initial_state, final_state, checkpoints
                State(shared, warp - 8).scan(steps, segment, index, head, chunks, *states)
            elif steps > 0:
                summary = cute.local_tile(summaries[index, head, None, None], (SIZE, SIZE), (part, 0))
                State(shared, warp - 8).summarize(steps, part == 1, summary)


def initialise(shared, descriptors):
    for descriptor in descriptors:
        prefetch_tensormap(descriptor.get_ptr())
    shared.ring.initialise(1, 8)
    shared.solved.initialise(4, 1)
    cute.arch.mbarrier_init_fence()


def place_of_block(heads, parts):
    """Its segment, head and part. Blocks that read the same keys are neighbours."""
    block = Uint32(cute.arch.block_idx()[0])
    return Int32(block // (parts * heads)), Int32(block // parts % heads), Int32(block % parts)

"""Parts of every CuTe DSL kernel: barrier rings, the copy engine, wgmma and the error record."""

from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import warpgroup
from cutlass.experimental.cuda import tensor_map as tma
from cutlass.experimental.primitives import cp_async_bulk_tensor_shared_cta_global

from fi_core.jit.spec import argument_code

BOX_COLUMNS = 64  # of 16-bit values: the 128 bytes that one swizzle spans
_UNIT_BITS = 30


class Ring(NamedTuple):
    """Buffers that a producer fills and consumers empty in turn. Both count their steps from 0, across all work."""

    barriers: cute.Tensor  # (stages, 2): full and empty

    def _barrier(self, step, kind):
        return self.barriers.iterator + self.barriers.layout((self.stage(step), kind))

    def _phase(self, step):
        return Int32(cutlass.Uint32(step) // self.barriers.shape[0]) & 1

    def stage(self, step):
        return Int32(cutlass.Uint32(step) % self.barriers.shape[0])

    def full(self, step):
        return self._barrier(step, 0)

    def initialise(self, consumers):
        for stage in range(self.barriers.shape[0]):
            cute.arch.mbarrier_init(self._barrier(stage, 0), 1)
            cute.arch.mbarrier_init(self._barrier(stage, 1), consumers)

    def wait_empty(self, step):
        cute.arch.mbarrier_wait(self._barrier(step, 1), self._phase(step) ^ 1)

    def wait_full(self, step):
        cute.arch.mbarrier_wait(self.full(step), self._phase(step))

    def release(self, step, predicate):
        """Each consumer calls this from one thread. A predicate needs no branch, which would stall a running wgmma."""
        address = Int32(self._barrier(step, 1).toint())
        cute.arch.inline_ptx("mbarrier.arrive.shared.b64 _, [{$r0}];", read_only_args=[address], predicate=predicate)


def make_ring(allocator, stages):
    return Ring(allocator.allocate_tensor(Int64, cute.make_layout((stages, 2)), 8))


def tensor_map(tensor, sizes, strides, box):
    """A copy engine descriptor, innermost axis first. `strides` skip that axis and count 16 bytes."""
    options = {"swizzle": tma.TensorMapSwizzle.s128b, "l2_promotion": tma.TensorMapL2Promotion.l2_128b}
    return tma.create_tensor_map_tiled(tensor.iterator.toint(), tensor.element_type, sizes, strides, box, **options)


def in_units(tensor):
    """The strides of all axes but the last, in the copy engine's unit of 16 bytes."""
    return [Int64(stride) // (128 // tensor.element_type.width) for stride in tensor.stride[:-1]]


def row_map(tensor, row_stride, box_rows):
    """A descriptor for loading up to `box_rows` rows from anywhere in `tensor`, with zeros in place of the rest.

    The engine zero-fills only past the end of an axis. So the row axis is one box long, and a short load starts part
    of the way along it. Two more axes add any 64-bit offset, which also takes that head start back.
    """
    sizes = [tensor.shape[-1], box_rows, 1 << _UNIT_BITS, 1 << _UNIT_BITS]
    return tensor_map(tensor, sizes, [row_stride, 1, 1 << _UNIT_BITS], [BOX_COLUMNS, box_rows, 1, 1])


def row_coordinates(offset, row_stride, rows, box_rows):
    """Where a `row_map` has `rows` rows that start `offset` units into its tensor."""
    skipped = box_rows - rows
    offset -= Int64(skipped) * row_stride
    mask = (1 << _UNIT_BITS) - 1
    return skipped, Int32(offset) & mask, Int32(offset >> _UNIT_BITS) & mask


def load_box(descriptor, coordinates, destination, barrier):
    cp_async_bulk_tensor_shared_cta_global(
        destination.to_llvm_ptr(), descriptor.get_ptr(), list(coordinates), barrier.to_llvm_ptr()
    )


def start_product(mma, accumulator, a, b, accumulate):
    """Issue `accumulator (+)= a @ b.T` as one wgmma group, and return at once."""
    atom = cute.make_mma_atom(mma.op)
    atom.set(warpgroup.Field.ACCUMULATE, accumulate)
    warpgroup.fence()
    for step in range(cute.size(a, mode=[2])):
        cute.gemm(atom, accumulator, a[None, None, step], b[None, None, step], accumulator)
        atom.set(warpgroup.Field.ACCUMULATE, True)
    warpgroup.commit_group()


def report(errors, argument):
    """Record the operator's argument of that name at `errors`, a `Gpu.error_record`."""
    operands = [errors, Int32(argument_code(argument))]
    cute.arch.inline_ptx("st.global.b32 [{$r0}], {$r1};", read_only_args=operands)

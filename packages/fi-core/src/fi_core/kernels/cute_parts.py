"""Parts of every CuTe DSL kernel: barrier rings, the copy engine, matrix products and the error record."""

from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import warpgroup
from cutlass.experimental.cuda import tensor_map as tma
from cutlass.experimental.primitives import (
    cp_async_bulk_tensor_global_shared_cta,
    cp_async_bulk_tensor_shared_cluster_global,
    cp_async_bulk_tensor_shared_cta_global,
)

from fi_core.jit.spec import argument_code

ROW_BYTES = 128  # what one swizzle spans
BOX_COLUMNS = ROW_BYTES // 2  # of 16-bit values
_UNIT_BITS = 30
PTX_TYPES = {
    cutlass.Float16: "f16",
    cutlass.BFloat16: "bf16",
    cutlass.Float8E4M3FN: "e4m3",
    cutlass.Float8E5M2: "e5m2",
}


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

    def initialise(self, producers, consumers):
        for stage in range(self.barriers.shape[0]):
            cute.arch.mbarrier_init(self._barrier(stage, 0), producers)
            cute.arch.mbarrier_init(self._barrier(stage, 1), consumers)

    def wait_empty(self, step):
        cute.arch.mbarrier_wait(self._barrier(step, 1), self._phase(step) ^ 1)

    def wait_full(self, step):
        cute.arch.mbarrier_wait(self.full(step), self._phase(step))

    def release(self, step, predicate):
        """Each consumer calls this from one thread."""
        arrive(self._barrier(step, 1), predicate)

    def release_to(self, step, block, predicate):
        """The same, to the producer in any block of the cluster."""
        address = address_in_block(self._barrier(step, 1).toint(), block)
        instruction = "mbarrier.arrive.shared::cluster.b64 _, [{$r0}];"
        cute.arch.inline_ptx(instruction, read_only_args=[address], predicate=predicate)


def arrive(barrier, predicate):
    """A predicate needs no branch, which would stall a running wgmma."""
    address = Int32(barrier.toint())
    cute.arch.inline_ptx("mbarrier.arrive.shared.b64 _, [{$r0}];", read_only_args=[address], predicate=predicate)


def address_in_block(address, block):
    """Where another block of the cluster has what this one has at a shared address."""
    return compute("mapa.shared::cluster.u32", address, block)


def meet_cluster():
    """Wait for all threads of the cluster that have not exited. It orders no memory."""
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()


def make_ring(allocator, stages):
    return Ring(allocator.allocate_tensor(Int64, cute.make_layout((stages, 2)), 8))


def allocate_tiles(allocator, dtype, *shape):
    """Shared memory of `(rows, columns, ...)`, swizzled as the copy engine and wgmma expect."""
    kind = getattr(warpgroup.SmemLayoutAtomKind, f"K_SW{min(shape[1] * dtype.width // 8, ROW_BYTES)}")
    layout = cute.tile_to_shape(warpgroup.make_smem_layout_atom(kind, dtype), shape, tuple(range(len(shape))))
    return allocator.allocate_tensor(dtype, layout.outer, 1024, layout.inner)


def chunk_of(tile, row, chunk):
    """The shared address of a row's `chunk`-th 16 bytes in the tile's first block, as the copy engine swizzles them."""
    return Int32(tile.toint()) + ROW_BYTES * row + 16 * (chunk ^ row & 7)


def tensor_map(tensor, sizes, strides, box):
    """A copy engine descriptor, innermost axis first. `strides` skip that axis and count 16 bytes."""
    swizzle = getattr(tma.TensorMapSwizzle, f"s{box[0] * tensor.element_type.width // 8}b")
    options = {"swizzle": swizzle, "l2_promotion": tma.TensorMapL2Promotion.l2_128b}
    return tma.create_tensor_map_tiled(tensor.iterator.toint(), tensor.element_type, sizes, strides, box, **options)


def in_units(tensor):
    """The strides of all axes but the last, in the copy engine's unit of 16 bytes."""
    return [Int64(stride) // (128 // tensor.element_type.width) for stride in tensor.stride[:-1]]


def row_map(tensor, row_stride, box_rows, row_bytes=ROW_BYTES):
    """A descriptor for loading up to `box_rows` rows from anywhere in `tensor`, with zeros in place of the rest.

    The engine zero-fills only past the end of an axis. So the row axis is one box long, and a short load starts part
    of the way along it. Two more axes add any 64-bit offset, which also takes that head start back.
    """
    sizes = [tensor.shape[-1], box_rows, 1 << _UNIT_BITS, 1 << _UNIT_BITS]
    box = [8 * row_bytes // tensor.element_type.width, box_rows, 1, 1]
    return tensor_map(tensor, sizes, [row_stride, 1, 1 << _UNIT_BITS], box)


def row_coordinates(offset, row_stride, rows, box_rows):
    """Where a `row_map` has `rows` rows that start `offset` units into its tensor."""
    skipped = box_rows - rows
    offset -= Int64(skipped) * row_stride
    mask = (1 << _UNIT_BITS) - 1
    return skipped, Int32(offset) & mask, Int32(offset >> _UNIT_BITS) & mask


def load_box(descriptor, coordinates, destination, barrier, policy=None, blocks=1):
    """With several `blocks`, the box lands in each of the cluster's first so many, and counts at each one's barrier."""
    operands = destination.to_llvm_ptr(), descriptor.get_ptr(), list(coordinates), barrier.to_llvm_ptr()
    if blocks == 1:
        cp_async_bulk_tensor_shared_cta_global(*operands, l2_cache_hint=policy)
    else:
        cp_async_bulk_tensor_shared_cluster_global(*operands, [], multicast_mask=cutlass.Int16((1 << blocks) - 1))


def load_run(source, size, destination, barrier):
    """Have the copy engine bring `size` adjacent bytes from a global address, and count them at `barrier`."""
    instruction = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [{$r0}], [{$r1}], {$r2}, [{$r3}];"
    operands = [Int32(destination.toint()), source, Int32(size), Int32(barrier.toint())]
    cute.arch.inline_ptx(instruction, read_only_args=operands)


def store_box(descriptor, coordinates, source):
    cp_async_bulk_tensor_global_shared_cta(descriptor.get_ptr(), source.to_llvm_ptr(), list(coordinates))


def copy_or_zero(target, source, present):
    """Start copying 16 bytes to a shared address. Where the Int32 `present` is 0, write zeros and read nothing."""
    instruction = "cp.async.cg.shared.global.L2::128B [{$r0}], [{$r1}], 16, {$r2};"
    cute.arch.inline_ptx(instruction, read_only_args=[target, source, 16 * present])


def copy_word(target, source, size):
    """Start copying `size` bytes, from 0 to 4, to a word of shared memory, with zeros for the rest."""
    cute.arch.inline_ptx("cp.async.ca.shared.global [{$r0}], [{$r1}], 4, {$r2};", read_only_args=[target, source, size])


def hold_for_copies(barrier):
    """Keep the barrier's phase open until every lane's copies have landed."""
    cute.arch.inline_ptx("cp.async.mbarrier.arrive.shared.b64 [{$r0}];", read_only_args=[Int32(barrier.toint())])
    cute.arch.sync_warp()


def arrive_after_copies(barrier):
    """One arrival for the warp, which counts only once every lane's `copy_or_zero` has landed."""
    hold_for_copies(barrier)
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive(barrier)


def start_product(mma, accumulator, a, b, accumulate):
    """Issue `accumulator (+)= a @ b.T` as one wgmma group, and return at once."""
    atom = cute.make_mma_atom(mma.op)
    atom.set(warpgroup.Field.ACCUMULATE, accumulate)
    warpgroup.fence()
    for step in range(cute.size(a, mode=[2])):
        cute.gemm(atom, accumulator, a[None, None, step], b[None, None, step], accumulator)
        atom.set(warpgroup.Field.ACCUMULATE, True)
    warpgroup.commit_group()


def by_row(accumulator):
    """A thread's part of a wgmma accumulator as (row, column). It has two rows, 8 apart, and 2 of every 8 columns."""
    columns = cute.size(accumulator) // 2
    return cute.make_tensor(accumulator.iterator, cute.make_layout((2, (2, columns // 2)), stride=(2, (1, 4))))


def computed_here(value):
    """Keeps what depends on an Int32 from being hoisted out of a loop, where it would hold registers."""
    return compute("mov.b32", value)


def pick(condition, if_true, if_false):
    """An Int32, with no branch."""
    return Int32(cutlass.select_(condition, Int32(if_true), Int32(if_false)))


def ceil_div(a, b):
    """For numbers that are not negative, which is quicker."""
    return Int32(cutlass.Uint32(a + b - 1) // cutlass.Uint32(b))


def divide(a, b):
    """The quotient and remainder of `a` from 0 to 2^21, in a third of the time of an integer division."""
    quotient = Int32((Float32(a) + 0.5) * cute.arch.rcp_approx(Float32(b)))
    return quotient, a - quotient * b


def running_sum(value):
    """Over the lanes up to this one."""
    for distance in (1, 2, 4, 8, 16):
        value += pick(cute.arch.lane_idx() >= distance, cute.arch.shuffle_sync_up(value, distance, mask_and_clamp=0), 0)
    return value


def count_lanes(condition):
    return Int32(cute.arch.popc(cute.arch.vote_ballot_sync(condition)))


def compute(instruction, *operands):
    """One PTX instruction that makes an Int32 from Int32s."""
    text = f"{instruction} {{$w0}}, {_registers('r', 0, len(operands))[1:-1]};"
    return cute.arch.inline_ptx(text, write_only_types=[Int32], read_only_args=[Int32(x) for x in operands])


def multiply_add(dtype, a, b, sums):
    """One warp's 16 x 8 x 16 `mma.sync` on packed words. Returns the new sums."""
    kind = PTX_TYPES[dtype]
    operands = f"{_registers('w', 0, 4)}, {_registers('r', 0, 4)}, {_registers('r', 4, 6)}, {_registers('r', 6, 10)}"
    instruction = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};"
    return cute.arch.inline_ptx(instruction, write_only_types=[Float32] * 4, read_only_args=[*a, *b, *sums])


def pack_pair(dtype, low, high):
    instruction = f"cvt.rn.{PTX_TYPES[dtype]}x2.f32 {{$w0}}, {{$r1}}, {{$r0}};"
    return cute.arch.inline_ptx(instruction, write_only_types=[Int32], read_only_args=[low, high])


def unpack(dtype, word):
    """The values in a word, as Float32."""
    if dtype is cutlass.Float16:
        text = "{ .reg .b16 a, b; mov.b32 {a, b}, {$r0}; cvt.f32.f16 {$w0}, a; cvt.f32.f16 {$w1}, b; }"
        return cute.arch.inline_ptx(text, write_only_types=[Float32] * 2, read_only_args=[word], has_side_effects=False)
    return [half.bitcast(Float32) for half in ((word,) if dtype is Float32 else (word << 16, word & -65536))]


def widen_fp8(dtype, words):
    """Words of four FP8 values as twice as many words of fp16."""
    convert = f"cvt.rn.f16x2.{PTX_TYPES[dtype]}x2"
    text = f"{{ .reg .b16 a, b; mov.b32 {{a, b}}, {{$r0}}; {convert} {{$w0}}, a; {convert} {{$w1}}, b; }}"
    return [
        half for x in words for half in cute.arch.inline_ptx(text, write_only_types=[Int32] * 2, read_only_args=[x])
    ]


def copy_converted(source, destination):
    """Registers to memory, rounded to nearest. FP8 saturates."""
    converted = cute.make_rmem_tensor(source.shape, destination.element_type)
    converted.store(source.load().to(destination.element_type))
    cute.autovec_copy(converted, destination)


def read_once_policy(condition=None):
    """Lines that are loaded with it leave L2 first, so that a stream does not push out tables, code and scratch."""

    def policy(name):
        return cute.arch.inline_ptx(f"createpolicy.fractional.L2::evict_{name}.b64 {{$w0}};", write_only_types=[Int64])

    return (
        policy("first") if condition is None else Int64(cutlass.select_(condition, policy("first"), policy("normal")))
    )


def load_words(address, policy=None, count=4):
    """Load two or four words of global memory."""
    hints, extra = ("", []) if policy is None else (".L1::no_allocate.L2::cache_hint.L2::128B", [policy])
    instruction = f"ld.global{hints}.v{count}.b32 {_registers('w', 0, count)}, [{{$r0}}]{', {$r1}' * len(extra)};"
    return cute.arch.inline_ptx(instruction, write_only_types=[Int32] * count, read_only_args=[address, *extra])


def load_or_zero(address, present, count=4):
    """Load words of global memory. Where the Int32 `present` is 0, give zeros and read nothing."""
    zeros = "".join(f"mov.b32 {{$w{index}}}, 0; " for index in range(count))
    load = f"ld.global.L2::128B{'.v4' if count == 4 else ''}.b32 {_registers('w', 0, count)}, [{{$r0}}]"
    text = f"{{ .reg .pred p; setp.ne.b32 p, {{$r1}}, 0; {zeros}@p {load}; }}"
    return cute.arch.inline_ptx(text, write_only_types=[Int32] * count, read_only_args=[address, present])


def prefetch_row(address, size, predicate):
    """Start bringing `size` bytes into L2."""
    for offset in range(0, size, 128):
        cute.arch.inline_ptx("prefetch.global.L2 [{$r0}];", read_only_args=[address + offset], predicate=predicate)


def _access(size):
    """The type of an access to `size` bytes, and how many registers it takes."""
    return (f"u{8 * size}", 1) if size <= 4 else (f"v{size // 4}.u32", size // 4)


def load_bytes(space, address, size):
    kind, count = _access(size)
    instruction = f"ld.{space}.{kind} {_registers('w', 0, count)}, [{{$r0}}];"
    words = cute.arch.inline_ptx(instruction, write_only_types=[Int32] * count, read_only_args=[address])
    return list(words) if count > 1 else [words]


def store_bytes(space, address, size, words, predicate=None):
    kind, count = _access(size)
    instruction = f"st.{space}.{kind} [{{$r0}}], {_registers('r', 1, 1 + count)};"
    cute.arch.inline_ptx(instruction, read_only_args=[address, *map(Int32, words)], predicate=predicate)


def load_shared(address):
    return load_bytes("shared", address, 16)


def store_shared(address, words):
    store_bytes("shared", address, 16, words)


def send_words(address, words, barrier):
    """Store 16 bytes at an `address_in_block`, and count them at a barrier of that block."""
    instruction = (
        f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [{{$r0}}], {_registers('r', 2, 6)}"
    )
    cute.arch.inline_ptx(instruction + ", [{$r1}];", read_only_args=[address, barrier, *words])


def load_matrices(address, transposed=False):
    """Four blocks of 8 rows of 16 bytes, a word of each for every lane. Lane `8 * block + row` gives that address."""
    instruction = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {_registers('w', 0, 4)}, [{{$r0}}];"
    return cute.arch.inline_ptx(instruction, write_only_types=[Int32] * 4, read_only_args=[address])


def store_matrices(address, words, transposed=False):
    """Store 8 x 8 blocks of an accumulator's packed pairs. Lane `8 * block + row` gives that row's address."""
    shape = f"m8n8.x{len(words)}{'.trans' * transposed}"
    instruction = f"stmatrix.sync.aligned.{shape}.shared.b16 [{{$r0}}], {_registers('r', 1, 1 + len(words))};"
    cute.arch.inline_ptx(instruction, read_only_args=[address, *words])


def transpose_block(word):
    """Each lane has a word of an 8 x 8 block of 16-bit values, as in an accumulator."""
    return compute("movmatrix.sync.aligned.m8n8.trans.b16", word)


def store_words(address, words, predicate, bits=32):
    """Store one, two or four registers in global memory, or the low `bits` of one."""
    vector = f".v{len(words)}" if len(words) > 1 else ""
    instruction = f"st.global{vector}.b{bits} [{{$r0}}], {_registers('r', 1, 1 + len(words))};"
    cute.arch.inline_ptx(instruction, read_only_args=[address, *words], predicate=predicate)


def report(errors, argument, is_bad):
    """Where `is_bad`, record the operator's argument of that name at `errors`, a `Gpu.error_record`."""
    operands = [errors, Int32(argument_code(argument))]
    cute.arch.inline_ptx("st.global.b32 [{$r0}], {$r1};", read_only_args=operands, predicate=is_bad)


def _registers(role, first, end):
    return "{" + ", ".join(f"{{${role}{index}}}" for index in range(first, end)) + "}"

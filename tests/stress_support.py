"""Runs any example between guard bands, or over and over against its own first result."""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import fi_core
from fi_core.examples import Inputs, compare
from fi_core.gpu import gpu_finder, redirect
from fi_gemm import Quantized

BAND_BYTES = 2**17
_ALIGNMENT = 512  # of the GPU's allocator; a moved tensor keeps its place within it, and so its kernel
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class SeededInputs(Inputs):
    """`half` takes the place of bf16, which Triton's interpreter rounds wrongly."""

    def __init__(self, device, seed, half=torch.bfloat16):
        super().__init__(device)
        self._generator.manual_seed(seed)
        self._half = half

    def normal(self, *shape, dtype=torch.bfloat16):
        return super().normal(*shape, dtype=self._half if dtype is torch.bfloat16 else dtype)


def bits(tensor):
    return tensor.detach().view(_INTEGERS[tensor.itemsize])


def tensors_in(*values):
    leaves = tree_leaves([vars(leaf) if isinstance(leaf, Quantized) else leaf for leaf in tree_leaves(values)])
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def bits_in(*values):
    return [bits(tensor) for tensor in tensors_in(*values)]


def _span(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def _overlapping_groups(tensors):
    groups, end = [], 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].data_ptr()):
        start, stop = _span(tensor)
        if start >= end:
            groups.append({})
        groups[-1][name], end = tensor, max(end, stop)
    return groups


def _once_each(tensor):
    """The bits of a tensor that may be expanded, in a form that can be written."""
    return bits(tensor)[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _poison(dtype, is_written):
    """Bits that are NaN as a float, or far too large as an index.

    Outputs get other bits than inputs, or a copy from one band to another would not show. As e4m3, theirs are -416.
    """
    is_index = not dtype.is_floating_point and dtype.itemsize > 1
    return (2 ** (8 * dtype.itemsize - 1) if is_index else 0) - (3 if is_written else 1)


class GuardedBuffer:
    """Holds tensors that overlap each other, with poison before them, after them and in the gaps between their rows."""

    def __init__(self, tensors, written, unread):
        starts, ends = zip(*map(_span, tensors.values()), strict=True)
        origin, first = min(starts) // _ALIGNMENT * _ALIGNMENT - BAND_BYTES, next(iter(tensors.values()))
        size = (max(ends) - origin + BAND_BYTES) // 8 * 8
        self.memory = torch.empty(size, dtype=torch.uint8, device=first.device)
        self.written = tensors.keys() & written
        self.memory.view(_INTEGERS[first.itemsize]).fill_(_poison(first.dtype, bool(self.written)))
        self.views = {
            name: self.memory.view(x.dtype).as_strided(x.shape, x.stride(), (x.data_ptr() - origin) // x.itemsize)
            for name, x in tensors.items()
        }
        for name in tensors.keys() - unread:
            _once_each(self.views[name]).copy_(_once_each(tensors[name]))
        self.before = self.memory.clone()

    def stray_bytes(self):
        """How many have changed outside the written tensors."""
        changes = self.memory ^ self.before
        for view in (self.views[name] for name in self.written):
            changes.view(_INTEGERS[view.itemsize]).as_strided(view.shape, view.stride(), view.storage_offset()).zero_()
        return int(changes.count_nonzero())


class _GuardedScratch(TorchFunctionMode):
    """Puts what a launcher allocates for itself between bands too, and fills it with poison."""

    def __init__(self, buffers):
        super().__init__()
        self.buffers = buffers

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function not in (torch.Tensor.new_empty, torch.Tensor.new_empty_strided) or not result.numel():
            return result
        self.buffers.append(GuardedBuffer({"scratch": result}, {"scratch"}, {"scratch"}))
        return self.buffers[-1].views["scratch"]


def plain_scratch():
    """Has launchers allocate through torch's dispatcher, whose modes can then fill or replace their scratch."""
    return mock.patch.object(
        fi_core.Gpu, "scratch", lambda gpu, like, *shape, dtype=torch.float32: like.new_empty(shape, dtype=dtype)
    )


def run_guarded(operator, arguments):
    """Run an operator on guarded copies of its arguments, and return the copies that it wrote."""
    tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor) and x.numel()}
    written = set(operator.writes)
    buffers = [GuardedBuffer(group, written, written - set(operator.reads)) for group in _overlapping_groups(tensors)]
    moved = {name: view for buffer in buffers for name, view in buffer.views.items()}
    if next(iter(moved.values())).is_cuda:
        torch.cuda.synchronize()  # a kernel reads prepared weights without waiting for their copy
    with plain_scratch(), _GuardedScratch(buffers):
        operator(*(arguments | moved).values())
    for buffer in buffers:
        stray = buffer.stray_bytes()
        assert not stray, f"{operator.name} changed {stray} bytes in or around {', '.join(buffer.views)}"
    return {name: view for name, view in moved.items() if name in written}


def check_guarded(example, make):
    """Each call must keep to its own memory, give the same bits with and without bands, and match its reference."""
    finder = gpu_finder.get()

    def run_twice(call, proceed):
        with redirect(finder):  # `compare` would hide the interpreter
            guarded = run_guarded(*call)
            proceed()
        for name, result in guarded.items():
            is_same = torch.equal(bits(result), bits(call.arguments[name]))
            assert is_same, f"{call.operator.name}: {name} depends on memory that is not an input"

    with fi_core.observe(run_twice, innermost=True):
        ratio = compare(lambda _: example(make), make.device).error_ratio
    assert ratio <= 1, f"{ratio:.3g} times the allowed error, with or without bands"


class Trial:
    """A call that can be repeated, and counts the elements that differ from its first result without any wait."""

    def __init__(self, call):
        self._call, inputs = call, bits_in(call.args, call.keywords)
        originals = [tensor.clone() for tensor in inputs]
        results = bits_in(call())
        self._updated = [pair for pair in zip(inputs, originals, strict=True) if not torch.equal(*pair)]
        given = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        self.new_results = [i for i, x in enumerate(results) if x.untyped_storage().data_ptr() not in given]
        self._expected = [tensor.clone() for tensor in (*results, *(tensor for tensor, _ in self._updated))]
        assert self._expected, "the call has no effect to compare"
        self.differences = self._expected[0].new_zeros((), dtype=torch.int64)

    def run(self):
        """Returns the results, and the arguments that the call updates."""
        for tensor, original in self._updated:
            tensor.copy_(original)
        return [*bits_in(self._call()), *(tensor for tensor, _ in self._updated)]

    def count(self, outcome):
        for actual, expected in zip(outcome, self._expected, strict=True):
            self.differences += (actual != expected).sum()
        for index in self.new_results:
            outcome[index].fill_(-1)  # the next call gets this memory, and must not find its answer there

    def repeat(self, times=1):
        for _ in range(times):
            self.count(self.run())


@contextlib.contextmanager
def no_gpu_memory_left():
    """Forbid this process more memory, and take what its allocator has spare. Other processes lose nothing."""
    fraction, room, ballast = torch.cuda.get_per_process_memory_fraction(), torch.cuda.memory_reserved(), []
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        for size in 2**28, 2**24, 2**20 + 512, 2**17, 2**13, 2**9:  # up to 2^20 bytes come from a pool of their own
            with contextlib.suppress(torch.OutOfMemoryError):
                while True:
                    ballast.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
                    room -= size
                    assert room >= 0, "the allocator ignores its limit"
        yield
    finally:
        ballast.clear()
        torch.cuda.set_per_process_memory_fraction(fraction)

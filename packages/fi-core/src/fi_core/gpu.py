"""Where launchers send their kernels: a real GPU, or a stand-in that only lists them."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from fi_core import cudart, device_errors
from fi_core.cards import CARDS, Card, card_of
from fi_core.jit import builder, loader
from fi_core.jit.spec import Spec, View
from fi_core.memory import allocate
from fi_core.observers import unobserved

Grid = tuple[int, int, int]
_CUTE_REMEDY = "For Hopper's fastest kernels, `pip install nvidia-cutlass-dsl` or add them to the bundle."


class Gpu:
    """A card and the means to launch on it. Every launcher gets one as its first argument."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self._functions: dict[str, Callable[..., int | None]] = {}

    def launch(self, spec: Spec, grid: Grid, *arguments: Any) -> None:
        """Run a kernel on its tensors' device and current stream. An empty grid runs nothing."""
        function = self._functions.get(spec.json) or self._function(spec)
        # The compiled launcher tests alignment for free, and returns the views that fail it without launching.
        misaligned = function(*grid, *arguments)
        if misaligned:
            self.launch(spec.without_alignment(misaligned), grid, *arguments)

    def has(self, spec: Spec) -> bool:
        """Whether a CuTe DSL kernel can run. If not, the launcher uses its general kernel."""
        return spec.json in self._functions or _loads(spec)

    def try_launch(self, spec: Spec, grid: Grid, *arguments: Any) -> bool:
        """Run a CuTe DSL kernel. Returns False, having done nothing, if it is unavailable or a view is misaligned."""
        function = self._functions.get(spec.json) or (self.has(spec) and self._function(spec))
        if not function:
            return False
        try:
            function(*grid, *arguments)
        except ValueError:
            if misaligned_views(spec, arguments):
                return False
            raise
        return True

    def run_torch(self, function: Callable[..., None], *arguments: Any) -> None:
        """Leave some of the work to torch's own kernels."""
        function(*arguments)

    def scratch(self, like: torch.Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """An empty, contiguous tensor for one call, on the device of `like`."""
        return allocate(like, shape, dtype)

    error_record: Callable[[str], int] = staticmethod(device_errors.address_of)

    def _function(self, spec: Spec) -> Callable[..., int | None]:
        function = self._functions[spec.json] = loader.load(spec)
        return function


@functools.cache
def _loads(spec: Spec) -> bool:
    try:
        loader.load(spec)
    except builder.KernelUnavailableError as error:
        _warn_of_general_kernels(str(error))
        return False
    return True


_warned: list[str] = []


def _warn_of_general_kernels(reason: str) -> None:
    if not _warned:
        _warned.append(reason)
        warnings.warn(f"Using the slower general kernels. {_CUTE_REMEDY}\n{reason}", RuntimeWarning, stacklevel=1)


def is_aligned(tensor: torch.Tensor) -> bool:
    """Whether every row is contiguous and starts on a 16-byte boundary: what an aligned `View` promises."""
    if tensor.numel() == 0:
        return True
    *outer, (width, step) = zip(tensor.shape, tensor.stride(), strict=True)
    starts = [tensor.data_ptr(), *(stride * tensor.itemsize for size, stride in outer if size > 1)]
    return (width == 1 or step == 1) and all(start % 16 == 0 for start in starts)


def misaligned_views(spec: Spec, arguments: tuple[Any, ...]) -> int:
    """What a compiled launcher returns for these arguments: one bit for each view that breaks its promise."""
    pairs = enumerate(zip(spec.arguments.values(), arguments, strict=True))
    return sum(
        1 << i for i, (kind, value) in pairs if isinstance(kind, View) and kind.aligned and not is_aligned(value)
    )


class _Recorder(Gpu):
    def __init__(self, card: Card, specs: list[Spec]) -> None:
        super().__init__(card)
        self._specs = specs

    def _note(self, spec: Spec) -> None:
        if spec not in self._specs:
            self._specs.append(spec)

    def _function(self, spec: Spec) -> Callable[..., int | None]:
        self._note(spec)
        return super()._function(spec)


class _DryRun(_Recorder):
    def launch(self, spec: Spec, grid: Grid, *arguments: Any) -> None:
        self._note(spec)
        if misaligned := misaligned_views(spec, arguments):
            self._note(spec.without_alignment(misaligned))

    def try_launch(self, spec: Spec, grid: Grid, *arguments: Any) -> bool:
        if not self.has(spec):
            return False
        self._note(spec)
        return not misaligned_views(spec, arguments)

    def run_torch(self, function: Callable[..., None], *arguments: Any) -> None:
        pass

    def has(self, spec: Spec) -> bool:
        failure = None if builder.find(spec) else builder.import_failure("cutlass.cute")
        if failure:
            _warn_of_general_kernels(failure)
        return not failure

    @staticmethod
    def error_record(operator: str) -> int:
        return 0  # a real one would start CUDA


@functools.cache
def _real_gpu(index: int) -> Gpu:
    return Gpu(card_of(index))


class _Thread(threading.local):
    """Each thread opens a GPU once."""

    def __init__(self) -> None:
        self.gpu = functools.cache(self._open)

    @staticmethod
    def _open(index: int) -> Gpu:
        cudart.bind_context(index)
        return _real_gpu(index)


_thread = _Thread()


def _own_gpu(tensor: torch.Tensor) -> Gpu | None:
    return _thread.gpu(tensor.get_device()) if tensor.is_cuda else None


# Gives the Gpu that serves a tensor, or None where the reference does.
gpu_finder: ContextVar[Callable[[torch.Tensor], Gpu | None]] = ContextVar("gpu_finder", default=_own_gpu)


@contextlib.contextmanager
def redirect(finder: Callable[[torch.Tensor], Gpu | None]) -> Iterator[None]:
    token = gpu_finder.set(finder)
    try:
        yield
    finally:
        gpu_finder.reset(token)


@contextlib.contextmanager
def dry_run(card: str | Card) -> Iterator[list[Spec]]:
    """List the kernels that the block's calls would launch on `card`. Nothing runs, and outputs stay unwritten.

    Tensors may be on any device, `meta` included. Observers see none of the calls. Pass the list to `build`.
    """
    if isinstance(card, str) and card not in CARDS:
        raise ValueError(f"card is {card!r}, but must be a Card or one of {', '.join(CARDS)}")
    specs: list[Spec] = []
    gpu = _DryRun(CARDS[card] if isinstance(card, str) else card, specs)
    with redirect(lambda _: gpu), unobserved():
        yield specs


@contextlib.contextmanager
def record_specs() -> Iterator[list[Spec]]:
    """List the kernels that the block's calls launch, in order of first use."""
    specs: list[Spec] = []
    recorder = functools.cache(lambda index: _Recorder(_thread.gpu(index).card, specs))
    with redirect(lambda tensor: recorder(tensor.get_device()) if tensor.is_cuda else None):
        yield specs

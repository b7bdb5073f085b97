"""Checks and times a row's contenders."""

import contextlib
import math
import operator
import os
import textwrap
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal
from unittest.mock import patch

import torch

import fi_core
from fi_bench.row import Call, Inputs, Row, Staged
from fi_bench.timers import GraphTimer, HostTimer, Timer, time_in_turns

OURS = "ours"
ROTATED_BYTES = 150_000_000  # three times Hopper's L2
MAX_SETS = 256
EAGER_BATCH, EAGER_BATCH_US = 20, 1000  # the most calls, and the most GPU time, in one sample of eager time
# For FlashInfer alone: our own runtime obeys the first too.
_NO_BUILDS = {"FLASHINFER_DISABLE_JIT": "1", "FLASHINFER_NO_DOWNLOAD": "1"}


@dataclass(frozen=True)
class Untimed:
    """Why a contender has no time."""

    reason: Literal["skipped", "absent", "failed", "wrong"]
    detail: str = ""


@dataclass(frozen=True)
class Measurement:
    row: Row
    times_us: Mapping[str, float]
    untimed: Mapping[str, Untimed]
    kernels: tuple[str, ...]
    peak_bytes: Mapping[str, int]  # of what a plan keeps and a call allocates, its output included
    eager_us: Mapping[str, float] = field(default_factory=dict)  # CPU time, of ours and the fastest peer

    @property
    def ours_us(self) -> float | None:
        return self.times_us.get(OURS)

    @property
    def eager_ratio(self) -> float | None:
        """The fastest peer's pace in a run of eager calls over ours. The slower of CPU and GPU sets a pace."""
        paces = {label: max(us, self.times_us[label]) for label, us in self.eager_us.items()}
        peer = self.fastest_peer
        return paces[peer] / paces[OURS] if peer and OURS in paces else None

    @property
    def peak_memory(self) -> str:
        return ", ".join(f"{label} {size / 2**20:.0f}" for label, size in self.peak_bytes.items())

    @property
    def fastest_peer(self) -> str | None:
        peers = [label for label in self.times_us if label != OURS and not label.startswith("(")]
        return min(peers, key=self.times_us.__getitem__, default=None)


def kernels_of(rows: Iterable[Row], card: fi_core.Card) -> list[fi_core.Spec]:
    """The specs that our side of `rows` launches on `card`, found without memory or a GPU."""
    meta = torch.device("meta")
    with fi_core.dry_run(card) as specs:
        for row in rows:
            with contextlib.suppress(Exception):  # `measure` meets the error again, and reports it with its row
                inputs = row.make_inputs(meta)
                row.ours(meta)(*inputs)
                if row.other_kernels:
                    row.other_kernels(*inputs)
    return specs


def measure(
    row: Row,
    device: torch.device,
    skip: Callable[[str], object] = lambda peer: False,
    build_peers: bool = False,
    eager_too: bool = False,
) -> Measurement:
    """Times each contender whose output is right, leaving out the peers for which `skip` is true."""
    torch.manual_seed(0)
    original = row.make_inputs(device)
    check = row.expect(*original)
    in_graph = device.type == "cuda" and not row.host_time
    sets = [row.make_inputs(device) for _ in range(_sets_to_overflow_l2(row, original) if in_graph else 2)]

    timers: dict[str, Timer] = {}
    calls: dict[str, tuple[Call, list[tuple[Any, ...]]]] = {}
    untimed = {peer: Untimed("skipped") for peer in row.peers if skip(peer)}
    kernels: dict[str, None] = {}
    peak_bytes: dict[str, int] = {}
    for label, setup in {OURS: row.ours, **row.peers}.items():
        if label in untimed:
            continue
        blame: Literal["failed", "wrong"] = "failed"
        try:
            weighed = in_graph and label in row.memory_of
            before = torch.cuda.memory_allocated(device) if weighed else 0
            with patch.dict(os.environ, _NO_BUILDS if label.lstrip("(").startswith("fi") and not build_peers else {}):
                call, arguments = _stage(setup(device), original, sets)
                if weighed:
                    torch.cuda.reset_peak_memory_stats(device)
                with fi_core.record_specs() as specs:
                    call(*arguments[-1])  # not the checked set, whose answer must not be lying in recycled memory
            if weighed:
                peak_bytes[label] = torch.cuda.max_memory_allocated(device) - before
            kernels |= dict.fromkeys(spec.name for spec in specs)
            timer = GraphTimer(call, arguments) if in_graph else HostTimer(call, arguments, device, row.host_batch)
            for tensor, source in zip(sets[0], original, strict=True):
                tensor.copy_(source)  # some operators work in place
            output = timer.first_output()
            blame = "wrong"
            fi_core.check_errors(wait=True)
            (row.expect_of_peer[label](*original) if label in row.expect_of_peer else check)(output)
            timers[label], calls[label] = timer, (call, arguments)
        except Exception as error:
            if label == OURS:
                untimed[label] = Untimed(blame, traceback.format_exc().rstrip())
            else:
                summary = textwrap.shorten(f"{type(error).__name__}: {error}", 160)
                untimed[label] = Untimed("absent" if isinstance(error, ModuleNotFoundError) else blame, summary)
    measured = Measurement(row, time_in_turns(timers), untimed, tuple(kernels), peak_bytes)
    if not eager_too:
        return measured
    eager = {
        label: HostTimer(*calls[label], device, min(EAGER_BATCH, math.ceil(EAGER_BATCH_US / us)))
        for label, us in measured.times_us.items()
        if label in (OURS, measured.fastest_peer)
    }
    return replace(measured, eager_us=time_in_turns(eager))


def bytes_of_a_call(row: Row, device: torch.device) -> int:
    """The most that one of our calls allocates, its output included. Only CUDA keeps that count."""
    if device.type != "cuda":
        return 0
    inputs = row.make_inputs(device)
    call, (arguments,) = _stage(row.ours(device), inputs, [inputs])
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    call(*arguments)
    return torch.cuda.max_memory_allocated(device) - before


def _stage(call: Call, original: Inputs, sets: list[Inputs]) -> tuple[Call, list[tuple[Any, ...]]]:
    """What to time, and its arguments for each set. A staged call may keep copies, so it gets the checked set now."""
    if isinstance(call, Staged):
        return operator.call, [(call.stage(*inputs),) for inputs in (original, *sets[1:])]
    return call, sets


def _sets_to_overflow_l2(row: Row, inputs: Inputs) -> int:
    read = min(sum(tensor.nbytes for tensor in inputs), row.nbytes or math.inf)  # a window reads only a part
    return min(max(2, math.ceil(ROTATED_BYTES / (row.nbytes if row.picks_weights else read))), MAX_SETS)

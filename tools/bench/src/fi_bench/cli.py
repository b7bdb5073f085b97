"""The commands: `run`, `fresh`, `grow` and `report`."""

import math
import re
import secrets
import textwrap
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import click
import torch

import fi_core
from fi_bench.groups import NAMES, drawn_rows, fixed_rows
from fi_bench.growth import FACTOR, GROWING, describe_growth
from fi_bench.machine import Machine, current_gpu, versions
from fi_bench.measure import OURS, Measurement, Untimed, bytes_of_a_call, kernels_of, measure
from fi_bench.report import write_report
from fi_bench.results import Record, Result, by_group, mean_ratio
from fi_bench.row import Row

# About the least that any kernel takes in a graph. Without it, the smallest shapes would always look the worst.
LAUNCH_US = 1.5
LISTED_ROWS = 10


_groups = click.argument("groups", nargs=-1, type=click.Choice(NAMES), metavar="[GROUP]...")
_rows = click.option("-k", "--rows", "patterns", multiple=True, help="Only rows that match this text or regex.")
_skip_peers = click.option("--skip-peers", multiple=True, help="Leave out peers that match; '.' matches all.")
_build_peers = click.option(
    "--build-peers",
    is_flag=True,
    help="Let FlashInfer compile or download the kernels that it lacks, which takes minutes each.",
)
_results = click.option(
    "--results",
    type=click.Path(file_okay=False, path_type=Path),
    default=Path("tools/bench/results"),
    show_default=True,
    help="The folder of recorded results.",
)


@click.group(invoke_without_command=True, epilog=f"Groups: {', '.join(NAMES)}. With no command, `run`.")
@click.pass_context
def main(context: click.Context) -> None:
    """Time our operators beside their peers."""
    if context.invoked_subcommand is None:
        run.main([], standalone_mode=False)


@main.command()
@_groups
@_rows
@_skip_peers
@_build_peers
@_results
def run(
    groups: Sequence[str], patterns: Sequence[str], skip_peers: Sequence[str], build_peers: bool, results: Path
) -> None:
    """Time the fixed rows, and record them."""
    rows = _chosen(fixed_rows(groups or NAMES), patterns)
    machine, order = _machine(), [row.name for row in fixed_rows()]
    record = Record.load(results, machine.card)
    record.full_name = machine.full_name
    finished = []
    for measured in _measure_all(rows, machine, skip_peers, build_peers):
        record.update(measured)
        record.versions |= versions()
        record.save(order)  # after every row, so that an interrupted run keeps what it has
        finished.append(Result.of(measured, machine.card))
    for group, members in by_group(finished).items():
        click.echo(f"{group}: {mean_ratio(members)}")
    _fail_if_ours_did(finished)


@main.command()
@_groups
@_rows
@_skip_peers
@_build_peers
@click.option("--seed", type=int, default=lambda: secrets.randbelow(10**6), help="Repeat an earlier draw.")
@click.option("--count", type=click.IntRange(1), default=2, show_default=True, help="Rows for each operator.")
def fresh(
    groups: Sequence[str], patterns: Sequence[str], skip_peers: Sequence[str], build_peers: bool, seed: int, count: int
) -> None:
    """Time small and large shapes drawn from real models' ranges, in a graph and eager, and list the worst."""
    click.echo(f"seed {seed}")
    rows = _chosen(drawn_rows(groups or NAMES, seed, count), patterns)
    machine, finished = _machine(), []
    try:
        for measured in _measure_all(rows, machine, skip_peers, build_peers, eager_too=True):
            finished.append((Result.of(measured, machine.card), measured.eager_ratio))
    finally:  # an interrupted run still ranks what it has
        click.echo(f"\nColumns: our time over the floor plus a {LAUNCH_US} us launch, over the fastest peer, and eager")
        eager_losses = sorted((x for x in finished if x[1] and x[1] < 1), key=lambda x: x[1] or 1)
        _list_worst("Eager calls slower than the peer's", eager_losses)
        _list_worst("Furthest from the floor", sorted(finished, key=lambda x: -_over_floor(x[0])))
        worst = sorted(finished, key=lambda x: badness(x[0]), reverse=True)
        _list_worst(f"The worst of {len(finished)} rows in a graph (seed {seed})", worst)
    _fail_if_ours_did([result for result, _ in finished])


@main.command()
@_rows
def grow(patterns: Sequence[str]) -> None:
    """Compare our time and memory at a usual size and at ten times that."""
    pairs = [(make(1), make(FACTOR)) for make in GROWING]
    chosen = _chosen([usual for usual, _ in pairs], patterns)
    rows = [replace(row, peers={}, other_kernels=None) for pair in pairs if pair[0] in chosen for row in pair]
    machine = _machine()
    finished = list(_measure_all(rows, machine, skip_peers=(), build_peers=False))
    click.echo(f"\nGrowth at {FACTOR} times the size")
    for usual, large in zip(finished[::2], finished[1::2], strict=True):
        if usual.ours_us and large.ours_us:
            peaks = bytes_of_a_call(usual.row, machine.device), bytes_of_a_call(large.row, machine.device)
            growth = describe_growth(large.row.work / usual.row.work, large.ours_us / usual.ours_us, *peaks)
            click.echo(f"{growth}  {large.row.name}")
    _fail_if_ours_did([Result.of(measured, machine.card) for measured in finished])


@main.command()
@_results
@click.option(
    "--page",
    type=click.Path(dir_okay=False, path_type=Path),
    default=Path("docs/performance.md"),
    show_default=True,
    help="The page to write. Charts go beside it.",
)
def report(results: Path, page: Path) -> None:
    """Write the performance page from the recorded results. Needs no GPU."""
    write_report(results, page)
    click.echo(f"wrote {page}")


def badness(result: Result) -> tuple[float, float]:
    """Failures are worst, then losses to a peer, then distance from the floor."""
    if result.ours_us is None:
        return math.inf, math.inf
    return max(1, 1 / (result.ratio or 1)), _over_floor(result)


def _over_floor(result: Result) -> float:
    return (result.ours_us or math.inf) / (result.floor_us + LAUNCH_US)


def _list_worst(title: str, worst_first: Sequence[tuple[Result, float | None]]) -> None:
    click.echo(f"\n{title}")
    for result, eager_ratio in worst_first[:LISTED_ROWS]:
        over_floor = f"{_over_floor(result):5.2f}" if result.ours_us and result.floor_us else "    -"
        graph, eager = (f"{1 / ratio:5.2f}" if ratio else "    -" for ratio in (result.ratio, eager_ratio))
        click.echo(f"{over_floor}  {graph}  {eager} {result.peer or '':13} {result.row}")


def _machine() -> Machine:
    if not torch.cuda.is_available():
        raise click.ClickException("timing needs an NVIDIA GPU, and PyTorch finds none; only `report` runs without")
    return current_gpu()


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    def matches(pattern: str, name: str) -> bool:
        try:
            return pattern in name or re.search(pattern, name) is not None
        except re.error:  # a piece of a name, such as "32x(4", need not be a valid expression
            return False

    return lambda name: any(matches(pattern, name) for pattern in patterns)


def _chosen(rows: Sequence[Row], patterns: Sequence[str]) -> list[Row]:
    wanted = _matcher(patterns or [""])
    if chosen := [row for row in rows if wanted(row.name)]:
        return chosen
    names = "".join(f"\n  {row.name}" for row in rows)
    raise click.UsageError(f"no row is chosen; these groups have{names or ' none'}")


def _measure_all(
    rows: Sequence[Row], machine: Machine, skip_peers: Sequence[str], build_peers: bool, eager_too: bool = False
) -> Iterator[Measurement]:
    click.echo(f"{machine.full_name}: microseconds per call, and the fastest peer's time over ours")
    if machine.profile:
        try:
            fi_core.build(kernels_of(rows, machine.profile))
        except fi_core.KernelUnavailableError as error:
            click.echo(f"{error}\nGoing on with the kernels that were built.", err=True)
    for row in rows:
        try:
            measured = measure(row, machine.device, _matcher(skip_peers), build_peers, eager_too)
        except Exception:  # of the inputs or the expected output, which must not cost the other rows
            measured = Measurement(row, {}, {OURS: Untimed("failed", traceback.format_exc().rstrip())}, (), {})
        click.echo(_describe(measured, machine.card))
        yield measured


def _describe(measured: Measurement, card: str) -> str:
    result = Result.of(measured, card)
    cells = [f"floor {result.floor_us:.1f}"] if result.floor_us else []
    cells += [f"{label} {us:.2f}" for label, us in measured.times_us.items()]
    cells += [f"{label} eager {us:.1f}" for label, us in measured.eager_us.items()]
    cells += [f"{label} {why.reason}" for label, why in measured.untimed.items()]
    ratio = f"{result.ratio:5.2f}x" if result.ratio else "-"
    lines = [f"{result.row:36} {ratio:>6}  {' | '.join(cells)}  [{', '.join(measured.kernels)}]"]
    lines += [f"    peak MiB: {measured.peak_memory}"] if measured.peak_bytes else []
    lines += [
        textwrap.indent(f"{label}: {why.detail}", "    ") for label, why in measured.untimed.items() if why.detail
    ]
    return "\n".join(lines)


def _fail_if_ours_did(results: Sequence[Result]) -> None:
    if failed := [result.row for result in results if result.ours_us is None]:
        raise click.ClickException(f"ours failed or was wrong in: {'; '.join(failed)}")

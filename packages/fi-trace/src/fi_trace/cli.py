"""The `fi-trace` command."""

import collections
import contextlib
import os
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click
import torch

import fi_core
from fi_core.cli.build import build_specs, bundle_option, card_option, chosen_cards
from fi_core.cli.check import device_option
from fi_core.cli.output import FAILED, OK, describe, print_table
from fi_trace import __version__, recording
from fi_trace.binding import operator_of
from fi_trace.dataset import MANIFEST, Dataset, Workload, read_manifest
from fi_trace.inputs import specs_of
from fi_trace.replay import replay as replay_workload
from fi_trace.schema import EXTENSION, Json
from fi_trace.store import Store

DEFAULT_FOLDER = "fi_trace_dataset"
_MEBIBYTES = click.FloatRange(0.001, 2**40)
_dataset_argument = click.argument(
    "dataset",
    default=DEFAULT_FOLDER,
    type=click.Path(exists=True, file_okay=False),
    callback=lambda context, parameter, folder: Dataset(folder),
)


@click.group(context_settings={"show_default": True})
@click.version_option(__version__)
def main() -> None:
    """Record a program's kernel calls as a FlashInfer-Trace dataset, and work with one.

    DATASET is ./fi_trace_dataset unless it is given. Only `replay` executes code from it.
    """


@main.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
@click.option("-o", "--output", default=DEFAULT_FOLDER, type=click.Path(file_okay=False), help="The dataset to add to.")
@click.option("--budget-mb", type=_MEBIBYTES, default=recording.BUDGET_MB, help="MiB for workloads and their tensors.")
@click.option(
    "--per-shape", type=click.IntRange(1), default=recording.PER_SHAPE, help="Distinct calls to keep at first."
)
@click.option("--tensors", is_flag=True, help="Also save activations, weights and outputs, which hold users' data.")
def record(command: Sequence[str], output: str, budget_mb: float, per_shape: int, tensors: bool) -> None:
    """Run COMMAND, and record the calls of all its Python processes."""
    try:
        Store(output, budget_mb * 2**20)  # fails here, and not in the middle of the command's imports
    except (OSError, ValueError) as error:
        raise click.ClickException(f"cannot record into {output}: {error}") from error
    variables = {
        "FI_CORE_RECORD_WORKLOADS": os.path.abspath(output),
        "FI_CORE_RECORD_BUDGET_MB": f"{budget_mb:f}",
        "FI_CORE_RECORD_PER_SHAPE": str(per_shape),
        "FI_CORE_RECORD_TENSORS": str(int(tensors)),
    }
    click.echo(f"Recording into {output}; list it with `fi-trace show {output}`", err=True)
    try:
        os.execvpe(command[0], list(command), os.environ | variables)  # so signals and the exit status are its own
    except OSError as error:
        raise click.ClickException(f"cannot run {command[0]}: {error.strerror}") from error


@main.command()
@_dataset_argument
def show(dataset: Dataset) -> None:
    """List the operators, shapes and call counts."""
    manifest, workloads = _manifest(dataset), _by_definition(dataset.workloads())
    rows = []
    for name, definition in dataset.definitions.items():
        sizes = {
            axis: [x.json["axes"][axis] for x in workloads[name]]
            for x in workloads[name][:1]
            for axis in x.json["axes"]
        }
        shapes = " ".join(f"{axis}={min(x)}" + f"..{max(x)}" * (max(x) > min(x)) for axis, x in sizes.items())
        operator = definition.get(EXTENSION, {}).get("operator", definition["op_type"])
        rows.append((operator, name, str(manifest.get("calls", {}).get(name, "")), str(len(workloads[name])), shapes))
    print_table(["Operator", "Definition", "Calls", "Workloads", "Shapes"], sorted(rows))
    if manifest.get("over_budget"):
        click.echo(f"Calls that were not saved because the budget was spent: {manifest['over_budget']}")
    _finish(dataset, f"{len(rows)} definitions, {manifest.get('bytes', 0) / 2**20:.2f} MiB of recorded workloads")


@main.command()
@_dataset_argument
def validate(dataset: Dataset) -> None:
    """Check every file, and that each operator is installed."""
    _manifest(dataset)
    _runnable(dataset, [])
    workloads, solutions = dataset.workloads(), dataset.solutions()
    counts = len(dataset.definitions), len(workloads), len(solutions), len(dataset.traces(solutions))
    _finish(dataset, "Valid: {} definitions, {} workloads, {} solutions, {} traces".format(*counts))


@main.command()
@_dataset_argument
@device_option
def replay(dataset: Dataset, device: torch.device) -> None:
    """Check and time each workload on the installed kernels, and add the traces. Executes the dataset's code."""
    workloads = _runnable(dataset, dataset.workloads())
    if device.type == "cuda":
        torch.cuda.set_device(device)
        with contextlib.suppress(fi_core.KernelUnavailableError):  # fails again, and is reported, in its own workload
            fi_core.build(_specs(dataset, workloads, [fi_core.card_of(device)]))
    rows, passed = list[Sequence[Any]](), list[Json]()
    for name, group in _by_definition(workloads).items():
        before = len(passed)
        for workload in group:
            with dataset.noting(workload.place):
                evaluation = replay_workload(dataset, workload, device)
                if evaluation["status"] != "PASSED":
                    raise ValueError(f"{evaluation['status']}: {evaluation['log']}")
                passed.append(evaluation)
        good = passed[before:]
        rows.append((name, f"{len(good)}/{len(group)}", *_figures(good), OK if len(good) == len(group) else FAILED))
    print_table(["Definition", "Passed", "Error / allowed", "Median us", "Reference us", "Result"], rows)
    if not workloads:
        dataset.problems.append(f"{dataset.root} has no workload of an installed operator")
    _finish(dataset, f"{len(passed)} of {len(workloads)} workloads passed on {device}")


@main.command()
@_dataset_argument
@card_option
@bundle_option
def build(dataset: Dataset, cards: Sequence[str], bundle: Path | None) -> None:
    """Compile the kernels that the workloads need. Needs no GPU."""
    workloads = _runnable(dataset, dataset.workloads())
    if specs := _specs(dataset, workloads, chosen_cards(cards)):
        build_specs(specs, bundle)
    else:
        dataset.problems.append(f"{dataset.root} has no workload that launches a kernel")
    _finish(dataset, f"{len(workloads)} workloads read")


def _manifest(dataset: Dataset) -> Json:
    with dataset.noting("/".join(MANIFEST)):
        return read_manifest(dataset)
    return {}


def _by_definition(workloads: Iterable[Workload]) -> dict[str, list[Workload]]:
    groups = collections.defaultdict(list)
    for workload in workloads:
        groups[workload.definition["name"]].append(workload)
    return groups


def _runnable(dataset: Dataset, workloads: list[Workload]) -> list[Workload]:
    """The workloads of installed operators. A definition that names an unknown one is a problem."""
    known = set()
    for name, definition in dataset.definitions.items():
        if EXTENSION in definition:
            with dataset.noting(dataset.places[name]):
                operator_of(definition)
                known.add(name)
    for name, group in _by_definition(workloads).items():
        if EXTENSION not in group[0].definition:
            click.echo(f"{dataset.places[name]}: skipped, as it has no {EXTENSION}.operator to run", err=True)
    return [workload for workload in workloads if workload.definition["name"] in known]


def _specs(dataset: Dataset, workloads: list[Workload], cards: Sequence[fi_core.Card]) -> list[fi_core.Spec]:
    specs = []
    for workload in workloads:
        try:
            specs += [spec for card in cards for spec in specs_of(dataset, workload, card)]
        except Exception as error:  # launchers trust their arguments, and these come from a file
            dataset.problems.append(f"{workload.place}: no kernel serves this workload: {describe(error)}")
    return specs


def _figures(passed: list[Json]) -> list[str]:
    if not passed:
        return ["", "", ""]
    times = (statistics.median(x["performance"][key] for x in passed) for key in ("latency_ms", "reference_latency_ms"))
    return [f"{max(x['correctness']['extra']['error_ratio'] for x in passed):.2f}", *(f"{1e3 * x:.1f}" for x in times)]


def _finish(dataset: Dataset, summary: str) -> None:
    if not dataset.definitions:
        dataset.problems.append(f"{dataset.root} has no valid definition")
    for problem in dataset.problems:
        click.echo(problem, err=True)
    click.echo(summary + f"; problems: {len(dataset.problems)}" * bool(dataset.problems))
    if dataset.problems:
        raise click.exceptions.Exit(1)

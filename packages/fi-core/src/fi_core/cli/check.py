import contextlib
from collections.abc import Iterable

import click
import torch

from fi_core import KernelUnavailableError, build, card_of, examples
from fi_core.cli.output import FAILED, NO_EXAMPLES, OK, describe, print_table


def _parse_device(context: click.Context, parameter: click.Parameter, name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:  # a CPU build of torch asserts
        raise click.BadParameter(str(error)) from error


device_option = click.option(
    "--device", callback=_parse_device, help="Such as cuda:1 or cpu. By default the GPU, if there is one."
)


def _build_ahead(calls: Iterable[examples.Example], device: torch.device) -> None:
    """Compile in parallel. Whatever fails here fails again, and is reported, in its own example."""
    specs = []
    for example in calls:
        with contextlib.suppress(Exception):
            specs += examples.specs_of(example, card_of(device))
    with contextlib.suppress(KernelUnavailableError):
        build(specs)


@click.command()
@device_option
def check(device: torch.device) -> None:
    """Run each installed operator against its reference in fp32."""
    calls, broken = examples.installed()
    if not calls and not broken:
        raise click.ClickException(NO_EXAMPLES)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        _build_ahead(calls.values(), device)

    failures = {name: describe(error) for name, error in broken.items()}
    rows = [(name, "", "", FAILED) for name in broken]
    for name, example in calls.items():
        try:
            _, specs, ratio = examples.compare(example, device)
        except Exception as error:
            failures[name] = describe(error)
            rows.append((name, "", "", FAILED))
            continue
        if not ratio <= 1:
            failures[name] = f"{ratio:.3g} times the allowed error"
        kernels = ", ".join(dict.fromkeys(f"{spec.name} ({spec.compiler})" for spec in specs)) or "reference"
        rows.append((name, kernels, f"{ratio:.2f}", FAILED if name in failures else OK))

    print_table(["Example", "Kernels", "Error / allowed", "Result"], rows)
    for name, reason in failures.items():
        click.echo(f"{name}\n  {reason}")
    click.echo(f"{len(rows) - len(failures)} of {len(rows)} passed on {device}")
    if failures:
        raise click.exceptions.Exit(1)

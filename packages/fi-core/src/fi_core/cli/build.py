import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TextIO

import click
import torch

import fi_core
from fi_core import CARDS, Card, Spec, examples, settings
from fi_core.cli.output import NO_EXAMPLES, describe, print_entries

card_option = click.option(
    "--card", "cards", multiple=True, type=click.Choice(list(CARDS)), help="By default this machine's GPU."
)
bundle_option = click.option(
    "--bundle", type=click.Path(file_okay=False, path_type=Path), help="Build here, not in the cache."
)


def _parse(text: str) -> Spec:
    try:
        return Spec.from_json(text)
    except ValueError as error:
        raise click.UsageError(str(error)) from error


def chosen_cards(names: Sequence[str]) -> list[Card]:
    if not names and not torch.cuda.is_available():
        raise click.UsageError(f"this machine has no GPU, so name one with --card: {', '.join(CARDS)}")
    return [CARDS[name] for name in names] or [fi_core.card_of("cuda")]


def _import_function(name: str) -> Callable[[], object]:
    sys.path.append(os.getcwd())
    try:
        function: Callable[[], object] = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise click.UsageError(f"cannot import {name}: {error}") from error
    if not callable(function):
        raise click.UsageError(f"{name} is a {type(function).__name__}, but must name a function as module:function")
    return function


def _function_specs(names: Sequence[str], cards: Sequence[Card]) -> list[Spec]:
    functions = [_import_function(name) for name in names]
    specs = []
    for card in cards:
        with fi_core.dry_run(card) as listed:
            for function in functions:
                function()
        specs += listed
    return specs


def _example_specs(cards: Sequence[Card]) -> list[Spec]:
    calls, broken = examples.installed()
    if broken:
        raise click.ClickException("\n".join(f"{name}: {describe(error)}" for name, error in broken.items()))
    if not calls:
        raise click.ClickException(NO_EXAMPLES)
    return [spec for card in cards for example in calls.values() for spec in examples.specs_of(example, card)]


@click.command()
@click.argument("functions", nargs=-1, metavar="[MODULE:FUNCTION]...")
@card_option
@bundle_option
@click.option("--spec", "texts", multiple=True, metavar="JSON", help="One kernel, as an error message gave it.")
@click.option("--specs", "files", multiple=True, type=click.File(), help="A file from FI_CORE_RECORD_SPECS.")
def build(
    functions: Sequence[str], cards: Sequence[str], bundle: Path | None, texts: Sequence[str], files: Sequence[TextIO]
) -> None:
    """Compile kernels ahead of time. Needs no GPU.

    Each FUNCTION is called with no arguments in a dry run, which lists the kernels that it would launch. With no
    function and no spec, the installed examples are built. Every option but --bundle may be repeated.
    """
    specs = [_parse(text) for text in (*texts, *(line for file in files for line in file if line.strip()))]
    if functions:
        specs += _function_specs(functions, chosen_cards(cards))
    elif not texts and not files:
        specs += _example_specs(chosen_cards(cards))
    elif cards:
        raise click.UsageError("--card does not apply to --spec or --specs: each spec names its own architecture")
    if not specs:
        raise click.ClickException("nothing to build: no spec was given and no function launched a kernel")
    build_specs(specs, bundle)


def build_specs(specs: Sequence[Spec], bundle: Path | None) -> None:
    # Named outright, the cache is never swapped for a temporary folder, and FLASHINFER_DISABLE_JIT does not apply.
    folder = bundle or settings.cache_folder()
    try:
        entries = fi_core.build(dict.fromkeys(specs), folder)
    except (fi_core.KernelUnavailableError, OSError, ValueError) as error:
        raise click.ClickException(str(error)) from error
    print_entries(entries)
    click.echo(f"Kernels ready in {folder}: {len(entries)}")

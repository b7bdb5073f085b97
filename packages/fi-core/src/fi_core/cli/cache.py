from pathlib import Path

import click

from fi_core import settings
from fi_core.cli.output import print_entries
from fi_core.jit import cache


@click.group("cache")
def cache_commands() -> None:
    """Show or empty the kernel cache."""


@cache_commands.command("list")
@click.argument("bundle", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
def list_entries(bundle: Path | None) -> None:
    """List the kernels in the cache, or in the folder BUNDLE."""
    folder = bundle or settings.cache_folder()
    found = [cache.read(path) for path in cache.entry_folders(folder)]
    if entries := list(filter(None, found)):
        print_entries(entries)
    click.echo(f"Kernels in {folder}: {len(entries)}")
    if damaged := len(found) - len(entries):
        click.echo(f"Damaged or unfinished, and built again when needed: {damaged}")


@cache_commands.command()
def clear() -> None:
    """Remove the cached kernels. Bundles, and other files in the cache's folder, stay."""
    folder = settings.cache_folder()
    try:
        click.echo(f"Kernels removed from {folder}: {cache.clear(folder)}")
    except OSError as error:
        raise click.ClickException(str(error)) from error

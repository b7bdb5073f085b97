"""The `fi-core` command."""

import click

from fi_core import __version__
from fi_core.cli.build import build
from fi_core.cli.cache import cache_commands
from fi_core.cli.check import check
from fi_core.cli.doctor import doctor


@click.group(commands=[doctor, check, build, cache_commands])
@click.version_option(__version__)
def main() -> None:
    """Test this installation, and build or inspect its GPU kernels."""

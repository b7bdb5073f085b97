import zipfile
from collections import Counter
from pathlib import Path

import click

from fi_compat.listing import tables
from fi_compat.scan.check import find_gaps
from fi_compat.scan.excuses import KNOWN, read_excuses
from fi_compat.scan.uses import find_uses, read_sources

_FALLBACK = "The engine handles the name's absence"
_EXISTING = click.Path(exists=True, path_type=Path)


@click.group()
def main() -> None:
    """What the module `flashinfer` offers."""


@main.command()
@click.argument("engine", type=_EXISTING)
@click.option("--excuses", type=_EXISTING, default=KNOWN, help="A list to use in place of that for vLLM and SGLang.")
@click.option("--verbose", is_flag=True, help="List the excused uses too.")
def check(engine: Path, excuses: Path, verbose: bool) -> None:
    """Check that each FlashInfer name and keyword in ENGINE, a folder or a wheel, resolves. It is read, not run."""
    try:
        uses = find_uses(read_sources(engine))
    except (zipfile.BadZipFile, SyntaxError) as error:
        raise click.BadParameter(f"{engine} must be a folder or a wheel of Python: {error}") from error
    if not uses:
        raise click.BadParameter(f"{engine} does not use flashinfer")
    known, reasons = read_excuses(excuses), Counter[str | None]()
    for gap in find_gaps(uses):
        is_handled = gap.is_name and gap.use.has_fallback
        reason = _FALLBACK if is_handled else next((excuse.why for excuse in known if excuse.covers(gap)), None)
        reasons[reason] += 1
        if reason is None or verbose:
            click.echo(f"{gap.use.file}:{gap.use.line}: {gap.what}: {reason or 'UNRESOLVED'}")
    unresolved = reasons.pop(None, 0)
    for reason, count in reasons.most_common():
        click.echo(f"{count:5} {reason}")
    click.echo(f"{len(uses)} uses, {reasons.total()} gaps excused, {unresolved} unresolved")
    raise SystemExit(bool(unresolved))


@main.command()
def table() -> None:
    """Print what is and is not offered, as Markdown."""
    click.echo(tables())


if __name__ == "__main__":
    main()

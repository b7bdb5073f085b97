from pathlib import Path

import click

from fi_release.release import Refusal, release


@click.command()
@click.argument("package")
@click.argument("version")
@click.option("--dry-run", is_flag=True, help="Check and build, but keep nothing.")
def main(package: str, version: str, dry_run: bool) -> None:
    """Bump PACKAGE to VERSION, check its changelog and all pins, build it into dist/, commit and tag. Push nothing.

    VERSION is major, minor, patch or a number such as 1.2.0.
    """
    try:
        tag, files = release(Path.cwd(), package, version, dry_run)
    except (OSError, ValueError) as error:
        raise Refusal(str(error)) from error
    click.echo("\n".join(f"{'Would write' if dry_run else 'Wrote'} {file}" for file in files))
    click.echo(f"Would tag {tag}" if dry_run else f"Tagged {tag}. To share it: git push --atomic origin HEAD {tag}")


if __name__ == "__main__":
    main()

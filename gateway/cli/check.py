"""`rotagate check`: its options, and the file that it writes."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from gateway.cli import process
from gateway.config.errors import ConfigError
from gateway.policy.spec import Spec

DEFAULT_URL = "https://api.ipify.org"


def check(
    lists: Annotated[
        list[Path] | None, typer.Argument(metavar="[LIST]...", help="Files of upstreams.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option("--config", "-c", help="Take the upstreams and health.url from here.")
    ] = None,
    url: Annotated[
        str | None,
        typer.Option("--url", metavar="URL", help=f"What to fetch. Else health.url, else {DEFAULT_URL}."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write those that work here, quickest first.")
    ] = None,
    scheme: Annotated[str, typer.Option(help="The scheme of the lines that name none.")] = "http",
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="The time that each one has.")] = 8.0,
) -> None:
    """Test each upstream once. Exits with 1 when none works."""
    from gateway.cli import survey

    if not lists and not config:
        raise ConfigError("nothing to check: name a list, or give --config")
    if not 0 < timeout <= 3600:
        raise ConfigError("--timeout must be over 0 and at most 3600 seconds")
    if output:
        _require_writable(output)
    specs, configured_url = process.run(survey.read(lists or [], scheme, config))
    url = url or configured_url or DEFAULT_URL
    results = process.run(survey.run(specs, url, timeout, process.raise_descriptor_limit()))
    survey.report(results, url)
    if not results.working:
        raise typer.Exit(1)
    if output:
        _write(output, as_list([upstream.spec for upstream in results.working]))
        print(f"\nWrote {len(results.working):,} to {output}.")


def as_list(specs: Sequence[Spec]) -> str:
    """URLs, which any tool reads. A URL cannot say its country, so a list with countries is JSON lines."""
    if any(spec.country for spec in specs):
        return "".join(json.dumps({"url": spec.url, "country": spec.country}) + "\n" for spec in specs)
    return "".join(spec.url + "\n" for spec in specs)


def _require_writable(path: Path) -> None:
    """Found out now, and not after a long check."""
    if path.exists() and not path.is_file():
        raise ConfigError(f"cannot write {path}: it is not a regular file")
    if not os.access(path.resolve().parent, os.W_OK):
        raise ConfigError(f"cannot write {path}: its folder is missing or read-only")


def _write(path: Path, content: str) -> None:
    """Private, since it holds passwords, and renamed into place, since a gateway may be watching it."""
    from tempfile import TemporaryDirectory

    try:
        with TemporaryDirectory(dir=path.resolve().parent, prefix=".rotagate-") as folder:
            draft = Path(folder) / "list"
            draft.touch(mode=0o600)
            draft.write_text(content)
            draft.replace(path.resolve())
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None

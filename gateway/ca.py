"""Finding the CA that the settings ask for. Only a gateway that needs one imports cryptography."""

from pathlib import Path
from typing import TYPE_CHECKING

from gateway.config.errors import ConfigError
from gateway.config.settings import CaFiles

if TYPE_CHECKING:
    from gateway.intercept.authority import Authority


def open_authority(source: CaFiles | Path, *, replace: bool = False) -> "Authority":
    """Read the operator's files, or the gateway's own, which is made if need be. This blocks."""
    from gateway.intercept import files

    try:
        if isinstance(source, Path):
            return files.replace_authority(source) if replace else files.read_or_make_authority(source)
        if replace:
            raise ConfigError("the configuration names your own CA under `ca`: replace its files yourself")
        return files.read_authority(source.cert, source.key)
    except files.AuthorityError as error:
        raise ConfigError(f"ca: {error}") from None

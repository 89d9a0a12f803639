"""The file of roots that a command is told to trust: those that were trusted before, and ours."""

import os
import re
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import certifi

from gateway.wrap.environment import CA_VARIABLES

# Only certificates are copied, since a file of roots may hold a private key too.
_CERTIFICATE = re.compile(rb"-----BEGIN ((?:TRUSTED )?CERTIFICATE)-----[^-]+-----END \1-----")


@contextmanager
def temporary_bundle(ours: str, inherited: Mapping[str, str]) -> Iterator[Path]:
    named = [*map(inherited.get, CA_VARIABLES), *inherited.get("SSL_CERT_DIR", "").split(os.pathsep)]
    places = {certifi.where(), ssl.get_default_verify_paths().openssl_cafile, *named}
    roots = {root for place in places if place for root in _certificates_at(Path(place))}
    with TemporaryDirectory(prefix="rotagate-") as folder:
        path = Path(folder) / "roots.pem"
        path.write_bytes(b"\n".join([*sorted(roots), ours.encode()]))
        yield path


def _certificates_at(place: Path) -> Iterator[bytes]:
    """A place is a file or a folder. What cannot be read gave no trust before either."""
    for path in (place, *place.glob("*")):
        try:
            text = path.read_bytes()
        except OSError:
            continue
        yield from (found[0] for found in _CERTIFICATE.finditer(text))

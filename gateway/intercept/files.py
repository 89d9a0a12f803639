"""A CA on disk: the operator's own pair of files, or the one file that the gateway makes."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)
from filelock import FileLock

from gateway.intercept.authority import Authority, SigningKey

LOCK_TIMEOUT = 10.0


class AuthorityError(Exception):
    """A CA cannot be used. The text is ready to show, and quotes nothing from a file."""


def read_authority(cert: Path, key: Path) -> Authority:
    """`cert` may hold a chain in any order, and may be the same file as `key`."""
    certificates, signing_key = _read_certificates(cert), _read_key(key)
    own = next((found for found in certificates if found.public_key() == signing_key.public_key()), None)
    if own is None:
        raise AuthorityError(f"the key in {key} does not match the certificate in {cert}")
    if not _may_sign(own):
        raise AuthorityError(f"the certificate in {cert} is not a CA: it needs CA:TRUE and keyCertSign")
    authority = Authority(own, signing_key, tuple(found for found in certificates if found != own))
    now = datetime.now(UTC)
    if authority.expires_at <= now:
        raise AuthorityError(f"the certificate in {cert} expired on {authority.expires_at:%Y-%m-%d}")
    if own.not_valid_before_utc > now:
        raise AuthorityError(f"the certificate in {cert} is not valid until {own.not_valid_before_utc}")
    return authority


def read_or_make_authority(path: Path) -> Authority:
    """Processes that start at once all get the CA that the first of them made."""
    if not os.path.lexists(path):
        with _writing(path):
            if not os.path.lexists(path):
                _write(path, Authority.generate())
    try:
        return read_authority(path, path)
    except AuthorityError as error:
        raise AuthorityError(f"{error}; `rotagate ca --replace` makes a new one") from None


def replace_authority(path: Path) -> Authority:
    authority = Authority.generate()
    with _writing(path):
        _write(path, authority)
    return authority


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(f"{path}.lock", timeout=LOCK_TIMEOUT, mode=0o600):
            yield
    except OSError as error:
        raise AuthorityError(f"cannot write {path}: {error.strerror or error}") from None


def _write(path: Path, authority: Authority) -> None:
    """The key and certificate share a file, so one rename replaces both. `mkstemp` gives it mode 0600."""
    key = authority.key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    descriptor, name = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(key + authority.pem.encode())
            file.flush()
            os.fsync(descriptor)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise AuthorityError(f"cannot read {path}: {error.strerror}") from None


def _read_certificates(path: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(_read(path))
    except ValueError, x509.InvalidVersion:
        raise AuthorityError(f"{path} holds no certificate in PEM form") from None


def _read_key(path: Path) -> SigningKey:
    try:
        key = load_pem_private_key(_read(path), password=None)
    except TypeError:
        raise AuthorityError(f"the key in {path} is encrypted: decrypt it with `openssl pkey`") from None
    except ValueError, UnsupportedAlgorithm:
        raise AuthorityError(f"{path} holds no private key in PEM form") from None
    if not isinstance(key, SigningKey):
        raise AuthorityError(f"the key in {path} must be RSA or EC, since browsers accept no other kind")
    return key


def _may_sign(certificate: x509.Certificate) -> bool:
    """A certificate that states no key usage allows every one."""
    extensions, is_ca, signs = certificate.extensions, False, True
    with suppress(x509.ExtensionNotFound):
        is_ca = extensions.get_extension_for_class(x509.BasicConstraints).value.ca
        signs = extensions.get_extension_for_class(x509.KeyUsage).value.key_cert_sign
    return is_ca and signs

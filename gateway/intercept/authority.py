"""The certificate authority that clients are told to trust."""

import hashlib
import hmac
import secrets
from base64 import b64encode
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509.oid import NameOID

LIFE = timedelta(days=3650)
CLOCK_SKEW = timedelta(days=7)  # Certificates start this early, for a client whose clock is behind.

SigningKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey


@dataclass(frozen=True)
class Authority:
    certificate: x509.Certificate
    key: SigningKey = field(repr=False, compare=False)
    issuers: tuple[x509.Certificate, ...] = ()  # An intermediate has the certificates above it here.

    @classmethod
    def generate(cls) -> Self:
        """Each has a name of its own, since clients look up an issuer by name and may trust several."""
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"Rotagate CA {secrets.token_hex(4)}")])
        usage = x509.KeyUsage(
            digital_signature=False,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=True,
            crl_sign=True,
            encipher_only=False,
            decipher_only=False,
        )
        certificate = (
            draft(name, key.public_key(), LIFE)
            .issuer_name(name)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(usage, critical=True)
            .sign(key, hashes.SHA256())
        )
        return cls(certificate, key)

    @property
    def chain(self) -> tuple[x509.Certificate, ...]:
        return self.certificate, *self.issuers

    @property
    def pem(self) -> str:
        """The certificates alone, which anyone may have."""
        return "".join(certificate.public_bytes(Encoding.PEM).decode() for certificate in self.chain)

    @cached_property
    def leaf_key(self) -> ec.EllipticCurvePrivateKey:
        """The key of every site's certificate. It is derived from the CA's, so that it outlasts a restart."""
        numbers = self.key.private_numbers()
        secret = numbers.d if isinstance(numbers, rsa.RSAPrivateNumbers) else numbers.private_value
        derived = hmac.digest(f"{secret:x}".encode(), b"rotagate leaf key", "sha512")
        curve = ec.SECP256R1()
        return ec.derive_private_key(int.from_bytes(derived) % (curve.group_order - 1) + 1, curve)

    @property
    def leaf_key_hash(self) -> str:
        """The hash by which Chromium can be told to accept that key."""
        public = self.leaf_key.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
        return b64encode(hashlib.sha256(public).digest()).decode()

    @property
    def expires_at(self) -> datetime:
        return min(certificate.not_valid_after_utc for certificate in self.chain)


def draft(subject: x509.Name, key: ec.EllipticCurvePublicKey, life: timedelta) -> x509.CertificateBuilder:
    """What a CA's certificate and a site's have in common."""
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - CLOCK_SKEW)
        .not_valid_after(now + life)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )

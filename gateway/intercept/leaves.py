"""Making the certificate that a client is shown for one host, and the TLS context that serves it."""

import secrets
import ssl
import tempfile
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import BestAvailableEncryption, Encoding, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from gateway.intercept.authority import Authority, draft

LIFE = timedelta(days=30)
# Clients read the host from the alternative names. A common name could hold only 64 characters of it.
_SUBJECT = x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, "Rotagate")])


class Issuer:
    def __init__(self, authority: Authority) -> None:
        self.authority = authority
        key = authority.leaf_key
        self._public_key = key.public_key()
        # `ssl` reads keys only from files, so this one is encrypted. The password is random, which makes
        # the slow key derivation of PKCS #8 needless.
        self._password = secrets.token_hex(32).encode()
        self._encrypted_key = key.private_bytes(
            Encoding.PEM, PrivateFormat.TraditionalOpenSSL, BestAvailableEncryption(self._password)
        )
        self._intermediates = b"".join(
            link.public_bytes(Encoding.PEM) for link in authority.chain if link.issuer != link.subject
        )

    def context(self, name: str) -> ssl.SSLContext:
        """This blocks for about a millisecond."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["h2", "http/1.1"])
        context.options |= ssl.OP_NO_TICKET
        context.num_tickets = 0
        chain = self._certificate(name).public_bytes(Encoding.PEM) + self._intermediates
        with tempfile.TemporaryDirectory(prefix="rotagate-") as folder:
            path = Path(folder, "leaf.pem")
            path.write_bytes(self._encrypted_key + chain)
            context.load_cert_chain(path, password=self._password)
        return context

    def _certificate(self, name: str) -> x509.Certificate:
        return (
            draft(_SUBJECT, self._public_key, LIFE)
            .issuer_name(self.authority.certificate.subject)
            .add_extension(x509.SubjectAlternativeName(_alternative_names(name)), critical=False)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(_key_identifier(self.authority), critical=False)
            .sign(self.authority.key, hashes.SHA256())
        )


def _alternative_names(name: str) -> list[x509.GeneralName]:
    """Some clients drop a trailing dot before they compare names and some keep it, so both are given."""
    try:
        return [x509.IPAddress(ip_address(name))]
    except ValueError:
        return [x509.DNSName(spelling) for spelling in sorted({name.removesuffix("."), name})]


def _key_identifier(authority: Authority) -> x509.AuthorityKeyIdentifier:
    """It must equal the CA's own identifier, and tools derive that in different ways."""
    try:
        own = authority.certificate.extensions.get_extension_for_class(x509.SubjectKeyIdentifier)
    except x509.ExtensionNotFound:
        return x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.key.public_key())
    return x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(own.value)

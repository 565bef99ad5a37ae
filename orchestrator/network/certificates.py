"""A certificate authority that lives as long as one sandbox, and is trusted only inside it.

`cryptography` is imported where it is used, since most commands start nothing.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from orchestrator.errors import InputError


@dataclass(frozen=True)
class Certificates:
    """PEM texts. The authority's own key is thrown away, so it can sign nothing else."""

    authority: str
    server: str
    server_key: str = field(repr=False)


def read_authorities(path: Path) -> bytes:
    """The certificates of a PEM or DER file, as PEM. A private key beside them is left behind."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding

    try:
        data = path.read_bytes()
        is_pem = b"-----BEGIN" in data
        found = x509.load_pem_x509_certificates(data) if is_pem else [x509.load_der_x509_certificate(data)]
    except (OSError, ValueError):
        raise InputError(f"ca_file {path} holds no readable certificate in PEM or DER form") from None
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in found)


def _is_address(host: str) -> bool:
    return host.replace(".", "").isdigit()


def issue(hosts: Sequence[str]) -> Certificates:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    authority_key, server_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    # A client that trusts two of these authorities picks one by its name.
    now, authority = datetime.now(UTC), f"sandbox gateway CA {secrets.token_hex(4)}"

    def name(text: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    def sign(subject: str, key: ec.EllipticCurvePrivateKey, *extensions: tuple[x509.ExtensionType, bool]) -> str:
        builder = (
            x509.CertificateBuilder(name(authority), name(subject), key.public_key(), x509.random_serial_number())
            .not_valid_before(now - timedelta(days=2))
            .not_valid_after(now + timedelta(days=800))
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()), False)
        )
        for extension, critical in extensions:
            builder = builder.add_extension(extension, critical)
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(Encoding.PEM).decode()

    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    names = [x509.IPAddress(ip_address(host)) if _is_address(host) else x509.DNSName(host) for host in hosts]
    return Certificates(
        sign(authority, authority_key, (x509.BasicConstraints(True, 0), True), (signs_certificates, True)),
        sign("sandbox gateway", server_key, (x509.SubjectAlternativeName(names), False)),
        server_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
    )

"""Throwaway keys for servers on loopback."""

from datetime import UTC, datetime
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from gangline.server.webhook.certificates import self_signed


def write_key(path: Path) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP256R1())
    # Kubernetes derives the public half only from the traditional format.
    pem = key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption())
    path.write_bytes(pem)
    return key


def write_certificate(path: Path, key: ec.EllipticCurvePrivateKey) -> None:
    """A self-signed serving certificate, which clients take as their only authority."""
    hosts = [x509.IPAddress(ip_address("127.0.0.1")), x509.DNSName("localhost")]
    certificate = self_signed(key, "gangline-sandbox", hosts, datetime.now(UTC))
    path.write_bytes(certificate.public_bytes(Encoding.PEM))

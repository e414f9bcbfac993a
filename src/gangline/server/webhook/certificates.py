"""The webhook's certificate, which all replicas share through one Secret.

It is self-signed, and the API server trusts the bundle of the newest and the one before. Any
replica renews it, by compare-and-swap, so this needs no leader and survives the loss of one.
"""

import asyncio
import base64
import ssl
import tempfile
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import msgspec
import structlog
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)

from gangline.formats import kinds
from gangline.kube.client import Client, ReplyError
from gangline.manifests import NAME
from gangline.model import api
from gangline.model.api import Json, Request

log = structlog.get_logger()

SECRET = f"{NAME}-webhook"
_LIFETIME = timedelta(days=365)
_RENEW_BEFORE = timedelta(days=90)
_CHECK_SECONDS = 5.0

Files = dict[str, bytes]  # tls.crt, tls.key and ca.crt


def self_signed(
    key: ec.EllipticCurvePrivateKey, subject: str, hosts: list[x509.GeneralName], now: datetime
) -> x509.Certificate:
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, subject)])
    return (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        .sign(key, hashes.SHA256())
    )


def issue(host: str, now: datetime, previous: Files) -> Files:
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = self_signed(key, SECRET, [x509.DNSName(host)], now)
    trusted = [certificate]
    with suppress(ValueError):
        trusted.append(x509.load_pem_x509_certificate(previous.get("tls.crt", b"")))
    return {
        "tls.crt": certificate.public_bytes(Encoding.PEM),
        "tls.key": key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
        "ca.crt": b"".join(each.public_bytes(Encoding.PEM) for each in trusted),
    }


def is_good(files: Files, host: str, now: datetime) -> bool:
    """Whether they are whole, for this host, and far from their end."""
    try:
        certificate = x509.load_pem_x509_certificate(files["tls.crt"])
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        key = load_pem_private_key(files["tls.key"], None)
    except (KeyError, TypeError, ValueError, x509.ExtensionNotFound):
        return False
    return (
        host in names.get_values_for_type(x509.DNSName)
        and key.public_key() == certificate.public_key()
        and bool(files.get("ca.crt"))
        and now + _RENEW_BEFORE < certificate.not_valid_after_utc
    )


class Keeper:
    """Keeps `tls`, the Secret and the webhook configurations in step."""

    def __init__(self, client: Client, namespace: str) -> None:
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._client = client
        self._secret = kinds.SECRET.path(namespace, SECRET)
        self._host = f"{NAME}.{namespace}.svc"
        self._serving: Files = {}
        self._published: Files = {}

    async def run(self) -> None:
        while True:
            try:
                await self._check()
            except (ReplyError, OSError) as error:
                # A conflict means that another replica has done the same work.
                if not (isinstance(error, ReplyError) and error.reply.status == 409):
                    log.warning("cannot keep the webhook's certificate", error=str(error))
            await asyncio.sleep(_CHECK_SECONDS if self._serving else 1)

    async def _check(self) -> None:
        files = await self._current()
        await self._publish(base64.b64encode(files["ca.crt"]).decode())
        # A new certificate waits one round, for every API server to have seen the new bundle.
        if files != self._serving and (files == self._published or not self._serving):
            with tempfile.NamedTemporaryFile() as file:
                file.write(files["tls.crt"] + b"\n" + files["tls.key"])
                file.flush()
                self.tls.load_cert_chain(file.name)
            self._serving = files
            log.info("webhook certificate loaded")
        self._published = files

    async def _current(self) -> Files:
        secret, now = await self._call(api.get(self._secret)), datetime.now(UTC)
        files = {name: base64.b64decode(text) for name, text in secret.get("data", {}).items()}
        if not is_good(files, self._host, now):
            files = issue(self._host, now, files)
            await self._call(api.patch(self._secret, _guard(secret) | {"data": files}))
        return files

    async def _publish(self, bundle: str) -> None:
        for kind in kinds.WEBHOOK_CONFIGURATIONS:
            path = kind.path(name=NAME)
            try:
                found = await self._call(api.get(path))
            except ReplyError as error:
                if error.reply.status == 404:
                    continue
                raise
            stale = [
                {"name": hook["name"], "clientConfig": {"caBundle": bundle}}
                for hook in found.get("webhooks", ())
                if hook["clientConfig"].get("caBundle") != bundle
            ]
            if stale:
                change = _guard(found) | {"webhooks": stale}
                await self._call(api.patch(path, change, api.STRATEGIC_PATCH))

    async def _call(self, request: Request) -> Json:
        reply = await self._client.send(request)
        if not reply.ok:
            raise ReplyError(reply)
        return msgspec.json.decode(reply.body, type=Json)


def _guard(read: Json) -> Json:
    return {"metadata": {"resourceVersion": read["metadata"]["resourceVersion"]}}

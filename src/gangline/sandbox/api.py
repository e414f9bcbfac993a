"""A small blocking client, for setting a control plane up and looking into it."""

import ssl
import time
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path

import msgspec

from gangline.model import api
from gangline.model.api import Json, Kind, Reply, Request
from gangline.sandbox.errors import RefusedError, SandboxError

_DISCOVERY = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"


class Endpoint:
    """A server on loopback, over TLS if it has a certificate. Safe to share between threads."""

    def __init__(self, port: int, certificate: Path | None = None, token: str = "") -> None:
        self.port = port
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{port}"
        self._tls = ssl.create_default_context(cafile=certificate) if certificate else None
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def send(self, request: Request, accept: str = "*/*") -> Reply:
        connection = (
            HTTPSConnection("127.0.0.1", self.port, timeout=60, context=self._tls)
            if self._tls
            else HTTPConnection("127.0.0.1", self.port, timeout=60)
        )
        headers = self._headers | {"Content-Type": request.content_type, "Accept": accept}
        try:
            connection.request(request.method, request.path, request.body or None, headers)
            response = connection.getresponse()
            return Reply(response.status, response.read())
        except (OSError, HTTPException) as error:
            return Reply(0, str(error).encode())
        finally:
            connection.close()

    def answers(self, path: str) -> bool:
        return self.send(api.get(path)).ok

    def call(self, request: Request, accept: str = "*/*") -> Json:
        """The decoded answer. Raises RefusedError."""
        reply = self.send(request, accept)
        if not reply.ok:
            raise RefusedError(request, reply)
        return msgspec.json.decode(reply.body, type=Json)


class Api(Endpoint):
    """An API server, which knows where each kind of manifest goes."""

    _kinds: tuple[Kind, ...] = ()

    def discover(self) -> tuple[Kind, ...]:
        """Every kind that is served, the core group and preferred versions first."""
        self._kinds = tuple(
            Kind(
                resource["responseKind"]["kind"],
                f"{group['metadata'].get('name', '')}/{version['version']}".lstrip("/"),
                resource["resource"],
                namespaced=resource["scope"] == "Namespaced",
            )
            for root in ("/api", "/apis")
            for group in self.call(api.get(root), _DISCOVERY)["items"]
            for version in group["versions"]
            for resource in version.get("resources", ())
            if resource.get("responseKind")
        )
        return self._kinds

    def kind_of(self, manifest: Json) -> Kind:
        wanted = (manifest["apiVersion"], manifest["kind"])
        # Discovery trails a new definition by a moment.
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            for kind in self._kinds:
                if (kind.api_version, kind.name) == wanted:
                    return kind
            time.sleep(0.02)
            self.discover()
        raise SandboxError(f"the API server does not serve {' '.join(wanted)}")

    def create(self, manifest: Json) -> Json:
        """Create an object. A definition's kind can be used as soon as this returns."""
        namespace = manifest["metadata"].get("namespace", "default")
        created = self.call(api.post(self.kind_of(manifest).path(namespace), manifest))
        if manifest["kind"] == "CustomResourceDefinition":
            self.wait_until_served(manifest)
        return created

    def wait_until_served(self, definition: Json) -> None:
        spec = definition["spec"]
        version = next(version["name"] for version in spec["versions"] if version["served"])
        path = f"/apis/{spec['group']}/{version}/{spec['names']['plural']}?limit=1"
        deadline = time.monotonic() + 60
        while not self.answers(path):
            if time.monotonic() > deadline:
                raise SandboxError(f"{definition['metadata']['name']} was never served")
            time.sleep(0.02)

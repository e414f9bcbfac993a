"""Where the API server is and who we are, read by the official client's loader.

Lighter loaders lack what managed clusters need: v1 exec plugins, their expiry, merged files.
"""

import os
import re
import ssl
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

import yaml
from kubernetes.config.config_exception import ConfigException
from kubernetes.config.incluster_config import InClusterConfigLoader
from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger

from gangline.kube.proxy import proxy_for
from gangline.model.api import Json
from gangline.model.errors import InvalidError

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


@dataclass(frozen=True)
class Credentials:
    """One reading of the credentials. `reload` blocks, for it may run a plugin."""

    server: str
    namespace: str
    tls: ssl.SSLContext
    tls_server_name: str | None
    proxy: str | None
    authorization: str = field(repr=False)
    # Unix time, when a plugin gave one.
    expires: float | None
    # Whether a plugin made them. Files are cheap to read again; a plugin may prompt a person.
    from_plugin: bool
    reload: Callable[[], "Credentials"]


Access = Credentials | Path | None  # credentials, or the kubeconfig to load them from


def load(kubeconfig: Access = None) -> Credentials:
    """The given file, else $KUBECONFIG, the pod's account, ~/.kube/config. Raises InvalidError."""
    if isinstance(kubeconfig, Credentials):
        return kubeconfig
    if kubeconfig:
        return _from_files([kubeconfig])
    if listed := [Path(p) for p in os.environ.get("KUBECONFIG", "").split(os.pathsep) if p]:
        return _from_files(listed)
    if os.environ.get("KUBERNETES_SERVICE_HOST") and (SERVICE_ACCOUNT / "token").exists():
        return _from_service_account()
    return _from_files([Path("~/.kube/config")])


def _from_service_account() -> Credentials:
    settings = _settings()
    try:
        loader = InClusterConfigLoader(SERVICE_ACCOUNT / "token", SERVICE_ACCOUNT / "ca.crt")
        loader.load_and_set(settings)
        namespace = (SERVICE_ACCOUNT / "namespace").read_text().strip()
        return _credentials(settings, namespace, _from_service_account)
    except (ConfigException, OSError, InvalidError) as error:
        raise InvalidError(str(SERVICE_ACCOUNT), str(error)) from None


def _from_files(paths: list[Path]) -> Credentials:
    try:
        # The loader spills inline keys into files, which must not outlive a killed process.
        with tempfile.TemporaryDirectory() as scratch:
            return _read(paths, scratch)
    except (ConfigException, OSError, ValueError, yaml.YAMLError) as error:
        problem = _without_secrets(error)
    except (AttributeError, KeyError, TypeError):
        problem = "not a kubeconfig: clusters, contexts and users must be lists of named entries"
    raise InvalidError(os.pathsep.join(map(str, paths)), problem)


def _read(paths: list[Path], scratch: str) -> Credentials:
    merged = KubeConfigMerger(os.pathsep.join(map(str, paths)))
    if merged.config is None:
        raise InvalidError("", "no such kubeconfig file")
    # For kubectl the first file to name a context wins; for the loader it would be the last.
    named = (file.get("current-context") for file in merged.config_files.values())
    if not (current := next(filter(None, named), None)):
        raise InvalidError("current-context", "is not set")
    loader = KubeConfigLoader(merged.config, current, config_base_path=None, temp_file_path=scratch)
    context = loader.current_context["context"]
    user = _user(merged.config, context.get("user"))
    settings = _settings()
    loader.load_and_set(settings)
    # The loader at most logs these failures, and would carry on as nobody.
    for source in ("exec", "auth-provider"):
        if user.get(source) and not (settings.api_key or settings.cert_file):
            raise InvalidError(f"user.{source}", "gave no credentials")
    expiry = getattr(loader, "expiry", None)
    return _credentials(
        settings,
        context.get("namespace") or "default",
        partial(_from_files, paths),
        expires=expiry.timestamp() if expiry else None,
        from_plugin=bool(user.get("exec")),
    )


def _user(config: Any, name: str | None) -> Json:
    user: Json = config["users"].get_with_name(name)["user"].value if name else {}
    for key in ("as", "as-uid", "as-groups", "as-user-extra"):
        if user.get(key):
            raise InvalidError(f"user.{key}", "impersonation is not supported")
    return user


def _without_secrets(error: Exception) -> str:
    """The parser quotes the broken line, and the loader whole entries, tokens and all."""
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1}: {error.problem}"
    return re.sub(r"/\{.*\}", "", str(error))


def _settings() -> SimpleNamespace:
    """What a loader fills in."""
    unset = ("host", "ssl_ca_cert", "cert_file", "key_file", "tls_server_name", "proxy")
    return SimpleNamespace(api_key={}, verify_ssl=True, **dict.fromkeys(unset))


def _credentials(
    settings: SimpleNamespace,
    namespace: str,
    reload: Callable[[], Credentials],
    expires: float | None = None,
    from_plugin: bool = False,
) -> Credentials:
    check_url(settings.host or "", "cluster.server")
    proxy, source = settings.proxy, "cluster.proxy-url"
    if not proxy:
        proxy, source = proxy_for(settings.host, os.environ)
    if proxy:
        check_url(proxy, source)
    authorization = next(iter(settings.api_key.values()), "").strip()
    if not authorization.isprintable():
        raise InvalidError("user.token", "holds a line break or a control character")
    files = (settings.ssl_ca_cert, settings.cert_file, settings.key_file)
    authority, certificate, key = (Path(file).read_bytes() if file else b"" for file in files)
    return Credentials(
        server=settings.host,
        namespace=namespace,
        tls=_tls(authority, certificate + b"\n" + key, settings.verify_ssl),
        tls_server_name=settings.tls_server_name,
        proxy=proxy or None,
        authorization=authorization,
        expires=expires,
        from_plugin=from_plugin,
        reload=reload,
    )


def check_url(text: str, name: str) -> None:
    with suppress(ValueError):
        url = urlsplit(text)
        if (
            url.scheme in ("http", "https")
            and url.port != 0
            and (url.hostname or "").encode("idna")
        ):
            return
    raise InvalidError(name, "must be an http or https URL")


def _tls(authority: bytes, identity: bytes, verify: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # As with kubectl, a trusted certificate ends the chain even if it is an intermediate.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif not authority:
        context.load_default_certs()
    else:
        try:
            context.load_verify_locations(cadata=authority.decode("ascii", errors="ignore"))
        except (ssl.SSLError, ValueError):
            raise InvalidError("cluster.certificate-authority", "not a PEM certificate") from None
    if identity.strip():
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(identity)
            try:
                context.load_cert_chain(file.name, password="")
            except ssl.SSLError:
                problem = "not a PEM certificate that matches an unencrypted client-key"
                raise InvalidError("user.client-certificate", problem) from None
    return context

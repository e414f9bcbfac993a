import asyncio
import base64
import json
import os
import shutil
import sys
from datetime import UTC, datetime, timedelta

import pytest
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from gangline.kube import credentials
from gangline.kube.client import Client
from gangline.model import api
from gangline.model.errors import InvalidError
from gangline.sandbox import certificates
from gangline.sandbox.control_plane import API_SERVER
from tests.cluster.network import Relay, asynchronous, connect, relayed

WHO_AM_I = api.post("/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
EXEC_VERSION = "client.authentication.k8s.io/v1"
NOWHERE = {"server": "https://127.0.0.1:1"}


@pytest.fixture(autouse=True)
def no_ambient_cluster(monkeypatch, tmp_path):
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST", "NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path / "account")


def kubeconfig(path, server=NOWHERE, user=None, name="it", **context):
    config = {
        "clusters": [{"name": name, "cluster": server}],
        "users": [{"name": name, "user": user or {}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, **context}}],
        "current-context": name,
    }
    path.parent.mkdir(exist_ok=True)
    path.write_text(yaml.safe_dump(config))
    return path


def server_of(cluster):
    return yaml.safe_load(cluster.kubeconfig.read_text())["clusters"][0]["cluster"]


def token_of(cluster, account):
    path = cluster.plane.service_account_kubeconfig("default", account)
    return yaml.safe_load(path.read_text())["users"][0]["user"]["token"]


def plugin(folder, **status):
    """A user whose plugin prints this status. Calling again changes what it prints."""
    output = {"apiVersion": EXEC_VERSION, "kind": "ExecCredential", "status": status}
    (folder / "output").write_text(json.dumps(output))
    return {"exec": {"apiVersion": EXEC_VERSION, "command": "cat", "args": ["output"]}}


async def who(client):
    reply = await client.send(WHO_AM_I)
    if not reply.ok:
        return reply.status
    return json.loads(reply.body)["status"]["userInfo"]["username"].rpartition(":")[2]


async def becomes(client, name):
    async with asyncio.timeout(30):
        while await who(client) != name:
            await asyncio.sleep(0.05)


@pytest.mark.parametrize("source", ["token file", "plugin", "service account"])
@asynchronous
async def test_a_rejected_token_is_read_again(cluster, tmp_path, monkeypatch, source):
    account = credentials.SERVICE_ACCOUNT
    account.mkdir()

    def issue(token):
        (account / "token").write_text(token + "\n")
        return plugin(tmp_path, token=token)

    user = issue("revoked")
    if source == "service account":
        shutil.copy(cluster.plane.folder / "tls.crt", account / "ca.crt")
        (account / "namespace").write_text("pods-own")
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.plane.api.port))
        loaded = credentials.load()
        assert loaded.namespace == "pods-own"
    else:
        user = user if source == "plugin" else {"tokenFile": "account/token"}
        loaded = credentials.load(kubeconfig(tmp_path / "config", server_of(cluster), user))
    issue(token_of(cluster, "fresh"))
    async with Client(loaded) as client:
        assert await who(client) == 401
        await becomes(client, "fresh")


@asynchronous
async def test_a_plugin_runs_again_before_its_token_expires(cluster, tmp_path):
    soon = (datetime.now(UTC) + timedelta(seconds=1)).strftime("%Y-%m-%dT%H:%M:%SZ")
    user = plugin(tmp_path, token=token_of(cluster, "first"), expirationTimestamp=soon)
    async with connect(kubeconfig(tmp_path / "config", server_of(cluster), user)) as client:
        assert await who(client) == "first"
        plugin(tmp_path, token=token_of(cluster, "second"))
        await becomes(client, "second")


@asynchronous
async def test_client_certificates_work_from_files_data_and_plugins(private_cluster, tmp_path):
    certificate, key = tmp_path / "client.crt", tmp_path / "client.key"
    certificates.write_certificate(certificate, certificates.write_key(key))
    cluster = private_cluster(crds=False, flags={API_SERVER: [f"--client-ca-file={certificate}"]})
    files = {"client-certificate": certificate, "client-key": key}
    for user in (
        {field: path.name for field, path in files.items()},
        {f"{k}-data": base64.b64encode(path.read_bytes()).decode() for k, path in files.items()},
        plugin(
            tmp_path, clientCertificateData=certificate.read_text(), clientKeyData=key.read_text()
        ),
    ):
        async with connect(kubeconfig(tmp_path / "config", server_of(cluster), user)) as client:
            assert await who(client) == "gangline-sandbox"


@pytest.mark.parametrize(
    ("change", "answer"),
    [
        pytest.param({"certificate-authority-data": None}, 0, id="an unknown authority fails"),
        pytest.param({"tls-server-name": "other.invalid"}, 0, id="another name fails"),
        pytest.param({"tls-server-name": "localhost"}, "me", id="a certified name works"),
        pytest.param(
            {"certificate-authority-data": None, "insecure-skip-tls-verify": True},
            "me",
            id="the check can be turned off",
        ),
    ],
)
@asynchronous
async def test_the_server_is_verified(cluster, tmp_path, change, answer):
    server = {key: value for key, value in (server_of(cluster) | change).items() if value}
    path = kubeconfig(tmp_path / "config", server, {"token": token_of(cluster, "me")})
    async with connect(path) as client:
        assert await who(client) == answer


def certify(folder, name, issuer=None, authority=True):
    """Writes name.crt and name.key, and returns what it takes to be an issuer."""
    key, now = certificates.write_key(folder / f"{name}.key"), datetime.now(UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    signer, signing_key = issuer or (subject, key)
    validity = now - timedelta(hours=1), now + timedelta(hours=1)
    certificate = (
        x509.CertificateBuilder(signer, subject, key.public_key(), 1, *validity)
        .add_extension(x509.BasicConstraints(authority, None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .sign(signing_key, hashes.SHA256())
    )
    (folder / f"{name}.crt").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    return subject, key


@asynchronous
async def test_an_intermediate_authority_is_trusted_but_not_its_sibling(private_cluster, tmp_path):
    company = certify(tmp_path, "company")
    certify(tmp_path, "sibling", company)
    certify(tmp_path, "api.test", certify(tmp_path, "cluster", company), authority=False)
    flag = f"--tls-sni-cert-key={tmp_path}/api.test.crt,{tmp_path}/api.test.key"
    cluster = private_cluster(crds=False, flags={API_SERVER: [flag]})
    server = {"server": server_of(cluster)["server"], "tls-server-name": "api.test"}
    user = {"token": token_of(cluster, "me")}
    for authority, answer in (("cluster.crt", "me"), ("sibling.crt", 0)):
        path = kubeconfig(tmp_path / "config", server | {"certificate-authority": authority}, user)
        async with connect(path) as client:
            assert await who(client) == answer


def test_proxy_url_beats_the_environment_whose_bad_value_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "socks5://127.0.0.1:1")
    server = {"server": "https://api.test"}
    own = kubeconfig(tmp_path / "own", server | {"proxy-url": "http://127.0.0.1:2"})
    assert credentials.load(own).proxy == "http://127.0.0.1:2"
    with pytest.raises(InvalidError, match="HTTPS_PROXY"):
        credentials.load(kubeconfig(tmp_path / "config", server))


@pytest.mark.parametrize("source", ["proxy-url", "HTTPS_PROXY"])
@pytest.mark.parametrize(("password", "answer"), [("p%40ss", "me"), ("wrong", 0)])
@asynchronous
async def test_a_proxy_is_asked_for_a_tunnel(
    cluster, tmp_path, monkeypatch, source, password, answer
):
    relay, asked = Relay(cluster.plane.api.port), []

    async def tunnel(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        asked.append(head.decode().split()[:2])
        if base64.b64encode(b"user:p@ss") in head:
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await relay.accept(reader, writer)
        else:
            writer.write(b"HTTP/1.1 407 Who\r\n\r\n")
            writer.close()

    async with await asyncio.start_server(tunnel, "127.0.0.1", 0) as proxy:
        url = f"http://user:{password}@127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        # Only the proxy knows this name. A loopback address would be exempt from the variable.
        server = server_of(cluster) | {"server": "https://api.test", "tls-server-name": "localhost"}
        if source == "proxy-url":
            server[source] = url
        else:
            monkeypatch.setenv(source, url)
        path = kubeconfig(tmp_path / "config", server, {"token": token_of(cluster, "me")})
        assert credentials.load(path).proxy == url
        async with connect(path) as client:
            assert [await who(client), await who(client)] == [answer, answer]
        relay.cut()
    assert asked[0] == ["CONNECT", "api.test:443"]


@asynchronous
async def test_a_read_only_client_refuses_to_write(cluster):
    async with connect(cluster.kubeconfig, read_only=True) as client:
        assert (await client.send(api.get("/version"))).ok
        with pytest.raises(PermissionError):
            await client.send(WHO_AM_I)


@asynchronous
async def test_network_trouble_is_a_reply(cluster):
    async with relayed(cluster) as (client, relay):
        relay.down = True
        reply = await client.send(WHO_AM_I)
        assert (reply.status, reply.transient) == (0, True)
        assert reply.message


def test_a_flag_beats_the_variable_which_beats_the_home_folder(tmp_path, monkeypatch):
    home, first, second, flag = (
        kubeconfig(tmp_path / path, name=name, namespace=name)
        for name, path in {"home": ".kube/config", "first": "1", "second": "2", "flag": "3"}.items()
    )
    assert credentials.load().namespace == "home"
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, (home / "no", first, second))))
    assert credentials.load().namespace == "first"
    assert credentials.load(flag).namespace == "flag"


def test_a_byte_order_mark_and_crlf_are_read(tmp_path):
    path = kubeconfig(tmp_path / "config", namespace="team")
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert credentials.load(path).namespace == "team"


FAILING = {"apiVersion": EXEC_VERSION, "command": sys.executable, "args": ["-c", "exit(1)"]}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (None, "no such"),
        ("", "empty"),
        ("kind: Config".encode("utf-16"), "utf-8"),
        ("- a list", "not a kubeconfig"),
        ("kind: Config", "current-context"),
        ("users:\n- token: s3cret: x", "line 2"),
        ("current-context: x\nusers: [{name: u, user: {token: s3cret}}]", "contexts"),
        (
            "current-context: x\nusers: [{name: u, token: s3cret}]\n"
            "contexts: [{name: x, context: {user: u}}]",
            "key user",
        ),
        ({"cluster": "missing"}, "clusters"),
        ({"server": {"server": "example"}}, "cluster.server"),
        ({"server": NOWHERE | {"proxy-url": "socks5://127.0.0.1:1"}}, "cluster.proxy-url"),
        ({"server": NOWHERE | {"certificate-authority-data": "AAAA"}}, "certificate-authority"),
        ({"server": NOWHERE | {"certificate-authority": "lost.crt"}}, "lost.crt"),
        ({"user": {"client-certificate-data": "AAAA"}}, "user.client-certificate"),
        ({"user": {"token": "s3cret\nmore"}}, "user.token"),
        ({"user": {"as": "root"}}, "user.as"),
        ({"user": {"exec": FAILING}}, "user.exec"),
        ({"user": {"auth-provider": {"name": "azure"}}}, "user.auth-provider"),
    ],
)
def test_a_bad_kubeconfig_names_file_and_field_but_no_secret(tmp_path, config, named):
    path = tmp_path / "config"
    if isinstance(config, dict):
        kubeconfig(path, **config)
    elif config is not None:
        path.write_bytes(config if isinstance(config, bytes) else config.encode())
    with pytest.raises(InvalidError) as caught:
        credentials.load(path)
    assert caught.value.field == str(path)
    assert named in caught.value.problem.replace(str(path), "")
    assert "s3cret" not in caught.value.problem

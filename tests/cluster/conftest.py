"""Fixtures for tests against a real etcd and API server."""

import os
from contextlib import ExitStack, contextmanager

import pytest

from gangline import manifests
from gangline.controllers.catalog import CONTROLLERS
from gangline.sandbox import binaries
from gangline.sandbox.cluster import ACCOUNT
from gangline.sandbox.control_plane import API_SERVER, DRA_GATES, ETCD, ControlPlane
from gangline.sandbox.errors import SandboxError
from tests.cluster.support import Checkpoint, Cluster, Scheduler


@pytest.fixture(scope="session")
def programs():
    try:
        return binaries.locate()
    except SandboxError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"no control plane: {error}")


@contextmanager
def _control_plane(programs, *, crds=True, flags=None, **options):
    flags = {ETCD: ["--unsafe-no-fsync"]} | (flags or {})
    with ControlPlane(programs, flags=flags, **options) as plane:
        plane.install([*(manifests.crds() if crds else ()), *manifests.rbac(ACCOUNT[0])])
        plane.install(manifests.user_roles() if crds else ())
        yield plane


@pytest.fixture(scope="session")
def control_plane(programs):
    """Shared, with the DRA gates on and our CRDs and RBAC installed. Tests use `cluster`."""
    with _control_plane(programs, gates=DRA_GATES) as plane:
        yield plane


@pytest.fixture(scope="session")
def checkpoint(control_plane):
    return Checkpoint(control_plane)


@pytest.fixture
def cluster(control_plane, checkpoint):
    """The shared control plane. Whatever a test starts, creates, edits or deletes is undone."""
    cluster = Cluster(control_plane)
    try:
        with cluster.cleanup:
            yield cluster
    finally:
        control_plane.start(ETCD)
        control_plane.start(API_SERVER)
        if checkpoint.restore():
            for definition in manifests.crds():
                control_plane.api.wait_until_served(definition)


@pytest.fixture
def private_cluster(programs):
    """Makes a Cluster on a control plane of its own, which costs seconds.

    Takes ControlPlane's options (no gates by default), and `crds=False`.
    """
    with ExitStack() as stack:

        def start(**options):
            cluster = Cluster(stack.enter_context(_control_plane(programs, **options)))
            stack.enter_context(cluster.cleanup)
            return cluster

        yield start


@pytest.fixture
def scheduler(request):
    """Starts `gangline run` with more arguments, on the shared cluster or the one in `on`.

    The test fails if its log holds a traceback, or if SIGTERM does not end it with code 0.
    """

    def finish(started):
        try:
            started.stop()
        finally:
            print(started.log())  # pytest shows it for failed tests only.

    def start(*arguments, on=None, kubeconfig=None, leader_elect=False, wait=True, **options):
        cluster = on or request.getfixturevalue("cluster")
        kubeconfig = kubeconfig or cluster.plane.service_account_kubeconfig(*ACCOUNT)
        started = Scheduler(cluster.plane, arguments, kubeconfig, leader_elect, **options)
        cluster.cleanup.callback(finish, started)
        if wait:
            started.wait_ready()
        return started

    return start


@pytest.fixture
def controllers(cluster, scheduler):
    """Starts `gangline run` with every controller, and more arguments."""
    cluster.create(manifests.controller_rbac(CONTROLLERS.values(), ACCOUNT[0]))
    return lambda *arguments: scheduler("--controllers", "all", *arguments)

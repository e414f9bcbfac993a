"""A PostgreSQL of the test's own, from Debian's package, on loopback."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import psycopg
import pytest

from gangline.sandbox.processes import free_port
from tests.cluster.support import wait_until

PASSWORD = "s3cret-word"


class Postgres:
    def __init__(self, programs):
        self._programs, self._port, self._names = programs, free_port(), count()
        self._folder = Path(tempfile.mkdtemp(prefix="gangline-postgres-"))
        self._options = {"cwd": self._folder, "env": {}, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # it refuses to run as root
            user = pwd.getpwnam("nobody")
            os.chown(self._folder, user.pw_uid, user.pw_gid)
            self._options |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        (self._folder / "password").write_text(PASSWORD)
        (self._folder / "password").chmod(0o644)
        flags = ["--username=gangline", "--pwfile=password", "--auth=scram-sha-256", "--no-sync"]
        subprocess.run([programs / "initdb", *flags, "-EUTF8", "data"], check=True, **self._options)
        self._process = None

    def url(self, database):
        return f"postgresql://gangline:{PASSWORD}@127.0.0.1:{self._port}/{database}"

    def new_database(self):
        self.start()
        name = f"history{next(self._names)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        if self._process is None:
            command = [self._programs / "postgres", "-Ddata", "-h127.0.0.1", f"-p{self._port}"]
            command += ["-F", "-c", "unix_socket_directories="]
            self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._options)
            wait_until(self._answers)

    def crash(self):
        """It stops at once, and has to recover when it starts again."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
            self._process = None

    def remove(self):
        self.crash()
        shutil.rmtree(self._folder)

    def _answers(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"postgres exited with code {self._process.returncode}")
        try:
            psycopg.connect(self.url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True


def running():
    """The body of a fixture."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    if not found[-1]:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("no PostgreSQL")
    server = Postgres(Path(found[-1]).parent)
    try:
        yield server
    finally:
        server.remove()


started = contextmanager(running)

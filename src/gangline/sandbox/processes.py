"""Child processes and a scratch folder that never outlive us."""

import os
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from gangline.sandbox.errors import SandboxError

# Leads the children's process group. Its input ends when we do, even by SIGKILL.
_KEEPER = 'read -r _; rm -rf -- "$1"; kill -s KILL 0'


def free_port() -> int:
    # Below the kernel's ephemeral range, or an outgoing connection could take the port
    # before the server binds it, or while it restarts.
    while True:
        port = 10_000 + secrets.randbelow(20_000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


class Process:
    """A child whose output goes to a log file."""

    def __init__(self, name: str, popen: subprocess.Popen[bytes], log: Path) -> None:
        self.name = name
        self.popen = popen
        self.began = time.monotonic()
        self._log = log

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def failure(self, problem: str) -> SandboxError:
        tail = "\n".join(line[:400] for line in self.log().splitlines()[-25:])
        return SandboxError(f"{self.name} {problem}. Its log ends:\n{tail}")

    def check(self) -> None:
        if (code := self.popen.poll()) is not None:
            raise self.failure(f"exited with code {code}")

    def wait_until(self, ready: Callable[[], object], timeout: float = 120) -> None:
        deadline = time.monotonic() + timeout
        while not ready():
            self.check()
            if time.monotonic() > deadline:
                raise self.failure(f"was not ready after {timeout:g} s")
            time.sleep(0.05)

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()


class Processes:
    """Owns children and a private folder. A terminal's Ctrl-C reaches us, not them."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="gangline-"))
        self._started: list[Process] = []
        self._keeper = subprocess.Popen(
            ["/bin/sh", "-c", _KEEPER, "gangline-keeper", self.folder],
            stdin=subprocess.PIPE,
            env={"PATH": os.environ.get("PATH", "") + os.pathsep + os.defpath},
            process_group=0,
        )

    def start(
        self, name: str, command: Sequence[str | Path], env: Mapping[str, str] | None = None
    ) -> Process:
        log = self.folder / f"{name}-{len(self._started)}.log"
        with log.open("wb") as output:
            try:
                popen = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=env,
                    process_group=self._keeper.pid,
                )
            except OSError as error:
                raise SandboxError(f"cannot start {command[0]}: {error.strerror}") from None
        self._started.append(Process(name, popen, log))
        return self._started[-1]

    def close(self) -> None:
        for process in reversed(self._started):
            process.kill()
        if self._keeper.returncode is None:
            self._keeper.communicate()

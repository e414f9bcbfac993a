"""Reads the scheduler's configuration file, and follows its changes."""

import asyncio
from collections.abc import Callable
from pathlib import Path

import structlog
from msgspec.structs import replace

from gangline.formats import config
from gangline.formats.documents import printable
from gangline.model.custom import Keys
from gangline.model.errors import InvalidError
from gangline.model.policy import Policy
from gangline.server import policies

log = structlog.get_logger()

_POLL_SECONDS = 1.0


def load(path: Path | None) -> tuple[Policy, list[str]]:
    """The policy for a command that calls no service, and its warnings. Raises InvalidError."""
    return (Policy(), []) if path is None else offline(contents(path), str(path))


def offline(data: bytes, name: str) -> tuple[Policy, list[str]]:
    policy, warnings = config.read(data, name)
    source = printable(name)
    if policy.extender:
        warnings.append(f"{source}: only `run` calls the extender, so here it allows everything")
    if policy.metrics:
        warnings.append(f"{source}: only `run` reads the nodes' loads, so here none is overloaded")
    return policies.load(replace(policy, extender=None), name), warnings


def contents(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(config.MAX_BYTES + 1)
    except OSError as error:
        problem = f"cannot be read: {error.strerror or error}"
        raise InvalidError(printable(str(path)), problem) from None


class ConfigFile:
    """The file is compared by content, as a mounted ConfigMap changes by swapping a link."""

    def __init__(self, path: Path, timed: policies.Timed = policies.ignore) -> None:
        """Raises InvalidError."""
        self._path, self._timed = path, timed
        data = contents(path)
        self._seen: bytes | str = data  # text says why there are no contents
        self._handled: bytes | str = data
        self._kept: Keys | None = None  # the labels and annotations that objects are read for
        self.policy = self._parse(data)
        self._kept = self.policy.keys_read

    async def follow(self, apply: Callable[[Policy], None]) -> None:
        if not self._path.is_file():  # a pipe can be read only once
            return
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if await asyncio.to_thread(self.reload):
                apply(self.policy)

    def reload(self) -> bool:
        """Returns whether there is a new policy."""
        before = self._seen
        try:
            self._seen = contents(self._path)
        except InvalidError as error:
            self._seen = str(error)
        # Half of a file that is being written may be valid, so a change must be seen twice.
        if self._seen != before or self._seen == self._handled:
            return False
        self._handled = self._seen
        try:
            if isinstance(self._seen, str):
                raise InvalidError("", self._seen)
            self.policy = self._parse(self._seen)
        except InvalidError as error:
            log.error("bad configuration; keeping the last good one", problem=str(error))
            return False
        return True

    def _parse(self, data: bytes) -> Policy:
        policy, warnings = config.read(data, str(self._path))
        policy = policies.load(policy, str(self._path), log.error, self._timed)
        if self._kept is not None and self._kept | policy.keys_read != self._kept:
            problem = "reading more labels or annotations takes a restart"
            raise InvalidError(printable(f"{self._path}: policies"), problem)
        self.in_force = data
        for warning in warnings:
            log.warning("configuration", problem=warning)
        log.info(
            "configuration loaded",
            preempt=policy.preempt,
            reclaim=policy.reclaim,
            reservations=policy.reservations,
        )
        return policy

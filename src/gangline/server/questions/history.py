"""`history` and `usage`, from the scheduler's database."""

import subprocess
import sys

import msgspec
from msgspec import Raw

from gangline.formats.questions import UnansweredError
from gangline.model.history import Reading, UsageWanted, Wanted
from gangline.server.questions.asked import Asked

_MOST_JOBS = 5001  # one more than is shown tells that there are more


def history(asked: Asked) -> Raw:
    wanted = asked.read(Wanted)
    if not 0 < wanted.limit <= _MOST_JOBS:
        raise UnansweredError(f"the scheduler tells of {_MOST_JOBS - 1} jobs at most")
    return read(asked, wanted)


def usage(asked: Asked) -> Raw:
    return read(asked, asked.read(UsageWanted))


def read(asked: Asked, wanted: Wanted | UsageWanted) -> Raw:
    """SQLite must not be used across a fork, so a new program reads it."""
    if asked.setup.history == "off":
        raise UnansweredError("the scheduler keeps no history")
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "gangline.history.reader"],
            input=msgspec.json.encode(Reading(asked.setup.history, asked.tenant, wanted)),
            capture_output=True,
            timeout=asked.seconds_left() - 1,
        )
    except subprocess.TimeoutExpired:
        raise UnansweredError("the history was not read in time; ask for less") from None
    if done.returncode:
        why = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        # It names the database, which is no tenant's business.
        raise UnansweredError("the history cannot be read" + f": {why}" * (not asked.tenant))
    return Raw(done.stdout)

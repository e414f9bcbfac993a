"""Tells the kinds of job history apart, and reads whichever it is given."""

import math
from typing import NamedTuple

from gangline.formats.documents import printable
from gangline.model.errors import InvalidError
from gangline.model.history import CREDENTIALS
from gangline.offline.simulation import job_table, slurm, trace
from gangline.offline.simulation.site import Site
from gangline.offline.simulation.workload import TimedJob

_MOST_BYTES = 256 * 2**20
_SQLITE = b"SQLite format 3\0"


class Workload(NamedTuple):
    jobs: list[TimedJob]  # from time 0, in order of submission
    notes: list[str]
    about: str


def read_jobs(
    location: str, site: Site, since: float = -math.inf, until: float = math.inf
) -> Workload:
    """`location` is a file, or the URL of a database. Raises InvalidError."""
    source = printable(location)
    if "://" in location or (data := _read(location)) is None:
        from gangline.offline.simulation import recorded  # SQLAlchemy is slow to import

        about = f"the history in {recorded.name_of(location)}"
        return Workload(*recorded.read(location, site, since, until), about)
    if (since, until) != (-math.inf, math.inf):
        raise InvalidError(source, "is a table, and --since and --until are only for a history")
    if len(data) > _MOST_BYTES:
        raise InvalidError(source, f"is larger than the limit of {_MOST_BYTES >> 20} MiB")
    if trace.lists_pods(data, source):
        return Workload(*trace.read_jobs(data, source), f"the Alibaba trace in {source}")
    if slurm.lists_jobs(data, source):
        return Workload(*slurm.read(data, source, site), f"Slurm's jobs in {source}")
    return Workload(*job_table.read(data, source, site), f"the jobs in {source}")


def _read(path: str) -> bytes | None:
    """This returns None for a SQLite database."""
    try:
        with open(path, "rb") as file:
            start = file.read(len(_SQLITE))
            return None if start == _SQLITE else start + file.read(_MOST_BYTES)
    except OSError as error:
        if CREDENTIALS.search(path):
            problem = "there is no such file, and a database's URL starts with postgresql://"
            raise InvalidError("the jobs", problem) from None
        raise InvalidError(printable(path), f"cannot be read: {error.strerror}") from None

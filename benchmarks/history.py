"""How long `usage` and `history` take over a million jobs, as whole commands."""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from gangline.formats.wire import timestamp
from gangline.history import schema, storing
from gangline.history.database import Database
from gangline.model.history import Batch, Event
from tests.support import postgres
from tests.support.history import job, run

DAY = 86400.0
YEAR = 365 * DAY
START = 1_767_225_600.0
_JOBS_AT_ONCE = 20_000
_PERCENT_BY_PODS = {1: 85, 2: 7, 4: 4, 8: 3, 32: 1}


def fill(database, jobs):
    """This stores a year's jobs as the writer does. It returns their pods and GPU-hours."""
    dice, pods, hours = random.Random(0), 0, 0.0
    schema.migrate(database)
    for first in range(0, jobs, _JOBS_AT_ONCE):
        batch = Batch(START + YEAR)
        for index in range(first, min(first + _JOBS_AT_ONCE, jobs)):
            team, submitted = dice.randrange(500), START + YEAR * index / jobs
            started = submitted + dice.expovariate(1 / 600)
            ended = started + dice.lognormvariate(7.5, 1.2)
            size = dice.choices(*zip(*_PERCENT_BY_PODS.items(), strict=True))[0]
            gpus = 8.0 if size > 1 else dice.choice((0.25, 0.5, 1.0, 1.0, 2.0, 4.0, 8.0))
            number, home = dice.getrandbits(63), {"queue": f"queue-{team % 200}"}
            home["namespace"] = f"team-{team}"
            times = {"submitted": submitted, "ended": ended}
            batch.jobs.append(job(number, name=f"job-{index}", **home, **times))
            text = "no node fits: 500 nodes without 8 nvidia.com/gpu free"
            waited = {"reason": "InsufficientResources", "message": text}
            batch.events.append(Event(job=number, key=str(index), at=submitted, **waited))
            fields = home | {"job": number, "gpus": gpus, "model": f"model-{dice.randrange(4)}"}
            fields |= {"outcome": "Evicted", "lost_from": started} if dice.random() < 0.03 else {}
            for rank in range(size):
                uid = str(uuid.UUID(int=dice.getrandbits(128)))
                batch.runs.append(run(uid, started, ended, pod=f"job-{index}-{rank}", **fields))
            pods, hours = pods + size, hours + size * gpus * (ended - started) / 3600
        with database.engine.begin() as connection:
            storing.store(connection, batch)
    database.engine.dispose()
    return pods, hours


def ask(location, *words):
    command = [sys.executable, "-m", "gangline", *words, "--history", location]
    began, cpu = time.monotonic(), _children_cpu()
    output = subprocess.run(command, check=True, capture_output=True).stdout
    took = f"{time.monotonic() - began:5.1f} s ({_children_cpu() - cpu:.1f} s of its own CPU)"
    print(f"  {took}  {' '.join(words)}")
    return output


def _children_cpu():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(name, location, jobs):
    database, cpu = Database(location), time.process_time()
    pods, hours = fill(database, jobs)
    size = f", {database.file.stat().st_size / 2**20:,.0f} MiB" if database.file else ""
    print(f"{name}: {jobs:,} jobs, {pods:,} pods{size}; {time.process_time() - cpu:.0f} s of CPU")
    reported = json.loads(ask(location, "usage", "-o", "json"))["gpuHours"]
    if abs(reported / hours - 1) > 1e-6:
        sys.exit(f"error: usage gives {reported} GPU-hours, and {hours} were stored")
    month = "--since", timestamp(START + 151 * DAY), "--until", timestamp(START + 181 * DAY)
    ask(location, "usage", *month, "--by", "queue")
    ask(location, "usage", "-o", "csv")
    ask(location, "history", f"job-{jobs // 2}")
    ask(location, "history", f"job-{jobs // 2}-0")
    ask(location, "history", "--queue", "queue-7", *month)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.history", description=__doc__)
    parser.add_argument("--jobs", type=int, default=1_000_000)
    parser.add_argument("--postgresql", action="store_true", help="start one, in place of SQLite")
    options = parser.parse_args()
    if options.postgresql:
        with postgres.started() as server:
            measure("PostgreSQL", server.new_database(), options.jobs)
    else:
        with tempfile.TemporaryDirectory() as folder:
            measure("SQLite", str(Path(folder, "history.db")), options.jobs)


if __name__ == "__main__":
    main()

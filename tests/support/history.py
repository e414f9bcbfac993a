"""History records with defaults, and a modelled cluster whose every replica records."""

import math

from gangline.history import schema, storing
from gangline.history.database import Database
from gangline.history.lives import lives
from gangline.history.usage import DIMENSIONS, usage
from gangline.model.history import Batch, JobRecord, Run, Wanted
from gangline.scheduler.history.recorder import Recorder


def job(id=1, **fields):
    named = {"namespace": "default", "name": f"job-{id}", "alias": "", "kind": "Pod", "queue": "q"}
    numbers = {"priority": 0, "submitted": 1.0, "stated_seconds": 0.0, "as_of": 1.0}
    return JobRecord(id=id, **named | numbers | fields)


def run(uid="a", started=3600.0, ended=None, **fields):
    named = {"job": 1, "pod": uid, "node": "n0", "queue": "q", "namespace": "default"}
    usual = {"model": "H100", "gpus": 8.0, "outcome": "Succeeded" if ended else ""}
    return Run(uid=uid, started=started, ended=ended, **named | usual | fields)


class Stored:
    def __init__(self, location):
        self.location, self.database = str(location), Database(str(location))
        schema.migrate(self.database)

    def put(self, *records, at=0.0, census=None):
        batch = Batch(at, census=census)
        for record in records:
            {JobRecord: batch.jobs, Run: batch.runs}.get(type(record), batch.events).append(record)
        return self.store(batch)

    def store(self, batch):
        with self.database.engine.begin() as connection:
            storing.store(connection, batch)
        return self

    def rows(self, table):
        with self.database.reading() as connection:
            return connection.execute(table.select().order_by(*table.primary_key)).all()

    def usage(self, since=0.0, until=math.inf, by=DIMENSIONS, **only):
        with self.database.reading() as connection:
            return usage(connection, since, until, by, only)

    def hours(self, *span):
        """Those used and those lost, in all."""
        rows = self.usage(*span).rows
        return sum(row.gpu_hours for row in rows), sum(row.lost_gpu_hours for row in rows)

    def lives(self, name="", **wanted):
        with self.database.reading() as connection:
            usual = {"since": 0.0, "until": math.inf, "limit": 100}
            return lives(connection, Wanted(name=name, **usual | wanted))


class Recorded(Stored):
    """Each replica passes on its records a second after a change, unless it is dead by then."""

    def __init__(self, world, location):
        super().__init__(location)
        self.world, self.recorders, self._due = world, {}, set()
        add = world.add_replica
        world.add_replica = lambda: self._follow(add())

    def flush(self):
        for replica in self.recorders:
            self._pass_on(replica)
        return self

    def _follow(self, replica):
        receive = replica.receive

        def receiving(*change):
            receive(*change)
            if replica not in self.recorders and not replica.core.missing():
                self.recorders[replica] = Recorder(replica.core, lambda: self.world.now)
                self.recorders[replica].begin()
            if replica in self.recorders and replica not in self._due:
                self._due.add(replica)
                self.world.after(1, lambda: self._pass_on(replica))

        replica.receive = receiving
        return replica

    def _pass_on(self, replica):
        self._due.discard(replica)
        if replica.alive:
            self.store(self.recorders[replica].take())

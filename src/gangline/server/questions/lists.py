"""`job list`, `queue list` and `node list`, from the running scheduler's ledger."""

from datetime import UTC, datetime

import msgspec

from gangline.formats.questions import UnansweredError
from gangline.model.history import UsageWanted
from gangline.model.overview import JobList, JobQuestion, NodeList, QueueList
from gangline.model.policy import ROOT
from gangline.model.privacy import hidden
from gangline.scheduler.overview.jobs import list_jobs
from gangline.scheduler.overview.nodes import list_nodes
from gangline.scheduler.overview.queues import list_queues
from gangline.scheduler.overview.slices import finish
from gangline.server.questions import history
from gangline.server.questions.asked import Asked


def jobs(asked: Asked) -> JobList:
    wanted, ledger = asked.read(JobQuestion), asked.core.ledger
    listed = finish(list_jobs(asked.core.engine, wanted, wanted.limit))
    listed.tenant = asked.tenant
    if asked.tenant:
        others = {job.namespace for job in ledger.jobs.values()} - {asked.tenant}
        for row in listed.jobs:
            row.message = hidden(row.message, others.__contains__)
    return listed


def queues(asked: Asked) -> QueueList:
    engine = asked.core.engine
    rows = {row.name: row for row in finish(list_queues(engine, asked.tenant))}
    listed = QueueList(queues=list(rows.values()), unrecorded="the history was not read in time")
    asked.offer(listed)
    month = datetime.fromtimestamp(asked.now, UTC).replace(day=1, hour=0, minute=0, second=0)
    wanted = UsageWanted(since=int(month.timestamp()), until=asked.now, by=["queue", "model"])
    try:
        used = msgspec.json.decode(history.read(asked, wanted))
    except UnansweredError as error:
        listed.unrecorded = str(error)
        return listed
    listed.unrecorded = ""
    for each in used["rows"]:
        model = each["labels"]["model"]
        for name in rows.keys() & {*engine.queues.ancestry(each["labels"]["queue"]), ROOT}:
            hours = rows[name].gpu_hours
            hours[model] = hours.get(model, 0.0) + each["gpu_hours"]
    return listed


def nodes(asked: Asked) -> NodeList:
    return finish(list_nodes(asked.core.engine, asked.now, for_tenant=bool(asked.tenant)))

"""The jobs that Gangline's own history has seen finish, as rows of the job table."""

import math
from collections import Counter
from collections.abc import Iterator

from gangline.formats.documents import printable
from gangline.history.database import Database
from gangline.history.finished import finished_jobs, unfinished_jobs
from gangline.model.policy import ROOT
from gangline.model.wording import count
from gangline.offline.simulation import job_table
from gangline.offline.simulation.site import Site
from gangline.offline.simulation.tables import Row
from gangline.offline.simulation.workload import TimedJob

_LONGEST_STATED = 1e9  # seconds


def name_of(location: str) -> str:
    """A URL may hold a password, which this leaves out."""
    return printable(Database(location, "the history").name)


def read(location: str, site: Site, since: float, until: float) -> tuple[list[TimedJob], list[str]]:
    """The jobs that ran on GPUs, and notes. Raises InvalidError."""
    source, odd = name_of(location), Counter[str]()

    def converted() -> Iterator[Row]:
        for job in finished_jobs(location, since, until):
            if not (gpus := math.ceil(round(job.gpus, 3))):
                odd["left out {} without GPUs"] += 1
                continue
            odd["rounded the shares of {} up to whole GPUs"] += gpus != round(job.gpus, 3)
            alike = job.pods and gpus % job.pods == 0 and gpus // job.pods <= site.node_gpus
            known = job.model in site.pools
            odd["{} whose GPU model the cluster lacks may use any"] += bool(job.model and not known)
            # Tenants wrote some of this. None of it may make the whole history unreadable.
            no_queue = job.queue.strip().lower() == ROOT or job.queue.strip().endswith(".")
            cells = {
                "name": f"{job.namespace}/{job.name}",
                "namespace": job.namespace,
                "queue": "" if no_queue else job.queue,
                "priority": str(min(max(job.priority, -(10**9)), 10**9)),
                "submit": f"{job.submit:.1f}",
                "run_time": f"{job.run_time:.1f}",
                "stated_time": f"{min(job.stated_time, _LONGEST_STATED):.0f}",
                "gpus": str(gpus),
                "pods": str(job.pods) if alike else "",
                "model": job.model if known else "",
            }
            yield Row(f"{source}: job {printable(job.name)}", cells)

    jobs = job_table.jobs_of(converted(), source, site, "finished jobs with GPUs in this span")
    live, unstarted = unfinished_jobs(location, since, until)
    odd["left out {} that had not ended"] = live
    odd["left out {} that never started"] = unstarted
    return jobs, [f"{source}: {text.format(count(n, 'job'))}" for text, n in odd.items() if n]

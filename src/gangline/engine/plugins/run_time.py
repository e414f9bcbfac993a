"""Refuses a pod that states a longer run time than its queue allows."""

from gangline.engine.ledger.members import has_begun, lack_now
from gangline.engine.ledger.records import PodInfo
from gangline.engine.plugins.interface import PreFilter
from gangline.model.reasons import Reason, Refusal
from gangline.model.wording import span


class RunTimePlugin(PreFilter):
    """Cutting it short would waste its whole run. A gang that has begun may still be mended."""

    def prefilter(self, info: PodInfo) -> Refusal | None:
        job = info.job
        most = self.ledger.rules(job.queue).max_run_seconds
        stated = min(info.options.run_seconds or 0, info.stated_seconds) if most else 0
        if stated <= most or (has_begun(job) and lack_now(job)):
            return None
        text = f"it states a run time of {span(stated)}, and queue {job.queue} allows {span(most)}"
        return Refusal(Reason.RUN_TIME, text)

"""Why a job waits, in the words that statuses, lists and plans all use."""

import math

from msgspec.structs import replace

from gangline.engine import Job
from gangline.formats import wire
from gangline.model.reasons import Refusal


def describe(refusal: Refusal, job: Job) -> str:
    """The message as this job should read it, with the start that a reservation expects."""
    sample = refusal.sample
    if sample and sample.job != job.key:  # alike jobs share a verdict, which names one's pod
        alike = (info.pod.name for info in job.pods.values() if info.pod.shape is sample.shape)
        refusal = replace(refusal, sample=replace(sample, name=next(alike, sample.name)))
    if job.reservation and (until := job.seniority.passed_until) < math.inf:
        refusal = refusal.noting(
            f"smaller and shorter jobs may pass it until {wire.timestamp(until)}"
        )
    if job.reservation and job.reservation.start < math.inf:
        refusal = refusal.noting(f"expected to start by {wire.timestamp(job.reservation.start)}")
    if job.provisioning:
        refusal = refusal.noting(job.provisioning)
    if job.reservation and job.reservation.firm:
        refusal = refusal.noting("room is kept for it until the other nodes arrive")
    return refusal.message

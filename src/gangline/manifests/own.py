"""The definitions of Gangline's own custom resources."""

from gangline.formats import kinds, questions
from gangline.formats.windows import LONGEST_REASON
from gangline.manifests.schema import (
    ANYTHING,
    FLAG,
    LABEL_SELECTOR,
    TEXT,
    TEXTS,
    define,
    one_of,
    record,
    text,
)
from gangline.model.api import Json

_TIME = text(format="date-time")
_WINDOW = record(
    "start",
    "end",
    start=_TIME,
    end=_TIME,
    nodeNames=TEXTS,
    nodeSelector=LABEL_SELECTOR,
    allNodes=FLAG,
    queue=TEXT,
    reason=text(maxLength=LONGEST_REASON),
    evict=FLAG,
    leadTime=TEXT,
    warnBefore=TEXT,
) | {
    "x-kubernetes-validations": [
        {"rule": "self.end > self.start", "message": "end must be later than start"},
        {
            "rule": "has(self.nodeNames) || has(self.nodeSelector) || has(self.allNodes)",
            "message": "needs nodeNames, nodeSelector or allNodes",
        },
    ]
}

_QUESTION = {
    "metadata": record(name=one_of(" ".join(questions.NAMES))),
    "spec": record(
        "about", about=text(maxLength=63), arguments=text(maxLength=questions.LONGEST_ARGUMENTS)
    ),
    "status": record(state=TEXT, message=TEXT, answer=TEXT),
}


def crds() -> list[Json]:
    """The spec of a kind that only the scheduler writes is kept as it comes."""
    return [
        define(
            kinds.NODE_WINDOW,
            {"spec": _WINDOW},
            status_subresource=False,
            Start="string .spec.start",
            End="string .spec.end",
            Queue="string .spec.queue",
            Evict="boolean .spec.evict",
            Reason="string .spec.reason",
        ),
        define(
            kinds.NODE_EXCLUSION,
            {"spec": record("until", since=_TIME, until=_TIME, condition=TEXT, message=TEXT)},
            status_subresource=False,
            Until="string .spec.until",
            Message="string .spec.message",
        ),
        define(
            kinds.USAGE_RECORD,
            {"spec": ANYTHING},
            status_subresource=False,
            Written="date .spec.at",
        ),
        define(
            kinds.ROOM_HOLD,
            {"spec": ANYTHING},
            status_subresource=False,
            Job="string .spec.job",
            Reason="string .spec.reason",
            Queue="string .spec.queue",
            Until="string .spec.until",
        ),
        *(
            define(kind, _QUESTION, About="string .spec.about", State="string .status.state")
            for kind in (kinds.QUESTION, kinds.CLUSTER_QUESTION)
        ),
    ]

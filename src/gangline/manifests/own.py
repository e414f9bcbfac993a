"""The definitions of Gangline's own custom resources."""

from gangline.formats import kinds
from gangline.manifests.schema import ANYTHING, define
from gangline.model.api import Json


def crds() -> list[Json]:
    """The spec of a kind that only the scheduler writes is kept as it comes."""
    return [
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
    ]

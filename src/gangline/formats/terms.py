"""The annotation in which a Binding records the terms that a pod was bound on."""

from collections.abc import Mapping
from functools import lru_cache

import msgspec

from gangline.formats import keys
from gangline.model.pods import LARGEST_TERM, Terms


def annotations(terms: Terms) -> dict[str, str]:
    written = {keys.BOUND_AS: msgspec.json.encode(terms).decode()}
    if terms.backfilled_until:
        written[keys.BACKFILLED_UNTIL] = str(terms.backfilled_until)
    return written


def read(namespace: str, given: Mapping[str, str]) -> Terms | None:
    """A pod whose record cannot be ours is treated like one that has none."""
    text = given.get(keys.BOUND_AS, "")
    terms = _decode(text) if 0 < len(text) < 4096 else None
    if terms and terms.queue and (not terms.group or terms.group.startswith(f"{namespace}/")):
        return terms
    return None


@lru_cache(maxsize=256)  # so that the pods of a gang share one object
def _decode(text: str) -> Terms | None:
    try:
        terms = msgspec.json.decode(text, type=Terms)
    except msgspec.DecodeError:
        return None
    numbers = [terms.priority, terms.cooldown_seconds, terms.backfilled_until, terms.turn_until]
    numbers += terms.run_seconds, terms.limit_seconds, terms.began
    return terms if max(map(abs, numbers)) <= LARGEST_TERM else None

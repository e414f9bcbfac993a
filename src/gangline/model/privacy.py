"""Keeps the names of one namespace's objects out of what another namespace reads."""

import re
from collections.abc import Callable

_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_NAMED = re.compile(
    rf"(?:\b(?P<kind>pod|claim|PodDisruptionBudget) )?"
    r"(?!\d+/\d+ )"  # as in "3/4 tasks"
    rf"(?<![-\w./])(?P<owner>{_LABEL})/{_LABEL}(?:\.{_LABEL})*(?![\w/])"
    rf"|\bnamespace (?P<namespace>{_LABEL})(?= has held)"
)


def named_for(reader: str, key: str, kind: str = "job") -> str:
    """This is what namespace `reader` is told of the object whose key is namespace/name."""
    return key if key.startswith(f"{reader}/") else f"a {kind} of another namespace"


def hidden(text: str, is_foreign: Callable[[str], bool]) -> str:
    """This takes the names out of a sentence that was written for an admin."""

    def hide(found: re.Match[str]) -> str:
        if not is_foreign(found["owner"] or found["namespace"]):
            return found[0]
        kind = found["kind"] or "job"
        return "another namespace" if found["namespace"] else f"a {kind} of another namespace"

    return _NAMED.sub(hide, text)

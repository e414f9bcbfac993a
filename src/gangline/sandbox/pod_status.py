"""The statuses that a simulated pod goes through, and when it ends."""

import math
from typing import NamedTuple

from gangline.formats.wire import timestamp
from gangline.model.api import Json

RUN_SECONDS = "sandbox.gangline.io/run-seconds"
EXIT_CODE = "sandbox.gangline.io/exit-code"
TERMINATED = 143

_RESIZE_PENDING = "PodResizePending"
_CONDITIONS = ("PodReadyToStartContainers", "ContainersReady", "Ready")


class Ending(NamedTuple):
    after_seconds: float
    exit_code: int
    reason: str = ""
    message: str = ""


def ending(pod: Json, default_run_seconds: float | None) -> Ending:
    """How a running pod ends if it is left alone."""
    annotations, spec = pod["metadata"].get("annotations", {}), pod["spec"]
    endless = default_run_seconds is None or spec["restartPolicy"] == "Always"
    try:
        seconds = float(annotations.get(RUN_SECONDS, math.inf if endless else default_run_seconds))
        code = int(annotations.get(EXIT_CODE, 0))
    except ValueError:
        seconds, code = math.nan, 0
    if not (seconds >= 0 and 0 <= code <= 255):
        problem = f"{RUN_SECONDS} takes a number from 0, and {EXIT_CODE} a whole one from 0 to 255"
        return Ending(0, 1, "InvalidAnnotation", problem)
    deadline = spec.get("activeDeadlineSeconds", math.inf)
    if deadline < seconds:
        return Ending(deadline, TERMINATED, "DeadlineExceeded", "The pod ran past its deadline")
    return Ending(seconds, code)


def running(pod: Json, address: str, now: float) -> Json:
    at = timestamp(now)
    return {
        "phase": "Running",
        "startTime": at,
        "podIP": address,
        "podIPs": [{"ip": address}],
        "conditions": [_condition(name, True, at) for name in ("Initialized", *_CONDITIONS)],
        **_containers(pod, {"running": {"startedAt": at}}, at),
    }


def resized(pod: Json, started: float) -> Json:
    since = timestamp(started)
    return {
        "conditions": [{"type": _RESIZE_PENDING, "$patch": "delete"}],
        **_containers(pod, {"running": {"startedAt": since}}, since),
    }


def resize_pending(reason: str, now: float) -> Json:
    return {"conditions": [_condition(_RESIZE_PENDING, True, timestamp(now)) | {"reason": reason}]}


def ended(pod: Json, end: Ending, started: float, now: float) -> Json:
    since, at = timestamp(started), timestamp(now)
    return {
        "phase": "Failed" if end.exit_code else "Succeeded",
        "reason": end.reason,
        "message": end.message,
        "conditions": [_condition(name, False, at) for name in _CONDITIONS],
        **_containers(pod, _exited(end.exit_code, since, at), since),
    }


def _condition(name: str, holds: bool, at: str) -> Json:
    return {"type": name, "status": str(holds), "lastTransitionTime": at}


def _exited(code: int, since: str, at: str) -> Json:
    reason = "Error" if code else "Completed"
    return {
        "terminated": {"exitCode": code, "reason": reason, "startedAt": since, "finishedAt": at}
    }


def _containers(pod: Json, state: Json, since: str) -> Json:
    done = _exited(0, since, since)
    return {
        "containerStatuses": [_container(main, state) for main in pod["spec"]["containers"]],
        "initContainerStatuses": [
            _container(init, state if init.get("restartPolicy") == "Always" else done)
            for init in pod["spec"].get("initContainers", ())
        ],
    }


def _container(container: Json, state: Json) -> Json:
    up = "running" in state
    return {
        "resources": container.get("resources", {}),
        "name": container["name"],
        "image": container["image"],
        "imageID": "",
        "ready": up,
        "started": up,
        "restartCount": 0,
        "state": state,
    }

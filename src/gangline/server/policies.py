"""Loads policies in Python from their entry points, and contains their faults."""

import copy
import math
import reprlib
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import redirect_stdout
from importlib.metadata import entry_points
from numbers import Real
from typing import Any, get_args

from msgspec.structs import replace

from gangline.formats.documents import printable
from gangline.model.custom import RETRY_SECONDS, CustomPolicy, Failure, Hook, Keys
from gangline.model.errors import InvalidError
from gangline.model.policy import Policy
from gangline.model.wording import count

ENTRY_POINTS = "gangline.policies"

# A policy runs on the scheduling thread, and pays for that from an allowance. The allowance grows
# with each call and with a part of the time that passes, up to the longest stall that we accept.
_MOST_SECONDS, _SECONDS_PER_CALL, _PART_OF_THE_TIME = 1.0, 100e-6, 0.1
_LONGEST_TEXT = 200
_EFFECTS = {
    "filter": "those nodes were closed to the pod",
    "score": "those nodes got 0",
    "order": "those jobs went last",
}

Report = Callable[..., object]
Timed = Callable[[str, str, float], object]  # takes a plugin's name, a hook and the seconds spent


def ignore(*_: object, **__: object) -> None:
    pass


def load(policy: Policy, source: str, report: Report = ignore, timed: Timed = ignore) -> Policy:
    """`report` logs a failure. Raises InvalidError."""
    loaded = []
    for index, named in enumerate(policy.custom):
        try:
            loaded.append(replace(named, code=Guard(named, _instance(named), report, timed)))
        except InvalidError as error:
            raise InvalidError(printable(f"{source}: policies[{index}]"), str(error)) from None
    return replace(policy, custom=tuple(loaded))


def _instance(named: CustomPolicy) -> object:
    installed = entry_points(group=ENTRY_POINTS)
    found = {each.value: each for each in installed.select(name=named.name)}
    if not found:
        names = printable(", ".join(sorted(installed.names))) or "none"
        raise InvalidError("", f"no policy named {named.name} is installed (installed: {names})")
    if len(found) > 1:
        raise InvalidError("", f"the name {named.name} is taken by {' and '.join(sorted(found))}")
    try:
        with redirect_stdout(sys.stderr):
            return found.popitem()[1].load()(**copy.deepcopy(named.arguments))
    except (Exception, SystemExit) as error:
        raise InvalidError("", f"policy {named.name} failed to load: {_said(error)}") from None


class _Overdue(BaseException):
    """This passes through a policy's own `except Exception`."""


class _RubbishError(Exception):
    pass


class Guard:
    """The guard turns an exception, a bad answer or an overrun into a Failure.

    Only a signal can stop code that never returns, so `ask` must be called on the main thread.
    """

    def __init__(
        self, named: CustomPolicy, instance: object, report: Report, timed: Timed = ignore
    ) -> None:
        self._named, self._instance, self._report, self._timed = named, instance, report, timed
        self.keys = Keys(self._declared("labels"), self._declared("annotations"))
        self.hooks: Collection[Hook] = [
            hook for hook in get_args(Hook) if callable(getattr(instance, hook, None))
        ]
        if not self.hooks:
            raise InvalidError("", f"policy {named.name} has no method filter, score or order")
        self._counts = Counter[Hook](dict.fromkeys(self.hooks, 0))
        self.failures: Mapping[Hook, int] = self._counts
        self._first: dict[Hook, str] = {}
        self._reported_at: dict[Hook, float] = {}
        self._allowance, self._paid_at = _MOST_SECONDS, time.monotonic()
        self._paused_until = -math.inf

    def _declared(self, attribute: str) -> frozenset[str]:
        keys = getattr(self._instance, attribute, ())
        if type(keys) in (list, tuple, set, frozenset) and all(type(key) is str for key in keys):
            return frozenset(keys)
        raise InvalidError("", f"`{attribute}` of policy {self._named.name} must be a list of keys")

    def ask(self, hook: Hook, calls: Sequence[tuple[object, ...]]) -> list[Any]:
        answers: list[Any] = []
        began = time.monotonic()
        if began >= self._paused_until:
            earned = len(calls) * _SECONDS_PER_CALL + (began - self._paid_at) * _PART_OF_THE_TIME
            self._allowance = min(max(self._allowance, 0) + earned, _MOST_SECONDS)
            self._call_in_time(hook, calls, answers)
            self._paid_at = time.monotonic()
            self._allowance -= self._paid_at - began
            self._timed(self._named.name, hook, self._paid_at - began)
            if self._allowance <= 0:
                self._paused_until = self._paid_at + RETRY_SECONDS
        if left := len(calls) - len(answers):
            answers += [self._failed(hook, "it was too slow, and is paused", left)] * left
        return answers

    def _call_in_time(
        self, hook: Hook, calls: Sequence[tuple[object, ...]], answers: list[Any]
    ) -> None:
        handler = signal.signal(signal.SIGALRM, _interrupt)
        timer = signal.setitimer(signal.ITIMER_REAL, 0)
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, self._allowance)
                with redirect_stdout(sys.stderr):  # stdout may be carrying JSON
                    for arguments in calls:
                        answers.append(self._call(hook, arguments))
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except _Overdue:
            pass
        finally:
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, *timer)

    def _call(self, hook: Hook, arguments: tuple[object, ...]) -> object:
        try:
            return _checked(hook, getattr(self._instance, hook)(*arguments))
        except _RubbishError as error:
            return self._failed(hook, _brief(str(error)))
        except (_Overdue, KeyboardInterrupt):
            raise
        except BaseException as error:
            return self._failed(hook, _said(error), error=error)

    def _failed(
        self, hook: Hook, text: str, calls: int = 1, error: BaseException | None = None
    ) -> Failure:
        self._counts[hook] += calls
        self._first.setdefault(hook, text)
        if (now := time.monotonic()) >= self._reported_at.get(hook, -math.inf) + RETRY_SECONDS:
            self._reported_at[hook] = now
            name = self._named.name
            self._report("policy failed", policy=name, hook=hook, problem=text, exc_info=error)
        return Failure(text)

    def problems(self) -> list[str]:
        effects = _EFFECTS | ({"filter": "it was ignored"} if self._named.ignorable else {})
        return [
            f"policy {self._named.name}: {count(self._counts[hook], 'call')} of {hook} failed, "
            f"so {effects[hook]}; the first: {text}"
            for hook, text in self._first.items()
        ]


def _interrupt(*_: object) -> None:
    raise _Overdue


def _checked(hook: Hook, answer: object) -> object:
    """The engine gets only plain values, whose comparisons cannot run a policy's code."""
    if hook == "filter":
        if type(answer) is bool:
            return answer
        if isinstance(answer, str) and answer:
            return _brief(answer)
        wanted = "True, False or a reason"
    else:
        number = float(answer) if isinstance(answer, Real) else math.nan
        if math.isfinite(number) and (hook == "order" or 0 <= number <= 100):
            return number
        wanted = "a finite number" if hook == "order" else "a number from 0 to 100"
    raise _RubbishError(f"it returned {reprlib.repr(answer)}, not {wanted}")


def _said(error: BaseException) -> str:
    try:
        return _brief(f"{type(error).__name__}: {error}".removesuffix(": "))
    except Exception:
        return type(error).__name__


def _brief(text: str) -> str:
    return printable(str.__str__(text)[:_LONGEST_TEXT])

"""Running totals of GPU time, for Prometheus. They need no database."""

from msgspec import Struct

from gangline.model.history import Run

Labels = tuple[str, str, str]  # queue, namespace and GPU model

_IDLE_SECONDS = 24 * 3600.0


class Total(Struct, gc=False):
    at: float
    gpus: float = 0.0  # in use since then
    seconds: float = 0.0  # until then
    lost_seconds: float = 0.0

    def used(self, now: float) -> float:
        return self.seconds + self.gpus * max(now - self.at, 0.0)


class Totals:
    """These count from the start of the process."""

    def __init__(self) -> None:
        self.by_labels: dict[Labels, Total] = {}
        self._users: dict[tuple[Labels, str], int] = {}  # of each set of claims

    def count(self, run: Run, sign: int, now: float) -> None:
        """A run begins to hold its GPUs, or with a sign of -1 ceases to."""
        if not run.gpus:
            return
        labels, gpus = (run.queue, run.namespace, run.model), run.gpus
        if run.claims:
            key = labels, run.claims
            others = self._users.pop(key, 0) - (sign < 0)
            if users := others + (sign > 0):
                self._users[key] = users
            gpus -= run.claimed_gpus * bool(others)
        total = self.by_labels.get(labels) or self.by_labels.setdefault(labels, Total(now))
        total.seconds, total.at = total.used(now), max(now, total.at)
        total.gpus = max(total.gpus + sign * gpus, 0.0)
        if sign < 0 and run.ended and run.lost_from:
            total.lost_seconds += gpus * (run.ended - run.lost_from)

    def forget_idle(self, now: float) -> None:
        """Namespaces come and go, and their series must not pile up."""
        kept = self.by_labels.items()
        self.by_labels = {k: t for k, t in kept if t.gpus > 1e-6 or t.at > now - _IDLE_SECONDS}

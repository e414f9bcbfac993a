"""What evicting its pods does to a batch Job, on its own or in a JobSet."""

from gangline.formats.wire import Wire

POLICY_REASON = "PodFailurePolicy"
_DEFAULT_LIMIT = 6
_KILLED = (137, 143)  # the exit codes after SIGKILL and SIGTERM


class _OnCondition(Wire):
    type: str = ""
    status: str = "True"


class _OnCodes(Wire):
    operator: str = ""
    values: tuple[int, ...] = ()


class _Rule(Wire):
    action: str = ""
    on_pod_conditions: tuple[_OnCondition, ...] | None = None
    on_exit_codes: _OnCodes | None = None

    @property
    def matches_eviction(self) -> bool:
        if codes := self.on_exit_codes:
            return any((code in codes.values) == (codes.operator == "In") for code in _KILLED)
        return _OnCondition("DisruptionTarget") in (self.on_pod_conditions or ())


class _Policy(Wire):
    rules: tuple[_Rule, ...] = ()


class Retries(Wire):
    """These are the fields of a Job's spec that say when it fails."""

    backoff_limit: int | None = None
    backoff_limit_per_index: int | None = None
    pod_failure_policy: _Policy = _Policy()

    def failure(self, pods: int) -> str:
        """The reason with which the Job fails once so many pods are evicted, or nothing."""
        matching = (each.action for each in self.pod_failure_policy.rules if each.matches_eviction)
        action = next(matching, "Count")
        if action == "Ignore" or not pods:
            return ""
        if action == "FailJob":
            return POLICY_REASON
        if action == "FailIndex" or self.backoff_limit_per_index == 0:
            return "FailedIndexes"
        limit = self.backoff_limit
        if limit is None and self.backoff_limit_per_index is None:
            limit = _DEFAULT_LIMIT
        return "BackoffLimitExceeded" if limit is not None and pods > limit else ""


def rule(action: str) -> str:
    return f"{{action: {action}, onPodConditions: [{{type: DisruptionTarget}}]}}"

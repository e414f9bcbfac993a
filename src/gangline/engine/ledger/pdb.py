"""Finds the disruption budgets that cover a pod, without trying every one."""

from gangline.model.groups import DisruptionBudget
from gangline.model.pods import Pod
from gangline.model.selectors import matches


class DisruptionBudgets:
    """This index files each PodDisruptionBudget under a label that its selector requires."""

    def __init__(self, budgets: dict[str, DisruptionBudget]) -> None:
        # By namespace and a label that its pods must have, or by namespace alone.
        self._index: dict[tuple[str, ...], list[DisruptionBudget]] = {}
        for key, budget in budgets.items():
            named = [r for r in budget.selector or () if r.operator == "In"]
            # Many budgets may share their first label, but seldom all of them.
            options = [[(key.partition("/")[0], r.key, v) for v in set(r.values)] for r in named]
            places = min(options, key=self._crowding, default=None)
            for place in [(key.partition("/")[0],)] if places is None else places:
                self._index.setdefault(place, []).append(budget)

    def _crowding(self, places: list[tuple[str, str, str]]) -> int:
        return sum(len(self._index.get(place, ())) for place in places)

    def of(self, pod: Pod) -> list[DisruptionBudget]:
        if not self._index:
            return []
        places = [(pod.namespace,), *((pod.namespace, *label) for label in pod.labels.items())]
        return [
            budget
            for place in places
            for budget in self._index.get(place, ())
            if budget.selector is not None and matches(budget.selector, pod.labels)
        ]

"""Features of a mixed cluster: GPU models, node groups, taints and scattered use."""

from collections import defaultdict

from gangline.formats import kinds
from tests.faults import gangs, objects
from tests.faults.features import Feature
from tests.faults.objects import dig, labels_of, name_of, node_of
from tests.support import build

MODEL, NODE_GROUP = "nvidia.com/gpu.product", "volcano.sh/nodegroup-name"
MODELS, NODE_GROUPS = ("a100", "h100"), ("east", "west")
TAINT = {"key": "dedicated", "effect": "NoSchedule"}


def pools_of(node):
    labels = labels_of(node) if node else {}
    return [labels[name] for name in (MODEL, NODE_GROUP) if name in labels]


class Pools(Feature):
    """Two GPU models, and perhaps two node groups across them."""

    def furnish(self, dice, nodes):
        grouped = dice.random() < 0.3
        for node in nodes:
            node["metadata"]["labels"][MODEL] = dice.choice(MODELS)
            if grouped and dice.random() < 0.8:
                node["metadata"]["labels"][NODE_GROUP] = dice.choice(NODE_GROUPS)
        return []

    def dress(self, dice, draft):
        if dice.random() < 0.3:
            draft.add({"spec": {"nodeSelector": {MODEL: dice.choice(MODELS)}}})

    def forbids(self, pod, node, view):
        wanted = dig(pod, "spec", "nodeSelector", MODEL)
        return "it is another model" if wanted and wanted != labels_of(node)[MODEL] else None

    def doubts(self, members, taken, used, view):
        return bool(_mixed(members, view))

    def judge_placement(self, placed, members, view, search):
        """A gang mixes models only if no one model would hold it on an idle cluster."""
        before = [pod for pod in members if pod not in placed]
        if (
            not _mixed(members, view)
            or _mixed(before, view)
            or gangs.minimum_of(placed[0], view) < 2
        ):
            return
        peers = [p for p in gangs.peers_of(placed[0], view) if gangs.is_waiting(p) or p in before]
        whole = {objects.key_of(p): p | {"spec": p["spec"] | {"nodeName": ""}} for p in peers}
        kind, key = gangs.group_id(placed[0])
        group = view[kind][key] | {"spec": view[kind][key]["spec"] | {"minMember": len(whole)}}
        idle = view | {kinds.POD: whole, kind: {key: group}}
        possible = search.fits(next(iter(whole.values())), idle)
        assert not possible, f"the alike pods of {key} were placed on two models"


def _mixed(pods, view):
    """Whether pods that ask for the same, GPUs included, are on several models."""
    models = defaultdict(set)
    for pod in filter(objects.holds_room, pods):
        requests, node = objects.requests_of(pod), view[kinds.NODE].get(node_of(pod))
        if node and (build.GPU in requests or "resourceClaims" in pod["spec"]):
            models[frozenset(requests.items())].add(labels_of(node)[MODEL])
    return any(len(each) > 1 for each in models.values())


class Taints(Feature):
    def furnish(self, dice, nodes):
        for node in nodes[1:]:
            if dice.random() < 0.4:
                node["spec"]["taints"] = [TAINT]
        return []

    def dress(self, dice, draft):
        if dice.random() < 0.3:
            draft.add({"spec": {"tolerations": [TAINT | {"operator": "Exists"}]}})


class ScatteredUse(Feature):
    """Another scheduler's pods leave odd numbers of cards free."""

    def furnish(self, dice, nodes):
        names = [name_of(node) for node in nodes if dice.random() < 0.5]
        return [
            build.pod(f"foreign-{on}", gpus=dice.choice((1, 1, 2)), on=on, schedulerName="other")
            for on in names
        ]


class ElasticGangs(Feature):
    def dress(self, dice, draft):
        if dice.random() < 0.3:
            draft.size = dice.randint(2, 4)
            draft.add(group={"spec": {"minMember": dice.randint(1, draft.size - 1)}})

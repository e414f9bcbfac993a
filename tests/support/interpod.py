"""Pieces of a pod's spec that ask something of other pods."""

from tests.support.build import node

HOST = "kubernetes.io/hostname"
ZONE = "topology.kubernetes.io/zone"


def zones(**sizes):
    """zones(a=2, b=1) makes the nodes a0, a1 and b0."""
    return [node(f"{z}{i}", labels={ZONE: z}) for z, size in sizes.items() for i in range(size)]


def term(app, key=ZONE, **fields):
    return {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key, **fields}


def _affinity(side, terms, weight):
    if weight:
        wishes = [{"weight": weight, "podAffinityTerm": each} for each in terms]
        return {"affinity": {side: {"preferredDuringSchedulingIgnoredDuringExecution": wishes}}}
    return {"affinity": {side: {"requiredDuringSchedulingIgnoredDuringExecution": list(terms)}}}


def near(*terms, weight=0):
    return _affinity("podAffinity", terms, weight)


def apart(*terms, weight=0):
    return _affinity("podAntiAffinity", terms, weight)


def spread(app, key=ZONE, **fields):
    constraint = term(app, key, maxSkew=1, whenUnsatisfiable="DoNotSchedule") | fields
    return {"topologySpreadConstraints": [constraint]}


def app(name, **labels):
    return {"labels": {"app": name, **labels}}

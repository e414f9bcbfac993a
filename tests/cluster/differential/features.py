"""What a case may contain. A feature is a function that edits a Case, and one row here."""

from tests.cluster.differential import company, fit, volumes
from tests.cluster.differential.case import Case

# In the order in which they apply, each with how often it leads a case.
FEATURES = {
    fit.resources: 2,
    fit.resize: 1,
    fit.lifecycle: 0,
    fit.node_affinity: 1,
    fit.taints: 1,
    fit.ports: 1,
    company.pod_affinity: 3,
    company.anti_affinity: 3,
    company.spread: 4,
    volumes.bound_volumes: 1,
    volumes.unready_claims: 1,
    volumes.static_volumes: 1,
    volumes.provisioning: 1,
    volumes.attach_limits: 1,
    volumes.volume_conflicts: 1,
}
# With many rules at once nearly every verdict is no, which proves little.
_ALSO = 0.12


def generate(seed, lead=""):
    """A case about one feature, by chance or by name, with a few others mixed in."""
    case = Case(seed)
    leaders = {f: weight for f, weight in FEATURES.items() if lead in ("", f.__name__)}
    (leader,) = case.random.choices(list(leaders), list(leaders.values()))
    for feature, weight in FEATURES.items():
        if feature is leader or case.chance(_ALSO if weight else 0.5):
            feature(case)
            case.features.append(feature.__name__)
    return case

"""Roles for Gangline's users, which Kubernetes adds to its own view, edit and admin."""

from gangline.formats import kinds
from gangline.manifests.access import NAME, RBAC, rule
from gangline.model.api import Json

_READ, _WRITE = "get list watch", "create update patch delete deletecollection"
_JOBS = (
    kinds.VOLCANO_JOB,
    kinds.VOLCANO_CRON_JOB,
    kinds.JOB_FLOW,
    kinds.JOB_TEMPLATE,
    kinds.MPI_JOB,
    kinds.VOLCANO_GROUP,
    kinds.COSCHEDULING_GROUP,
)


def user_roles() -> list[Json]:
    """Kubernetes adds view to edit, and edit to admin.

    A right to a cluster-scoped kind has no effect through a RoleBinding. So only those who may
    view every namespace get ClusterQuestions.
    """
    view = [
        rule(kind, "", "create get delete") for kind in (kinds.QUESTION, kinds.CLUSTER_QUESTION)
    ]
    view += [rule(kind, "", _READ) for kind in (*_JOBS, kinds.QUEUE)]
    edit = [rule(kind, "", _WRITE) for kind in _JOBS]
    edit.append(rule(kinds.COMMAND, "", "create get"))
    return [_role("view", view, "view", "edit", "admin"), _role("edit", edit, "edit", "admin")]


def _role(name: str, rules: list[Json], *parts_of: str) -> Json:
    labels = {f"{RBAC}/aggregate-to-{role}": "true" for role in parts_of}
    metadata = {"name": f"{NAME}-{name}", "labels": labels}
    return {"apiVersion": f"{RBAC}/v1", "kind": "ClusterRole", "metadata": metadata, "rules": rules}

"""The place of Gangline's requests in API Priority and Fairness."""

from gangline.formats import kinds
from gangline.manifests.access import DEFAULT_NAMESPACE, NAME
from gangline.model.api import Json


def flow_schema(namespace: str = DEFAULT_NAMESPACE) -> Json:
    """Gives the Lease the priority level of the control plane's own elections.

    Without it a renewal queues in `workload-low`, behind our binds and every other workload.
    """
    account = {"kind": "ServiceAccount", "serviceAccount": {"name": NAME, "namespace": namespace}}
    leases = {
        "apiGroups": [kinds.LEASE.group],
        "resources": [kinds.LEASE.plural],
        "namespaces": [namespace],
        "verbs": ["*"],
    }
    return {
        "apiVersion": "flowcontrol.apiserver.k8s.io/v1",
        "kind": "FlowSchema",
        "metadata": {"name": f"{NAME}-leader-election"},
        "spec": {
            "priorityLevelConfiguration": {"name": "leader-election"},
            # As the built-in workload-leader-election, which covers only kube-system.
            "matchingPrecedence": 200,
            "distinguisherMethod": {"type": "ByUser"},
            "rules": [{"subjects": [account], "resourceRules": [leases]}],
        },
    }

"""What a cluster needs before Gangline can run in it."""

from gangline.manifests.access import DEFAULT_NAMESPACE, NAME, controller_rbac, rbac, shadow_rbac
from gangline.manifests.definitions import crds
from gangline.manifests.flow_control import flow_schema
from gangline.manifests.policies import policies
from gangline.manifests.users import user_roles

__all__ = [
    "DEFAULT_NAMESPACE",
    "NAME",
    "controller_rbac",
    "crds",
    "flow_schema",
    "policies",
    "rbac",
    "shadow_rbac",
    "user_roles",
]

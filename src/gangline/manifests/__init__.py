"""What a cluster needs before Gangline can run in it."""

from gangline.manifests.access import DEFAULT_NAMESPACE, NAME, controller_rbac, rbac, shadow_rbac
from gangline.manifests.definitions import crds

__all__ = ["DEFAULT_NAMESPACE", "NAME", "controller_rbac", "crds", "rbac", "shadow_rbac"]

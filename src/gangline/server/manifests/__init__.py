"""What a cluster needs before Gangline can run in it."""

from gangline.server.manifests.access import DEFAULT_NAMESPACE, NAME, rbac
from gangline.server.manifests.definitions import crds

__all__ = ["DEFAULT_NAMESPACE", "NAME", "crds", "rbac"]

"""`gangline manifests`."""

import re
import sys
from typing import Annotated

import typer

from gangline import manifests as ours
from gangline.controllers import catalog
from gangline.model.errors import InvalidError


def manifests(
    namespace: Annotated[
        str, typer.Option(help="Where the service account and its Lease live.")
    ] = ours.DEFAULT_NAMESPACE,
    crds: Annotated[
        bool, typer.Option(help="Include the CRDs. Leave them out if upstream's are installed.")
    ] = True,
    rbac: Annotated[
        bool, typer.Option(help="Include the namespace, service account, roles and FlowSchema.")
    ] = True,
    policies: Annotated[
        bool, typer.Option(help="With the roles, include the policies that limit tenants' edits.")
    ] = True,
    scheduler_name: Annotated[
        list[str] | None,
        typer.Option(help="The policies cover its pods. Repeatable.", show_default=ours.NAME),
    ] = None,
    controllers: Annotated[
        str, typer.Option(help="Add the rights that these controllers need, as named for `run`.")
    ] = "",
    shadow: Annotated[
        bool, typer.Option("--shadow", help="Print only a read-only account, for `run --shadow`.")
    ] = False,
) -> None:
    """Print the CRDs, RBAC rules, FlowSchema and admission policies, for `kubectl apply -f -`."""
    import msgspec
    import yaml

    if not re.fullmatch("[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", namespace):
        problem = "must be up to 63 lower-case letters, digits and inner hyphens"
        raise typer.BadParameter(problem, param_hint="--namespace")
    try:
        named = catalog.named(controllers.split(",")).values()
    except InvalidError as error:
        raise typer.BadParameter(error.problem, param_hint=error.field) from None
    roles = [*ours.rbac(namespace), *ours.user_roles(), ours.flow_schema(namespace)]
    roles += ours.policies(scheduler_name or [ours.NAME]) if policies else []
    roles += ours.controller_rbac(named, namespace)
    objects = (ours.crds() if crds else []) + (roles if rbac else [])
    if shadow and named:
        raise typer.BadParameter("cannot be given with --shadow", param_hint="--controllers")
    objects = ours.shadow_rbac(namespace) if shadow else objects
    # Through JSON, so that shared parts are written out rather than as YAML anchors.
    documents = msgspec.json.decode(msgspec.json.encode(objects))
    yaml.safe_dump_all(documents, sys.stdout, sort_keys=False, default_flow_style=None, width=100)

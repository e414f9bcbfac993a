"""Argo's Workflow. Each step is a job of its own, so only how it retries matters here."""

from gangline.formats.wire import Object, Wire


class _Retry(Wire):
    retry_policy: str = ""
    expression: str = ""


class _Template(Wire):
    retry_strategy: _Retry | None = None


class _Reference(Wire):
    name: str = ""


class _Spec(_Template):
    template_defaults: _Template = _Template()
    templates: tuple[_Template, ...] = ()
    workflow_template_ref: _Reference | None = None


class _Status(Wire):
    stored_templates: dict[str, _Template] = {}
    stored_workflow_template_spec: _Spec | None = None


class WorkflowObject(Object):
    spec: _Spec = _Spec()
    status: _Status = _Status()


def eviction_remedy(source: WorkflowObject) -> str:
    """An author who has one step retry errors is taken to have thought of the others."""
    spec = source.status.stored_workflow_template_spec or source.spec
    if spec is source.spec and spec.workflow_template_ref:
        return ""
    stored = source.status.stored_templates.values()
    for holder in (spec, spec.template_defaults, *spec.templates, *stored):
        retry = holder.retry_strategy
        if retry and (retry.expression or retry.retry_policy in ("OnError", "Always")):
            return ""
    return "set spec.retryStrategy: {retryPolicy: OnError, limit: 10}"

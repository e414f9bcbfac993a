"""The settings that name services outside the scheduler: `extender`, `usage` and `metrics`."""

import re
from urllib.parse import urlsplit

from gangline.formats.config_arguments import Arguments, Off, Settings
from gangline.formats.node_load import ADAPTOR, QUERIES
from gangline.model.api import Json
from gangline.model.errors import InvalidError
from gangline.model.extender import Extender
from gangline.model.node_load import LoadRules, MetricsSource
from gangline.model.quantity import CPU, MEMORY

_SHORT = {CPU: "cpu", MEMORY: "mem"}


def _url(text: str) -> str:
    """This returns nothing for what is no HTTP address."""
    try:
        parts = urlsplit(text)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return ""
    return text.rstrip("/") if valid and re.fullmatch(r"[!-~]+", text) else ""


def extender(settings: Settings, arguments: Arguments, off: Off) -> None:
    def verb(name: str, switch: str) -> str:
        path = arguments.text(f"extender.{name}Verb")
        return "" if switch in off else path

    read = Extender(
        url=_url(arguments.text("extender.urlPrefix")),
        timeout_seconds=arguments.duration("extender.httpTimeout", 1.0) or 1.0,
        ignorable=arguments.flag("extender.ignorable", False),
        resources=frozenset(arguments.names("extender.managedResources")),
        predicate=verb("predicate", "enablePredicate"),
        prioritize=verb("prioritize", "enableNodeOrder"),
        enqueueable=verb("jobEnqueueable", "enableJobEnqueued"),
    )
    if read.predicate or read.prioritize or read.enqueueable:
        if not read.url:  # going on without it would place pods that it may forbid
            raise InvalidError("extender.urlPrefix", "must be an http:// or https:// address")
        settings.set(extender=read)
    # Without its veto we could evict the very pods that it protects.
    for name, action in (("preemptable", "preempt"), ("reclaimable", "reclaim")):
        if verb(name, f"enable{name.title()}") and getattr(settings.policy, action):
            settings.set(**{action: False})
            arguments.warn(f"extender.{name}Verb", f"is not supported, so {action} is turned off")


def usage(settings: Settings, arguments: Arguments, off: Off) -> None:
    usual = LoadRules()
    with arguments.section("thresholds") as section:
        thresholds = {r: section.number(key, 80, 0, 100) / 100 for r, key in _SHORT.items()}
    weight = arguments.whole("usage.weight", usual.weight)
    with arguments.section("estimator") as estimator:
        estimator.only(0, "burst_ratio")
        rules = LoadRules(
            weight=0 if "enableNodeOrder" in off else weight,
            weights={name: arguments.whole(f"{name}.weight", 1) for name in _SHORT},
            thresholds={} if "enablePredicate" in off else thresholds,
            request_ratio=estimator.number("request_ratio", usual.request_ratio, 0, 1),
            least={
                CPU: estimator.amount("be_cpu", CPU, usual.least[CPU], 1),
                MEMORY: estimator.amount("be_mem", MEMORY, usual.least[MEMORY], 2**20),
            },
            risk_threshold=estimator.number("risk_threshold", usual.risk_threshold, 0, 1),
            risk_factor=estimator.factor("risk_factor", usual.risk_factor),
        )
    settings.set(node_load=rules)


def metrics(settings: Settings, section: Json | None) -> None:
    """This comes after the plugins. Volcano's code takes dotted keys, and its manual nests them."""
    if settings.policy.node_load is None:
        if section is not None:
            settings.warn("key metrics does nothing without the usage plugin")
        return
    flat: Json = {}
    for key, value in (section or {}).items():
        flat |= {f"{key}.{k}": v for k, v in value.items()} if type(value) is dict else {key: value}
    usual = MetricsSource(type="")
    with Arguments(settings, "metrics", flat) as arguments:
        unchecked = str(arguments.left.pop("tls.insecureSkipVerify", "")).lower() == "true"
        source = MetricsSource(
            type=arguments.text("type") or "prometheus",
            address=_url(arguments.text("address")),
            interval_seconds=max(arguments.duration("interval", 0) or usual.interval_seconds, 1),
            verify_tls=not unchecked,
            index=arguments.text("elasticsearch.index") or usual.index,
            hostname_field=arguments.text("elasticsearch.hostnameFieldName")
            or usual.hostname_field,
            username=arguments.text("elasticsearch.username"),
            password=arguments.text("elasticsearch.password"),
        )
    if source.type not in QUERIES:
        settings.warn(f"plugin usage does nothing: metrics.type is not one of {', '.join(QUERIES)}")
    elif not source.address and source.type != ADAPTOR:
        settings.warn("plugin usage does nothing without an http:// or https:// metrics.address")
    else:
        settings.set(metrics=source)

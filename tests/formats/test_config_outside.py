import json

import pytest

from gangline.formats import config, extender
from gangline.model.errors import InvalidError
from gangline.model.extender import Extender
from gangline.model.node_load import LoadRules, MetricsSource
from gangline.server.config import load

URL = "http://service.invalid"
ASKS = {"extender.urlPrefix": f"{URL}/", "extender.predicateVerb": "p"}
USUAL = ("priority", "gang", "predicates", "proportion", "conformance", "pdb", "cdp")


def text(name, arguments, metrics=None, **switches):
    plugins = [
        *({"name": each} for each in USUAL),
        {"name": name, "arguments": arguments} | switches,
    ]
    body = {"actions": "allocate, backfill, preempt, reclaim", "tiers": [{"plugins": plugins}]}
    return json.dumps(body | ({"metrics": metrics} if metrics else {})).encode()


def read(*arguments, **more):
    policy, warnings = config.read(text(*arguments, **more), "f")
    return policy, "\n".join(warnings)


def test_an_extenders_arguments():
    more = {"prioritizeVerb": "s", "httpTimeout": "100ms", "managedResources": ["a/b"]}
    arguments = ASKS | {f"extender.{name}": value for name, value in more.items()}
    policy, warnings = read("extender", arguments, enableNodeOrder=False)
    assert policy.extender == Extender(
        url=URL, predicate="p", timeout_seconds=0.1, resources=frozenset({"a/b"})
    )
    assert not warnings


@pytest.mark.parametrize(
    "verb",
    ["onSessionOpen", "onSessionClose", "queueOverused", "jobEnqueued", "jobReady", "allocateFunc"],
)
def test_other_verbs_are_warned_of(verb):
    _, warnings = read("extender", ASKS | {f"extender.{verb}Verb": "x"})
    assert f"extender.{verb}Verb is not supported" in warnings


def test_a_veto_that_cannot_be_asked_for_turns_its_action_off():
    policy, warnings = read("extender", {"extender.reclaimableVerb": "x"})
    assert (policy.preempt, policy.reclaim) == (True, False)
    assert "reclaimableVerb is not supported, so reclaim is turned off" in warnings


@pytest.mark.parametrize("url", ["", "rules:80", "file:///x", "http://a:b", "http://a b", 7])
def test_an_extender_needs_an_address(url):
    with pytest.raises(InvalidError, match=r"f: extender\.urlPrefix"):
        read("extender", ASKS | {"extender.urlPrefix": url})


@pytest.mark.parametrize(
    "tls", [{"tls": {"insecureSkipVerify": True}}, {"tls.insecureSkipVerify": "true"}]
)
def test_usage_and_its_metrics(tls):
    arguments = {"thresholds": {"mem": 70}, "estimator": {"be_cpu": "1", "be_mem": 100}}
    policy, warnings = read("usage", arguments, {"address": URL, "interval": "1m"} | tls)
    assert policy.node_load == LoadRules(
        thresholds={"cpu": 0.8, "memory": 0.7}, least={"cpu": 1000, "memory": 100 * 2**20}
    )
    assert policy.metrics == MetricsSource(
        type="prometheus", address=URL, interval_seconds=60, verify_tls=False
    )
    assert not warnings


@pytest.mark.parametrize(
    ("arguments", "metrics", "said"),
    [
        ({}, None, "usage does nothing without an http:// or https:// metrics.address"),
        ({}, {"type": "graphite", "address": URL}, "metrics.type is not one of"),
        ({}, {"address": URL, "adress": 1}, "adress is not supported"),
        ({"thresholds": {"cpu": 101}}, None, "thresholds.cpu is not a number from 0 to 100"),
        ({"estimator": {"burst_ratio": 0.5}}, None, "estimator.burst_ratio is not supported"),
        ({"estimator": {"be_mem": "lots"}}, None, "estimator.be_mem is not a quantity"),
    ],
)
def test_usage_warns(arguments, metrics, said):
    assert said in read("usage", arguments, metrics)[1]


@pytest.mark.parametrize("plugin", [("extender", ASKS), ("usage", {}, {"address": URL})])
def test_offline_commands_say_that_they_call_nothing(plugin, tmp_path):
    (tmp_path / "f").write_bytes(text(*plugin))
    policy, (note,) = load(tmp_path / "f")
    assert policy.extender is None
    assert "only `run`" in note


@pytest.mark.parametrize(
    ("parse", "reply", "meaning"),
    [
        (extender.objection, b'{"status": "", "code": 0}', ""),
        (extender.objection, b'{"Status": "too\\nhot", "code": 2}', "too\\nhot"),
        (extender.objection, b'{"status": {}}', ValueError),
        (extender.objection, b"<html>", ValueError),
        (extender.scores, b'{"nodeScore": {"a": 1e300, "b": 2}}', {"a": 1e6, "b": 2}),
        (extender.scores, b'{"nodeScore": {}, "errorMessage": "no"}', ValueError),
        (extender.rejects, b'{"status": -1}', True),
        (extender.rejects, b"{}", False),
    ],
)
def test_an_extenders_replies(parse, reply, meaning):
    if meaning is ValueError:
        with pytest.raises(ValueError, match=r"malformed|no"):
            parse(reply)
    else:
        assert parse(reply) == meaning

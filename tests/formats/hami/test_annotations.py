import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gangline.formats.hami.allocations import read_shares
from gangline.formats.hami.hooks.nvidia import MIG_ALLOCATIONS
from gangline.formats.hami.locks import Holder, read_lock
from gangline.formats.hami.nodes import read_cards
from gangline.formats.hami.registers import Host
from gangline.formats.hami.stated import Stated
from gangline.formats.hami.vendors import DEFAULT_VENDORS
from gangline.model.cards import Container
from tests.support.build import GPU
from tests.support.cards import (
    ALLOCATED,
    LINKS,
    MLU,
    MLU_CORES,
    MLU_MEMORY,
    REGISTER,
    card,
    mig_card,
)

ROOM = {GPU: 20, MLU: 200, MLU_CORES: 200, MLU_MEMORY: 192}
GOOD = json.dumps([card("a"), mig_card("b") | {"index": 1}])
CSV = "a,10,24576,100,NVIDIA-A10,0,true:b,4,100,100,NVIDIA-A10,1,false,1,mps:"
SCORES = json.dumps([{"uuid": "a", "score": {"b": 220}}, {"uuid": "b", "score": {"a": 220}}])
INSTANCES = '[{"gpuUUID":"a","profile":"1g.5gb","placement":{"start":6,"size":1}}]'

fuzz = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def damaged(*samples):
    """Valid text with a piece replaced, or any text at all."""
    junk = st.sampled_from([*',:;[]{}"-', "null", "9" * 30, "1e999", "\ud800", "[" * 2000])
    edit = st.tuples(
        st.sampled_from(samples), st.integers(0, 400), st.integers(0, 9), junk | st.text(max_size=4)
    )
    return st.text() | edit.map(
        lambda e: e[0][: e[1] % len(e[0])] + e[3] + e[0][e[1] % len(e[0]) + e[2] :]
    )


def cards(annotations, room=ROOM):
    return read_cards(DEFAULT_VENDORS, Host("n", annotations, room, room))


def ids(node, resource):
    return [one.id for one in node.cards if one.units.count == resource]


def test_both_spellings_of_a_registration_are_read():
    a, b = cards({REGISTER: CSV}, {GPU: 14}).cards
    assert (a.id, a.slots, a.memory_mib, a.mode, a.healthy) == ("a", 10, 24576, "hami-core", True)
    assert (b.index, b.numa, b.mode, b.healthy) == (1, 1, "mps", False)
    _, mig = cards({REGISTER: GOOD}, {GPU: 17}).cards
    assert [(p.name, p.spans[0]) for p in mig.profiles[:2]] == [
        ("1g.5gb", (6, 1)),
        ("2g.10gb", (0, 2)),
    ]


def test_a_card_is_healthy_only_if_it_says_so_and_the_kubelet_has_slots():
    silent = {key: value for key, value in card("a").items() if key != "health"}
    assert not cards({REGISTER: json.dumps([silent])}, {GPU: 10}).cards[0].healthy
    assert not cards({REGISTER: GOOD}, {GPU: 0}).cards[0].healthy


def test_cambricon_cards_follow_from_capacity():
    found = [(one.id, one.slots, one.memory_mib, one.cores) for one in cards({}).cards]
    assert found == [(f"n-cambricon-mlu-{i}", 100, 24576, 100) for i in range(2)]


@pytest.mark.parametrize(
    "text",
    [
        "a,10",
        json.dumps([card("a"), card("a")]),
        json.dumps([card("a;b")]),
        json.dumps([card("a", -1)]),
        json.dumps([card(str(i)) for i in range(65)]),
    ],
)
def test_a_bad_registration_is_named(text):
    node = cards({REGISTER: text})
    assert ids(node, GPU) == []
    assert REGISTER in node.problems[0]


@fuzz
@given(damaged(GOOD, CSV))
def test_a_bad_registration_costs_only_that_vendors_cards(text):
    node = cards({REGISTER: text})
    assert len(ids(node, MLU)) == 2
    assert GPU in node.shared
    assert not (any("is invalid" in problem for problem in node.problems) and ids(node, GPU))


@fuzz
@given(damaged(SCORES))
def test_bad_link_scores_cost_only_the_scores(text):
    node = cards({REGISTER: GOOD, LINKS: text})
    assert ids(node, GPU) == ["a", "b"]
    assert not (node.problems and node.links)


@pytest.mark.parametrize("text", ["", "null", "[null]", '[{"uuid":"a"}]', '[{"score":null}]'])
def test_gaps_in_link_scores_are_no_problem(text):
    node = cards({REGISTER: GOOD, LINKS: text})
    assert (node.links, node.problems) == ({}, ())


def shares(annotations):
    amounts = [{}, {GPU: "1"}, {}, {GPU: "2"}]
    containers = [Stated(Container(i, f"c{i}"), "", one) for i, one in enumerate(amounts)]
    return read_shares(DEFAULT_VENDORS, containers, annotations)


@pytest.mark.parametrize("text", [";{0};;{0}{1};", "{0};{0}{1};"], ids=["padded", "as HAMi writes"])
def test_shares_go_to_the_containers_that_ask(text):
    found = shares({ALLOCATED: text.format("a,NVIDIA,3000,30:", "b,NVIDIA,100,0:")})
    assert [(s.container.name, s.card, s.memory_mib, s.cores) for s in found] == [
        ("c1", "a", 3000, 30),
        ("c3", "a", 3000, 30),
        ("c3", "b", 100, 0),
    ]


@fuzz
@given(damaged(";a,NVIDIA,3000,30:;;a,NVIDIA,1,1:b,NVIDIA,1,1:;"), damaged(INSTANCES))
def test_no_allocation_yields_an_amount_out_of_range(devices, instances):
    for share in shares({ALLOCATED: devices, MIG_ALLOCATIONS: instances}):
        assert 0 <= share.memory_mib < 2**31
        assert 0 <= share.cores < 2**31


@pytest.mark.parametrize(
    ("text", "holder"),
    [
        ("1970-01-01T02:01:00+02:00,team,pod", Holder(60, "team", "pod")),
        ("1970-01-01T00:01:00Z", Holder(60)),
        ("1970-01-01T00:01:00Z,team", Holder(None)),
        ("yesterday,team,pod", Holder(None)),
        ("1970-01-01T00:01:00Z,team,../../secrets", Holder(None)),
    ],
)
def test_a_lock_names_its_time_and_pod(text, holder):
    assert read_lock(text) == holder


@fuzz
@given(damaged("2026-01-05T10:00:01Z,team-a,train-0"))
def test_a_lock_names_a_pod_only_with_a_time(text):
    holder = read_lock(text)
    assert holder.since is not None or not holder.name

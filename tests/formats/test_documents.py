import contextlib
import json

import msgspec
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gangline.formats import documents, yaml_values
from gangline.formats.documents import parse
from gangline.formats.wire import Object
from gangline.model.errors import InvalidError


@pytest.fixture(params=["CSafeLoader", "SafeLoader"])
def loader(request, monkeypatch):
    monkeypatch.setattr(yaml_values, "_LOADER", getattr(yaml, request.param, yaml.SafeLoader))


def bodies(data):
    return [each.body for each in parse(data.encode() if isinstance(data, str) else data, "f")]


@pytest.mark.usefixtures("loader")
@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e3", 1000),
        ("2.0", 2),
        (".5", 0.5),
        ("010", 8),
        ("089", 89),
        ("0x1F", 31),
        ("1_000", 1000),
        ("1e999", "1e999"),
        ("12:30", "12:30"),
        ("2024-01-01T00:00:00Z", "2024-01-01T00:00:00Z"),
        ("yes", True),
        ("Off", False),
        ("=", "="),
        ("'1'", "1"),
        ("!!str 1", "1"),
        ("!!int '3'", 3),
        ("!!binary aGk=", "hi"),
        ("{1: a, 1.5: b, yes: c}", {"1": "a", "1.5": "b", "true": "c"}),
        ("[&b {x: 1, z: 1}, {x: 2, <<: *b, z: 2}]", [{"x": 1, "z": 1}, {"x": 1, "z": 2}]),
        ("{<<: [{x: 1}, {x: 2}]}", {"x": 1}),
    ],
)
def test_yaml_values_mean_what_they_mean_to_kubectl(text, value):
    assert repr(bodies(f"v: {text}")) == repr([{"v": value}])


@pytest.mark.usefixtures("loader")
@pytest.mark.parametrize(
    "data",
    [
        pytest.param("\ufeffa: é\r\n---\r\nb: 2\r\n", id="BOM and CRLF"),
        pytest.param("\ufeffa: é\n\ufeff---\nb: 2", id="a BOM per joined file"),
        pytest.param("a: é\r\n---\r\nb: 2".encode("utf-16"), id="UTF-16"),
        pytest.param('\ufeff{"a":"é"}{"b":2}'.encode("utf-16-be"), id="big-endian JSON"),
        pytest.param("---\n# none\n---\na: é\n---\n---\nb: 2\n...\n", id="empty documents"),
        pytest.param('{\n\t"a": "é"\n}\n{\n\t"b": 2.0\n}', id="joined JSON with tabs"),
        pytest.param('{"a": "é"}\n---\n{"b": 2}', id="JSON between YAML markers"),
        pytest.param("{a: é}\n---\n{b: 2,}", id="flow YAML"),
        pytest.param("kind: List\nitems: [{a: é}, {kind: List, items: [{b: 2}]}]", id="Lists"),
    ],
)
def test_every_way_to_save_two_objects_reads_the_same(data):
    assert repr(bodies(data)) == repr([{"a": "é"}, {"b": 2}])


@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump])
def test_nulls_are_dropped_except_as_labels(dump):
    body = {"a": None, "b": [None, {"c": None}], "labels": {"d": None}, "annotations": None}
    assert bodies(dump(body)) == [{"b": [{}], "labels": {"d": ""}}]


def test_a_typed_list_names_its_items():
    (pod,) = parse(b"# x\napiVersion: v1\nkind: PodList\nitems: [{spec: {}}]", "f")
    assert pod.body == {"apiVersion": "v1", "kind": "Pod", "spec": {}}
    assert pod.place == "line 2, items[0]"


def test_a_list_may_be_empty_and_a_kind_may_end_in_list():
    assert bodies("kind: List\nitems:\nmetadata: {resourceVersion: ''}") == []
    assert len(bodies("kind: AllowList\nmetadata: {name: a}")) == 1


def laughs():
    return "a0: &a0 lol\n" + "".join(
        f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 30)
    )


@pytest.mark.usefixtures("loader")
@pytest.mark.parametrize(
    ("data", "message"),
    [
        pytest.param("a: 1\nb: [", "f: line .: not valid YAML", id="broken YAML"),
        pytest.param('{\n"a": "b" "c"}', "f: line 2: not valid JSON", id="broken JSON"),
        pytest.param('{\n"a": [', "f: line 2: not valid JSON", id="cut JSON"),
        pytest.param("a: 1\nb: .nan", "f: line 2: b: .nan is not a finite", id="YAML NaN"),
        pytest.param('{"a": NaN}', "f: line 1: NaN", id="JSON NaN"),
        pytest.param('{"a": -Infinity}', "f: line 1: NaN", id="JSON infinity"),
        pytest.param('{"a": 1e999}', "1e999 is not a finite", id="JSON overflow"),
        pytest.param("a: {{ .Values.a }}", "unrendered template", id="Helm template"),
        pytest.param("- a", "f: line 1: expected an object", id="bare list"),
        pytest.param("kind: List\nitems: [1]", r"items\[0\]: expected an object", id="bare item"),
        pytest.param("kind: List\nitems: a", "List: items: Expected array", id="items not a list"),
        pytest.param(b"a: 1\nb: \xe9.", "f: line 2: not UTF-8", id="Latin-1"),
        pytest.param(b"\xff\xfea", "f: line 1: not UTF-16", id="cut UTF-16"),
        pytest.param(b"\x7fELF\0", "f: is a binary file", id="binary"),
        pytest.param("a: &a [*a]", "no complete anchor", id="alias loop"),
        pytest.param("- " * 100_000, "100 levels", id="deep YAML"),
        pytest.param("[" * 100_000, "100 levels|nesting depth", id="deep flow YAML"),
        pytest.param('{"a":' * 100_000, "100 levels", id="very deep JSON"),
        pytest.param('{"a":' * 101 + "1" + "}" * 101, "100 levels", id="deep JSON"),
        pytest.param(
            f"a: &a {'[' * 60}{']' * 60}\nb: {'[' * 60}*a{']' * 60}", "100 levels", id="deep alias"
        ),
        pytest.param(laughs(), "aliases expand", id="billion laughs"),
    ],
)
def test_bad_input_is_refused_with_its_place(data, message):
    with pytest.raises(InvalidError, match=message):
        bodies(data)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_OBJECTS"])
def test_input_past_a_limit_is_refused(limit, monkeypatch):
    monkeypatch.setattr(documents, limit, 1)
    with pytest.raises(InvalidError, match="than the limit"):
        bodies("{}{}")


def test_an_error_names_everything_and_stays_text():
    (pod,) = parse(b'kind: Pod\nmetadata: {name: "\\e[2J", namespace: x, labels: {v: 1}}', "f")
    with pytest.raises(InvalidError) as error:
        pod.read(Object)
    assert (
        str(error.value) == r"f: line 1: Pod x/\x1b[2J: metadata.labels[v]: Expected str, got int"
    )


PIECES = [
    *"{}[]:,-?\"'|>#!%\n\t 1ae.",
    "&a ",
    "*a",
    "<<: ",
    "---",
    ": ",
    "- ",
    "!!int ",
    "\\u",
    "~",
]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.binary() | st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_any_input_is_json_values_or_an_invalid_error(data):
    with contextlib.suppress(InvalidError):
        found = bodies(data)
        assert msgspec.json.decode(msgspec.json.encode(found)) == found

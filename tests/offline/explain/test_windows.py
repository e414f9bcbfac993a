"""What `explain` says of a job that a window keeps waiting, or would hit."""

from tests.engine.plugins.test_windows import booked
from tests.offline.explain.test_answer import explain
from tests.support.build import gang, nodes


def test_it_names_the_window_its_end_and_the_ways_past_it():
    result = explain("a", nodes(2), booked(2, 4, "n0"), gang("a", 2, gpus=8))
    assert (result.reason, result.expected_start) == ("NodesBooked", "2026-01-01T04:00:00Z")
    assert "window w" in result.funnels[0].steps[0].text
    changes = [(c.change, c.target, c.value) for each in result.suggestions for c in each.changes]
    assert {("Deadline", "", "6840"), ("DeleteWindow", "w", "")} <= set(changes)


def test_a_running_job_is_told_of_the_window_that_will_hit_it():
    result = explain("a", nodes(2), booked(2, 4, "n0", evict=True), gang("a", 2, on=["n0", "n1"]))
    (note,) = result.notes
    assert note.startswith("1 pod of it may run into window w (maintenance)")
    assert note.endswith("2 pods to evict")

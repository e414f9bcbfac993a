from gangline.formats import limits
from gangline.formats.wire import Meta


def test_a_queue_may_be_given_a_fraction_of_a_card():
    amounts = {"nvidia.com/gpu": "500m", "a.io/npu": 1.5, "cpu": "2", "memory": "1Ki"}
    wanted = {"nvidia.com/gpu": 500, "a.io/npu": 1500, "cpu": 2000, "memory": 1_024_000}
    assert limits.charge(amounts, "spec") == wanted


def test_a_class_says_whether_its_groups_may_evict():
    classes = (limits.PriorityClassObject(Meta("c"), preemption_policy=p) for p in ("", "Never"))
    assert [limits.read_priority_class(each).may_evict for each in classes] == [True, False]

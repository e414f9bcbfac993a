import pytest

from gangline.model.privacy import hidden


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ml/llm-7.b goes first", "a job of another namespace goes first"),
        ("like pod ml/x-0.", "like a pod of another namespace."),
        (
            "PodDisruptionBudget ml/b allows 0",
            "a PodDisruptionBudget of another namespace allows 0",
        ),
        ("namespace ml has held 2.0", "another namespace has held 2.0"),
        ("own/train is ahead of it", None),
        ("namespace own has held 2.0", None),
        ("without 8 nvidia.com/gpu free", None),
        ("3/4 tasks in gang unschedulable", None),
        ("3/4-gpus goes first", "a job of another namespace goes first"),
        ("with host port 80/TCP in use", None),
        ("gpu.example.com/pool/gpu-0", None),
    ],
)
def test_only_other_namespaces_names_go(text, expected):
    assert hidden(text, lambda namespace: namespace != "own") == (expected or text)

import pytest

from gangline.cli.list_text import ranges


@pytest.mark.parametrize(
    ("names", "width", "spelled"),
    [
        ("", None, ""),
        ("n7", None, "n7"),
        ("n10 n9 n8 n1 m2", None, "m2,n[1,8-10]"),
        ("gpu-008 gpu-009 gpu-010", None, "gpu-[008-010]"),
        ("n n1 head", None, "head,n,n1"),
        ("n1 n3 n5 n7 n8", 5, "n[1,3],+3"),
    ],
)
def test_nodes_are_spelled_as_in_slurm(names, width, spelled):
    assert ranges(names.split(), width) == spelled

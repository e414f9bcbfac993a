import io
import os

import pytest

from gangline.formats import documents
from gangline.model.errors import InvalidError
from gangline.offline.loading.files import read


def test_a_directory_is_read_in_order_without_hidden_files_or_loops(tmp_path):
    for name in ("b.YAML", "a/z.json", "c.yml", ".d.yaml", ".git/e.yaml", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f'{{"name": "{name}"}}')
    (tmp_path / "a/up").symlink_to(tmp_path)
    (tmp_path / "self.yaml").symlink_to("self.yaml")
    os.mkfifo(tmp_path / "pipe.yaml")
    assert [each.body["name"] for each in read([str(tmp_path)])] == ["a/z.json", "b.YAML", "c.yml"]


def test_a_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("a: 1".encode("utf-16"))))
    assert [(each.source, each.body) for each in read(["-"])] == [("stdin", {"a": 1})]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gone.yaml", "gone.yaml: cannot be read: No such file"),
        ("dangling", "link.yaml: cannot be read: No such file"),
        ("empty", "empty: holds no .yaml"),
        ("binary", "binary: is a binary file"),
        ("huge", "huge: is larger than the limit of 4 GiB"),
    ],
)
def test_a_path_that_cannot_be_used_is_named(tmp_path, name, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "dangling").mkdir()
    (tmp_path / "dangling/link.yaml").symlink_to("nowhere")
    (tmp_path / "binary").write_bytes(b"\x1f\x8b\x08\0")
    (tmp_path / "huge").touch()
    os.truncate(tmp_path / "huge", documents.MAX_BYTES + 1)
    with pytest.raises(InvalidError, match=message):
        read([str(tmp_path / name)])

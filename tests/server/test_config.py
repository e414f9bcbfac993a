from structlog.testing import capture_logs
from typer.testing import CliRunner

from gangline.cli import app
from gangline.server.config import ConfigFile


def test_only_a_change_that_has_settled_and_is_good_is_taken(tmp_path):
    path = tmp_path / "conf"
    path.write_text("actions: allocate, backfill")
    with capture_logs() as logs:
        file = ConfigFile(path)
        for text in ("actions: allocate", "actions: allocate, backfill, reclaim"):
            path.write_text(text)
            assert not file.reload()
        assert [file.reload(), file.reload()] == [True, False]
        for spoil in (lambda: path.write_text("actions: ["), path.unlink):
            spoil()
            assert not any(file.reload() for _ in range(4))
    assert file.policy.reclaim
    assert [log["log_level"] for log in logs] == ["info", "info", "error", "error"]


def test_a_bad_file_stops_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr("gangline.server.logs.configure", lambda level: None)
    absent = str(tmp_path / "absent")
    command = ["run", "--scheduler-conf", absent, "--kubeconfig", str(tmp_path / "none")]
    result = CliRunner().invoke(app, command)
    assert (result.exit_code, f"{absent}: cannot be read" in result.output) == (2, True)

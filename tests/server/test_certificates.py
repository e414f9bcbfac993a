from datetime import UTC, datetime, timedelta

import pytest

from gangline.server.webhook.certificates import is_good, issue

NOW = datetime(2026, 1, 1, tzinfo=UTC)
FILES = issue("a.svc", NOW, {})


@pytest.mark.parametrize(
    ("files", "days", "good"),
    [
        pytest.param(FILES, 270, True, id="far from its end"),
        pytest.param(FILES, 280, False, id="in its last three months"),
        pytest.param({}, 0, False, id="an empty Secret"),
        pytest.param(FILES | {"tls.crt": b"junk"}, 0, False, id="damaged"),
        pytest.param(issue("b.svc", NOW, {}), 0, False, id="for another host"),
        pytest.param(
            issue("a.svc", NOW, {}) | {"tls.key": FILES["tls.key"]}, 0, False, id="wrong key"
        ),
    ],
)
def test_what_is_not_good_is_replaced(files, days, good):
    now = NOW + timedelta(days=days)
    assert is_good(files, "a.svc", now) == good
    assert is_good(issue("a.svc", now, files), "a.svc", now)

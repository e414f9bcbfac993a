import pytest

from tests.support import postgres as server
from tests.support.history import Stored

postgres = pytest.fixture(server.running, scope="session", name="postgres")


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "new folder" / "history?.db")
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def stored(location):
    made = Stored(location)
    yield made
    made.database.engine.dispose()

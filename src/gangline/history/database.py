"""Finds and opens a history database. Nothing here shows a password."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from gangline.history.tables import REVISION
from gangline.model.errors import InvalidError
from gangline.model.history import CREDENTIALS

FAILURES = (SQLAlchemyError, OSError)

_FORMS = "give a file, or postgresql://USER:PASSWORD@HOST/DATABASE"
# Without these, a server that vanishes would hold a request for a quarter of an hour.
_TIMEOUTS = {"connect_timeout": "5", "tcp_user_timeout": "20000", "keepalives_idle": "20"}


class UnavailableError(Exception):
    """The database cannot be read. The message names it and says why."""


class Database:
    """This is a SQLite file, or a PostgreSQL database. It connects only when it is used."""

    def __init__(self, location: str | None, field: str = "--history") -> None:
        """Raises InvalidError, which never repeats the location."""
        self._url = url = _url(location or _default_file(), field)
        self.file = Path(url.database or "") if url.drivername == "sqlite" else None
        bare = url.set(drivername="postgresql", query={})
        self.name = str(self.file or bare.render_as_string(hide_password=True))
        self.engine = sa.create_engine(url, hide_parameters=True)
        if self.file:
            sa.event.listen(self.engine, "connect", _prepare_sqlite)

    def problem(self, error: Exception) -> str:
        """This is the error in one line, without the statement that met it."""
        cause = error.orig if isinstance(error, DBAPIError) else error
        text = str(cause).strip().partition("\n")[0] or type(cause).__name__
        return text.replace(self._url.password, "***") if self._url.password else text

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """Raises UnavailableError."""
        try:
            if self.file and not self.file.exists():
                raise UnavailableError(f"{self.name}: no history has been recorded there")
            with self.engine.connect() as connection:
                if (found := revision(connection)) != REVISION:
                    state = "is of another release or program" if found else "holds no history"
                    raise UnavailableError(f"{self.name}: this database {state}")
                yield connection
        except FAILURES as error:
            raise UnavailableError(f"{self.name}: {self.problem(error)}") from None
        finally:
            self.engine.dispose()


def revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    found: str | None = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
    return found


def _default_file() -> str:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return f"{state}/gangline/history.db"


def _url(location: str, field: str) -> sa.URL:
    location = location.strip()  # a Secret often ends with a newline
    if "://" not in location:
        if CREDENTIALS.search(location):  # it would be logged as a file's name
            raise InvalidError(field, _FORMS)
        return sa.URL.create("sqlite", database=os.path.abspath(os.path.expanduser(location)))
    try:
        url = sa.make_url(location)
    except (ArgumentError, ValueError):
        raise InvalidError(field, f"it is not a URL; {_FORMS}") from None
    backend = url.drivername.partition("+")[0]
    if backend == "sqlite" and url.database:
        return _url(url.database, field)
    if backend not in ("postgres", "postgresql"):
        raise InvalidError(field, _FORMS)
    # The rest of the password would pass for the host. Only a query's values may have an @.
    after_password = location.partition("@")[2] if url.password else ""
    if "@" in f"{url.host}{url.database}" or "@" in after_password.partition("=")[0]:
        raise InvalidError(field, "write an @ in the password as %40")
    return url.set(drivername="postgresql+psycopg", query=_TIMEOUTS | dict(url.query))


def _prepare_sqlite(connection: sqlite3.Connection, _: Any) -> None:
    # With a write-ahead log, this can lose the last commits to a power cut but never corrupts.
    connection.execute("PRAGMA synchronous = NORMAL")
    connection.execute("PRAGMA journal_size_limit = 67108864")

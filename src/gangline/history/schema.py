"""Brings a database's tables up to date."""

from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from gangline.history.database import Database, UnavailableError, revision
from gangline.history.tables import REVISION

_LOCK = int.from_bytes(b"gangline")


def migrate(database: Database) -> None:
    """Replicas may do this at once: each takes a lock, and a migration is one transaction."""
    if database.file:
        database.file.parent.mkdir(parents=True, exist_ok=True)
    with database.engine.begin() as connection:
        if database.file:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")  # reports never block it
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_LOCK)))
        if (found := revision(connection)) != REVISION:
            config = Config(attributes={"connection": connection})
            folder = str(Path(__file__).with_name("migrations"))
            config.set_main_option("script_location", folder.replace("%", "%%"))
            try:
                command.upgrade(config, REVISION)
            except CommandError as error:
                problem = f"its tables are at {found!r}, of a later release or another program"
                raise UnavailableError(problem) from error

"""A program that reads the history for a question: a Reading in, and the report out, as JSON."""

import sys

import msgspec
import sqlalchemy as sa

from gangline.history.database import Database, UnavailableError
from gangline.history.lives import Life, lives
from gangline.history.usage import DIMENSIONS, Usage, usage
from gangline.model.history import Reading, UsageWanted, Wanted
from gangline.model.privacy import hidden, named_for


def report(
    connection: sa.Connection, wanted: Wanted | UsageWanted, tenant: str = ""
) -> list[Life] | Usage:
    """The caller has confined `wanted` to the tenant's namespace."""
    if isinstance(wanted, UsageWanted):
        only = {name: getattr(wanted, name) for name in DIMENSIONS if getattr(wanted, name)}
        return usage(connection, wanted.since, wanted.until, wanted.by, only)
    found = lives(connection, wanted)
    for step in (step for life in found for step in life.events) if tenant else ():
        step.beneficiary = step.beneficiary and named_for(tenant, step.beneficiary)
        step.message = hidden(step.message, lambda namespace: namespace != tenant)
    return found


def main() -> None:
    reading = msgspec.json.decode(sys.stdin.buffer.read(), type=Reading)
    try:
        with Database(reading.location).reading() as connection:
            found = report(connection, reading.wanted, reading.tenant)
    except UnavailableError as error:
        sys.exit(str(error))
    sys.stdout.buffer.write(msgspec.json.encode(found))


if __name__ == "__main__":
    main()

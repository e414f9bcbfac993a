"""The nodes' sums by pool and rack."""

from collections.abc import Iterable

from gangline.model.overview import Gpus, NodeRow, RackRow
from gangline.scheduler.overview.slices import Sliced


def sums(nodes: Iterable[NodeRow]) -> Sliced[list[RackRow]]:
    """This returns a row for each pool, followed by one for each of its racks."""
    rows: dict[tuple[str, str | None], RackRow] = {}
    for node in nodes:
        for key in ((node.pool, None), (node.pool, node.rack)):
            row = rows.get(key) or RackRow(pool=key[0], rack=key[1], gpus=Gpus())
            rows[key] = row
            row.nodes += 1
            row.free_nodes += node.free_whole
            row.bad_nodes += node.is_bad
            row.windows += tuple([name for name in node.windows if name not in row.windows])
            for part in Gpus.__struct_fields__:
                total = getattr(row.gpus, part) + getattr(node.gpus, part)
                setattr(row.gpus, part, round(total, 3))
        yield
    return sorted(rows.values(), key=lambda r: (r.pool, r.rack is not None, r.rack or ""))

"""The relay's statements on the outbox table."""

from sqlalchemy import MetaData, bindparam, func, select

from mqkit.sql.dialects import Dialect
from mqkit.sql.tables import define_outbox_table

_MAX_BATCH_BYTES = 16 << 20


class RelayQueries:
    """Each batch starts at the lowest id, because a row with a lower id can commit at any time."""

    def __init__(self, dialect: Dialect, schema: str | None, batch_size: int) -> None:
        self.table = table = define_outbox_table(MetaData(schema))
        c = table.c
        # A loose index scan: one lookup for each destination, however many rows it has.
        lowest = select(c.destination).where(c.error.is_(None)).order_by(c.destination).limit(1)
        names = select(lowest.scalar_subquery().label("name")).cte("names", recursive=True)
        following = lowest.where(c.destination > names.c.name).scalar_subquery()
        names = names.union_all(select(following).where(names.c.name.is_not(None)))
        self.select_destinations = select(names.c.name).where(names.c.name.is_not(None))

        size = func.length(c.body)
        bytes_before = func.sum(size).over(order_by=c.id, rows=(None, 0)) - size
        oldest = (
            select(c.id, c.version, c.options, c.fields, c.body, bytes_before.label("offset"))
            .where(c.error.is_(None), c.destination == bindparam("name"))
            .order_by(c.id)
            .limit(batch_size)
            .subquery()
        )
        *columns, offset = oldest.c
        self.select_batch = select(*columns).where(offset < _MAX_BATCH_BYTES).order_by(oldest.c.id)
        self.delete_rows = table.delete().where(dialect.build_in_filter(c.id, "ids"))
        self.set_aside_row = (
            table.update().where(c.id == bindparam("row")).values(error=bindparam("reason"))
        )

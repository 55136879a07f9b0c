"""All that a seed determines: one source table, and its whole life."""

import random
from dataclasses import dataclass

from .changes import MIGRATIONS
from .mysql import Mysql
from .postgres import Postgres
from .tables import SourceTable
from .writes import WRITES, insert, pick

MIGRATION_SHARE = 0.3


@dataclass
class Step:
    statements: list[str]
    migrates: bool = False
    # Debezium parses a value from PostgreSQL's log by its column's present type, and fails for good if it cannot.
    # So it must have read all earlier changes before a type changes, and must never read them again.
    needs_empty_log: bool = False


@dataclass
class Layout:
    """A table's columns at one time, which later steps do not change."""

    query: str
    # For each column: its name in the source, the names that the lake's table may have for it, and its type.
    columns: list[tuple]
    key: list[str]


class Script:
    def __init__(self, seed):
        rng = random.Random(seed)
        self.seed, self.name = seed, f"s{seed}"
        self.dialect = rng.choices([Postgres(), Mysql()], [3, 2])[0]
        self.has_history = rng.random() < 0.4
        table = SourceTable(self.name, self.dialect, rng)
        self.setup = self.step(table.create() + insert(table, rng.randint(5, 30)))
        self.first_layout = layout(table)
        self.steps = [self.random_step(table) for _ in range(rng.randint(8, 24))]
        # Debezium shows a migration only with the table's next change.
        self.steps.append(self.step(insert(table, 1)))
        self.last_layout = layout(table)

    def step(self, statements, **facts):
        return Step([self.dialect.spelled(statement) for statement in statements], **facts)

    def random_step(self, table):
        if table.rng.random() >= MIGRATION_SHARE:
            return self.step(pick(WRITES, table))
        types = {column: column.type.sql for column in table.columns}
        statements = pick(MIGRATIONS, table)
        changes_type = any(column.type.sql != earlier for column, earlier in types.items())
        return self.step(statements, migrates=True, needs_empty_log=changes_type and self.dialect.service == "postgres")


def layout(table):
    selected = ", ".join(column.type.select.format(table.dialect.quote(column.name)) for column in table.columns)
    columns = [(column.name, table.stored_names(column), column.type) for column in table.columns]
    return Layout(f"SELECT {selected} FROM {table.sql}", columns, [column.name for column in table.key])

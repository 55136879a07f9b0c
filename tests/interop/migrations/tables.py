"""A random source table, and as much of its state as the next statement needs to be valid."""

import itertools
from dataclasses import dataclass, field

from . import values as v
from .values import Type

TABLE_NAMES = ["orders", "orders", "Order Items", "select", "größe", "a-b", "it's", "日本", "100%", "x;y"]
COLUMN_NAMES = [
    *["amount", "note", "state", "created_at", "owner", "size", "tags", "code", "price", "flag", "body", "kind"],
    *["Mixed", "camelCase", "unit price", "order", "select", "2fa", "größe", "名前", "a-b", "it's", "50%", "$x", "x;y"],
    *['say "hi"', "back`tick", "v1.2", "_hoodie_note", "_change", "op", "before", "source"],
]
# The share of the tables, columns or values that are so.
PARTITIONED, KEYLESS, COMPOSITE, LOGS_OLD_ROWS, WITH_ENUM = 0.2, 0.15, 0.25, 0.25, 0.35
NOT_NULL, NULL, LARGE = 0.2, 0.15, 0.3


@dataclass(eq=False)
class Column:
    name: str
    type: Type
    nullable: bool = True
    default: str | None = None
    # It is or was in the key, so its values are fit for an index.
    is_key_like: bool = False
    earlier_names: list[str] = field(default_factory=list)


class SourceTable:
    """Each row has a number in `serial_no`, by which statements find it whatever becomes of the other columns."""

    def __init__(self, lake_name, dialect, rng):
        self.lake_name, self.dialect, self.rng = lake_name, dialect, rng
        parts = [rng.choice(dialect.schemas), f"{lake_name}_{rng.choice(TABLE_NAMES)}"]
        self.sql = ".".join(dialect.quote(part) for part in parts if part)
        names = [name for name in COLUMN_NAMES if dialect.is_delivered(name)]
        self.unused_names, self.numbers = rng.sample(names, len(names)), itertools.count(1)
        self.logs_old_rows = rng.random() < LOGS_OLD_ROWS
        self.partitions = [0, 1, 2, 3] if rng.random() < PARTITIONED else []
        self.serial, self.part = (Column(name, dialect.types["int"], nullable=False) for name in ["serial_no", "part"])
        self.key, self.columns = [], []
        # By serial number: the literals of each row's key and partition. `freed` has those of deleted rows.
        self.rows, self.freed, self.doubled = {}, [], set()

    def create(self):
        statements = []
        if self.rng.random() >= KEYLESS:
            self.key = [self.key_column() for _ in range(2 if self.rng.random() < COMPOSITE else 1)]
        self.columns = [*self.key, self.serial, *(self.column() for _ in range(self.rng.randint(3, 10)))]
        if self.rng.random() < WITH_ENUM:
            enum, statements = self.dialect.enum(f"{self.lake_name}_enum", self.rng.sample(v.LABELS, 3))
            self.columns.append(Column(self.new_name(), enum))
        if self.partitions:
            self.columns.append(self.part)
            self.key += [self.part] if self.key else []
        self.rng.shuffle(self.columns)
        body = [*map(self.definition, self.columns), *([self.dialect.primary_key(self)] if self.key else [])]
        return statements + self.dialect.create(self, ", ".join(body))

    def new_name(self):
        return self.unused_names.pop() if self.unused_names else f"column_{next(self.numbers)}"

    def pick_type(self, is_fit=lambda _: True):
        """Types that can be large come more often, since more can go wrong with them."""
        types = [type_ for type_ in self.dialect.types.values() if is_fit(type_)]
        types = [type_ for type_ in types if type_.can_be_partitioned or not self.partitions]
        return self.rng.choices(types, [3 if type_.large else 1 for type_ in types])[0]

    def column(self):
        return Column(self.new_name(), self.pick_type(), nullable=self.rng.random() >= NOT_NULL)

    def key_column(self):
        return Column(self.new_name(), self.pick_type(lambda type_: type_.key), nullable=False, is_key_like=True)

    def definition(self, column):
        default = f" DEFAULT {column.default}" if column.default else ""
        # Debezium sends null for some unchanged TOAST arrays, and stops for good if their column is NOT NULL.
        is_nullable = column.nullable or (column.type.large and column.type.sql.endswith("[]"))
        return f"{self.dialect.quote(column.name)} {column.type.sql}{'' if is_nullable else ' NOT NULL'}{default}"

    def names(self, columns):
        return ", ".join(self.dialect.quote(column.name) for column in columns)

    def migratable(self):
        return [column for column in self.columns if column not in (self.serial, self.part)]

    def outside_key(self):
        return [column for column in self.migratable() if column not in self.key]

    def value(self, column):
        rng = self.rng
        if column is self.part:
            return str(rng.choice(self.partitions))
        if column.is_key_like:
            return column.type.key(rng, next(self.numbers))
        if column.nullable and rng.random() < NULL:
            return "NULL"
        if column.default and rng.random() < 0.3:
            return "DEFAULT"
        return column.type.large(rng) if column.type.large and rng.random() < LARGE else column.type.value(rng)

    def stored_names(self, column):
        """The names that the lake's table may have for a column. A key's column keeps its first, until a resync."""
        names = [*column.earlier_names, column.name]
        return names[::-1] if column.is_key_like else names[-1:]

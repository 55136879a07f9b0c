"""Random migrations. Each returns its statements, or nothing if it does not apply to the table as it is."""

from .tables import Column
from .writes import FEWEST_ROWS, among, insert


def add(table, column):
    place = table.dialect.place(table, table.rng)
    table.columns.append(column)
    return [f"ALTER TABLE {table.sql} ADD COLUMN {table.definition(column)}{place}"]


def add_column(table):
    return add(table, Column(table.new_name(), table.pick_type()))


def add_column_with_constant(table):
    type_ = table.pick_type(lambda type_: type_.takes_default)
    default = table.dialect.default(type_, type_.value(table.rng))
    return add(table, Column(table.new_name(), type_, table.rng.random() < 0.5, default))


def add_column_with_volatile_default(table):
    type_ = table.pick_type(lambda type_: type_.volatile)
    return add(table, Column(table.new_name(), type_, table.rng.random() < 0.5, type_.volatile))


def drop_column(table):
    if len(columns := table.outside_key()) < 3:
        return None
    table.columns.remove(column := table.rng.choice(columns))
    forget_literals(table, column)
    return [f"ALTER TABLE {table.sql} DROP COLUMN {table.dialect.quote(column.name)}"]


def rename_column(table):
    column, quote = table.rng.choice(table.migratable()), table.dialect.quote
    column.earlier_names.append(old := column.name)
    column.name = table.new_name()
    return [f"ALTER TABLE {table.sql} RENAME COLUMN {quote(old)} TO {quote(column.name)}"]


def forget_literals(table, column):
    """So that no later row takes a literal that the column no longer accepts."""
    for key in [*table.rows.values(), *table.freed]:
        key.pop(column, None)


def change_type(table, choices):
    if not choices:
        return None
    column, name, using = table.rng.choice(choices)
    column.type, column.default = table.dialect.types[name], None
    forget_literals(table, column)
    return table.dialect.change_type(table, column, using)


def widen_column(table):
    def is_fit(column, name):
        return table.dialect.types[name].key or not column.is_key_like

    pairs = [(column, name) for column in table.migratable() for name in column.type.widens_to]
    return change_type(table, [(column, name, None) for column, name in pairs if is_fit(column, name)])


def convert_column(table):
    """Not one of the key, whose values could become equal."""
    columns = [column for column in table.migratable() if not column.is_key_like]
    return change_type(table, [(column, *target) for column in columns for target in column.type.converts_to])


def rename_label(table):
    if not (columns := [column for column in table.columns if column.type.labels]):
        return None
    old = table.rng.choice(columns[0].type.labels)
    return table.dialect.rename_label(table, columns[0], old, f"label {next(table.numbers)}")


def drop_partition(table):
    if len(table.partitions) < 2:
        return None
    table.partitions.remove(number := table.rng.choice(table.partitions))
    table.rows = {serial: key for serial, key in table.rows.items() if key[table.part] != str(number)}
    table.freed = []
    return table.dialect.drop_partition(table, number) + insert(table, FEWEST_ROWS)


def pick_key(table):
    """None, or one with the serial number, which alone is sure to be unique."""
    if table.rng.random() < 0.2:
        return []
    others = [column for column in table.columns if column.is_key_like and table.rng.random() < 0.5]
    return [*others, table.serial, *([table.part] if table.partitions else [])]


def delete_equal_rows(table):
    if not (doubled := sorted(table.doubled & table.rows.keys())):
        return []
    table.rows = {serial: key for serial, key in table.rows.items() if serial not in doubled}
    return [f"DELETE FROM {table.sql} WHERE {among(doubled)}", *insert(table, FEWEST_ROWS)]


def change_primary_key(table):
    if (key := pick_key(table)) == table.key:
        return None
    statements, dialect = delete_equal_rows(table), table.dialect
    clauses = [dialect.drop_primary_key(table)] if table.key else []
    table.key, table.freed = key, []
    clauses += [f"ADD {dialect.primary_key(table)}"] if key else []
    return [*statements, f"ALTER TABLE {table.sql} {', '.join(clauses)}", *dialect.set_identity(table)]


MIGRATIONS = {
    add_column: 2,
    add_column_with_constant: 3,
    add_column_with_volatile_default: 3,
    drop_column: 3,
    rename_column: 3,
    widen_column: 4,
    convert_column: 4,
    change_primary_key: 2,
    rename_label: 4,
    drop_partition: 6,
}

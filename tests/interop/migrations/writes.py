"""Random writes. Each returns its statements, or nothing if it does not apply to the table as it is."""

from . import values as v

# A snapshot of an empty table sends nothing, so no step leaves one.
FEWEST_ROWS = 3


def new_row(table):
    """Sometimes under the key of a deleted row, or with the first part of another row's key."""
    rng, serial = table.rng, next(table.numbers)
    row = {column: table.value(column) for column in table.columns if column is not table.serial}
    if table.freed and rng.random() < 0.3:
        row |= table.freed.pop()
    elif len([column for column in table.key if column.is_key_like]) > 1 and table.rows and rng.random() < 0.5:
        first = table.key[0]
        row[first] = rng.choice(list(table.rows.values())).get(first, row[first])
    table.rows[serial] = {column: row[column] for column in row if column in table.key or column is table.part}
    row[table.serial] = str(serial)
    return f"({', '.join(row[column] for column in table.columns)})"


def insert_rows(table, rows):
    return [f"INSERT INTO {table.sql} ({table.names(table.columns)}) VALUES {', '.join(rows)}"]


def insert(table, count=None):
    return insert_rows(table, [new_row(table) for _ in range(count or table.rng.randint(1, 4))])


def insert_equal_rows(table):
    if table.key:
        return None
    row = new_row(table)
    table.doubled.add(max(table.rows))
    return insert_rows(table, [row] * 3)


def some_rows(table, most):
    return table.rng.sample(list(table.rows), table.rng.randint(1, min(most, len(table.rows))))


def among(serials):
    return f"serial_no IN ({', '.join(map(str, serials))})"


def assignments(table):
    """Of few columns, so that large values are left unchanged."""
    columns = table.outside_key()
    chosen = table.rng.sample(columns, min(len(columns), table.rng.randint(1, 3)))
    return ", ".join(f"{table.dialect.quote(column.name)} = {table.value(column)}" for column in chosen)


def update(table):
    return [f"UPDATE {table.sql} SET {assignments(table)} WHERE {among(some_rows(table, 6))}"]


def update_one_of_equal_rows(table):
    if not (doubled := sorted(table.doubled & table.rows.keys())):
        return None
    one = table.dialect.only_one(table, among([table.rng.choice(doubled)]))
    return [f"UPDATE {table.sql} SET {assignments(table)} WHERE {one}"]


def delete(table):
    if len(table.rows) <= FEWEST_ROWS:
        return None
    serials = some_rows(table, min(3, len(table.rows) - FEWEST_ROWS))
    table.freed += [table.rows.pop(serial) for serial in serials]
    return [f"DELETE FROM {table.sql} WHERE {among(serials)}"]


def change_key(table):
    if not (columns := [column for column in table.key if column is not table.serial]):
        return None
    [serial], column = some_rows(table, 1), table.rng.choice(columns)
    table.rows[serial][column] = value = table.value(column)
    return [f"UPDATE {table.sql} SET {table.dialect.quote(column.name)} = {value} WHERE {among([serial])}"]


def change_case_of_key(table):
    """To a collation that ignores case, the key stays the same."""
    if not (columns := [column for column in table.key if column.type.key is v.text_keys]):
        return None
    name = table.dialect.quote(columns[0].name)
    return [f"UPDATE {table.sql} SET {name} = upper({name}) WHERE {among(some_rows(table, 2))}"]


def transaction(table):
    statements = [statement for _ in range(table.rng.randint(2, 6)) for statement in pick(ROW_WRITES, table)]
    return ["BEGIN", *statements, "COMMIT"]


def rolled_back(table):
    return ["BEGIN", *update(table), f"DELETE FROM {table.sql}", "ROLLBACK"]


def truncate(table):
    table.freed += table.rows.values()
    table.rows = {}
    return [f"TRUNCATE TABLE {table.sql}", *insert(table, 2 * FEWEST_ROWS)]


def pick(weights, table):
    """The statements of one of the functions that apply."""
    while True:
        [chosen] = table.rng.choices(list(weights), list(weights.values()))
        if statements := chosen(table):
            return statements


ROW_WRITES = {
    insert: 5,
    update: 7,
    delete: 3,
    change_key: 3,
    change_case_of_key: 2,
    insert_equal_rows: 3,
    update_one_of_equal_rows: 3,
}
WRITES = ROW_WRITES | {transaction: 8, rolled_back: 1, truncate: 1}

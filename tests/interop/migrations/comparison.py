"""Holds a table against its source, and a history against its table. It shares nothing with `varved audit`."""

import re
from collections import Counter, defaultdict
from decimal import MAX_PREC, Context, Decimal

import pyarrow as pa

from .values import Date, Timestamp

MOST_SHOWN = 5


def stored_name(name):
    """By the rules of docs/reference/types.md."""
    name = "".join(re.sub(r"\W", "_", letter) if letter.isascii() else f"_u{ord(letter):04x}" for letter in name)
    if name.startswith(("_hoodie_", "_varved_")) or name == "_change":
        return f"source{name}"
    return f"_{name}" if name[0].isdigit() else name


def from_arrow(scalar):
    if not scalar.is_valid:
        return None
    if pa.types.is_date32(scalar.type):
        return Date(scalar.value)
    if pa.types.is_timestamp(scalar.type):
        return Timestamp(scalar.cast(pa.timestamp("us", scalar.type.tz)).value)
    return [from_arrow(item) for item in scalar.values] if pa.types.is_list(scalar.type) else scalar.as_py()


def arrow_rows(table):
    columns = [[from_arrow(scalar) for scalar in column] for column in table.columns]
    return [dict(zip(table.column_names, row, strict=True)) for row in zip(*columns, strict=True)]


def exact(value):
    """A form that can be hashed, in which NaN equals itself, -0.0 is not 0.0, and neither true nor 1.0 is 1."""
    if isinstance(value, float | bool):
        return (type(value).__name__, repr(value))
    if isinstance(value, list | tuple):
        return tuple(map(exact, value))
    if isinstance(value, dict):
        return tuple((name, exact(value[name])) for name in sorted(value))
    return value


def converted(convert, value):
    try:
        return None if value is None else exact(convert(value))
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return ("of another type", exact(value))


def brief(value):
    text = str(value) if isinstance(value, Decimal) else repr(value)
    return text if len(text) <= 100 else f"{text[:80]}… ({len(text)} characters)"


def grouped(rows, key):
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[name] for name in key)].append(row)
    return groups


def counted(rows):
    return Counter(tuple(row.items()) for row in rows)


def describe(expected, actual):
    """How the rows of one key differ."""
    if len(expected) != len(actual):
        return f"{len(actual)} rows in place of {len(expected)}"
    wanted, found = (
        dict(next(iter(counted(expected) - counted(actual)))),
        dict(next(iter(counted(actual) - counted(expected)))),
    )
    names = [name for name in wanted if wanted[name] != found[name]]
    return "; ".join(f"`{name}` is {brief(found[name])}, not {brief(wanted[name])}" for name in names)


def differences(expected, actual, key):
    expected, actual = grouped(expected, key), grouped(actual, key)
    keys = [values for values in expected | actual if counted(expected[values]) != counted(actual[values])]
    lines = [f"{key} = {brief(values)}: {describe(expected[values], actual[values])}" for values in keys[:MOST_SHOWN]]
    return lines + ([f"and {len(keys) - MOST_SHOWN} more keys"] if len(keys) > MOST_SHOWN else [])


def find_columns(layout, table):
    """The table's name for each of the source's columns, or None."""
    return {
        name: next((stored for stored in map(stored_name, names) if stored in table.column_names), None)
        for name, names, _ in layout.columns
    }


def against_source(layout, source_rows, table):
    """Columns that the source has dropped stay in the table, and are not compared."""
    stored = find_columns(layout, table)
    if missing := [name for name in stored if not stored[name]]:
        return [f"the table lacks the columns {missing}, and has {table.column_names}"]
    types = {name: type_ for name, _, type_ in layout.columns}
    expected = [
        {name: converted(types[name].from_source, value) for name, value in zip(types, row, strict=True)}
        for row in source_rows
    ]
    actual = [
        {name: converted(types[name].from_table, row[stored[name]]) for name in types} for row in arrow_rows(table)
    ]
    return differences(expected, actual, layout.key or ["serial_no"])


def in_one_type(value):
    """A number or a boolean, also if it is spelled as text; or a date, also if it is a midnight."""
    if isinstance(value, Date):
        return Timestamp(value.days * 86_400_000_000)
    if isinstance(value, bool):
        return str(value).lower()
    try:
        return str(Decimal(str(value)).normalize(Context(prec=MAX_PREC)))
    except ArithmeticError:
        return exact(value)


def against_history(layout, table, history, was_rekeyed):
    """`history` is read with `--meta`, which shows the hidden keys."""
    stored = find_columns(layout, table)
    key = [stored[name] for name in layout.key]
    if missing := [name for name in stored.values() if name not in history.column_names]:
        return [f"the history lacks the columns {missing}"]
    # A history gives up no old value for a new type, so its column may be wider than the table's, or text.
    forms = {
        name: exact if history.schema.field(name).type == table.schema.field(name).type else in_one_type
        for name in stored.values()
    }

    def comparable(rows):
        return [{name: form(row[name]) for name, form in forms.items()} for row in rows]

    versions = arrow_rows(history)
    current = [row for row in versions if row["_valid_to"] is None]
    problems = differences(comparable(arrow_rows(table)), comparable(current), key or ["serial_no"])
    # A change of the table's key numbers the versions anew, and only the hidden key tells the two counts apart.
    for version in versions:
        version["row"] = version["_varved_version_key"].partition(":")[2]
    for values, rows in grouped(versions, ["row"] if was_rekeyed else key or ["_varved_row"]).items():
        problems += [f"{brief(values)} {problem}" for problem in version_problems(rows)]
    return [f"in the history, {problem}" for problem in problems[: 2 * MOST_SHOWN]]


def version_problems(rows):
    numbers = sorted(row["_version"] for row in rows)
    if numbers != list(range(1, len(rows) + 1)):
        yield f"has the versions {numbers}"
    for row in rows:
        start, end = row["_valid_from"], row["_valid_to"]
        if start is None or (end and end.micros < start.micros):
            yield f"has a version {row['_version']} from {start} to {end}"

"""What a column type is, and the random values that both databases share.

A generator takes a `random.Random` and returns a literal in SQL, so that a script can be pasted into a client.
"""

import datetime as dt
import json
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

EDGE_SHARE = 0.4
TEXTS = [
    *["", " ", "a", " padded ", "NULL", "null", "0", "007", "it's", 'a "b"', "back\\slash", "100%_", "{a,b}"],
    *["two\nlines", "a\ttab\r", "größe", "e\u0301", "日本語", "😀", "👩‍👩‍👧", "\u2028", "\ufffd"],
]
# Their order by bytes differs from their order in any language.
KEY_PREFIXES = ["a", "A", "b", "Z", "ä", "É", "_", " ", "ß", "😀", "it's", "a,b:c", "\\", "%", ""]
DOCUMENTS = [None, True, 0, -1.5, 2**53 + 1, "", "😀", [], {}, [1, None, "a"], {"b": {"é": [{}]}, "a": 'q"\\\n'}]
LABELS = ["new", "Paid", "on hold", "größe", "it's", "2"]


def unchanged(value):
    return value


@dataclass(frozen=True)
class Type:
    sql: str
    value: Callable
    # The expression that reads a column, and what turns its result into the value of docs/reference/types.md.
    select: str = "{}"
    from_source: Callable = unchanged
    # For types that the table may spell in more than one way.
    from_table: Callable = unchanged
    # Generates a value too large to be stored within its row.
    large: Callable | None = None
    # Takes a serial number too, and gives different numbers different values. Only such types can be in a key.
    key: Callable | None = None
    # The types that hold all its values.
    widens_to: tuple[str, ...] = ()
    # Pairs of a type and the `USING` that leads to it. MySQL has no `USING`, and converts by its own rules.
    converts_to: tuple[tuple[str, str | None], ...] = ()
    # A default that Debezium cannot know the value of.
    volatile: str | None = None
    takes_default: bool = True
    can_be_partitioned: bool = True
    labels: tuple[str, ...] = ()


@dataclass(frozen=True)
class Date:
    """Python's own dates end at the years 1 and 9999."""

    days: int


@dataclass(frozen=True)
class Timestamp:
    micros: int


def by_name(*types):
    return {type_.sql: type_ for type_ in types}


def exact_number(stored):
    """A decimal that needs more than 38 digits is stored as text."""
    return Decimal(stored) if isinstance(stored, str) else stored


def quoted(text):
    return "'" + text.replace("'", "''") + "'"


def one_of(*texts):
    return lambda rng: quoted(rng.choice(texts))


def with_edges(usual, *edges):
    return lambda rng: quoted(str(rng.choice(edges))) if edges and rng.random() < EDGE_SHARE else usual(rng)


def integers(least, greatest):
    def usual(rng):
        near_zero = rng.randint(max(least, -100), min(greatest, 100))
        return quoted(str(rng.choice([near_zero, rng.randint(least, greatest)])))

    return with_edges(usual, least, greatest, 0)


def signed(bits):
    return integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def unsigned(bits):
    return integers(0, 2**bits - 1)


def decimals(precision, scale):
    def spelled(digits):
        return format(Decimal(f"{digits}e{-scale}"), "f")

    def usual(rng):
        bound = 10 ** rng.randint(1, precision) - 1
        return quoted(spelled(rng.randint(-bound, bound)))

    return with_edges(usual, *map(spelled, [0, 1, -1, 10**precision - 1, 1 - 10**precision]))


def floats(digits, *edges):
    return with_edges(lambda rng: quoted(f"{rng.uniform(-1, 1) * 10 ** rng.randint(-6, 9):.{digits}g}"), 0, 0.1, *edges)


def texts(length=100, choices=TEXTS):
    return lambda rng: quoted("".join(rng.choices(choices, k=rng.choice([1, 1, 3])))[:length])


def hex_bytes(rng, length=12):
    return rng.choice([b"", b"\0", b"\xff\0", b"'\\", rng.randbytes(length)])[:length].hex()


def bits(length):
    return lambda rng: f"b'{rng.choice([0, 1, 2**length - 1, rng.getrandbits(length)]):0{length}b}'"


def documents(rng):
    document = rng.choice([rng.choice(DOCUMENTS), {"n": rng.randint(0, 999), "list": rng.sample(DOCUMENTS, 2)}])
    return quoted(json.dumps(document, ensure_ascii=False))


def uuids(rng):
    return quoted(str(uuid.UUID(int=rng.getrandbits(128))))


def moment(rng, first_year, last_year):
    start, end = dt.datetime(first_year, 1, 2), dt.datetime(last_year, 12, 30)
    return start + dt.timedelta(microseconds=rng.randrange((end - start) // dt.timedelta(microseconds=1)))


def dates(*edges):
    return with_edges(lambda rng: quoted(str(moment(rng, 1900, 2100).date())), "1970-01-01", "1969-12-31", *edges)


def timestamps(*edges, years=(1900, 2100), zones=("",)):
    return with_edges(lambda rng: quoted(f"{moment(rng, *years)}{rng.choice(zones)}"), *edges)


def times(*edges, zones=("",)):
    return with_edges(lambda rng: quoted(f"{moment(rng, 2000, 2000).time()}{rng.choice(zones)}"), *edges)


def integer_keys(bits):
    limit = 2 ** (bits - 1)
    return lambda rng, serial: str(rng.choice([serial, serial, -serial, limit - serial, serial - 1 - limit]))


def text_keys(rng, serial):
    return quoted(f"{rng.choice(KEY_PREFIXES)}k{serial}")


def uuid_keys(rng, _serial):
    return uuids(rng)


def decimal_keys(rng, serial):
    return f"{rng.choice(['', '-'])}{serial}.{rng.choice(['00', '50', '01'])}"


def date_keys(rng, serial):
    return quoted(str(dt.date(1970, 1, 1) + dt.timedelta(days=rng.choice([serial, -serial]))))


def timestamp_keys(rng, serial):
    """Some are a microsecond apart."""
    step = dt.timedelta(microseconds=1) if rng.random() < 0.5 else dt.timedelta(hours=7)
    return quoted(str(dt.datetime(2024, 3, 31, 1) + serial * step))

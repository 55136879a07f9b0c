"""Spells an event as a Kafka key and value, in each of the encodings."""

import struct
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import groupby

import schemas
from workload import EPOCH_US, TRANSACTION_CHANGES, Event, Row, Shape

Message = tuple[str, str] | tuple[bytes, bytes]
KEY_SCHEMA, ENVELOPE_SCHEMA = schemas.compact(schemas.KEY), schemas.compact(schemas.ENVELOPE)
OTHER_COLUMNS_NULL = "".join(f',"{column["field"]}":null' for column in schemas.ROW[1:])
KEY_FRAME, ENVELOPE_FRAME = struct.pack(">bI", 0, schemas.KEY_ID), struct.pack(">bI", 0, schemas.ENVELOPE_ID)


def json_row(row: Row) -> str:
    key, customer, status, region, amount, quantity, discount, gift, email, note, created, updated = row
    return (
        f'{{"id":"{key}","customer_id":{customer},"status":"{status}","region":"{region}","amount_cents":{amount},'
        f'"quantity":{quantity},"discount":{discount},"gift":{"true" if gift else "false"},"email":"{email}",'
        f'"note":"{note}","created_at":{created},"updated_at":{updated}}}'
    )


def plain_json(event: Event) -> tuple[str, str]:
    """About 650 bytes with its key, without schemas."""
    op, key, row, lsn = event
    keyed, ms = f'{{"id":"{key}"}}', EPOCH_US // 1000 + lsn // 100
    before, after = ("null", json_row(row)) if row else (keyed, "null")
    return keyed, (
        f'{{"before":{before},"after":{after},"source":{{"version":"3.7.1.Final","connector":"postgresql",'
        f'"name":"bench","ts_ms":{ms},"snapshot":"{"true" if op == "r" else "false"}","db":"shop",'
        f'"sequence":"[\\"{lsn - 200}\\",\\"{lsn}\\"]","schema":"public","table":"orders","txId":{lsn // 1000},'
        f'"lsn":{lsn}}},"op":"{op}","ts_ms":{ms + 5}}}'
    )


def transaction_of(lsn: int) -> tuple[int, int]:
    """The number of a change's transaction, and the change's number in it."""
    transaction, before = divmod(lsn // 200 - 1, TRANSACTION_CHANGES)
    return transaction, before + 1


def json_with_transactions(event: Event) -> Message:
    """Plain JSON, as with `provide.transaction.metadata=true`. A snapshot's row has no transaction."""
    op, _, _, lsn = event
    key, value = plain_json(event)
    transaction, order = transaction_of(lsn)
    block = f'{{"id":"{transaction}:{lsn}","total_order":{order},"data_collection_order":{order}}}'
    return key, value.replace(',"op":', f',"transaction":{"null" if op == "r" else block},"op":')


def boundaries(shape: Shape) -> Iterator[tuple[str, str]]:
    """The records of the transaction topic."""
    positions = range(200 * (shape.rows + 1), 200 * (shape.rows + shape.changes + 1), 200)
    for transaction, grouped in groupby(positions, key=lambda lsn: transaction_of(lsn)[0]):
        lsns = list(grouped)
        counts = f'{len(lsns)},"data_collections":[{{"data_collection":"public.orders","event_count":{len(lsns)}}}]'
        for status, lsn, rest in [("BEGIN", lsns[0], 'null,"data_collections":null'), ("END", lsns[-1], counts)]:
            named = f'"id":"{transaction}:{lsn}"'
            ms = EPOCH_US // 1000 + lsn // 100
            yield f"{{{named}}}", f'{{"status":"{status}",{named},"event_count":{rest},"ts_ms":{ms}}}'


def json_with_schemas(event: Event) -> Message:
    """As Debezium sends by default: the schema in each key and value, and every field of the envelope."""
    op, key, row, lsn = event
    ms = EPOCH_US // 1000 + lsn // 100
    before, after = ("null", json_row(row)) if row else (f'{{"id":"{key}"{OTHER_COLUMNS_NULL}}}', "null")
    return f'{{"schema":{KEY_SCHEMA},"payload":{{"id":"{key}"}}}}', (
        f'{{"schema":{ENVELOPE_SCHEMA},"payload":{{"before":{before},"after":{after},'
        f'"source":{{"version":"3.7.1.Final","connector":"postgresql","name":"bench","ts_ms":{ms},'
        f'"snapshot":"{"true" if op == "r" else "false"}","db":"shop","sequence":"[\\"{lsn - 200}\\",\\"{lsn}\\"]",'
        f'"ts_us":{ms}000,"ts_ns":{ms}000000,"schema":"public","table":"orders","txId":{lsn // 1000},"lsn":{lsn},'
        f'"xmin":null,"origin":null,"origin_lsn":null}},"transaction":null,"op":"{op}","ts_ms":{ms + 5},'
        f'"ts_us":{ms + 5}000,"ts_ns":{ms + 5}000000}}}}'
    )


@lru_cache(maxsize=1 << 18)
def varint(number: int) -> bytes:
    # In steps of 14 bits, so that most calls end in the cache.
    if number >= 1 << 14:
        return bytes([number & 127 | 128, number >> 7 & 127 | 128]) + varint(number >> 14)
    return bytes([number & 127 | 128, number >> 7] if number >= 128 else [number])


def long(number: int) -> bytes:
    """Avro's int or long, for a number that is not negative."""
    return varint(number << 1)


def string(text: str) -> bytes:
    """Avro's string, for ASCII text."""
    return varint(len(text) << 1) + text.encode()


# The branches of a union of null and a value.
NULL, SOME = b"\0", b"\2"
CONNECTOR = string("3.7.1.Final") + string("postgresql") + string("bench")
DATABASE, TABLE = string("shop"), string("public") + string("orders")


def avro_row(row: Row) -> bytes:
    key, customer, status, region, amount, quantity, discount, gift, email, note, created, updated = row
    values = [string(key), long(customer), string(status), string(region), long(amount), long(quantity)]
    values += [struct.pack("<d", discount), bytes([gift]), string(email), string(note), long(created), long(updated)]
    return SOME.join(values)


def avro(event: Event) -> Message:
    """The full envelope, after Confluent's five-byte frame."""
    op, key, row, lsn = event
    ms = EPOCH_US // 1000 + lsn // 100
    images = NULL + SOME + avro_row(row) if row else SOME + string(key) + NULL * len(schemas.ROW[1:]) + NULL
    # `snapshot` has a default, so its union has the value first.
    source = [CONNECTOR, long(ms), long(0), string("true" if op == "r" else "false"), DATABASE]
    source += [SOME, string(f'["{lsn - 200}","{lsn}"]'), SOME, long(ms * 1000), SOME, long(ms * 10**6), TABLE]
    source += [SOME, long(lsn // 1000), SOME, long(lsn), NULL * 3]
    rest = [NULL, string(op), SOME, long(ms + 5), SOME, long((ms + 5) * 1000), SOME, long((ms + 5) * 10**6)]
    return KEY_FRAME + string(key), b"".join([ENVELOPE_FRAME, images, *source, *rest])


ENCODINGS: dict[str, Callable[[Event], Message]] = {
    "json": plain_json,
    "schemas": json_with_schemas,
    "avro": avro,
    "transactions": json_with_transactions,
}

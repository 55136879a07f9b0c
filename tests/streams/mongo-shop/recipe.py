"""A shop with every kind of `_id`, and every BSON type by snapshot, insert and update."""

import math
from datetime import datetime, timedelta
from uuid import UUID

from bson import Binary, Code, DatetimeMS, DBRef, Decimal128, Int64, MaxKey, MinKey, ObjectId, Regex, Timestamp

TOKEN = Binary.from_uuid(UUID("00112233-4455-6677-8899-aabbccddeeff"))
NAMES = ["Ada", "Björn", "🦀", "大輔", 'O\'Neil "Jr"']
SAMPLES = [
    {"kind": "int32", "zero": 0, "least": -(2**31), "most": 2**31 - 1},
    {"kind": "int64", "small": Int64(1), "least": Int64(-(2**63)), "most": Int64(2**63 - 1)},
    {"kind": "double", "whole": 1.0, "tenth": 0.1, "minus_zero": -0.0, "least": 5e-324, "most": 1.7976931348623157e308},
    {"kind": "not finite", "nan": math.nan, "up": math.inf, "down": -math.inf},
    {"kind": "decimal", "price": Decimal128("12.50"), "wide": Decimal128("9" * 34), "tiny": Decimal128("1E-20")},
    {"kind": "odd decimal", "values": [Decimal128(text) for text in ("1E+3", "-0", "NaN", "Infinity", "-Infinity")]},
    {"kind": "date", "at": datetime(2024, 2, 29, 1, 2, 3, 456000), "epoch": datetime(1970, 1, 1)},
    {"kind": "far date", "at": datetime(1969, 12, 31, 23, 59, 59, 999000), "first": datetime.min},
    {"kind": "date after 9999", "at": DatetimeMS(253402300800000)},
    {"kind": "timestamp", "usual": Timestamp(1700000000, 7), "most": Timestamp(2**32 - 1, 2**32 - 1)},
    {"kind": "binary", "plain": b"\x00\xff\x10", "empty": b"", "uuid": TOKEN, "custom": Binary(b"abc", 0x80)},
    {"kind": "object id", "oid": ObjectId("65e000000000000000abcdef"), "reference": DBRef("customers", 7)},
    {"kind": "regex", "pattern": Regex(r"^a\d+/é$", "im"), "bare": Regex("x")},
    {"kind": "code", "plain": Code("f()"), "scoped": Code("f(x)", {"x": 1}), "least": MinKey(), "most": MaxKey()},
    {"kind": "null and boolean", "nothing": None, "yes": True, "no": False},
    {"kind": "text", "empty": "", "wide": "größe 大輔 🦀 e\u0301", "controls": 'a\n\t\0"\\\u2028', "json": '{"a": 1}'},
    {"kind": "nested", "empty": {}, "a": {"b": {"c": {"at": datetime(1901, 1, 1), "n": Int64(5)}}}},
    {"kind": "array", "empty": [], "mixed": [1, "two", 3.5, None, [4], {"five": Int64(5)}], "grid": [[1, 2], []]},
    {"kind": "names", "a.b": 1, "with space": 2, "größe": 3, "1st": 4, "": 5, "$price": 6, "Kind": 7},
    {"kind": "our names", "id": "mine", "document": "mine too", "_hoodie_record_key": "x", "__deleted": True},
    {},
]
MIXED_IDS = [
    *(1, "1", 1.5, Int64(2), Int64(2**53 + 1), 3.0, Decimal128("4.50"), math.inf, True, None, "null", "", "a,b:c"),
    *(ObjectId("65e000000000000000000001"), "65e000000000000000000001", TOKEN, b"\x00\xff", Timestamp(1700000000, 1)),
    *(datetime(2024, 2, 29, 1, 2, 3, 456000), datetime(1960, 1, 1), {"a": 1}, {"a": {"b": [1, "x"]}}, {}, "größe"),
]


def customer_id(n):
    return ObjectId(f"65e00000{n:016x}")


def customer(n):
    """Each field keeps to one type, but may be null or missing."""
    fields = {
        "name": f"{NAMES[n % 5]} {n}",
        "age": 18 + n % 60 if n % 7 else None,
        "visits": Int64(n * 10**10),
        "price": Decimal128(f"{n * 37 % 500}.{n % 100:02}"),
        "score": n / 8,
        "vip": n % 10 == 0,
        "at": datetime(1965, 1, 1) + timedelta(days=n * 150, milliseconds=n),
        "tags": ["new", "é", "bulk"][: n % 4],
        "address": {"city": ["Oslo", "São Paulo", "東京"][n % 3], "zip": f"{n:05}"},
        "referrer": customer_id(n // 2),
        "avatar": bytes([n, 0, 255]),
    }
    missing = list(fields)[n % 11] if n % 3 == 0 else None
    return {"_id": customer_id(n)} | {name: value for name, value in fields.items() if name != missing}


def stock_id(n):
    return {"sku": f"SKU-{n // 2}", "shelf": n % 2}


def add(shop, numbers):
    shop.customers.insert_many(customer(n) for n in numbers)
    shop.products.insert_many({"_id": f"SKU-{n}", "price": Decimal128(f"{n}.99")} for n in numbers[::2])
    shop.stock.insert_many({"_id": stock_id(n), "count": n} for n in numbers)


def add_samples(shop, first):
    shop.samples.insert_many({"_id": first + n} | sample for n, sample in enumerate(SAMPLES))


def update(shop):
    shop.customers.update_many({"age": {"$gt": 55}}, {"$set": {"vip": True, "address.city": "Lima"}})
    shop.customers.update_many({"age": {"$lt": 30}}, {"$unset": {"price": "", "address.zip": ""}})
    shop.customers.update_many({"age": None}, {"$push": {"tags": "ageless"}, "$inc": {"visits": 1}})
    for n in range(5, 120, 15):
        shop.customers.replace_one({"_id": customer_id(n)}, {"name": f"Replaced {n}"})
    shop.products.update_one({"_id": "SKU-new"}, {"$set": {"price": Decimal128("0.01")}}, upsert=True)
    shop.stock.update_many({"_id.shelf": 1}, {"$inc": {"count": -1}})
    shop.mixed.update_many({}, {"$set": {"seen": True}})
    for n, sample in enumerate(SAMPLES):
        shop.samples.insert_one({"_id": 200 + n})
        shop.samples.update_one({"_id": 200 + n}, [{"$replaceWith": {"$literal": {"_id": 200 + n} | sample}}])


def delete(shop):
    shop.customers.delete_many({"_id": {"$in": [customer_id(n) for n in range(0, 120, 9)]}})
    shop.customers.insert_many(customer(n) for n in range(0, 120, 27))
    shop.products.delete_many({"_id": {"$regex": "4$"}})
    shop.stock.delete_many({"count": {"$mod": [7, 0]}})
    shop.samples.insert_one({"_id": 999})
    shop.samples.delete_one({"_id": 999})
    shop.mixed.delete_many({})
    shop.mixed.insert_many({"_id": key, "again": True} for n, key in enumerate(MIXED_IDS) if n % 4 != 3)


def transactions(client, shop):
    with client.start_session() as session:
        with session.start_transaction():
            shop.customers.insert_one(customer(200), session=session)
            shop.stock.update_many({"_id.sku": "SKU-2"}, {"$inc": {"count": 100}}, session=session)
            shop.products.delete_one({"_id": "SKU-2"}, session=session)
        # The connector looks the document up after the commit, so this update comes without one.
        with session.start_transaction():
            shop.customers.update_one({"_id": customer_id(1)}, {"$set": {"name": "Brief"}}, session=session)
            shop.customers.delete_one({"_id": customer_id(1)}, session=session)
        # Never reaches the stream.
        session.start_transaction()
        shop.customers.delete_many({}, session=session)
        session.abort_transaction()


def run(source):
    shop = source.database
    add(shop, range(60))
    add_samples(shop, 0)
    shop.mixed.insert_many({"_id": key} for key in MIXED_IDS)
    source.start()
    add(shop, range(60, 120))
    add_samples(shop, 100)
    source.settle()
    update(shop)
    source.settle()
    delete(shop)
    transactions(source.client, shop)
    shop.products.update_one({"_id": "SKU-0"}, {"$set": {"last": True}})

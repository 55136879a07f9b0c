"""What a table must hold, in three sums that do not depend on the order of its rows."""

from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

CHECKED_COLUMNS = ["id", "amount_cents", "note"]


class Failure(Exception):
    """A program failed, or its result is wrong."""


@dataclass
class Digest:
    """Each value is weighted by its row's key, so a stale, lost, doubled or swapped row changes a sum."""

    rows: int = 0
    amounts: int = 0
    notes: int = 0

    def __add__(self, other: "Digest") -> "Digest":
        return Digest(self.rows + other.rows, self.amounts + other.amounts, self.notes + other.notes)

    def count(self, sign: int, key: str, amount: int, note_tail: int) -> None:
        """Adds or removes a row. `note_tail` is the last six hex digits of its note."""
        weight = sign * (int(key[:5], 16) + 1)
        self.rows += sign
        self.amounts += weight * (amount + 1)
        self.notes += weight * (note_tail + 1)

    def check(self, found: "Digest", whose: str) -> None:
        if found != self:
            raise Failure(f"{whose} holds {found}, but the workload says {self}")

    @staticmethod
    def of(batches: Iterable[pa.RecordBatch]) -> "Digest":
        total = Digest()
        for whole in batches:
            # Short enough that no sum leaves 64 bits.
            for start in range(0, len(whole), 1 << 18):
                batch = whole.slice(start, 1 << 18)
                weights = pc.add(from_hex(batch["id"], 0, 5), 1)
                values = batch["amount_cents"], from_hex(batch["note"], -6, None)
                amounts, notes = (pc.sum(pc.multiply(weights, pc.add(v, 1)), min_count=0).as_py() for v in values)
                total += Digest(len(batch), amounts, notes)
        return total


def from_hex(texts: pa.Array, start: int, stop: int | None) -> pa.Array:
    digits = pc.utf8_slice_codeunits(texts.cast(pa.string()), start, stop)
    try:
        return pc.binary_join_element_wise("0x", digits, "").cast(pa.int64())
    except pa.ArrowInvalid as error:
        raise Failure(f"a key or note is not one that the workload wrote: {error}") from error

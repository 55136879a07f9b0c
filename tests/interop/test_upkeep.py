"""One table of each type goes through every kind of upkeep. Stock readers judge a copy of it after each step."""

import shutil

import pytest

from events import Accounts
from harness import STOCK_READERS, Judge, Lake, assert_same_rows, wait_for

TYPES = ["merge-on-read", "copy-on-write"]
STEPS = [
    "ingest",
    "upsert",
    "clean",
    "archive",
    "write_after_archive",
    "cluster",
    "write_after_cluster",
    "archive_replaced",
    "restore",
    "hide_partitions",
    "change_transform",
    "drop",
    "rename_and_reorder",
    "erase",
    "merge",
    "unpartition",
    "archive_again",
    "export",
]


class Life:
    """Each method is a step, after which the table must hold `rows`."""

    def __init__(self, folder, table_type):
        self.lake, self.source, self.names = Lake(folder), Accounts("t"), {"id": "id", "region": "region"}
        self.lake.configure({"topic": "t", "type": table_type, "partition_by": ["region"], "commit_records": 20})
        self.table = self.lake.table("t")
        self.names["version"] = "version"

    @property
    def rows(self):
        return [{name: row[sent] for sent, name in self.names.items()} for row in self.source.rows]

    def ingest(self):
        self.lake.ingest(self.source.changes(60))

    def upsert(self):
        rows = {key: {"id": key, "region": "asia", "version": 1} for key in range(90, 110)}
        file = self.lake.folder / "rows.csv"
        file.write_text("id,region,version\n" + "".join(f"{key},asia,1\n" for key in rows))
        self.table.do("upsert", file)
        self.source.by_key |= rows
        self.table.do("savepoint create", "early")
        self.saved = dict(self.source.by_key)

    def clean(self):
        self.ingest()
        self.table.do("compact")
        self.ingest()
        self.table.do("clean", "--retain", "0s")

    def archive(self):
        """The live logs' instants go too."""
        self.table.do("clean", "--retain", "0s", "--archive-after", "0s")

    def cluster(self):
        self.table.do("cluster", "--by", "version,id", "--z-order", "--files", "3")

    def restore(self):
        self.table.do("restore", "--to", "early")
        self.source.by_key = dict(self.saved)

    def hide_partitions(self):
        self.table.do("alter", "--partition-by", "bucket(3, id)")
        self.ingest()

    def change_transform(self):
        self.table.do("alter", "--partition-by", "bucket(2, id)")
        self.ingest()

    def drop(self):
        self.table.do("alter", "--drop", "region")
        del self.names["region"]
        self.ingest()

    def rename_and_reorder(self):
        self.table.do("alter", "--rename", "version=revision", "--reorder", "revision")
        self.names["version"] = "revision"
        self.ingest()

    def erase(self):
        self.table.do("erase", "--key", str(self.source.by_key.pop(max(self.source.by_key))["id"]))

    def merge(self):
        self.table.do("cluster", "--by", "id", "--files", "4")
        gone = sorted(self.source.by_key)[10:]
        self.lake.ingest([record for key in gone for record in self.source.delete(self.source.by_key.pop(key))])
        self.table.do("compact")
        before = len(self.table.listing("files"))
        self.table.do("clean", "--retain", "0s")
        assert len(self.table.listing("files")) < before

    def unpartition(self):
        self.table.do("alter", "--partition-by", "revision")
        self.table.do("alter", "--partition-by", "")
        self.ingest()

    def export(self):
        self.table.do("export", self.lake.table("copy").location)
        self.table = self.lake.table("copy")

    write_after_archive = write_after_cluster = ingest
    archive_replaced = archive_again = archive


@pytest.fixture(scope="module")
def lives(tmp_path_factory):
    folder = tmp_path_factory.mktemp("upkeep")
    judge, expected = Judge(folder), {}
    for table_type in TYPES:
        life = Life(folder / table_type, table_type)
        for step in STEPS:
            getattr(life, step)()
            expected[table_type, step] = life.rows
            assert_same_rows(life.rows, life.table.read())
            life.table.do("verify")
            judge.ask((table_type, step), str(shutil.copytree(life.table.location, folder / f"{table_type}-{step}")))
    return judge, expected


@pytest.mark.parametrize("reader", STOCK_READERS)
@pytest.mark.parametrize("table_type", TYPES)
@pytest.mark.parametrize("step", STEPS)
def test_stock_readers_return_our_rows(lives, step, table_type, reader):
    judge, expected = lives
    found, rows = judge.result(reader, (table_type, step)), expected[table_type, step]
    assert {name for name in found.column_names if not name.startswith("_")} == set(rows[0])
    assert_same_rows(rows, found)


def test_a_running_daemon_cleans_and_bears_every_command(lake, kafka, accounts):
    lake.configure({"topic": accounts.name, "retain": "1s", "compact_after_commits": 2})
    daemon, table = lake.start(), lake.table(accounts.name)
    commands = [
        ["cluster", "--by", "version", "--files", "2"],
        ["alter", "--partition-by", "region"],
        ["savepoint create", "now"],
        ["erase", "--key", "1000"],
        ["restore", "--to", "now", "--rewind"],
        ["savepoint delete", "now"],
    ]
    kafka.send(accounts.changes(50))
    daemon.wait_for_rows(table, accounts.rows)
    for command in commands:
        kafka.send(accounts.changes(50))
        table.do(*command)
    daemon.wait_for_rows(table, accounts.rows)

    def has_only_live_files():
        live = {row["base_file"] for row in table.listing("files")}
        return {str(path.relative_to(table.location)) for path in lake.folder.glob("lake/*/*/*.parquet")} == live

    wait_for("the old files to go", has_only_live_files)
    daemon.stop()
    table.assert_holds(accounts.rows)

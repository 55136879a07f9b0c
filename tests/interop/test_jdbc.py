"""Flight SQL through Arrow's JDBC driver, with DBeaver's calls."""

from collections import Counter
from contextlib import ExitStack
from datetime import time
from decimal import Decimal

import pytest
import trustme
from pyarrow import flight

from compare import canonical
from harness import Lake, recording
from jdbc import JavaError, Jvm
from published import source_rows
from test_downstream import loaded, serve

TOPICS = {
    "customers": "shop.public.customers",
    "order_items": "shop.public.order_items",
    "orders": "shop.public.orders",
    "samples": "types.public.samples",
}
ROWS = {name: source_rows(topic) for name, topic in TOPICS.items()}
# Of `java.sql.Types`.
BOOLEAN, INTEGER, BIGINT, DECIMAL, VARCHAR, DATE = 16, 4, -5, 3, 12, 91

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    lake = Lake(tmp_path_factory.mktemp("jdbc"))
    lake.configure(*({"topic": topic, "name": name, "commit_records": 300} for name, topic in TOPICS.items()))
    lake.ingest(record for record in recording("pg-shop") + recording("pg-types") if record["topic"] in TOPICS.values())
    yield lake
    lake.close()


@pytest.fixture(scope="module")
def url(shop):
    return serve(shop)[1]


@pytest.fixture(scope="module")
def jvm(tmp_path_factory):
    jvm = Jvm(tmp_path_factory.mktemp("jvm") / "log")
    yield jvm
    jvm.close()


@pytest.fixture
def connection(jvm, url):
    with jvm.connect(url) as connection:
        yield connection


@pytest.fixture
def prepare(connection):
    """The driver cannot close a connection before its statements."""
    with ExitStack() as statements:
        yield lambda text: statements.enter_context(connection.prepareStatement(text))


@pytest.fixture
def metadata(connection):
    return connection.getMetaData()


def query(connection, text):
    return connection.createStatement().executeQuery(text)


def pick(rows, *columns):
    return [tuple(row[column] for column in columns) if columns[1:] else row[columns[0]] for row in rows]


def in_java(row):
    """`java.sql.Time` has no room for microseconds."""
    return row | {"c_time": row["c_time"][:-3] + "000"} if row.get("c_time") else row


@pytest.mark.parametrize("name", TOPICS)
def test_a_table_equals_its_source(shop, connection, name):
    schema = shop.table(name).read().schema

    def bag(rows):
        return Counter(tuple(canonical(row[c], schema.field(c).type) for c in ROWS[name][0]) for row in rows)

    found = query(connection, f'SELECT x.* FROM varved."public".{name} x')
    assert list(found[0]) == list(ROWS[name][0])
    assert bag(found) == bag(map(in_java, ROWS[name]))


def test_a_time_keeps_its_microseconds_as_text(connection):
    found = query(connection, "SELECT id, CAST(c_time AS VARCHAR) c_time FROM samples WHERE c_time IS NOT NULL")
    expected = {row["id"]: time.fromisoformat(row["c_time"]) for row in ROWS["samples"] if row["c_time"]}
    assert {row["id"]: time.fromisoformat(row["c_time"]) for row in found} == expected


def test_a_join_an_empty_result_and_a_row_limit(connection):
    vips, totals = {row["id"] for row in ROWS["customers"] if row["vip"]}, Counter()
    for row in ROWS["orders"]:
        if row["customer_id"] in vips:
            totals[row["region"]] += Decimal(row["total"])
    join = "SELECT region, sum(total) t FROM orders o JOIN customers c ON c.id = customer_id WHERE vip GROUP BY 1"
    assert {row["region"]: Decimal(row["t"]) for row in query(connection, join)} == totals != {}
    assert query(connection, "SELECT * FROM orders WHERE 1 = 0") == []

    statement = connection.createStatement()
    statement.setMaxRows(200)
    assert statement.execute("SELECT id FROM orders ORDER BY id")
    assert pick(statement.getResultSet(), "id") == sorted(pick(ROWS["orders"], "id"))[:200]
    assert statement.getUpdateCount() == -1


@pytest.mark.parametrize(
    ("column", "setter", "value"),
    [
        ("c_smallint", "setInt", 128),
        ("c_integer", "setInt", -2147483648),
        ("c_bigint", "setLong", 9007199254740993),
        ("c_real", "setFloat", 0.1),
        ("c_double", "setDouble", 0.30000000000000004),
        ("c_numeric_10_2", "setBigDecimal", "1.28"),
        ("c_numeric_38_10", "setBigDecimal", "9999999999999999999999999999.9999999999"),
        ("c_boolean", "setBoolean", True),
        ("c_varchar", "setString", "é" * 20),
        ("c_bytea", "setBytes", "/4AAfw=="),
        ("c_date", "setDate", "2024-02-29"),
        ("c_timestamp_3", "setTimestamp", "2024-07-10T17:07:04.939000"),
        ("c_timestamptz", "setTimestamp", "2024-11-02T19:45:00.120000Z"),
    ],
)
def test_a_parameter_of_each_type(prepare, column, setter, value):
    statement = prepare(f"SELECT id FROM samples WHERE {column} = ? ORDER BY id")
    getattr(statement, setter)(1, value.replace("T", " ").rstrip("Z") if setter == "setTimestamp" else value)
    expected = sorted(row["id"] for row in ROWS["samples"] if row[column] == value)
    assert pick(statement.executeQuery(), "id") == expected != []


def test_a_statement_is_described_and_runs_again_with_other_parameters(prepare):
    statement = prepare("SELECT id, total FROM orders WHERE region = ? AND id > ? ORDER BY id")
    parameters, columns = statement.getParameterMetaData(), statement.getMetaData()
    assert parameters.getParameterCount() == columns.getColumnCount() == 2
    assert [parameters.getParameterType(n) for n in (1, 2)] == [VARCHAR, BIGINT]
    assert [(columns.getColumnLabel(n), columns.getColumnType(n)) for n in (1, 2)] == [
        ("id", BIGINT),
        ("total", DECIMAL),
    ]
    for region, above in ("mea", 0), ("apac", 300), ("it's nowhere", 0):
        statement.setString(1, region)
        statement.setLong(2, above)
        expected = [row for row in ROWS["orders"] if row["region"] == region and row["id"] > above]
        assert pick(statement.executeQuery(), "id", "total") == sorted(pick(expected, "id", "total"))
    statement.setNull(1, VARCHAR)
    assert statement.executeQuery() == []


def test_parameters_in_a_list_a_pattern_and_a_limit(prepare):
    text = "SELECT id FROM orders WHERE region IN (?, ?) AND status LIKE ? ORDER BY id LIMIT ? OFFSET ?"
    statement = prepare(text)
    for number, value in enumerate(["mea", "apac", "ne%"], 1):
        statement.setString(number, value)
    statement.setInt(4, 5)
    statement.setInt(5, 2)
    matches = [row["id"] for row in ROWS["orders"] if row["region"] in ("mea", "apac") and row["status"] == "new"]
    assert pick(statement.executeQuery(), "id") == sorted(matches)[2:7]


def test_a_refusal_names_its_cause_and_leaves_the_connection_usable(connection):
    for text, cause in ("SELECT * FROM nowhere", "nowhere"), ("SELECT nothing FROM orders", "nothing"):
        with pytest.raises(JavaError, match=f"FlightRuntimeException: .*{cause}"):
            query(connection, text)
    with pytest.raises(JavaError, match="read-only"):
        connection.createStatement().executeUpdate("DELETE FROM orders")
    assert query(connection, "SELECT count(*) n FROM orders") == [{"n": len(ROWS["orders"])}]
    assert connection.isValid(5)


def test_catalogs_schemas_and_tables(metadata):
    assert metadata.getCatalogs() == [{"TABLE_CAT": "varved"}]
    assert metadata.getSchemas() == [{"TABLE_SCHEM": "public", "TABLE_CATALOG": "varved"}]
    assert metadata.getSchemas("varved", "%") == metadata.getSchemas()
    assert metadata.getSchemas("other", None) == []
    assert metadata.getTableTypes() == [{"TABLE_TYPE": "TABLE"}]
    tables = metadata.getTables("varved", "public", "%", None)
    assert pick(tables, "TABLE_CAT", "TABLE_SCHEM", "TABLE_NAME", "TABLE_TYPE") == [
        ("varved", "public", name, "TABLE") for name in TOPICS
    ]
    assert metadata.getTables(None, None, None, ["TABLE", "VIEW"]) == tables
    assert pick(metadata.getTables(None, None, "order%", None), "TABLE_NAME") == ["order_items", "orders"]
    assert pick(metadata.getTables(None, None, r"order\_%", None), "TABLE_NAME") == ["order_items"]
    assert metadata.getTables(None, None, "%", ["VIEW"]) == metadata.getTables(None, "other", "%", None) == []


def test_columns(metadata):
    everything = metadata.getColumns("varved", "public", "%", "%")
    assert pick(everything, "TABLE_NAME", "ORDINAL_POSITION", "COLUMN_NAME") == [
        (name, *column) for name, rows in ROWS.items() for column in enumerate(rows[0], 1)
    ]
    customers = metadata.getColumns("varved", "public", "customers", "%")
    assert pick(customers, "DATA_TYPE") == [INTEGER, VARCHAR, VARCHAR, BOOLEAN, DATE]
    assert pick(metadata.getColumns(None, None, r"order\_items", "q%"), "COLUMN_NAME") == ["quantity"]


def test_a_decimal_column_has_its_precision_and_scale(metadata):
    assert pick(metadata.getColumns(None, None, "orders", "total"), "COLUMN_SIZE", "DECIMAL_DIGITS") == [(12, 2)]


def test_a_decimal_result_has_its_precision_and_scale(prepare):
    columns = prepare("SELECT total FROM orders").getMetaData()
    assert (columns.getPrecision(1), columns.getScale(1)) == (12, 2)


def test_a_result_names_its_types(prepare):
    columns = prepare("SELECT id, region FROM orders").getMetaData()
    assert [columns.getColumnTypeName(n) for n in (1, 2)] == ["BIGINT", "VARCHAR"]


def test_keys(metadata):
    key = metadata.getPrimaryKeys("varved", "public", "order_items")
    assert pick(key, "TABLE_NAME", "COLUMN_NAME", "KEY_SEQ") == [
        ("order_items", "order_id", 1),
        ("order_items", "line", 2),
    ]
    assert pick(metadata.getPrimaryKeys(None, None, "orders"), "COLUMN_NAME") == ["id"]
    assert metadata.getPrimaryKeys(None, None, "nowhere") == []
    orders = "varved", "public", "orders"
    assert metadata.getImportedKeys(*orders) == metadata.getExportedKeys(*orders) == []
    assert metadata.getCrossReference(*orders, "varved", "public", "order_items") == []
    assert metadata.getIndexInfo(*orders, False, True) == []


def test_another_schema_has_no_keys(metadata):
    assert metadata.getPrimaryKeys("varved", "other", "orders") == []


def test_type_info(metadata, url):
    """The driver answers `getTypeInfo` by itself, with no rows. So pyarrow asks the server."""
    assert metadata.getTypeInfo() == []
    name = b"type.googleapis.com/arrow.flight.protocol.sql.CommandGetXdbcTypeInfo"
    with flight.connect(url) as client:
        info = client.get_flight_info(flight.FlightDescriptor.for_command(bytes([0x0A, len(name)]) + name))
        types = dict(pick(client.do_get(info.endpoints[0].ticket).read_all().to_pylist(), "type_name", "data_type"))
    assert types.items() >= dict(INTEGER=INTEGER, BIGINT=BIGINT, DECIMAL=DECIMAL, VARCHAR=VARCHAR, DATE=DATE).items()


def test_every_question_about_the_server_has_an_answer(metadata):
    """The driver takes most answers from `GetSqlInfo`, and throws if one is missing."""
    answers, failures = {}, {}
    for name in metadata.questions():
        try:
            answers[name] = getattr(metadata, name)()
        except JavaError as error:
            failures[name] = str(error)
    assert failures == {}
    expected = {
        "getDatabaseProductName": "varved",
        "getIdentifierQuoteString": '"',
        "getSearchStringEscape": "\\",
        "getCatalogTerm": "catalog",
        "getSchemaTerm": "schema",
        "getMaxStatementLength": 1 << 20,
        "isReadOnly": True,
        "supportsTransactions": False,
        "supportsBatchUpdates": False,
        "supportsGroupBy": True,
        "supportsOuterJoins": True,
        "supportsFullOuterJoins": True,
        "supportsUnionAll": True,
        "supportsSubqueriesInExists": True,
        "supportsANSI92EntryLevelSQL": True,
        "supportsSchemasInDataManipulation": True,
        "supportsCatalogsInDataManipulation": True,
    }
    assert {name: answers[name] for name in expected} == expected
    assert "SELECT" in answers["getSQLKeywords"] and "ABS" in answers["getNumericFunctions"]


def test_questions_with_arguments(metadata):
    forward_only, scrolling, serializable = 1003, 1004, 8
    assert metadata.supportsResultSetType(forward_only) and not metadata.supportsResultSetType(scrolling)
    assert not metadata.supportsTransactionIsolationLevel(serializable)
    assert not metadata.supportsConvert(INTEGER, VARCHAR)


def test_a_catalog_in_the_url(jvm, url):
    connection = jvm.connect(url, "useEncryption=false&catalog=varved")
    assert query(connection, "SELECT count(*) n FROM orders") == [{"n": len(ROWS["orders"])}]
    # As the guide warns, the driver closes its channel twice.
    with pytest.raises(JavaError, match="Channel shutdown invoked"):
        connection.close()


def test_a_token_over_tls(jvm, tmp_path):
    lake, authority, pem = Lake(tmp_path), trustme.CA(), str(tmp_path / "server.pem")
    accounts = loaded(lake)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    trust = f"tlsRootCerts={tmp_path}/ca.pem"
    try:
        url = serve(lake, token="s3cret", tls_cert=pem, tls_key=pem)[1]
        with pytest.raises(JavaError, match="token is wrong"):
            jvm.connect(url, f"{trust}&user=me&password=guess")
        for login in "token=s3cret", "user=me&password=s3cret":
            connection = jvm.connect(url, f"{trust}&{login}")
            assert query(connection, "SELECT * FROM accounts ORDER BY id") == sorted(
                accounts.rows, key=lambda r: r["id"]
            )
            connection.close()
    finally:
        lake.close()

//! What PostgreSQL's catalog says of a table.

use varved_core::{Error, Result};

use super::types::BaseType;
use super::{Postgres, cell, quoted};
use crate::Databases;
use crate::table::KeyColumn;
use crate::{SourceColumn, SourceTable, TableName};

const TABLE_NAMES: &str = "
    SELECT nspname::text, relname::text, pg_table_is_visible(class.oid)
    FROM pg_class class JOIN pg_namespace namespace ON namespace.oid = relnamespace
    WHERE relkind IN ('r', 'p') AND nspname NOT IN ('pg_catalog', 'information_schema')";

/// Every server has the database `postgres`, so that one tells nothing.
const DATABASES: &str = "
    SELECT current_database()::text,
           ARRAY(SELECT datname::text FROM pg_database WHERE datname NOT IN (current_database(), 'postgres'))";

/// A table gets another file whenever it is rewritten or truncated.
const TABLE: &str = "
    WITH RECURSIVE own AS (
        SELECT class.oid, relkind FROM pg_class class JOIN pg_namespace namespace ON namespace.oid = relnamespace
        WHERE nspname = $1::name AND relname = $2::name AND relkind IN ('r', 'p')
    ), parts(oid) AS (
        SELECT oid FROM own
        UNION ALL
        SELECT inhrelid FROM parts JOIN pg_inherits ON inhparent = parts.oid JOIN pg_class child ON child.oid = inhrelid
        WHERE child.relispartition
    )
    SELECT own.oid::text, own.relkind = 'p', row_security_active(own.oid),
           md5(string_agg(part.oid || ':' || part.relfilenode, ',' ORDER BY part.oid)),
           sum(greatest(part.reltuples, 0) * (part.relkind = 'r')::int)::int8,
           has_any_column_privilege(own.oid, 'SELECT'),
           (SELECT coalesce(bool_and(to_jsonb(listed)->>'prqual' IS NOT NULL), false) FROM pg_publication_rel listed
            WHERE prrelid = own.oid) AND NOT EXISTS (SELECT FROM pg_publication WHERE puballtables)
    FROM own, parts JOIN pg_class part USING (oid) GROUP BY own.oid, own.relkind";

/// Each column's type, followed through any domains, and of an array also its items' type.
const COLUMNS: &str = "
    WITH RECURSIVE base(number, type_id, modifier) AS (
        SELECT attnum, atttypid, atttypmod FROM pg_attribute WHERE attrelid = $1::oid AND attnum > 0 AND NOT attisdropped
        UNION ALL
        SELECT number, typbasetype, typtypmod FROM base JOIN pg_type ON pg_type.oid = type_id WHERE typtype = 'd'
    )
    SELECT number, attname::text, attnotnull, attgenerated <> '', type_id, quote_ident(nspname) || '.' || quote_ident(own.typname), modifier,
           own.oid <> item.oid, item.typname::text, item.typtype = 'e', nspname::text,
           concat(number, ' ', format_type(type_id, modifier),
                  (SELECT string_agg(enumlabel, ',' ORDER BY pg_enum.oid) FROM pg_enum WHERE enumtypid = item.oid))
    FROM base
    JOIN pg_attribute ON attrelid = $1::oid AND attnum = number
    JOIN pg_type own ON own.oid = type_id AND own.typtype <> 'd'
    JOIN pg_type item ON item.oid = CASE WHEN own.typcategory = 'A' THEN own.typelem ELSE own.oid END
    JOIN pg_namespace namespace ON namespace.oid = item.typnamespace
    ORDER BY number";

const UNIQUE_INDEXES: &str = "
    SELECT indisprimary, ARRAY(SELECT indkey[place] FROM generate_series(0, indnkeyatts - 1) place)
    FROM pg_index WHERE indrelid = $1::oid AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL
    ORDER BY indisprimary DESC, indisreplident DESC, indnkeyatts, indexrelid";

pub(super) async fn table_names(database: &Postgres) -> Result<Vec<TableName>> {
    let name =
        |row| Ok(TableName { namespace: cell(row, 0)?, table: cell(row, 1)?, is_in_default_namespace: cell(row, 2)? });
    database.query(TABLE_NAMES, &[]).await?.iter().map(name).collect()
}

pub(super) async fn databases(database: &Postgres) -> Result<Databases> {
    let row =
        database.query(DATABASES, &[]).await?.pop().ok_or_else(|| Error::internal("the source has no database"))?;
    Ok(Databases { connected: cell(&row, 0)?, others: cell(&row, 1)? })
}

pub(super) async fn describe(database: &Postgres, name: &TableName) -> Result<SourceTable> {
    let table = database.query(TABLE, &[&name.namespace, &name.table]).await?.pop();
    let table = table.ok_or_else(|| Error::input(format!("the source no longer has the table {name}")))?;
    if cell(&table, 2)? {
        return Err(Error::input(format!(
            "row-level security may hide rows of {name} from this login; give it BYPASSRLS"
        )));
    }
    if !cell::<bool>(&table, 5)? {
        return Err(Error::input(format!("the login may not read {name}; grant it SELECT")));
    }
    if cell(&table, 6)? {
        return Err(Error::input(format!(
            "a publication's `WHERE` keeps rows of {name} out of Kafka, so no table is meant to equal it"
        )));
    }
    let id: &str = cell(&table, 0)?;
    let mut numbers: Vec<i16> = Vec::new();
    let mut columns = Vec::new();
    for row in database.query(COLUMNS, &[id]).await? {
        numbers.push(cell(&row, 0)?);
        columns.push(column(&row)?);
    }
    let mut key = Vec::new();
    let mut has_primary_key = false;
    for index in database.query(UNIQUE_INDEXES, &[id]).await? {
        let place_of =
            |number: &i16| numbers.iter().position(|known| known == number).filter(|&place| columns[place].is_required);
        if let Some(places) = cell::<Vec<i16>>(&index, 1)?.iter().map(place_of).collect() {
            key = places;
            has_primary_key = cell(&index, 0)?;
            break;
        }
    }
    Ok(SourceTable {
        name: name.clone(),
        columns,
        key,
        has_primary_key,
        is_partitioned: cell(&table, 1)?,
        storage_version: cell(&table, 3)?,
        estimated_rows: cell::<i64>(&table, 4)?.unsigned_abs(),
    })
}

fn column(row: &tokio_postgres::Row) -> Result<SourceColumn> {
    let name: String = cell(row, 1)?;
    let is_generated: bool = cell(row, 3)?;
    let base =
        BaseType { modifier: cell(row, 6)?, is_array: cell(row, 7)?, name: cell(row, 8)?, is_enum: cell(row, 9)? };
    let reference = format!("source.{}", quoted(&name));
    // The log has no values of generated columns.
    let reading = base.reading().filter(|_| !is_generated);
    Ok(SourceColumn {
        expression: reading.as_ref().map(|reading| reading.expression(&reference, base.is_array)).unwrap_or_default(),
        of: reading.as_ref().map(|reading| reading.of.clone()),
        layout: reading.map(|reading| reading.layout),
        declared: cell(row, 11)?,
        is_required: cell(row, 2)?,
        as_key: KeyColumn {
            expression: reference,
            parameter: cell(row, 5)?,
            type_id: cell(row, 4)?,
            type_schema: cell(row, 10)?,
        },
        name,
    })
}

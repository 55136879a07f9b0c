//! Which table of the source a table mirrors. A repair from the wrong one would replace all its rows.

use varved_core::{Error, ErrorKind, Result};
use varved_database::{Source, TableName};
use varved_table::table::state::TableState;

/// The source's name for a table: the one that is given, or else the one in its records, or else in its topic's name.
///
/// `known_databases` are those that the records of the daemon's tables name.
pub async fn find_source_table(
    source: &Source,
    state: &TableState,
    given: Option<&str>,
    known_databases: &[String],
) -> Result<TableName> {
    if let Some(name) = given {
        return source.find(name).await;
    }
    let found = async {
        let Some(named) = state.source.seen().source_name.clone() else {
            let topic = &state.settings.topic;
            let from_topic = topic.match_indices('.').rev().nth(1).map(|(dot, _)| &topic[dot + 1..]);
            return source.find(from_topic.unwrap_or(&state.settings.name)).await;
        };
        if let Some(database) = &named.database {
            require_database(source, database, known_databases).await?;
        }
        source.find_exactly(&named.table).await
    };
    found.await.map_err(|error| match error.kind() {
        ErrorKind::Input => {
            error.reworded(|message| format!("{message}. `--source-table` or `source_table` names another"))
        }
        _ => error,
    })
}

/// Another name alone is no fault, since a database may have been renamed or restored. It is one where both are in use.
async fn require_database(source: &Source, named: &str, known_databases: &[String]) -> Result<()> {
    let Some(databases) = source.databases().await? else { return Ok(()) };
    let are_both_in_use =
        databases.others.iter().any(|other| other == named) || known_databases.iter().any(|known| known != named);
    if databases.connected == named || !are_both_in_use {
        return Ok(());
    }
    Err(Error::input(format!(
        "the table's records are from the database `{named}`, but its source's URL leads to `{}`; give the table its own `source`",
        databases.connected
    )))
}

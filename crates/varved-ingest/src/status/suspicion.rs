//! Signs of the migrations that a source sends no event for.
//!
//! PostgreSQL says nothing when a table is renamed, or dropped and made again, and by default Debezium leaves a truncate
//! out. The records that follow show only that such a thing may have happened, so the table reads on, and its status
//! names the command that mends it.

use std::collections::BTreeSet;

use varved_core::error::Remedy;
use varved_core::position;
use varved_table::table::Table;
use varved_table::table::schema_changes::SchemaChange;
use varved_table::table::state::TableState;

use super::StatusRegistry;

/// Why a running table may differ from its source.
pub struct Suspicion {
    /// What was seen, with the commands that mend it.
    pub reason: String,
    /// A command that does no harm, whatever has happened.
    pub remedy: String,
}

/// What is suspected of a table. `neighbours` are the other tables of its warehouse.
pub fn suspicion_of(table: &Table, neighbours: &[Table]) -> Option<Suspicion> {
    let state = table.state();
    if state.source.resync.is_some() {
        return None;
    }
    let remedy = Remedy::new("resync", &[]).command_line(table.storage().location());
    if let Some(sign) = sign_of_new_table(&state) {
        let reason = format!(
            "the source {sign}, so it may have been emptied, or dropped and made again, without an event. To delete \
             the rows that it no longer has, run `{remedy}`"
        );
        return Some(Suspicion { reason, remedy });
    }
    let follow = |former: &Table, later: &Table| {
        Remedy::new("resync", &["--topic", &later.state().settings.topic]).command_line(former.storage().location())
    };
    if let Some(later) = neighbours.iter().find(|later| may_have_become(&state, &later.state())) {
        let later_name = later.state().settings.name.clone();
        let reason = format!(
            "it has had no change since {later_name} began with its columns, so the source may have renamed it. To follow \
             that, run `{}`. If {later_name} is another table, resync that one",
            follow(table, later)
        );
        return Some(Suspicion { reason, remedy: Remedy::new("resync", &[]).command_line(later.storage().location()) });
    }
    let former = neighbours.iter().find(|former| may_have_become(&former.state(), &state))?;
    let former_name = former.state().settings.name.clone();
    let reason = format!(
        "it has had no snapshot, and began with the columns of {former_name} after that table's last change, so the \
         source may have renamed {former_name}. To load all its rows here, run `{remedy}`. To go on in {former_name} \
         instead, run `{}`",
        follow(former, table)
    );
    Some(Suspicion { reason, remedy })
}

/// What the source has done that a table which kept its rows would hardly do.
fn sign_of_new_table(state: &TableState) -> Option<&'static str> {
    if state.source.seen().inserted_over_ms.is_some() {
        return Some("has inserted a key that the table already had");
    }
    let changes = &state.schema_changes.latest;
    let of_key = |change: &&SchemaChange| change.column.as_ref().is_some_and(|name| state.schema.key.contains(name));
    // A resync leaves no column that the source has dropped, so it ends this suspicion.
    let drops_column =
        |change: &SchemaChange| change.column.as_ref().is_some_and(|name| state.schema.lineage.is_dropped(name));
    let mut key_changes = changes.iter().filter(of_key);
    let is_remade =
        key_changes.any(|key| changes.iter().any(|other| other.instant == key.instant && drops_column(other)));
    is_remade.then_some("has changed its key and dropped a column at once")
}

/// The source's time of a table's first change, if no snapshot has ever given it the rows from before that.
fn start_without_snapshot_ms(state: &TableState) -> Option<i64> {
    let seen = state.source.seen();
    let snapshots = seen.snapshots.as_ref()?;
    let has_had_snapshot = !snapshots.runs.is_empty() || state.schema.lineage.reloads > 0;
    position::time_ms(snapshots.earliest.as_deref()).filter(|_| !has_had_snapshot)
}

/// Whether `later` looks like `former` under another name: they share a database schema, their columns and their key,
/// and `former` has been silent since `later` began.
fn may_have_become(former: &TableState, later: &TableState) -> bool {
    let Some(began_ms) = start_without_snapshot_ms(later) else { return false };
    let namespace =
        |state: &TableState| state.settings.topic.rsplit_once('.').map(|(namespace, _)| namespace.to_string());
    let names = |state: &TableState| {
        Vec::from_iter(state.schema.lineage.newest.columns.iter().map(|column| column.name.clone()))
    };
    former.source.seen().latest_ms <= Some(began_ms)
        && former.settings.topic != later.settings.topic
        && former.schema.is_defined()
        && later.source.resync.is_none()
        && former.schema.key == later.schema.key
        && namespace(former).is_some_and(|its| Some(its) == namespace(later))
        && names(former) == names(later)
}

/// Logs each suspicion of a daemon's tables once.
#[derive(Default)]
pub struct SuspicionLog {
    logged: BTreeSet<String>,
}

impl SuspicionLog {
    pub fn update(&mut self, statuses: &StatusRegistry) {
        let tables = Vec::from_iter(statuses.all().iter().filter_map(|status| status.details().table.clone()));
        let logged_before = std::mem::take(&mut self.logged);
        for table in &tables {
            let Some(Suspicion { reason, .. }) = suspicion_of(table, &tables) else { continue };
            if !logged_before.contains(&reason) {
                tracing::warn!(table = table.state().settings.name, "it may differ from its source: {reason}");
            }
            self.logged.insert(reason);
        }
    }
}

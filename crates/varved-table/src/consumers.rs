//! Named consumers: positions in a table's history, which the ledger keeps and the cleaner waits for.

use serde::Serialize;
use varved_core::error::Remedy;
use varved_core::{Error, ErrorKind, Instant, Result};

use crate::ledger::CarriedDeletes;
use crate::ledger::{Change, Consumer};
use crate::read::{self, Pull};
use crate::table::Table;
use crate::table::state::TableState;

/// A consumer that has nothing to pull still writes a ledger entry this often, so that the cleaner goes on waiting for
/// it.
const HEARTBEAT_MS: i64 = 3_600_000;

/// A named consumer of a table.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct ConsumerInfo {
    /// The consumer's name.
    pub name: String,
    /// The last commit that the consumer has pulled.
    pub position: Instant,
    /// When the consumer last pulled.
    pub seen: Instant,
    /// Until when the cleaner waits for the consumer.
    pub held_until: Instant,
    /// `current`, `behind`, or `expired` if the history no longer reaches its position.
    pub state: &'static str,
}

/// Checks the name of a consumer or of a savepoint.
pub(crate) fn check_name(name: &str) -> Result<()> {
    if name.is_empty() || name.len() > 200 || name.contains(char::is_control) {
        return Err(Error::config("a name has 1 to 200 bytes, and no control characters"));
    }
    Ok(())
}

impl TableState {
    /// Whether the history no longer reaches a position. A pull from `earliest` never expires.
    pub fn is_expired(&self, position: Instant) -> bool {
        position != Instant::EARLIEST && position < self.earliest()
    }

    /// Whether a pull can start at a position: within the history, or among the deletes that an erasure carried over.
    pub fn can_pull_from(&self, position: Instant) -> bool {
        !self.is_expired(position) || self.carried_deletes().is_some_and(|carried| position >= carried.since)
    }

    /// The carried deletes, while the history still begins where they end.
    pub(crate) fn carried_deletes(&self) -> Option<&CarriedDeletes> {
        self.retention.carried.as_ref().filter(|carried| carried.until >= self.earliest())
    }

    /// The consumers that the cleaner still waits for, with their positions.
    pub(crate) fn awaited_consumers(&self, now_ms: i64) -> impl Iterator<Item = (&String, Instant)> {
        let if_awaited = move |consumer: &Consumer| {
            let position = consumer.first_pull.unwrap_or(consumer.position);
            let is_recent = now_ms - consumer.seen.unix_ms() < self.settings.wait_for_consumers_ms();
            (position != Instant::EARLIEST && self.can_pull_from(position) && is_recent).then_some(position)
        };
        self.retention.consumers.iter().filter_map(move |(name, consumer)| Some((name, if_awaited(consumer)?)))
    }

    /// The earliest commit of the history that the cleaner keeps for a consumer.
    pub fn slowest_consumer(&self, now_ms: i64) -> Option<Instant> {
        self.awaited_consumers(now_ms).map(|(_, position)| position.max(self.earliest())).min()
    }

    /// Whether a consumer that the cleaner waits for has yet to pull the carried deletes.
    pub(crate) fn awaits_carried_deletes(&self, now_ms: i64) -> bool {
        self.carried_deletes()
            .is_some_and(|carried| self.awaited_consumers(now_ms).any(|(_, position)| position < carried.until))
    }

    /// The table's consumers, by name.
    pub fn consumers(&self) -> Vec<ConsumerInfo> {
        let info = |(name, &Consumer { position, seen, .. }): (&String, &Consumer)| ConsumerInfo {
            name: name.clone(),
            position,
            seen,
            held_until: seen.plus_ms(self.settings.wait_for_consumers_ms()),
            state: if !self.can_pull_from(position) {
                "expired"
            } else if position < self.last_commit {
                "behind"
            } else {
                "current"
            },
        };
        self.retention.consumers.iter().map(info).collect()
    }

    fn position_of(&self, name: &str) -> Instant {
        self.retention.consumers.get(name).map_or(Instant::EARLIEST, |consumer| consumer.position)
    }
}

/// The table's consumers, by name.
pub async fn list(table: &Table) -> Result<Vec<ConsumerInfo>> {
    Ok(table.refresh().await?.consumers())
}

/// Reads the changes after a consumer's position. The consumer stays where it is until [`advance`] is called.
pub async fn pull(table: &Table, name: &str, until: Option<Instant>) -> Result<Pull> {
    check_name(name)?;
    let since = table.refresh().await?.position_of(name);
    let pull = read::pull(table, since, until).await.map_err(|error| match error.kind() {
        ErrorKind::Expired => {
            let reset = Remedy::new("consumers reset", &[name]).command_line(table.storage().location());
            error.within(format!("consumer `{name}` needs `{reset}`, and an empty target"))
        }
        _ => error,
    })?;
    if since == Instant::EARLIEST {
        note_first_pull(table, name, pull.until).await?;
    }
    Ok(pull)
}

/// Makes cleans and erasures keep what follows a consumer's first pull, which may take its job hours.
async fn note_first_pull(table: &Table, name: &str, until: Instant) -> Result<()> {
    let seen = Instant::from_unix_ms(table.env().clock.now_ms());
    let consumer = Consumer { position: Instant::EARLIEST, seen, first_pull: Some(until) };
    let propose = |state: &TableState| {
        let is_first = state.position_of(name) == Instant::EARLIEST && until != Instant::EARLIEST;
        Ok(is_first.then(|| Change::Consumer { name: name.into(), to: Some(consumer) }))
    };
    table.append(propose).await.map(drop)
}

/// Moves a consumer from where its pull began to where it ended. It is safe to repeat.
pub async fn advance(table: &Table, name: &str, from: Instant, to: Instant) -> Result<()> {
    let seen = Instant::from_unix_ms(table.env().clock.now_ms());
    let propose = |state: &TableState| {
        let is_up_to_date = |known: &Consumer| known.position == to && seen < known.seen.plus_ms(HEARTBEAT_MS);
        if state.retention.consumers.get(name).is_some_and(is_up_to_date) {
            return Ok(None);
        }
        if ![from, to].contains(&state.position_of(name)) {
            return Err(Error::input(format!(
                "consumer `{name}` was reset, or moved by another process, during this pull"
            )));
        }
        Ok(Some(Change::Consumer { name: name.into(), to: Some(Consumer { position: to, seen, first_pull: None }) }))
    };
    append_move(table, propose).await
}

/// Moves a consumer forward to where a pull of its ended, wherever it stands. It is safe to repeat.
pub async fn acknowledge(table: &Table, name: &str, until: Instant) -> Result<()> {
    check_name(name)?;
    let state = table.refresh().await?;
    let position = state.position_of(name);
    if until > state.last_commit {
        return Err(Error::input(format!(
            "no pull has reached {until}: the table's last commit is {}",
            state.last_commit
        )));
    }
    if until < position {
        return Err(Error::input(format!(
            "consumer `{name}` is at {position} already; `varved consumers reset` moves it back"
        )));
    }
    advance(table, name, position, until).await
}

/// Appends a consumer's move. If no consumer needs the carried deletes any more, their files go at once, since they name
/// erased keys.
async fn append_move(table: &Table, propose: impl Fn(&TableState) -> Result<Option<Change>>) -> Result<()> {
    let carried: Vec<String> = table.state().carried_files().map(|file| file.path().into()).collect();
    let state = table.append(propose).await?;
    if state.retention.carried.is_none()
        && let Err(error) = table.storage().delete_all(carried).await
    {
        tracing::debug!("the next clean deletes the carried deletes: {error}");
    }
    Ok(())
}

/// Puts a consumer at a position, or forgets the consumer if none is given.
pub async fn reset(table: &Table, name: &str, to: Option<Instant>) -> Result<()> {
    check_name(name)?;
    table.refresh().await?;
    let seen = Instant::from_unix_ms(table.env().clock.now_ms());
    let propose = |state: &TableState| match to {
        Some(position) if !state.can_pull_from(position) => Err(read::expired(state, position)),
        None if !state.retention.consumers.contains_key(name) => {
            Err(Error::input(format!("no consumer is named `{name}`")))
        }
        _ => {
            let to = to.map(|position| Consumer { position: position.min(state.last_commit), seen, first_pull: None });
            Ok(Some(Change::Consumer { name: name.into(), to }))
        }
    };
    append_move(table, propose).await
}

/// Returns once the table has a commit later than this instant. It waits for the next ledger entry, and never lists
/// files.
pub async fn wait_for_commit_after(table: &Table, instant: Instant) -> Result<()> {
    while table.refresh().await?.last_commit <= instant {
        if table.has_moved() {
            return Err(table.moved());
        }
        table.ledger().wait_past(table.state().entry).await?;
    }
    Ok(())
}

//! Following a table's ledger, and deciding what comes next.
//!
//! A writer publishes entry N to the timeline before it creates entry N+1. So instants appear in ledger order, and
//! after any crash only the newest entry can be unpublished.
//!
//! Old entries are pruned, which frees their numbers:
//!
//! 1. Writer A reads entry 7, and sleeps.
//! 2. Others go on to entry 900, and prune the ledger up to 800.
//! 3. A wakes, finds no entry 8, and creates it.
//!
//! So the ledger's floor is raised before any pruning, and is read after every read or write of an entry.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::{Stream, StreamExt, TryStreamExt, future, stream};
use varved_core::env::{Backoff, lock};
use varved_core::error::Remedy;
use varved_core::{Error, ErrorKind, Instant, Result};

use super::Table;
use super::state::TableState;
use crate::ledger::{self, Change, Entry, FENCED, Ledger, Stage, TableChange, TablePointer};
use crate::publish::publish;
use crate::storage::{Created, PARALLEL_REQUESTS};

pub(crate) const ENTRIES_PER_CHECKPOINT: u64 = 100;
/// How long, and how often, one waits for the last step of a move of the table or its ledger.
pub(crate) const MOVE_TIMEOUT: Duration = Duration::from_secs(30);
pub(crate) const MOVE_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How often one decision may lose to other writers before it gives up.
pub(crate) const MAX_RACES: usize = 100;

impl Table {
    /// Reads the newest checkpoint, and the entries after it.
    pub(crate) async fn reload(&self) -> Result<Arc<TableState>> {
        for _ in 0..MAX_RACES {
            let mut state = self.checkpoint_where(1..=u64::MAX, |_| true).await?.unwrap_or_else(|| self.first_state());
            if self.0.home.member.is_none() {
                state.own_entry = state.entry;
            }
            let (start, head) = (state.entry, self.0.ledger.head(state.entry).await?);
            let apply = |entry: Entry| future::ready(state.apply(&entry));
            let applied = self.entries(start + 1..=head).try_for_each(apply).await;
            let floor = self.gc_boundary().await?;
            if floor <= start {
                // A folder that the table is being brought back to gets its entries before it gets the table.
                if !state.former_places.is_empty() && TablePointer::of(self.storage()).await?.forward.is_some() {
                    self.0.is_left_behind.store(true, Ordering::Relaxed);
                    return Err(self.moved());
                }
                let state = applied.map(|()| Arc::new(state))?;
                self.advance_to(&state);
                return Ok(state);
            }
            if self.checkpoint_where(floor..=u64::MAX, |_| true).await?.is_none() {
                return Err(self.lost_checkpoint(floor));
            }
        }
        Err(self.outrun())
    }

    pub(crate) async fn gc_boundary(&self) -> Result<u64> {
        let floor = self.0.ledger.gc_boundary().await?;
        if floor < FENCED {
            return Ok(floor);
        }
        self.0.is_left_behind.store(true, Ordering::Relaxed);
        let location = self.storage().location();
        // The old ledger does not know where the move was going, so the operator must fill that in.
        let move_again = Remedy::new("ledger move", &["--to", "DESTINATION"]);
        let message = format!(
            "the ledger of {location} is being moved; if that process is no longer running, run {move_again} again"
        );
        Err(Error::unavailable(message).with_remedies([move_again]))
    }

    /// Comes before anything below this entry is deleted. It fails on a sealed floor, which stays as it is.
    pub async fn raise_gc_boundary(&self, number: u64) -> Result<()> {
        self.0.ledger.raise_gc_boundary(number).await?;
        self.gc_boundary().await.map(drop)
    }

    pub fn moved(&self) -> Error {
        Error::conflict(format!("{} has moved; try again", self.storage().location()))
    }

    fn lost_checkpoint(&self, number: u64) -> Error {
        let location = self.storage().location();
        Error::damaged(format!("{location} has lost the checkpoint of ledger entry {number}; restore it from a backup"))
    }

    pub fn outrun(&self) -> Error {
        Error::conflict(format!("a clean of {} has overtaken this work; try again", self.storage().location()))
    }

    /// The table where its history begins.
    pub async fn state_at_history_start(&self, head: &TableState) -> Result<TableState> {
        let number = head.retention.start.entry;
        if number == self.first_state().entry {
            return Ok(self.first_state());
        }
        match self.checkpoint_where(number..=number, |_| true).await? {
            Some(state) => Ok(state),
            None if self.gc_boundary().await? > number => Err(self.outrun()),
            None => Err(self.lost_checkpoint(number)),
        }
    }

    pub fn ledger(&self) -> &dyn Ledger {
        &*self.0.ledger
    }

    /// The newest checkpoint that fits.
    pub(crate) async fn checkpoint_where(
        &self,
        within: RangeInclusive<u64>,
        fits: impl Fn(&TableState) -> bool,
    ) -> Result<Option<TableState>> {
        let numbers = match within.start() == within.end() {
            true => vec![*within.start()],
            false => self.0.ledger.checkpoints().await?,
        };
        for number in numbers.into_iter().rev() {
            if !within.contains(&number) {
                continue;
            }
            let Some(bytes) = self.0.ledger.read_checkpoint(number).await? else { continue };
            match ledger::decode::<TableState>(&bytes) {
                Ok(state) if fits(&state) => return Ok(Some(state)),
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::Damaged => {
                    tracing::warn!(
                        "{}: passing over the damaged checkpoint {number}: {error}",
                        self.storage().location()
                    );
                }
                Err(error) => return Err(error.within(self.storage().location())),
            }
        }
        Ok(None)
    }

    pub(crate) async fn entry_if_any(&self, number: u64) -> Result<Option<Entry>> {
        let bytes = self.0.ledger.read(number).await?;
        bytes
            .map(|bytes| ledger::decode(&bytes).map_err(|error| error.within(self.0.ledger.locate(number))))
            .transpose()
    }

    async fn entry(&self, number: u64) -> Result<Entry> {
        match self.entry_if_any(number).await? {
            Some(entry) => Ok(entry),
            None if self.gc_boundary().await? >= number => Err(self.outrun()),
            None => {
                Err(Error::damaged(format!("{} is missing; restore it from a backup", self.0.ledger.locate(number))))
            }
        }
    }

    /// Entries that are known to exist.
    pub fn entries<I>(&self, numbers: I) -> impl Stream<Item = Result<Entry>> + Send + use<I>
    where
        I: Iterator<Item = u64> + Send,
    {
        let table = self.clone();
        let read = move |number| {
            let table = table.clone();
            async move { table.entry(number).await }
        };
        stream::iter(numbers).map(read).buffered(PARALLEL_REQUESTS)
    }

    /// The table as this handle last saw it.
    pub fn state(&self) -> Arc<TableState> {
        lock(&self.0.state).clone()
    }

    fn advance_to(&self, state: &Arc<TableState>) {
        let mut current = lock(&self.0.state);
        if state.entry > current.entry || current.id.is_empty() {
            *current = state.clone();
        }
    }

    /// Reads the entries that others have added. It asks for the next one, and never lists.
    pub async fn refresh(&self) -> Result<Arc<TableState>> {
        let mut state = self.state();
        if self.0.staged.is_some() || state.left_for().is_some() {
            return Ok(state);
        }
        let before = state.clone();
        let mut applied = Ok(());
        while applied.is_ok()
            && state.left_for().is_none()
            && let Some(entry) = self.entry_if_any(state.entry + 1).await?
        {
            applied = Arc::make_mut(&mut state).apply(&entry);
        }
        if self.gc_boundary().await? > before.entry {
            return self.reload().await;
        }
        // New entries could be those of another history. With none, the check can wait for a write, unless it is free.
        if state.entry > before.entry || applied.is_err() || self.has_ledger_on_disk() {
            self.require_last_entry(&before).await?;
        }
        applied?;
        self.advance_to(&state);
        Ok(state)
    }

    /// Takes an instant that is later than every time in the ledger, and that nobody else will use.
    pub async fn claim_instant(&self, state: &TableState) -> Result<Instant> {
        if self.has_moved() {
            return Err(self.moved());
        }
        let mut instant = state.latest;
        for tries in 0..MAX_RACES {
            // After a clock's jump the ledger runs ahead, and its next milliseconds may all be taken by failed writers.
            instant = instant.next(self.env().clock.now_ms().max(instant.unix_ms() + (tries * tries) as i64));
            if self.0.ledger.claim(instant, self.env().uuid()).await? == Created::Won {
                // Old claims are forgotten, so a process that slept for long could win one that a commit has used.
                return if self.gc_boundary().await? > state.entry { Err(self.outrun()) } else { Ok(instant) };
            }
        }
        Err(Error::conflict("other writers took every instant that was tried"))
    }

    /// Appends the change that `make` proposes for the newest state, if any, and publishes it.
    ///
    /// When another writer takes the entry's number, `make` is asked again, and answers with a conflict if its change no
    /// longer holds. After any other error, the change may or may not have been decided.
    pub async fn append(&self, make: impl Fn(&TableState) -> Result<Option<Change>>) -> Result<Arc<TableState>> {
        let Some(staged) = &self.0.staged else {
            return Ok(Self::append_together(&[self], |_, state| Ok(Vec::from_iter(make(state)?))).await?.remove(0));
        };
        let mut state = lock(&self.0.state);
        if let Some(change) = make(&state)? {
            let mut next = TableState::clone(&state);
            next.apply_change(&change).map_err(Error::internal)?;
            *state = Arc::new(next);
            lock(staged).push(change);
        }
        Ok(state.clone())
    }

    /// The same in one entry for tables that share a ledger, given in the order of their ids.
    pub(crate) async fn append_together(
        tables: &[&Self],
        make: impl Fn(usize, &TableState) -> Result<Vec<Change>>,
    ) -> Result<Vec<Arc<TableState>>> {
        let Some(first) = tables.first() else { return Ok(Vec::new()) };
        let (mut published, mut races, began) = (Vec::new(), 0, tokio::time::Instant::now());
        for table in tables {
            published.push(table.0.published.lock().await);
        }
        while races < MAX_RACES {
            let (mut states, mut changes) = (Vec::new(), Vec::new());
            for (at, (table, published)) in tables.iter().zip(&mut published).enumerate() {
                let state = table.published_state(published).await?;
                let id = if state.id.is_empty() { table.env().uuid() } else { state.id.clone() };
                changes.extend(make(at, &state)?.into_iter().map(|change| TableChange { table: id.clone(), change }));
                states.push(state);
            }
            if changes.is_empty() {
                return Ok(states);
            }
            let entry = Entry { number: states[0].entry + 1, writer: first.0.writer.clone(), changes };
            if !first.admits(&states[0], &entry, began)? {
                tokio::time::sleep(MOVE_POLL_INTERVAL).await;
            } else if states.iter().all(|state| state.entry == states[0].entry)
                && Box::pin(Self::can_append(tables, &states, &entry)).await?
                && let Some(next) = first.try_append(&entry, &states).await?
            {
                tables.iter().zip(&next).for_each(|(table, next)| table.advance_to(next));
                for (((table, published), before), next) in tables.iter().zip(&mut published).zip(&states).zip(&next) {
                    publish(table.storage(), &entry, next).await?;
                    **published = next.entry;
                    if next.entry / ENTRIES_PER_CHECKPOINT > before.own_entry / ENTRIES_PER_CHECKPOINT {
                        table.0.ledger.write_checkpoint(next.entry, ledger::encode(&**next)?).await?;
                    }
                }
                return Ok(next);
            } else {
                races += 1;
            }
            future::try_join_all(tables.iter().map(|table| table.refresh())).await?;
        }
        Err(Error::conflict("other writers kept taking the ledger's next entry"))
    }

    /// The state that this handle has, once its last change is on the timeline.
    async fn published_state(&self, published: &mut u64) -> Result<Arc<TableState>> {
        for _ in 0..MAX_RACES {
            let state = self.state();
            if *published < state.own_entry {
                match self.entry(state.own_entry).await {
                    Err(error) if error.kind() == ErrorKind::Conflict => {
                        self.reload().await?;
                        continue;
                    }
                    entry => publish(self.storage(), &entry?, &state).await?,
                }
                *published = state.entry;
            }
            return Ok(state);
        }
        Err(self.outrun())
    }

    /// False if the entry must wait for a redirect's last step.
    fn admits(&self, state: &TableState, entry: &Entry, began: tokio::time::Instant) -> Result<bool> {
        let is_redirect = matches!(entry.changes[0].change, Change::Redirect(_));
        match state.redirect.as_ref().map(|redirect| redirect.stage) {
            _ if self.has_moved() => Err(self.moved()),
            Some(Stage::Sealed) if !is_redirect && began.elapsed() > MOVE_TIMEOUT => {
                let location = self.storage().location();
                let cancel = Remedy::new("redirect cancel", &[]);
                let message = format!("a redirect has sealed {location}; if that was killed, run it again, or {cancel}");
                Err(Error::unavailable(message).with_remedies([cancel]))
            }
            stage => Ok(is_redirect || stage != Some(Stage::Sealed)),
        }
    }

    /// The states after the entry, unless another writer took its number.
    async fn try_append(&self, entry: &Entry, states: &[Arc<TableState>]) -> Result<Option<Vec<Arc<TableState>>>> {
        let mut next = states.to_vec();
        next.iter_mut().try_for_each(|state| Arc::make_mut(state).apply(entry)).map_err(Error::internal)?;
        if self.0.ledger.append(entry.number, ledger::encode(entry)?).await? == Created::Lost {
            return Ok(None);
        }
        if self.gc_boundary().await? >= entry.number {
            self.reload().await?;
            return Err(self.outrun());
        }
        Ok(Some(next))
    }

    /// Does some work again if another writer gets in its way.
    pub async fn retrying<T, F: Future<Output = Result<T>>>(&self, work: impl Fn() -> F) -> Result<T> {
        const TRIES: u32 = 20;
        let mut backoff = Backoff::default();
        loop {
            match work().await {
                Err(error) if error.kind() == ErrorKind::Conflict && backoff.tries() < TRIES && !self.has_moved() => {
                    backoff.wait_briefly(self.env()).await
                }
                result => return result,
            }
        }
    }

    /// Reads the newest entry, and makes sure that it is on the timeline.
    pub async fn publish_head(&self) -> Result<Arc<TableState>> {
        self.refresh().await?;
        self.append(|_| Ok(None)).await
    }
}

//! Opening a table, following its ledger, and deciding what comes next.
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
use std::sync::{Arc, Mutex};

use futures::{Stream, StreamExt, TryStreamExt, future, stream};

use super::publish::publish;
use super::state::State;
use super::{Inner, Table};
use crate::config::Settings;
use crate::env::{Backoff, Env, lock};
use crate::error::{Error, ErrorKind, Result};
use crate::hudi::{Instant, properties};
use crate::ledger::{self, Change, Entry, Ledger, OWN_FOLDER, StoreLedger, TableChange};
use crate::storage::{Created, PARALLEL_REQUESTS, Storage};

const ENTRIES_PER_CHECKPOINT: u64 = 100;
/// How often one decision may lose to other writers before it gives up.
pub(super) const MAX_RACES: usize = 100;

impl Table {
    /// Opens the table that is stored there.
    pub async fn open_in(storage: Storage, env: Arc<Env>) -> Result<Self> {
        let table = Self::load(storage, env).await?;
        if table.state().entry > 0 {
            return Ok(table);
        }
        let hint = match table.storage().size(properties::PATH).await? {
            Some(_) => "it is a Hudi table that varved did not write",
            None => "give a table's own folder, which is <warehouse>/<name>",
        };
        Err(Error::input(format!("{} is no varved table: {hint}", table.storage().location())))
    }

    /// Opens the table for writing, makes it if there is none, and records the settings if they changed.
    pub async fn open_or_create(storage: Storage, env: Arc<Env>, settings: &Settings) -> Result<Self> {
        let table = Self::load(storage, env).await?;
        // A rival may be making the table right now, and its entries come before its properties.
        if table.state().entry == 0
            && table.storage().size(properties::PATH).await?.is_some()
            && table.refresh().await?.entry == 0
        {
            let location = table.storage().location();
            return Err(Error::input(format!(
                "{location} holds a Hudi table that varved did not write; choose another `name`"
            )));
        }
        table.storage().require_create_only(&format!("{OWN_FOLDER}/probe")).await?;
        table.configure(settings).await?;
        Ok(table)
    }

    /// Whether a table has been made there.
    pub async fn exists(storage: &Storage) -> Result<bool> {
        Ok(StoreLedger::new(storage)?.head(0).await? > 0)
    }

    /// False if the table has been deleted, or made anew, since this handle opened it.
    pub(crate) async fn is_still_there(&self) -> Result<bool> {
        let state = self.refresh().await?;
        Ok(self.entry_if_any(state.entry).await?.is_some_and(|entry| !state.changes_in(&entry).is_empty()))
    }

    /// Records the settings, if they changed.
    pub(crate) async fn configure(&self, settings: &Settings) -> Result<Arc<State>> {
        let fresh_key = format!("{:032x}", self.env().random());
        let configure = |state: &State| {
            let stored = (state.entry > 0).then_some(&*state.settings);
            let next = settings.clone().succeeding(stored, state.schema.is_defined(), &fresh_key)?;
            Ok((stored != Some(&next)).then(|| Change::Configure(Arc::new(next))))
        };
        self.decide(configure).await
    }

    async fn load(storage: Storage, env: Arc<Env>) -> Result<Self> {
        let ledger = Box::new(StoreLedger::new(&storage)?);
        let (writer, state, published) = (env.uuid(), Mutex::default(), tokio::sync::Mutex::new(0));
        let table = Self(Arc::new(Inner { env, storage, ledger, writer, state, published }));
        table.reload().await?;
        Ok(table)
    }

    /// Reads the newest checkpoint, and the entries after it.
    async fn reload(&self) -> Result<Arc<State>> {
        for _ in 0..MAX_RACES {
            let mut state = self.checkpoint_where(1..=u64::MAX, |_| true).await?.unwrap_or_default();
            let (start, head) = (state.entry, self.0.ledger.head(state.entry).await?);
            let apply = |entry: Entry| future::ready(state.apply(&entry));
            let applied = self.entries(start + 1..=head).try_for_each(apply).await;
            let floor = self.0.ledger.floor().await?;
            if floor <= start {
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

    fn lost_checkpoint(&self, number: u64) -> Error {
        let location = self.storage().location();
        Error::damaged(format!("{location} has lost the checkpoint of ledger entry {number}; restore it from a backup"))
    }

    pub(crate) fn outrun(&self) -> Error {
        Error::conflict(format!("a clean of {} has overtaken this work; try again", self.storage().location()))
    }

    /// The table where its history begins.
    pub(crate) async fn state_at_floor(&self, head: &State) -> Result<State> {
        let number = head.floor.entry;
        if number == 0 {
            return Ok(State::default());
        }
        match self.checkpoint_where(number..=number, |_| true).await? {
            Some(state) => Ok(state),
            None if self.0.ledger.floor().await? > number => Err(self.outrun()),
            None => Err(self.lost_checkpoint(number)),
        }
    }

    pub(crate) fn ledger(&self) -> &dyn Ledger {
        &*self.0.ledger
    }

    /// The newest checkpoint that fits.
    pub(super) async fn checkpoint_where(
        &self,
        within: RangeInclusive<u64>,
        fits: impl Fn(&State) -> bool,
    ) -> Result<Option<State>> {
        let numbers = match within.start() == within.end() {
            true => vec![*within.start()],
            false => self.0.ledger.checkpoints().await?,
        };
        for number in numbers.into_iter().rev() {
            if !within.contains(&number) {
                continue;
            }
            let Some(bytes) = self.0.ledger.read_checkpoint(number).await? else { continue };
            match ledger::unseal::<State>(&bytes) {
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

    async fn entry_if_any(&self, number: u64) -> Result<Option<Entry>> {
        let bytes = self.0.ledger.read(number).await?;
        bytes
            .map(|bytes| ledger::unseal(&bytes).map_err(|error| error.within(self.0.ledger.locate(number))))
            .transpose()
    }

    async fn entry(&self, number: u64) -> Result<Entry> {
        match self.entry_if_any(number).await? {
            Some(entry) => Ok(entry),
            None if self.0.ledger.floor().await? >= number => Err(self.outrun()),
            None => {
                Err(Error::damaged(format!("{} is missing; restore it from a backup", self.0.ledger.locate(number))))
            }
        }
    }

    /// Entries that are known to exist.
    pub(crate) fn entries<I>(&self, numbers: I) -> impl Stream<Item = Result<Entry>> + Send + use<I>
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
    pub fn state(&self) -> Arc<State> {
        lock(&self.0.state).clone()
    }

    fn advance_to(&self, state: &Arc<State>) {
        let mut current = lock(&self.0.state);
        if state.entry > current.entry {
            *current = state.clone();
        }
    }

    /// Reads the entries that others have added. It asks for the next one, and never lists.
    pub async fn refresh(&self) -> Result<Arc<State>> {
        let mut state = self.state();
        let (start, mut applied) = (state.entry, Ok(()));
        while applied.is_ok()
            && let Some(entry) = self.entry_if_any(state.entry + 1).await?
        {
            applied = Arc::make_mut(&mut state).apply(&entry);
        }
        if self.0.ledger.floor().await? > start {
            return self.reload().await;
        }
        applied?;
        self.advance_to(&state);
        Ok(state)
    }

    /// Takes an instant that is later than every time in the ledger, and that nobody else will use.
    pub(crate) async fn claim_instant(&self, state: &State) -> Result<Instant> {
        let mut instant = state.latest;
        for tries in 0..MAX_RACES {
            // After a clock's jump the ledger runs ahead, and its next milliseconds may all be taken by failed writers.
            instant = instant.next(self.env().clock.now_ms().max(instant.unix_ms() + (tries * tries) as i64));
            if self.0.ledger.claim(&state.id, instant, self.env().uuid()).await? == Created::Won {
                // Old claims are forgotten, so a process that slept for long could win one that a commit has used.
                return if self.0.ledger.floor().await? > state.entry { Err(self.outrun()) } else { Ok(instant) };
            }
        }
        Err(Error::conflict("other writers took every instant that was tried"))
    }

    /// Appends the change that `make` proposes for the newest state, if any, and publishes it.
    ///
    /// When another writer takes the entry's number, `make` is asked again, and answers with a conflict if its change no
    /// longer holds. After any other error, the change may or may not have been decided.
    pub(crate) async fn decide(&self, make: impl Fn(&State) -> Result<Option<Change>>) -> Result<Arc<State>> {
        let mut published = self.0.published.lock().await;
        for _ in 0..MAX_RACES {
            let state = self.state();
            if *published < state.entry {
                match self.entry(state.entry).await {
                    Err(error) if error.kind() == ErrorKind::Conflict => {
                        self.reload().await?;
                        continue;
                    }
                    entry => publish(self.storage(), &entry?, &state).await?,
                }
                *published = state.entry;
            }
            let Some(change) = make(&state)? else { return Ok(state) };
            let table = if state.id.is_empty() { self.env().uuid() } else { state.id.clone() };
            let entry = Entry {
                number: state.entry + 1,
                writer: self.0.writer.clone(),
                changes: vec![TableChange { table, change }],
            };
            let mut next = State::clone(&state);
            next.apply(&entry).map_err(Error::internal)?;
            if self.0.ledger.append(entry.number, ledger::seal(&entry)?).await? == Created::Lost {
                self.refresh().await?;
                continue;
            }
            if self.0.ledger.floor().await? >= entry.number {
                self.reload().await?;
                return Err(self.outrun());
            }
            let next = Arc::new(next);
            self.advance_to(&next);
            publish(self.storage(), &entry, &next).await?;
            *published = next.entry;
            if next.entry.is_multiple_of(ENTRIES_PER_CHECKPOINT) {
                self.0.ledger.write_checkpoint(next.entry, ledger::seal(&*next)?).await?;
            }
            return Ok(next);
        }
        Err(Error::conflict("other writers kept taking the ledger's next entry"))
    }

    /// Does some work again if another writer gets in its way.
    pub(crate) async fn retrying<T, F: Future<Output = Result<T>>>(&self, work: impl Fn() -> F) -> Result<T> {
        const TRIES: u32 = 20;
        let mut backoff = Backoff::default();
        loop {
            match work().await {
                Err(error) if error.kind() == ErrorKind::Conflict && backoff.tries() < TRIES => {
                    backoff.wait_briefly(self.env()).await
                }
                result => return result,
            }
        }
    }

    /// Reads the newest entry, and makes sure that it is on the timeline.
    pub(crate) async fn publish_head(&self) -> Result<Arc<State>> {
        self.refresh().await?;
        self.decide(|_| Ok(None)).await
    }
}

//! Changing the tables of a running daemon.
//!
//! A reload makes a new [`Shared`], and checks it as far as it can be checked before anything is stopped. `service` then
//! restarts the units whose settings differ. The others go on, with the config that they were started with.

use std::path::Path;
use std::sync::Arc;

use varved_core::config::Config;
use varved_core::env::lock;
use varved_core::{Error, Result};
use varved_table::table::Table;
use varved_table::table::state::TableState;

use super::{Daemon, Shared, derived};

impl Daemon {
    /// Makes [`Self::run`] go on with these tables: some may be added, removed, changed, paused or resumed. Stopped tables
    /// try again.
    ///
    /// A config that differs in anything but its tables is refused, and so is one that a stored table could not go on with.
    /// Nothing has changed then.
    pub async fn reload(&self, config: Config) -> Result<()> {
        self.reload_from(Ok(config)).await
    }

    pub async fn reload_file(&self, path: &Path) -> Result<()> {
        self.reload_from(Config::load(path)).await
    }

    async fn reload_from(&self, config: Result<Config>) -> Result<()> {
        let (_turn, old) = (self.0.reloading.lock().await, self.shared());
        let checked = async { old.succeeded_by(config?).await }.await;
        *lock(&old.statuses.reload_trouble) = checked.as_ref().err().cloned();
        let new = checked?;
        new.claim_names();
        new.statuses.follow(&new.config);
        self.0.current.send_replace(Arc::new(new));
        Ok(())
    }
}

impl Shared {
    async fn succeeded_by(&self, config: Config) -> Result<Self> {
        if let Some(key) = self.config.fixed_key_that_differs(&config) {
            return Err(Error::config(format!("`{key}` has changed, which takes a restart")));
        }
        if config.has_topics() && config.kafka.is_none() {
            return Err(Error::config("the config has no `[kafka]` with `brokers`"));
        }
        let new = self.with_config(config)?;
        let running = self.statuses.cards().into_iter().filter_map(|card| card.status().topic.clone());
        let named = new.config.tables.iter().filter_map(|table| table.topic.clone());
        for topic in running.chain(named).collect::<std::collections::BTreeSet<_>>() {
            if new.config.table_for(&topic) != self.config.table_for(&topic) {
                new.stored_table(&topic).await?;
            }
        }
        if let Some(engine) = &new.engine {
            derived::check(&new, engine).await?;
        }
        Ok(new)
    }

    /// A topic's table if there is one, after checking that it can go on with this config.
    pub(super) async fn stored_table(&self, topic: &str) -> Result<Option<Table>> {
        let Some(settings) = self.config.table_for(topic).map(|table| table.settings(topic)) else { return Ok(None) };
        let Some(table) = Table::find(&self.warehouse.child(&settings.name)?, &self.env).await? else {
            let fits = TableState::default().settings_after(&settings);
            return fits.map(|_| None).map_err(|error| error.in_table(&settings.name));
        };
        let (state, place) = (table.state(), format!("table {}", settings.name));
        if settings.group != state.settings.group {
            return Err(Error::config("its `group` is fixed; put it back, or choose a new `name`").within(place));
        }
        let (key, made) = (&settings.key, &state.schema.key);
        if state.schema.is_defined() && !key.is_empty() && *key != state.settings.key && key != made {
            let cause =
                format!("`key` is {key:?}, but the table was made with {made:?}; put it back, or choose a new `name`");
            return Err(Error::config(cause).within(place));
        }
        state.settings_after(&settings).map_err(|error| error.within(place))?;
        Ok(Some(table))
    }
}

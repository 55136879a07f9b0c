//! Changing the tables of a running daemon.
//!
//! A reload makes a new [`DaemonState`], and checks it as far as it can be checked before anything is stopped.
//! `service` then restarts the jobs whose settings differ. The others go on, with the config that they were started
//! with.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use varved_core::config::Config;
use varved_core::env::lock;
use varved_core::{Error, Result};
use varved_table::table::Table;
use varved_table::table::state::TableState;

use super::{Daemon, DaemonState, derived};

impl Daemon {
    /// Makes [`Self::run`] go on with these tables: some may be added, removed, changed, paused or resumed. Stopped
    /// tables try again.
    ///
    /// A config that differs in anything but its tables is refused, and so is one that a stored table could not go on
    /// with. Nothing has changed then.
    pub async fn reload(&self, config: Config) -> Result<()> {
        self.reload_from(Ok(config)).await
    }

    /// As [`Self::reload`], with the config in this file. The status page also shows why a file cannot be loaded.
    pub async fn reload_file(&self, path: &Path) -> Result<()> {
        self.reload_from(Config::load(path)).await
    }

    async fn reload_from(&self, config: Result<Config>) -> Result<()> {
        let _reloading = self.0.reloading.lock().await;
        let old = self.state();
        let checked = async { old.after_reload(config?).await }.await;
        *lock(&old.statuses.reload_error) = checked.as_ref().err().cloned();
        let new = checked?;
        new.register_tables();
        self.0.current.send_replace(Arc::new(new));
        Ok(())
    }
}

impl DaemonState {
    /// The state for a new config, if the running daemon and the stored tables can go on with it.
    async fn after_reload(&self, config: Config) -> Result<Self> {
        if let Some(key) = self.config.fixed_key_that_differs(&config) {
            return Err(Error::config(format!("`{key}` has changed, which takes a restart")));
        }
        if config.has_topics() && config.kafka.is_none() {
            return Err(Error::config("the config has no `[kafka]` with `brokers`"));
        }
        let new = self.with_config(Arc::new(config))?;
        let running = self.statuses.all().into_iter().filter_map(|status| status.details().topic.clone());
        let named = new.config.tables.iter().filter_map(|table| table.topic.clone());
        for topic in running.chain(named).collect::<BTreeSet<_>>() {
            if new.config.table_for(&topic) != self.config.table_for(&topic) {
                new.stored_table(&topic).await?;
            }
        }
        if let Some(engine) = &new.engine {
            derived::check_new_queries(&new, engine).await?;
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
        let state = table.state();
        let place = format!("table {}", settings.name);
        if settings.group != state.settings.group {
            return Err(Error::config("its `group` is fixed; put it back, or choose a new `name`").within(place));
        }
        let key = &settings.key;
        let stored_key = &state.schema.key;
        if state.schema.is_defined() && !key.is_empty() && *key != state.settings.key && key != stored_key {
            let cause = format!(
                "`key` is {key:?}, but the table was made with {stored_key:?}; put it back, or choose a new `name`"
            );
            return Err(Error::config(cause).within(place));
        }
        state.settings_after(&settings).map_err(|error| error.within(place).located(table.storage().location()))?;
        Ok(Some(table))
    }
}

//! Runs in which the table is also moved, and brought back, by a process that is killed at any step.

use std::sync::Arc;

use varved_core::Result;
use varved_core::env::Env;
use varved_table::maintain::redirect::{self, RedirectOptions};
use varved_table::storage::Storage;
use varved_table::table::Table;

use super::world::World;

pub const HOME: &str = "memory://store/home";

impl World {
    pub(super) async fn mover(&self, storage: Storage, env: Arc<Env>) -> Result<()> {
        loop {
            self.pause(300).await;
            let table = Table::open_in(storage.clone(), env.clone()).await?;
            let (state, options) = (table.state(), RedirectOptions::default().writer_only(self.draw(0..2) == 0));
            let fresh = format!("memory://store/{}", self.draw(0..u64::MAX));
            let to = match &state.redirect {
                None if self.is_calm() => return Ok(()),
                None if state.former_places.iter().any(|place| place == HOME) && self.draw(0..2) == 0 => HOME,
                None => &fresh,
                Some(found) if found.stage.word() == "cancelled" || self.draw(0..4) == 0 => {
                    self.note_move(format!("cancelled when {}", found.stage.word()));
                    match redirect::cancel(&table).await {
                        Err(error) if error.to_string().contains("is active") => continue,
                        cancelled => cancelled?,
                    };
                    continue;
                }
                Some(found) => {
                    self.note_move(format!("resumed when {}", found.stage.word()));
                    &found.to
                }
            };
            let moved = match to {
                HOME => redirect::drop(&table, &storage, &options).await,
                _ => redirect::start(&table, &storage.elsewhere(to)?, &options).await,
            };
            match moved {
                // A killed process's last entry has landed.
                Err(error)
                    if ["was cancelled", "is unfinished"].iter().any(|words| error.to_string().contains(words)) => {}
                moved => moved.map(|()| self.note_move(if to == HOME { "dropped" } else { "moved" }.into()))?,
            }
        }
    }

    fn note_move(&self, what: String) {
        self.moves.lock().unwrap().insert(what);
    }
}

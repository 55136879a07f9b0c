//! Choosing the changes of the next commit, and the schema that holds them.
//!
//! What comes before a record that stops the table is committed first, so the table stops exactly at that record.

use std::sync::Arc;

use super::check::check_settings;
use crate::config::{OnBadRecord, Settings};
use crate::error::{Error, Result};
use crate::schema::Schema;
use crate::table::state::State;
use crate::table::{Changes, DeadLetter, Op, position};

pub struct Cut {
    pub parts: Vec<Changes>,
    pub schema: Arc<Schema>,
    /// The source's position when the schema last changed.
    pub schema_position: Option<String>,
    /// A truncate commits alone, as the first record of the only part.
    pub is_truncate: bool,
    /// Whether nothing was left for a later commit.
    pub is_whole: bool,
}

pub fn stopped_by(letter: &DeadLetter) -> Error {
    Error::input(format!(
        "{}; set `on_bad_record = \"dead-letter\"` to go on, or skip it with `varved seek`",
        letter.describe()
    ))
}

impl Cut {
    fn empty(state: &State) -> Self {
        let (schema, schema_position) = (state.schema.clone(), state.cursor.schema_position.clone());
        Self { parts: Vec::new(), schema, schema_position, is_truncate: false, is_whole: false }
    }

    /// The longest start of the changes that one commit can take. The old rows that it reads must fit `memory_bytes`.
    pub fn of(state: &State, pending: &[Changes], max_records: usize, memory_bytes: usize) -> Result<Self> {
        let mut cut = Self::empty(state);
        let mut lookups_left = (memory_bytes / stored_row_bytes(state)).max(1);
        let mut records_left = max_records;
        let looks_up_all = state.settings.reads_stored_rows() || !state.cursor.settles_at.is_empty();
        let stops = state.settings.on_bad_record == OnBadRecord::Stop;
        for part in pending {
            if records_left == 0 {
                return Ok(cut);
            }
            match cut.grow(&state.settings, part) {
                Err(error) if cut.parts.is_empty() => return Err(error),
                Err(_) => return Ok(cut),
                Ok(()) => {}
            }
            let end = part.events.iter().position(|event| {
                let looks_up = looks_up_all || event.needs_old_row();
                let is_over_budget = records_left == 0 || (looks_up && lookups_left == 0);
                records_left = records_left.saturating_sub(1);
                lookups_left = lookups_left.saturating_sub(looks_up.into());
                is_over_budget || event.op == Op::Truncate || (stops && event.op == Op::Refused)
            });
            match end {
                None => cut.parts.push(part.clone()),
                Some(0) if cut.parts.is_empty() => {
                    if let Some(note) = &part.events[0].note {
                        return Err(stopped_by(&note.letter));
                    }
                    return Ok(Self { parts: vec![part.clone()], is_truncate: true, ..Self::empty(state) });
                }
                Some(end) => {
                    cut.parts.push(part.slice(0, end));
                    return Ok(cut);
                }
            }
        }
        Ok(Self { is_whole: true, ..cut })
    }

    /// All of the changes, among which there is no truncate.
    pub fn whole(state: &State, records: &[Changes]) -> Result<Self> {
        let mut cut = Self::empty(state);
        records.iter().try_for_each(|part| cut.grow(&state.settings, part))?;
        Ok(Self { parts: records.to_vec(), is_whole: true, ..cut })
    }

    fn grow(&mut self, settings: &Settings, part: &Changes) -> Result<()> {
        let says_nothing = !part.schema.is_defined() || !(part.has_row_shape || self.schema.is_defined());
        if says_nothing || self.parts.last().is_some_and(|last| last.schema == part.schema && last.has_row_shape) {
            return Ok(());
        }
        let position = part.positions.iter().flatten().next();
        let is_older = position::precedes(position, self.schema_position.as_deref());
        let first =
            part.events.iter().find(|event| !matches!(event.op, Op::Refused | Op::Skip)).unwrap_or(&part.events[0]);
        let at_record = |error: Error| error.within(format!("partition {} offset {}", first.partition, first.offset));
        let [stored, incoming] = super::rollup::agreed(settings, &self.schema, &part.schema);
        let grown = stored.grown_to(&incoming, is_older).map_err(at_record)?;
        if grown != *self.schema {
            check_settings(settings, &self.schema, &grown, &part.excluded).map_err(at_record)?;
            (self.schema, self.schema_position) = (Arc::new(grown), position.map(String::from));
        }
        Ok(())
    }
}

/// About what one stored row takes in memory.
pub fn stored_row_bytes(state: &State) -> usize {
    const COMPRESSION: u64 = 3;
    let (mut bytes, mut rows) = (0, 1);
    for file in state.slices.values().flat_map(|slice| slice.files()) {
        bytes += file.stored.size * if file.is_base() { COMPRESSION } else { 1 };
        rows += file.rows;
    }
    (bytes / rows).max(1) as usize
}

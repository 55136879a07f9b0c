//! What an erasure removes, and how that is recognised in a file, a dead letter or a key range.

use std::cmp::Ordering;
use std::sync::Arc;

use futures::StreamExt;
use varved_core::config::Settings;
use varved_core::schema::{Schema, meta};
use varved_core::{DeadLetter, Result, position};

use super::keys::Keys;
use super::{IsAbout, Redact};
use crate::dead_letters;
use crate::ledger::{DataFile, SortKey};
use crate::rows::{KeySet, Reader, SortedBatch, SortedStream, count_while};
use crate::table::Table;
use crate::table::state::TableState;

/// What an erasure removes.
pub enum Subject<'a> {
    /// Every version of some rows, and the dead letters about them.
    Rows { keys: Arc<Keys>, is_about: IsAbout<'a> },
    /// The columns that the settings exclude. `were_stored` says that data files may hold one. If not, only dead
    /// letters can.
    PrivateColumns { settings: Arc<Settings>, were_stored: bool, redact: Redact },
    /// Every version of a row but the live one.
    DeadRows,
}

/// Where a stream's rows come from. That decides which rows of a reused key belong to the erased row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Age {
    /// The table's live rows.
    Live,
    /// A savepoint's rows.
    Saved,
    /// A side file's rows, which bear the position of the record that ended them.
    Ended,
}

impl Subject<'_> {
    /// A state's schema without the columns that are erased.
    pub fn schema_after(&self, state: &TableState) -> Arc<Schema> {
        let schema = &state.schema;
        let Self::PrivateColumns { settings, were_stored: true, .. } = self else { return schema.clone() };
        let mut after = Schema::clone(schema);
        // A savepoint may have a column under a name between two renames, which only its own settings still know.
        let is_renamed_from_excluded = |name: &String| {
            let mut renames = state.settings.renamed.iter();
            renames.any(|(source, now)| now.as_ref() == Some(name) && settings.excludes(source))
        };
        let is_excluded = |name: &String| settings.withholds(name, &schema.key) || is_renamed_from_excluded(name);
        for column in schema.columns.iter().filter(|column| is_excluded(&column.name)) {
            after.remove_column(&column.name);
        }
        Arc::new(after)
    }

    /// The rows that stay.
    pub fn removed_from(&self, rows: SortedStream, age: Age) -> SortedStream {
        let Self::Rows { keys, .. } = self else { return rows };
        let keys = keys.clone();
        let stays = move |batch: &SortedBatch, row: usize| {
            let key = batch.text(meta::RECORD_KEY).value(row);
            if let Some(live) = keys.staying.get(key) {
                return age == Age::Live || (age == Age::Saved && batch.text(meta::SEQNO).value(row) == live.seqno);
            }
            let given_up_at = keys.reused.get(key).map(|given_up| given_up.position.as_str());
            let is_before_reuse = match position::order(Some(batch.text(meta::POSITION).value(row)), given_up_at) {
                Some(Ordering::Less) => age != Age::Live,
                Some(Ordering::Equal) => age == Age::Ended,
                Some(Ordering::Greater) => false,
                // A row with no position was adopted, and so came before every record.
                None => given_up_at.is_some() && age == Age::Saved,
            };
            !is_before_reuse && !keys.erased.contains(key)
        };
        let filtered = move |batch: SortedBatch| batch.filter(|row| stays(&batch, row));
        rows.map(move |batch| filtered(batch?)).boxed()
    }

    /// What stays of a dead letter.
    fn removed_from_letter(&self, letter: DeadLetter) -> Result<Option<DeadLetter>> {
        Ok(match self {
            Self::Rows { is_about, .. } if is_about(&letter)? => None,
            Self::PrivateColumns { settings, redact, .. } => {
                let redacted = redact(settings, letter.clone());
                let has_lost_values = redacted.has_lost_more_than(&letter);
                Some(if has_lost_values { redacted } else { letter })
            }
            Self::Rows { .. } | Self::DeadRows => Some(letter),
        })
    }
}

/// Looks for a subject in the files of one schema.
pub struct Search<'a> {
    reader: Reader,
    subject: &'a Subject<'a>,
    /// The keys of which nothing may stay.
    erased: Arc<KeySet>,
    /// The erased keys, and those of which only some versions go.
    mentioned: Arc<KeySet>,
}

impl<'a> Search<'a> {
    pub fn new(table: &Table, schema: &Schema, subject: &'a Subject<'a>) -> Result<Self> {
        let none = Keys::default();
        let keys = if let Subject::Rows { keys, .. } = subject { keys } else { &none };
        Ok(Self {
            reader: Reader::new(table, schema)?,
            subject,
            erased: KeySet::of_record_keys(keys.erased.iter(), schema)?,
            mentioned: KeySet::of_record_keys(
                keys.erased.iter().chain(keys.reused.keys()).chain(keys.staying.keys()),
                schema,
            )?,
        })
    }

    /// Whether any of these files may hold the subject.
    pub async fn is_in(&self, files: &[Arc<DataFile>]) -> Result<bool> {
        for file in files {
            let is_found = match self.subject {
                _ if file.holds_dead_letters() => self.letters_after(file).await?.is_some(),
                Subject::Rows { .. } => self.mentions_key(file).await?,
                Subject::PrivateColumns { were_stored, .. } => *were_stored,
                // A base file has dead rows only if its slice has a log.
                Subject::DeadRows => !file.is_base(),
            };
            if is_found {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn mentions_key(&self, file: &Arc<DataFile>) -> Result<bool> {
        let Some((filter, wanted)) = self.reader.filter_for(file, &self.mentioned).await? else { return Ok(false) };
        Ok(self.mentioned.hashes[wanted].iter().any(|&hash| filter.may_hold(hash) || filter.may_delete(hash)))
    }

    /// What stays of a file's dead letters, or `None` if the erasure changes none of them.
    pub async fn letters_after(&self, file: &DataFile) -> Result<Option<Vec<DeadLetter>>> {
        let before = dead_letters::read_file(&self.reader.table, file).await?;
        let mut after = Vec::new();
        for letter in &before {
            after.extend(self.subject.removed_from_letter(letter.clone())?);
        }
        Ok((after != before).then_some(after))
    }

    /// Whether a key range's bound gives an erased key away. A range begins at a key, or just after one.
    pub fn is_bound(&self, bound: &SortKey) -> bool {
        let keys = &self.erased.sort_keys;
        let is_key = |bytes: &[u8]| count_while(keys, |key| key < bytes) < count_while(keys, |key| key <= bytes);
        is_key(&bound.0) || bound.0.strip_suffix(&[0]).is_some_and(is_key)
    }

    pub fn is_hash_of_key(&self, hash: u64) -> bool {
        self.erased.has_hash(hash)
    }
}

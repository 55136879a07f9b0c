//! Finding the columns that the source has renamed.
//!
//! A rename shows as a new name where an old one stood:
//!
//! ```text
//! (id, a, c)  ->  (id, b, c)      PostgreSQL adds only at the end, so `a` was renamed.
//! (id, a)     ->  (id, b)         `DROP a, ADD b` looks the same, and so does the line above in MySQL.
//! ```

use varved_core::Result;
use varved_core::schema::assume::OnReplacedColumn;
use varved_core::schema::lineage::Alias;
use varved_core::schema::{Column, ColumnIndex, Kind, Schema, SourceColumn, SourceShape};

use super::{SchemaEvolver, questions};

/// A stretch between two columns that both shapes have, or after the last, in which the shapes differ.
struct Gap<'a> {
    /// What the source's newest known shape has there.
    known: &'a [SourceColumn],
    /// What the records have there, and that shape lacks.
    incoming: Vec<&'a SourceColumn>,
    /// Whether nothing but renames can have made the gap.
    is_settled: bool,
}

/// A column of the newest known shape, which the records lack in its place.
struct Candidate {
    name: String,
    /// Its index among the known columns of its gap.
    place: usize,
    /// `None` if the table does not store it.
    column: Option<Column>,
    /// Whether it is excluded, dropped or hashed.
    is_private: bool,
}

/// The gaps in which the known shape and the records each have columns of their own.
fn gaps<'a>(known: &'a SourceShape, incoming: &'a SourceShape) -> Vec<Gap<'a>> {
    let known_places = ColumnIndex::of_names(known.columns.iter().map(SourceColumn::label));
    let incoming_places = ColumnIndex::of_names(incoming.columns.iter().map(SourceColumn::label));
    let mut gaps = Vec::new();
    let mut unknown: Vec<&SourceColumn> = Vec::new();
    let mut next = 0;
    for column in &incoming.columns {
        let Some(place) = known_places.find(column.label()) else {
            unknown.push(column);
            continue;
        };
        if place < next {
            continue;
        }
        let mut passed = &known.columns[next..place];
        // `RENAME price TO old_price, ADD price` on the last column looks like a column that was put in before it.
        if passed.is_empty() && incoming.only_appends && unknown.iter().any(|new| new.name.contains(&column.name)) {
            passed = &known.columns[place..=place];
        }
        let are_gone = passed.iter().all(|old| !incoming_places.has(old.label()));
        let is_settled = incoming.only_appends && are_gone && passed.len() == unknown.len();
        gaps.push(Gap { known: passed, incoming: std::mem::take(&mut unknown), is_settled });
        next = place + 1;
    }
    gaps.push(Gap { known: &known.columns[next..], incoming: unknown, is_settled: false });
    gaps.retain(|gap| !gap.known.is_empty() && !gap.incoming.is_empty());
    gaps
}

/// Whether one column can have become the other with no more than a rename and a widening.
fn are_alike(stored: &Column, incoming: &Column) -> bool {
    let is_fitted = stored.is_fitted || incoming.is_fitted;
    let widens = |wide: Column| wide.kind != Kind::String || is_fitted;
    stored.kind == incoming.kind || stored.widened(incoming, false).is_some_and(widens)
}

fn column<'a>(schema: &'a Schema, name: &str) -> Option<&'a Column> {
    schema.index_of(name).map(|place| &schema.columns[place])
}

impl SchemaEvolver<'_> {
    /// Applies the renames that the operator has stated or the records show. Returns whether there were any.
    pub(super) fn follow_renames(&mut self, incoming: &Schema) -> Result<bool> {
        let before = self.schema.lineage.clone();
        for (new, old) in &before.answers.renamed {
            let is_unknown = |name: &str| incoming.index_of(name).is_some() && self.is_newcomer(name);
            let (stored, sent) = if is_unknown(new) { (old, new) } else { (new, old) };
            if is_unknown(sent) && self.schema.index_of(stored).is_some() {
                self.join(stored, sent, sent == new);
                self.schema.lineage_mut().answers.renamed.remove(new);
            }
        }
        // The shapes are compared under the table's names, so answered renames must be applied first.
        if self.schema.lineage.aliases.len() > before.aliases.len() {
            return Ok(true);
        }
        if let Some(sent) = incoming.sent.as_deref().filter(|sent| sent.columns != before.newest.columns) {
            for gap in gaps(&before.newest, sent) {
                self.follow_gap(&gap, incoming)?;
            }
        }
        Ok(self.schema.lineage.aliases.len() > before.aliases.len())
    }

    /// Whether these records bring a name that the table has no column for, or only one that the source has dropped.
    fn is_newcomer(&self, name: &str) -> bool {
        let dropped = self.schema.lineage.lives.get(name).and_then(|life| life.dropped.as_ref());
        self.schema.index_of(name).is_none() || dropped.is_some_and(|dropped| self.span.follows(dropped))
    }

    /// Pairs the new names in a gap with the known columns that they replace, or fails with the question.
    fn follow_gap(&mut self, gap: &Gap<'_>, incoming: &Schema) -> Result<()> {
        let is_forward = !self.is_older();
        let mut unpaired = self.candidates_in(gap);
        for (place, sent) in gap.incoming.iter().enumerate() {
            if unpaired.is_empty() {
                break;
            }
            let arrived = sent.stored_as.as_deref().filter(|name| self.is_newcomer(name));
            let Some(arrived) = arrived.and_then(|name| column(incoming, name)) else { continue };
            let is_private = self.is_private(sent);
            let may_be_it = |known: &&Candidate| {
                let newer_name = if is_forward { &arrived.name } else { &known.name };
                (!gap.is_settled || known.place == place)
                    && (known.is_private || known.column.as_ref().is_some_and(|stored| are_alike(stored, arrived)))
                    && !self.schema.lineage.answers.added.contains(newer_name)
            };
            let mut candidates: Vec<&Candidate> = unpaired.iter().filter(may_be_it).collect();
            if !is_private && let Some(private) = candidates.iter().find(|known| known.is_private) {
                let newer_name = if is_forward { &arrived.name } else { &private.name };
                return Err(questions::private_column_replaced(&private.name, &sent.name, newer_name));
            }
            // Hashes and values in the clear never share a column.
            candidates.retain(|known| known.column.is_some() && known.is_private == is_private);
            let Some(first) = candidates.first().map(|known| known.name.clone()) else { continue };
            let has_one_reading = candidates.len() == 1 || gap.known.len() == gap.incoming.len();
            match self.settings.on_replaced_column {
                _ if gap.is_settled => {}
                Some(OnReplacedColumn::Rename) if has_one_reading => {}
                Some(OnReplacedColumn::Add) => continue,
                _ if is_forward => {
                    let pairs: Vec<_> = candidates.iter().map(|known| (&*known.name, &*arrived.name)).collect();
                    return Err(questions::renamed_or_added(&pairs, &arrived.name));
                }
                _ => return Err(questions::renamed_or_added(&[(&arrived.name, &first)], &first)),
            }
            self.join(&first, &arrived.name, is_forward);
            unpaired.retain(|known| known.name != first);
        }
        Ok(())
    }

    /// The known columns of a gap that a name in the records could stand for.
    fn candidates_in(&self, gap: &Gap<'_>) -> Vec<Candidate> {
        let stored = ColumnIndex::of(&self.schema.columns);
        let is_answered = !gap.is_settled && self.settings.on_replaced_column == Some(OnReplacedColumn::Add);
        let candidate = |(place, known): (usize, &SourceColumn)| {
            let column = known.stored_as.as_deref().and_then(|name| stored.find(name));
            let column = column.map(|place| self.schema.columns[place].clone());
            Candidate { name: known.label().into(), place, column, is_private: self.is_private(known) }
        };
        gap.known.iter().enumerate().map(candidate).filter(|known| known.is_private || !is_answered).collect()
    }

    fn is_private(&self, column: &SourceColumn) -> bool {
        let is_dropped = column.stored_as.is_none() && self.settings.column_for(&column.name).is_none();
        is_dropped || self.settings.excludes(&column.name) || self.settings.hashes(&column.name)
    }

    /// Records that `sent` is another name of the column `stored`. `is_newer` says whether it is the newer of the two.
    fn join(&mut self, stored: &str, sent: &str, is_newer: bool) {
        // Hudi's properties and the config name these columns, so they keep their names.
        let is_needed = self.schema.key.iter().any(|key| key == stored)
            || questions::setting_that_names(self.settings, stored).is_some();
        let alias = if !is_newer {
            let seen = self.schema.lineage.lives.get(stored).and_then(|life| life.seen.position.clone());
            Alias { name: sent.into(), column: stored.into(), until: seen }
        } else if is_needed {
            Alias { name: sent.into(), column: stored.into(), until: None }
        } else {
            self.schema.remove_column(sent);
            self.schema.rename_column(stored, sent);
            Alias { name: stored.into(), column: sent.into(), until: self.span.earliest.map(String::from) }
        };
        self.schema.lineage_mut().aliases.push(alias);
    }
}

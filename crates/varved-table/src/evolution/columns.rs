//! Noting the columns that the source has added, dropped, or dropped and added again.
//!
//! The lineage holds a [`ColumnHistory`] for each column: where the stream first had it, last lacked it before that, and dropped
//! it. Comparing a run's [`Span`](super::Span) with these tells a new change from a record that is merely late.

use varved_core::changes::{ChangeBatch, NewNames, Op};
use varved_core::schema::assume::{OnReturningColumn, OnUnknownDefault};
use varved_core::schema::lineage::{ColumnHistory, StreamPosition};
use varved_core::schema::{Column, ColumnIndex, Fill, ROLLUP_COLUMN, Schema, SourceColumn, SourceShape};
use varved_core::{Result, position};

use super::{SchemaEvolver, questions};

impl SchemaEvolver<'_> {
    /// Takes the columns of a table that has no lineage yet, such as an adopted one, for the source's newest shape.
    pub(super) fn start_lineage(&mut self, incoming: &Schema) {
        let sent = incoming.sent.as_deref().map(SourceShape::stored).unwrap_or_default();
        let seen = StreamPosition { position: self.furthest.map(String::from), ..StreamPosition::default() };
        let mut columns = self.schema.own_columns();
        columns.retain(|column| !self.settings.envelope_columns().contains(&column.name));
        for column in columns {
            let declared = sent.get(column.name.as_str());
            let fill = declared.map(|declared| declared.fill.clone()).unwrap_or_default();
            let lineage = self.schema.lineage_mut();
            let life = ColumnHistory { seen: seen.clone(), fill: fill.clone(), ..ColumnHistory::default() };
            lineage.lives.entry(column.name.clone()).or_insert(life);
            lineage.newest.columns.push(SourceColumn {
                name: column.name.clone(),
                stored_as: Some(column.name),
                fill,
                scale: None,
                converted_to: None,
                loss: None,
                hashed_kind: None,
                unapplied_type: declared.and_then(|declared| declared.unapplied_type.clone()),
            });
        }
    }

    /// Notes which columns the records have and lack. Returns the records without their outdated columns.
    pub(super) fn follow_presence(&mut self, part: ChangeBatch) -> Result<ChangeBatch> {
        let outdated = self.outdated_columns(&part.schema);
        let Some(sent) = part.schema.sent.clone() else { return part.with_names(&outdated) };
        let stored = ColumnIndex::of(&self.schema.columns);
        let declared = sent.stored();
        let mut is_newest = !self.is_older();
        for (place, column) in part.schema.columns.iter().enumerate() {
            let Some(declared) = declared.get(column.name.as_str()) else { continue };
            if !stored.has(&column.name) {
                self.add(column, declared, self.fill_in(&part, place, declared))?;
            } else if self.schema.lineage.is_dropped(&column.name) {
                self.note_dropped_column(column, self.fill_in(&part, place, declared))?;
                is_newest &= !self.schema.lineage.is_dropped(&column.name);
            } else {
                self.note_presence(&column.name);
            }
        }
        let incoming = ColumnIndex::of(&part.schema.columns);
        let is_missing = |name: &&String| !incoming.has(name) && stored.has(name) && !sent.withholds(name);
        let streamed = self.schema.lineage.lives.iter().filter(|(_, life)| !life.seen.is_empty());
        let missing: Vec<String> = streamed.map(|(name, _)| name).filter(is_missing).cloned().collect();
        let has_upserts = part.events.iter().any(|event| event.op == Op::Upsert);
        for name in &missing {
            self.note_absence(name, has_upserts)?;
            is_newest &= self.schema.lineage.is_dropped(name);
        }
        if is_newest && self.schema.lineage.newest != *sent {
            self.schema.lineage_mut().newest = SourceShape::clone(&sent);
        }
        part.with_names(&outdated)
    }

    /// Drops the records' columns whose names belong to newer columns by now.
    fn outdated_columns(&self, incoming: &Schema) -> NewNames {
        let is_outdated = |name: &&String| {
            let absent = self.schema.lineage.lives.get(*name).and_then(|life| life.absent.as_deref());
            self.span.precedes(absent) && !self.schema.key.contains(name) && **name != ROLLUP_COLUMN
        };
        let names = incoming.columns.iter().map(|column| &column.name);
        names.filter(is_outdated).map(|name| (name.clone(), None)).collect()
    }

    fn life(&mut self, name: &str) -> &mut ColumnHistory {
        self.schema.lineage_mut().lives.entry(name.into()).or_default()
    }

    /// The records have a column that the table lacks. If they are late, the source has dropped it since.
    fn add(&mut self, column: &Column, declared: &SourceColumn, fill: Fill) -> Result<()> {
        let furthest = self.furthest.map(String::from);
        // The rows that were stored while a column was excluded had values of their own, and not its default.
        let was_withheld = self.schema.lineage.newest.withholds(&declared.name);
        let mut life = ColumnHistory { seen: self.span.start(), ..ColumnHistory::default() };
        if !was_withheld {
            if self.is_older() {
                life.dropped = Some(StreamPosition { position: furthest, ..StreamPosition::default() });
            } else {
                life.fill = fill;
                life.absent = furthest.filter(|furthest| self.span.passes(Some(furthest)));
            }
        }
        *self.life(&column.name) = life;
        self.schema.lineage_mut().answers.added.remove(&column.name);
        if self.has_rows && !self.is_older() { self.require_fill(&column.name) } else { Ok(()) }
    }

    /// A field that the config has newly made a column is in the stored documents too, where no record brings it again.
    pub(super) fn follow_document_fields(&mut self, incoming: &Schema) -> Result<()> {
        for column in &incoming.columns {
            if self.has_rows && self.schema.find(&column.name).is_err() {
                self.life(&column.name).fill = Fill::Unknown;
                self.require_fill(&column.name).map_err(|_| questions::new_document_field(&column.name))?;
            }
        }
        Ok(())
    }

    /// Moves the column's first sighting back, if these records are earlier.
    fn note_presence(&mut self, name: &str) {
        let Some(life) = self.schema.lineage.lives.get(name).filter(|life| !life.seen.is_empty()) else {
            // Another writer added it, and the stream has it from here on.
            self.life(name).seen = self.span.start();
            return;
        };
        let earliest = self.span.earliest;
        if position::precedes(earliest, life.seen.position.as_deref()) {
            if life.absent.is_none() || position::precedes(life.absent.as_deref(), earliest) {
                self.life(name).seen = self.span.start();
            }
        } else if !life.seen.offsets.is_empty() && life.dropped.is_none() {
            let mut offsets = self.span.start().offsets;
            offsets.retain(|partition, _| !life.seen.offsets.contains_key(partition));
            if !offsets.is_empty() {
                self.life(name).seen.offsets.extend(offsets);
            }
        }
    }

    /// The records have a column that the source has dropped. They are from before that, or it was added again.
    fn note_dropped_column(&mut self, column: &Column, fill: Fill) -> Result<()> {
        let name = &column.name;
        let lineage = &self.schema.lineage;
        let Some(dropped) = lineage.lives[name].dropped.clone().filter(|dropped| self.span.follows(dropped)) else {
            self.note_presence(name);
            return Ok(());
        };
        let is_new = if lineage.answers.added.contains(name) {
            true
        } else if lineage.answers.kept.contains(name) {
            false
        } else if dropped.position.is_some() {
            true
        } else {
            match self.settings.on_returning_column {
                Some(OnReturningColumn::Add) => true,
                Some(OnReturningColumn::Keep) => false,
                Some(OnReturningColumn::Stop) | None => return Err(questions::returned(name)),
            }
        };
        if !is_new {
            self.life(name).dropped = None;
            return Ok(());
        }
        self.replace_column(column, dropped.position, fill)
    }

    /// Gives a stored column's name and place to a new column, which the source lacked at the position `absent`.
    pub(super) fn replace_column(&mut self, column: &Column, absent: Option<String>, fill: Fill) -> Result<()> {
        let mut seen = self.span.start();
        if position::precedes(self.span.earliest, absent.as_deref()) {
            // The first of these records still have the old column.
            seen.position = self.span.latest.map(String::from);
        }
        let life = self.life(&column.name);
        *life = ColumnHistory { seen, absent, fill, generation: life.generation + 1, ..ColumnHistory::default() };
        self.schema.lineage_mut().answers.added.remove(&column.name);
        if let Some(place) = self.schema.index_of(&column.name) {
            self.schema.columns[place] = column.clone();
        }
        if self.has_rows { self.require_fill(&column.name) } else { Ok(()) }
    }

    /// The records lack a column. They are from before it was added, or the source has dropped it.
    fn note_absence(&mut self, name: &str, has_upserts: bool) -> Result<()> {
        let lineage = &self.schema.lineage;
        let life = &lineage.lives[name];
        let latest = self.span.latest.map(String::from);
        if life.dropped.as_ref().is_some_and(|dropped| dropped.position.is_some()) {
            return Ok(());
        }
        if !self.span.follows(&life.seen) {
            let needs_fill = has_upserts && life.dropped.is_none();
            if life.absent.is_none() && self.span.precedes(life.seen.position.as_deref()) {
                self.life(name).absent = latest;
            }
            return if needs_fill { self.require_fill(name) } else { Ok(()) };
        }
        if self.is_older() && life.dropped.is_none() && !lineage.answers.kept.contains(name) {
            // Newer records have the column, so it was dropped and added again, and these came late.
            let fill = lineage.newest.stored().get(name).map(|sent| sent.fill.clone()).unwrap_or_default();
            let seen = StreamPosition { position: latest.clone(), ..StreamPosition::default() };
            let generation = life.generation + 1;
            *self.life(name) =
                ColumnHistory { seen, absent: latest.clone(), dropped: None, fill, generation, stored_after: latest };
            return self.require_fill(name);
        }
        let mut dropped = life.dropped.clone().unwrap_or_default();
        if latest.is_some() {
            dropped = StreamPosition { position: latest, ..StreamPosition::default() };
        } else {
            for (partition, offset) in self.span.offsets_after(&life.seen) {
                dropped.offsets.entry(partition).or_insert(offset);
            }
        }
        if life.dropped.as_ref() != Some(&dropped) {
            self.life(name).dropped = Some(dropped);
        }
        Ok(())
    }

    /// Makes sure that the table knows what rows from before a column hold in it.
    fn require_fill(&mut self, name: &str) -> Result<()> {
        if self.schema.lineage.answers.fills.contains_key(name) {
            let answer = self.schema.lineage_mut().answers.fills.remove(name);
            self.life(name).fill = answer.unwrap_or_default();
        }
        if *self.schema.lineage.fill(name) == Fill::Unknown {
            if self.settings.on_unknown_default != Some(OnUnknownDefault::Null) {
                return Err(questions::unknown_fill(name));
            }
            self.life(name).fill = Fill::Null;
        }
        if self.schema.lineage.fill(name).is_value() {
            self.filled.push(name.into());
        }
        Ok(())
    }
}

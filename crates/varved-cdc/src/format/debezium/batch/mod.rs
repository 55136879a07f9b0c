//! Collects records of one shape into Arrow arrays, and checks that each row can be stored.

mod keyless;
mod notes;
mod source_rows;

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, RecordBatchOptions};
use varved_core::DeadLetter;
use varved_core::Result;
use varved_core::changes::Misfits;
use varved_core::changes::{ChangeBatch, Event, Note, Op};
use varved_core::folders::{MAX_FOLDER_BYTES, write_partition_folder};
use varved_core::schema::{Kind, arrow_schema};

use super::envelope::{Action, RowReader, read_position};
use super::position::Position;
use super::shape::Shape;
use super::streamer;
use super::{Debezium, fitted};
use crate::encoding::{Body, Cell, ColumnBuilder, DecodeError, Decoded};
use crate::format::{MAX_KEY_BYTES, keyed_hashes};
use crate::records::{NEW_KEY_HEADER, OLD_KEY_HEADER, Record};

/// A record's key and value, where it has them.
#[derive(Clone, Copy)]
struct Bodies<'a, 'record> {
    key: Option<&'a Body<'record>>,
    value: Option<&'a Body<'record>>,
}

/// A change batch under construction.
///
/// Between records, every column has one row for each event. A record that holds no row leaves nulls there.
pub(crate) struct BatchBuilder<'a> {
    debezium: &'a Debezium,
    shape: Arc<Shape>,
    columns: Vec<ColumnBuilder>,
    positions: ColumnBuilder,
    /// The position of the record that is being read.
    position: Position,
    events: Vec<Event>,
    /// Whether any record of this shape was accepted.
    has_accepted: bool,
}

impl<'a> BatchBuilder<'a> {
    pub fn new(debezium: &'a Debezium, shape: Arc<Shape>, rows: usize) -> Self {
        let columns = shape.columns.iter().map(|column| ColumnBuilder::new(&column.kind, rows)).collect();
        let positions = ColumnBuilder::new(&Kind::String, rows);
        Self {
            debezium,
            shape,
            columns,
            positions,
            position: Position::default(),
            events: Vec::with_capacity(rows),
            has_accepted: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    /// Adds a record as a row, or else as a dead letter.
    pub fn push(&mut self, record: &Record<'_>, key: Option<&Body<'_>>, value: Option<&Body<'_>>) {
        self.position.clear();
        match self.read(record, Bodies { key, value }) {
            Ok(mut event) => {
                let changes_row = matches!(event.op, Op::Upsert | Op::Delete | Op::Tombstone);
                self.has_accepted |= changes_row || event.lacks_document;
                if changes_row {
                    self.position.fall_back_on(record.timestamp_ms);
                }
                event.source_table = self.position.source_table;
                event.key_fingerprint = self.key_fingerprint(record);
                self.add(event);
            }
            Err(error) => {
                self.read_position_alone(value);
                // A tombstone that has no usable key does no harm if it only follows a delete.
                self.add_dead_letter(record, &error, if value.is_none() { Op::Tombstone } else { Op::Refused });
            }
        }
    }

    /// Adds a record that has not been read as a dead letter.
    pub fn refuse(&mut self, record: &Record<'_>, error: &DecodeError, op: Op) {
        self.position.clear();
        self.add_dead_letter(record, error, op);
    }

    /// Reads the position of a record that is refused, since the reading may have failed before it came to `source`.
    fn read_position_alone(&mut self, value: Option<&Body<'_>>) {
        self.position.clear();
        if let Some((body, value)) = value.zip(self.shape.value.as_ref())
            && read_position(value, body, &mut self.position).is_err()
        {
            self.position.clear();
        }
    }

    /// Drops whatever was read of a record, and adds it as a dead letter.
    fn add_dead_letter(&mut self, record: &Record<'_>, error: &DecodeError, op: Op) {
        self.columns.iter_mut().for_each(|column| column.truncate(self.events.len()));
        let note = Note { letter: self.dead_letter(record, error), stops: error.is_stop(), ..Note::default() };
        self.position.clear();
        self.add(Event { note: Some(Arc::new(note)), ..Event::new(record.partition, record.offset, op) });
    }

    /// The event that was added last.
    pub fn last_event(&mut self) -> Option<&mut Event> {
        self.events.last_mut()
    }

    /// Adds a record that only moves the offset on.
    pub fn skip(&mut self, record: &Record<'_>) {
        self.position.clear();
        self.add(Event::new(record.partition, record.offset, Op::Skip));
    }

    fn add(&mut self, event: Event) {
        self.events.push(event);
        if let Some(position) = self.position.text() {
            // Pushing fails only past 2 GiB of text, and a row can do without its position.
            let _ = self.positions.push(Cell::Bytes(position.as_bytes()));
        }
        let rows = self.events.len();
        for column in &mut self.columns {
            column.pad(rows);
        }
        self.positions.pad(rows);
    }

    fn read(&mut self, record: &Record<'_>, bodies: Bodies<'_, '_>) -> Decoded<Event> {
        let shape = &*self.shape;
        let row = self.events.len();
        let mut reader = RowReader::new(&self.debezium.settings, shape, &mut self.columns, row);
        let value = bodies.value.zip(shape.value.as_ref());
        let action = value.map(|(body, value)| reader.read_value(value, body, &mut self.position)).transpose()?;
        let op = match action {
            Some(Action::Read | Action::Write | Action::Create | Action::Update) => Op::Upsert,
            Some(Action::Delete) => Op::Delete,
            Some(Action::UpdateWithoutDocument) => Op::Skip,
            Some(Action::Truncate) => return Ok(Event::new(record.partition, record.offset, Op::Truncate)),
            Some(Action::Ignore) => return Ok(Event::new(record.partition, record.offset, Op::Skip)),
            None => Op::Tombstone,
        };
        match bodies.key.zip(shape.key.as_ref()) {
            None if shape.is_keyless => {}
            None if self.debezium.settings.key.is_empty() => {
                return Err(DecodeError::incomplete(
                    "its Kafka key is null; give the source table a primary key, or set `key`. If the source has \
                     dropped its key, run `varved resync`",
                ));
            }
            Some((body, key)) if op == Op::Upsert => reader.read_missing_key_columns(key, body)?,
            Some((body, key)) if key.is_complete => reader.read_key(key, body, &key.targets)?,
            _ => {}
        }
        let has_old_row = reader.has_old_row;
        let has_deleted_row = reader.has_deleted_row;
        let is_flat = value.is_some_and(|(_, value)| value.envelope.is_none());
        let is_keyless = shape.is_keyless;
        if is_keyless {
            self.add_row_id(record)?;
        }
        if !self.shape.from_envelope.is_empty()
            && let Some(body) = bodies.value
        {
            streamer::read_envelope(&self.shape, body, op, &mut self.columns, row)?;
        }
        self.check_key(row)?;
        if op == Op::Delete && bodies.key.is_some() {
            self.check_deleted_key(row)?;
        }

        let mut event = Event::new(record.partition, record.offset, op);
        event.is_flat = is_flat;
        let mut unavailable = Vec::new();
        match op {
            Op::Skip => return Ok(Event { lacks_document: true, ..event }),
            Op::Upsert => {
                self.check_row(row)?;
                event.is_update = action == Some(Action::Update);
                event.is_create = matches!(action, Some(Action::Create | Action::Read));
                event.is_insert = action == Some(Action::Create);
                event.has_other_key = bodies.key.is_some() && !self.has_whole_kafka_key(bodies);
                event.lacks_old_row = !has_old_row && (event.is_update || record.header(OLD_KEY_HEADER).is_some());
                if action == Some(Action::Read) {
                    event.snapshot = self.position.snapshot;
                } else {
                    unavailable = self.placeholder_columns();
                }
            }
            _ => {
                event.gives_up_key = record.header(NEW_KEY_HEADER).is_some();
                event.has_deleted_row = has_deleted_row;
            }
        }
        event.note = if is_keyless {
            Some(Arc::new(self.keyless_note(record, bodies, &event, unavailable)?))
        } else {
            self.note(record, bodies, &event, has_old_row, unavailable)
        };
        Ok(event)
    }

    fn check_key(&self, row: usize) -> Decoded<()> {
        let cells = || self.shape.key_columns.iter().filter_map(|&at| self.columns[at].cell(row));
        if !self.shape.schema.is_defined() || cells().next().is_none() {
            return Err(DecodeError::new("its key is null"));
        }
        let key_bytes: usize = cells().map(|cell| if let Cell::Bytes(bytes) = cell { bytes.len() } else { 0 }).sum();
        if key_bytes > MAX_KEY_BYTES {
            return Err(DecodeError::new(format!("its key is longer than {MAX_KEY_BYTES} bytes")));
        }
        Ok(())
    }

    /// Refuses a delete whose key the source may have made up. That can happen where `key` is not the Kafka key, since
    /// the key then comes from the old row.
    fn check_deleted_key(&self, row: usize) -> Decoded<()> {
        let Some(key) = self.shape.key.as_ref().filter(|key| !key.is_complete) else { return Ok(()) };
        let mut others = self.shape.key_columns.iter().filter(|&&at| !key.targets.contains(&Some(at)));
        if others.all(|&at| self.columns[at].cell(row).is_none_or(Cell::is_zero)) {
            return Err(DecodeError::incomplete(
                "it deletes a row, but its `key` columns are empty; give the source table REPLICA IDENTITY FULL",
            ));
        }
        Ok(())
    }

    fn check_row(&self, row: usize) -> Decoded<()> {
        let name = |at: usize| &self.shape.columns[at].name;
        for &at in &self.shape.partition_columns {
            // Escaping makes a value three times as long at most.
            if let Some(Cell::Bytes(value)) = self.columns[at].cell(row)
                && name(at).len() + 1 + value.len() * 3 > MAX_FOLDER_BYTES
            {
                let mut folder = String::new();
                write_partition_folder(&mut folder, name(at), &String::from_utf8_lossy(value), Default::default());
                if folder.len() > MAX_FOLDER_BYTES {
                    return Err(DecodeError::new(format!(
                        "column `{}` makes a partition's name longer than {MAX_FOLDER_BYTES} bytes",
                        name(at)
                    )));
                }
            }
        }
        match self.shape.ordering.iter().find(|ordering| !self.columns[ordering.column].is_valid(row)) {
            Some(null) => Err(DecodeError::new(format!("its ordering field `{}` is null", name(null.column)))),
            None => Ok(()),
        }
    }

    /// Finishes the batch, whose records are the last of these. A record with a value that does not fit the type which
    /// the settings give its column becomes a dead letter.
    pub fn finish_from<'r>(self, records: impl Iterator<Item = Record<'r>>) -> Result<ChangeBatch> {
        let debezium = self.debezium;
        let (mut changes, misfits) = self.finish()?;
        if misfits.is_empty() {
            return Ok(changes);
        }
        let records: Vec<Record<'_>> = records.collect();
        let first = records.len() - changes.len();
        for (row, reason) in misfits {
            let key_fingerprint = Some(changes.events[row].key_fingerprint).filter(|&fingerprint| fingerprint != 0);
            let position = changes.position(row).map(String::from);
            let letter = debezium.dead_letter(&records[first + row], &DecodeError::new(reason));
            changes.events[row].refuse(DeadLetter { key_fingerprint, position, ..letter });
        }
        Ok(changes)
    }

    fn finish(self) -> Result<(ChangeBatch, Misfits)> {
        let shape = &self.shape;
        let mut arrays = Vec::new();
        // A schema that came only with refused records must not shape the table.
        let mut schema = if self.has_accepted { shape.schema.clone() } else { Arc::default() };
        if self.has_accepted {
            for (at, (builder, column)) in self.columns.into_iter().zip(&shape.columns).enumerate() {
                let array = fitted::finish(builder, shape, at, &mut schema)?;
                arrays.push(match &self.debezium.hash_key {
                    Some(key) if shape.hashed.contains(&at) => keyed_hashes(key, &column.kind, &array),
                    _ if shape.lists_as_text.contains(&at) => streamer::lists_as_text(&array, &column.kind),
                    _ => array,
                });
            }
        }
        let options = RecordBatchOptions::new().with_row_count(Some(self.events.len()));
        let rows = RecordBatch::try_new_with_options(arrow_schema(&schema.columns), arrays, &options)?;
        let positions = self.positions.finish(&Kind::String.arrow())?.as_string().clone();
        let changes =
            ChangeBatch::new(schema, self.has_accepted && shape.value.is_some(), self.events, rows, positions)?;
        let settings = &self.debezium.settings;
        let source_name = self.position.source_name();
        let named = ChangeBatch { excluded: shape.excluded.clone(), source_name, ..changes }.as_altered(settings)?;
        let (retyped, misfits) = named.retyped(settings, self.debezium.evaluate)?;
        Ok((retyped.for_rollup(settings)?, misfits))
    }
}

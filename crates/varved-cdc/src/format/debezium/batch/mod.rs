//! Collects records of one shape into Arrow arrays, and checks that each row can be stored.

mod notes;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions, StringArray};
use aws_lc_rs::hmac;
use varved_core::Result;
use varved_core::changes::{ChangeBatch, Event, Note, Op};
use varved_core::folders::{MAX_FOLDER_BYTES, write_partition_folder};
use varved_core::schema::text::write_text;
use varved_core::schema::{Kind, arrow_schema};

use crate::Decoder;
use crate::encoding::column::{Cell, ColumnBuilder};
use crate::encoding::{DecodeError, Decoded};
use crate::format::debezium::envelope::{RowReader, Verb};
use crate::format::debezium::framing::Body;
use crate::format::debezium::position::Position;
use crate::format::debezium::shape::Shape;
use crate::records::{NEW_KEY_HEADER, OLD_KEY_HEADER, Record};

/// The ledger holds keys, as the bounds of ranges.
pub const MAX_KEY_BYTES: usize = 4096;

/// A record's key and value, where it has them.
#[derive(Clone, Copy)]
struct Bodies<'a, 'record> {
    key: Option<&'a Body<'record>>,
    value: Option<&'a Body<'record>>,
}

pub struct Run<'a> {
    decoder: &'a Decoder,
    shape: Arc<Shape>,
    columns: Vec<ColumnBuilder>,
    positions: ColumnBuilder,
    position: Position,
    events: Vec<Event>,
    /// Whether any record has vouched for the shape.
    is_used: bool,
}

impl<'a> Run<'a> {
    pub fn new(decoder: &'a Decoder, shape: Arc<Shape>, rows: usize) -> Self {
        let columns = shape.columns.iter().map(|column| ColumnBuilder::new(&column.kind, rows)).collect();
        let positions = ColumnBuilder::new(&Kind::String, rows);
        Self {
            decoder,
            shape,
            columns,
            positions,
            position: Position::default(),
            events: Vec::with_capacity(rows),
            is_used: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub fn push(&mut self, record: &Record<'_>, key: Option<&Body<'_>>, value: Option<&Body<'_>>) {
        self.position.clear();
        match self.read(record, Bodies { key, value }) {
            Ok(mut event) => {
                let changes_row = matches!(event.op, Op::Upsert | Op::Delete | Op::Tombstone);
                self.is_used |= changes_row || event.lacks_document;
                self.position.fall_back_on(record.timestamp_ms.filter(|_| changes_row));
                event.source_table = self.position.source_table;
                event.key_fingerprint = self.key_fingerprint(record);
                self.add(event);
            }
            // A tombstone that has no usable key does no harm if it only follows a delete.
            Err(error) => self.refuse(record, &error, if value.is_none() { Op::Tombstone } else { Op::Refused }),
        }
    }

    pub fn refuse(&mut self, record: &Record<'_>, error: &DecodeError, op: Op) {
        self.columns.iter_mut().for_each(|column| column.truncate(self.events.len()));
        self.position.clear();
        let note = Note { letter: self.dead_letter(record, error), stops: error.is_stop(), ..Note::default() };
        self.add(Event { note: Some(Arc::new(note)), ..Event::new(record.partition, record.offset, op) });
    }

    pub fn skip(&mut self, record: &Record<'_>) {
        self.position.clear();
        self.add(Event::new(record.partition, record.offset, Op::Skip));
    }

    fn add(&mut self, event: Event) {
        self.events.push(event);
        if let Some(position) = self.position.text() {
            // It fails only past 2 GiB of text, and a row can do without its position.
            let _ = self.positions.push(Cell::Bytes(position.as_bytes()));
        }
        self.columns.iter_mut().chain([&mut self.positions]).for_each(|column| column.pad(self.events.len()));
    }

    fn read(&mut self, record: &Record<'_>, bodies: Bodies<'_, '_>) -> Decoded<Event> {
        let shape = &*self.shape;
        let row = self.events.len();
        let mut reader = RowReader::new(&self.decoder.settings, shape, &mut self.columns, row);
        let value = bodies.value.zip(shape.value.as_ref());
        let verb = value.map(|(body, value)| reader.value(value, body, &mut self.position)).transpose()?;
        let op = match verb {
            Some(Verb::Read | Verb::Write | Verb::Create | Verb::Update) => Op::Upsert,
            Some(Verb::Delete) => Op::Delete,
            Some(Verb::UpdateWithoutDocument) => Op::Skip,
            Some(Verb::Truncate) => return Ok(Event::new(record.partition, record.offset, Op::Truncate)),
            Some(Verb::Ignore) => return Ok(Event::new(record.partition, record.offset, Op::Skip)),
            None => Op::Tombstone,
        };
        match bodies.key.zip(shape.key.as_ref()) {
            None if self.decoder.settings.key.is_empty() => {
                return Err(DecodeError::new(
                    "its Kafka key is null; give the source table a primary key, or set `key`",
                ));
            }
            Some((body, key)) if op == Op::Upsert => reader.lacking_key_columns(key, body)?,
            Some((body, key)) if key.is_complete => reader.key(key, body, &key.all)?,
            _ => {}
        }
        let has_old_row = reader.has_old_row;
        self.check_key(row)?;
        if op == Op::Delete && bodies.key.is_some() {
            self.check_deleted_key(row)?;
        }

        let mut event = Event::new(record.partition, record.offset, op);
        event.is_flat = value.is_some_and(|(_, value)| value.envelope.is_none());
        let mut unavailable = Vec::new();
        match op {
            Op::Skip => return Ok(Event { lacks_document: true, ..event }),
            Op::Upsert => {
                self.check_row(row)?;
                event.is_update = verb == Some(Verb::Update);
                event.is_create = matches!(verb, Some(Verb::Create | Verb::Read));
                event.has_other_key = bodies.key.is_some() && !self.has_whole_kafka_key(bodies);
                event.lacks_old_row = !has_old_row && (event.is_update || record.header(OLD_KEY_HEADER).is_some());
                if verb == Some(Verb::Read) {
                    event.snapshot = self.position.snapshot;
                } else {
                    unavailable = self.placeholder_columns();
                }
            }
            _ => event.gives_up_key = record.header(NEW_KEY_HEADER).is_some(),
        }
        event.note = self.note(record, bodies, &event, has_old_row, unavailable);
        Ok(event)
    }

    fn check_key(&self, row: usize) -> Decoded<()> {
        let cells = || self.shape.key_columns.iter().filter_map(|&at| self.columns[at].cell(row));
        if !self.shape.schema.is_defined() || cells().next().is_none() {
            return Err(DecodeError::new("its key is null"));
        }
        if cells().map(|cell| if let Cell::Bytes(bytes) = cell { bytes.len() } else { 0 }).sum::<usize>()
            > MAX_KEY_BYTES
        {
            return Err(DecodeError::new(format!("its key is longer than {MAX_KEY_BYTES} bytes")));
        }
        Ok(())
    }

    /// Where `key` is not the Kafka key, a delete's key comes from its old row, in which the source may have made it up.
    fn check_deleted_key(&self, row: usize) -> Decoded<()> {
        let Some(key) = self.shape.key.as_ref().filter(|key| !key.is_complete) else { return Ok(()) };
        let mut others = self.shape.key_columns.iter().filter(|&&at| !key.all.contains(&Some(at)));
        if others.all(|&at| self.columns[at].cell(row).is_none_or(Cell::is_zero)) {
            return Err(DecodeError::new(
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
        match &self.shape.ordering {
            Some((at, _)) if !self.columns[*at].is_valid(row) => {
                Err(DecodeError::new(format!("its ordering field `{}` is null", name(*at))))
            }
            _ => Ok(()),
        }
    }

    pub fn finish(self) -> Result<ChangeBatch> {
        let shape = &self.shape;
        let mut arrays = Vec::new();
        // A schema that came only with refused records must not shape the table.
        let mut schema = if self.is_used { shape.schema.clone() } else { Arc::default() };
        for (at, (builder, column)) in self.columns.into_iter().zip(&shape.columns).enumerate().filter(|_| self.is_used)
        {
            let array = super::fitted::finish(builder, shape, at, &mut schema)?;
            arrays.push(match &self.decoder.hash_key {
                Some(key) if shape.hashed.contains(&at) => keyed_hashes(key, &column.kind, &array),
                _ => array,
            });
        }
        let options = RecordBatchOptions::new().with_row_count(Some(self.events.len()));
        let rows = RecordBatch::try_new_with_options(arrow_schema(&schema.columns), arrays, &options)?;
        let positions = self.positions.finish(&Kind::String.arrow())?.as_string().clone();
        let changes = ChangeBatch::new(schema, self.is_used && shape.value.is_some(), self.events, rows, positions)?;
        ChangeBatch { excluded: shape.excluded.clone(), ..changes }
            .as_altered(&self.decoder.settings)?
            .for_rollup(&self.decoder.settings)
    }
}

/// HMAC-SHA-256 of each value's text, in hex. A null stays null.
pub fn keyed_hashes(key: &hmac::Key, kind: &Kind, values: &dyn Array) -> ArrayRef {
    let mut text = String::new();
    let hash = |row| {
        text.clear();
        write_text(&mut text, kind, values, row);
        values.is_valid(row).then(|| hex::encode(hmac::sign(key, text.as_bytes()).as_ref()))
    };
    Arc::new((0..values.len()).map(hash).collect::<StringArray>())
}

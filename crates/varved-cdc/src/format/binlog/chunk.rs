//! The loop over a chunk's records and their rows, which starts a new batch wherever the layout changes.
//!
//! A bad row does not keep the others of its message out of the table. Its dead letter is the message with that row
//! alone, so that a replay stores just what is missing.
//!
//! An update is the exception. Its rows may hand keys on to each other or change one key twice, and an offset cannot tell
//! a replay which came first. So it is stored or refused as a whole.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use varved_core::changes::{ChangeBatch, Event, Note, Op};
use varved_core::{DeadLetter, Error, Result};

use super::envelope::{Change, Envelope};
use super::layout::Layout;
use super::{Binlog, Content, Dialect, Members, Message, Operation, Row, Rows, Source};
use crate::MAX_RECORD_BYTES;
use crate::encoding::json_object::raw_members_like;
use crate::encoding::{DecodeError, Decoded, utf8};
use crate::format::debezium::batch::BatchBuilder;
use crate::records::{Record, Records};

/// The most bytes that one message may take once each of its rows has a copy of all that is around the rows.
const MAX_SPLIT_BYTES: usize = 8 * MAX_RECORD_BYTES;

struct Chunk<'a, 'r, D> {
    format: &'a Binlog<D>,
    layout: Layout,
    batch: BatchBuilder<'a>,
    /// For each event of the batch, what its dead letter would hold.
    origins: Vec<Origin<'r>>,
    envelope: Envelope,
    finished: Vec<ChangeBatch>,
    /// How many records have not been read yet.
    records_left: usize,
    /// The members of the last message. The next one repeats its types, which are about half of its bytes.
    last_members: Members<'r>,
    /// The source table of some rows that `source_table` has left out.
    skipped: Option<Source<'r>>,
}

/// A record, with the value that one of its rows would have had alone.
#[derive(Clone)]
struct Origin<'r> {
    record: Record<'r>,
    alone: Option<Arc<str>>,
    is_update: bool,
}

impl<'r> Origin<'r> {
    fn whole(record: Record<'r>) -> Self {
        Self { record, alone: None, is_update: false }
    }

    fn record(&self) -> Record<'_> {
        Record { value: self.alone.as_deref().map(str::as_bytes).or(self.record.value), ..self.record }
    }
}

pub(super) fn decode<D: Dialect>(format: &Binlog<D>, records: &Records) -> Result<Vec<ChangeBatch>> {
    let layout = Layout::without_columns(format).map_err(Error::internal)?;
    let mut chunk = Chunk {
        format,
        batch: BatchBuilder::new(&format.debezium, layout.shape.clone(), 0),
        layout,
        origins: Vec::with_capacity(records.len()),
        envelope: Envelope::default(),
        finished: Vec::new(),
        records_left: records.len(),
        last_members: Members(Vec::new()),
        skipped: None,
    };
    for record in records.iter() {
        chunk.add(record)?;
        chunk.records_left -= 1;
    }
    chunk.end_batch(0)?;
    if !chunk.layout.columns.is_empty() {
        format.may_be_misnamed.store(false, Ordering::Relaxed);
    } else if let Some(skipped) = &chunk.skipped {
        format.warn_of_source_table(skipped);
    }
    Ok(chunk.finished)
}

impl<'r, D: Dialect> Chunk<'_, 'r, D> {
    fn add(&mut self, record: Record<'r>) -> Result<()> {
        match self.open(&record) {
            Ok(Some((members, message))) => {
                self.add_message(record, &members, message)?;
                self.last_members = members;
            }
            opened => self.pass(record, opened.err()),
        }
        Ok(())
    }

    fn add_message(&mut self, record: Record<'r>, members: &Members<'r>, message: Message<'r>) -> Result<()> {
        if self.format.settings.source_table.as_deref().is_some_and(|name| !message.source.is_named(name)) {
            if matches!(message.content, Content::Rows(_)) {
                self.skipped = Some(message.source);
            }
            self.pass(record, None);
            return Ok(());
        }
        self.envelope.set_source(&message.source);
        match message.content {
            Content::Notice => self.pass(record, None),
            Content::Refused(error) => self.pass(record, Some(error)),
            Content::Truncate => self.push(Origin::whole(record), Ok(Change::truncate()), false),
            Content::Rows(rows) if self.layout.fits(&rows) => self.add_rows(record, members, &rows),
            Content::Rows(rows) => match Layout::new(self.format, &rows) {
                Ok(layout) => {
                    self.start_batch(layout)?;
                    self.add_rows(record, members, &rows);
                }
                Err(error) => self.pass(record, Some(error)),
            },
        }
        Ok(())
    }

    /// `None` for a marker or a tombstone.
    fn open(&self, record: &Record<'r>) -> Decoded<Option<(Members<'r>, Message<'r>)>> {
        let Some(value) = record.value else { return Ok(None) };
        if record.key.map_or(0, <[u8]>::len) + value.len() > MAX_RECORD_BYTES {
            return Err(DecodeError::too_large());
        }
        let members = Members(raw_members_like(utf8(value)?, &self.last_members.0)?);
        let message = D::parse(record, &members, &self.format.settings)?;
        Ok(Some((members, message)))
    }

    /// Adds a record that changes no row. With an error, it becomes a dead letter.
    fn pass(&mut self, record: Record<'r>, error: Option<DecodeError>) {
        match error {
            Some(error) => self.batch.refuse(&record, &error, Op::Refused),
            None => self.batch.skip(&record),
        }
        self.origins.push(Origin::whole(record));
    }

    fn add_rows(&mut self, record: Record<'r>, members: &Members<'r>, rows: &Rows<'r>) {
        let around = (rows.rows.len() > 1).then(|| around_rows(members));
        if around.as_ref().is_some_and(|around| around.len() * rows.rows.len() > MAX_SPLIT_BYTES) {
            return self.pass(record, Some(DecodeError::new("it has too many rows for the size of its types")));
        }
        let needs_old_row = !self.format.settings.key.is_empty();
        for (number, row) in rows.rows.iter().enumerate() {
            let alone = around.as_deref().map(|around| alone(around, row));
            let origin = Origin { record, alone, is_update: rows.operation == Operation::Update };
            match Change::of(row, rows.operation, &self.layout, needs_old_row) {
                Ok((Some(delete), create)) => {
                    self.push(origin.clone(), Ok(delete), number > 0);
                    self.push(origin, Ok(create), true);
                }
                change => self.push(origin, change.map(|(_, change)| change), number > 0),
            }
        }
    }

    fn push(&mut self, origin: Origin<'r>, change: Decoded<Change<'_>>, continues_record: bool) {
        match change {
            Ok(change) => {
                let (key, value) = self.envelope.spell(&change, &self.layout);
                self.batch.push(&origin.record(), key.as_ref(), Some(&value));
            }
            Err(error) => self.batch.refuse(&origin.record(), &error, Op::Refused),
        }
        if let Some(event) = self.batch.last_event() {
            event.continues_record = continues_record;
            event.has_rough_position = self.envelope.is_rough;
        }
        self.origins.push(origin);
    }

    /// Ends the batch, and starts one with this layout.
    fn start_batch(&mut self, layout: Layout) -> Result<()> {
        // Only the first batches reserve room for the rest of the chunk, because layouts may alternate.
        let capacity = if self.finished.len() <= 1 { self.records_left } else { 0 };
        self.layout = layout;
        self.end_batch(capacity)
    }

    /// Finishes the batch, and leaves an empty one of the current layout, with room for this many rows.
    fn end_batch(&mut self, capacity: usize) -> Result<()> {
        let next = BatchBuilder::new(&self.format.debezium, self.layout.shape.clone(), capacity);
        let ended = std::mem::replace(&mut self.batch, next);
        if ended.is_empty() {
            return Ok(());
        }
        let mut changes = ended.finish_from(self.origins.iter().map(Origin::record))?;
        self.refuse_whole_updates(&mut changes.events);
        self.origins.clear();
        // TiCDC can send a delete with the key's types alone, which does not mean that the other columns are gone.
        let has_only_key = changes.schema.columns.len() == changes.schema.key.len();
        changes.has_row_shape &= !has_only_key || changes.events.iter().any(|event| event.op == Op::Upsert);
        self.finished.push(changes);
        Ok(())
    }

    /// Makes one dead letter of each update that has a bad row, and drops its other rows.
    fn refuse_whole_updates(&self, events: &mut [Event]) {
        let mut first = 0;
        for of_record in events.chunk_by_mut(|_, next| next.continues_record) {
            let Origin { record, is_update, .. } = &self.origins[first];
            first += of_record.len();
            let refusal = of_record.iter().find(|event| event.op == Op::Refused).and_then(|event| event.note.clone());
            let Some(refusal) = refusal.filter(|_| *is_update) else { continue };
            for event in of_record.iter_mut() {
                *event = Event {
                    continues_record: event.continues_record,
                    ..Event::new(event.partition, event.offset, Op::Skip)
                };
            }
            let letter = self.format.debezium.dead_letter(record, &DecodeError::new(&refusal.letter.reason));
            let letter = DeadLetter { position: refusal.letter.position.clone(), ..letter };
            of_record[0].op = Op::Refused;
            of_record[0].note = Some(Arc::new(Note { letter, stops: refusal.stops, ..Note::default() }));
        }
    }
}

/// The members of a message other than its rows, each followed by a comma.
fn around_rows(members: &Members<'_>) -> String {
    let others = members.0.iter().filter(|(name, _)| !matches!(*name, "\"data\"" | "\"old\""));
    others.flat_map(|(name, value)| [name, ":", value, ","]).collect()
}

fn alone(around: &str, row: &Row<'_>) -> Arc<str> {
    let old: Cow<'_, str> = row.old.map_or("null".into(), |old| format!("[{old}]").into());
    format!("{{{around}\"data\":[{}],\"old\":{old}}}", row.data).into()
}

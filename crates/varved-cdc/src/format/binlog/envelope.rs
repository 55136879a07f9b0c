//! Spells a row of Canal's or Maxwell's as the key and the envelope that Debezium would send.

use std::borrow::Cow;
use std::fmt::Write;

use super::layout::Layout;
use super::spelling::Spelling;
use super::{Operation, Place, Row, Source};
use crate::encoding::{Body, Decoded, JsonInput};

/// The values of a row, before or after its change.
pub(super) struct Image<'a>(Vec<Cell<'a>>);

#[derive(Clone, Copy)]
struct Cell<'a> {
    /// The name and the value in JSON, as the message has them.
    name: &'a str,
    value: &'a str,
    /// `None` for a field that is none of the layout's columns.
    column: Option<usize>,
}

/// One change, as Debezium has them.
pub(super) struct Change<'a> {
    op: &'static str,
    before: Option<Image<'a>>,
    after: Option<Image<'a>>,
}

impl<'a> Image<'a> {
    fn read(object: &'a str, layout: &Layout) -> Decoded<Self> {
        let mut cells = Vec::with_capacity(layout.columns.len());
        let mut next = 0;
        let mut input = JsonInput::of_text(object);
        input.raw_entries(|input, name| {
            let column = layout.column_named(name, next);
            next = column.map_or(next, |at| at + 1);
            cells.push(Cell { name, value: input.raw_value()?, column });
            Ok(())
        })?;
        Ok(Self(cells))
    }

    fn cell(&self, column: usize) -> Option<&Cell<'a>> {
        self.0.iter().find(|cell| cell.column == Some(column))
    }

    /// The whole old row, of which this image has the columns that changed.
    fn completed_by(mut self, after: &Self, layout: &Layout) -> Self {
        let mut is_changed = vec![false; layout.columns.len()];
        for column in self.0.iter().filter_map(|cell| cell.column) {
            is_changed[column] = true;
        }
        self.0.extend(after.0.iter().filter(|cell| cell.column.is_some_and(|column| !is_changed[column])));
        self
    }
}

impl<'a> Change<'a> {
    pub fn truncate() -> Self {
        Self { op: "t", before: None, after: None }
    }

    /// A row's change. An update of the primary key is a delete, which is returned first, and a create.
    ///
    /// `needs_old_row` is for a table with a `key` of its own, which must see that change too.
    pub fn of(
        row: &Row<'a>,
        operation: Operation,
        layout: &Layout,
        needs_old_row: bool,
    ) -> Decoded<(Option<Self>, Self)> {
        let data = Image::read(row.data, layout)?;
        let writing = |op, before, data| Self { op, before, after: Some(data) };
        let deleting = |row| Self { op: "d", before: Some(row), after: None };
        // Old values that can show no change of the key are not worth parsing.
        let old = row.old.filter(|old| needs_old_row || !layout.surely_lacks_key(old));
        Ok(match (operation, old) {
            (Operation::Read, _) => (None, writing("r", None, data)),
            (Operation::Insert, _) => (None, writing("c", None, data)),
            (Operation::Delete, _) => (None, deleting(data)),
            (Operation::Update, None) => (None, writing("u", None, data)),
            (Operation::Update, Some(old)) => {
                let old = Image::read(old, layout)?;
                let has_changed = |&column: &usize| {
                    old.cell(column).is_some_and(|old| Some(old.value) != data.cell(column).map(|new| new.value))
                };
                if layout.key.iter().any(has_changed) {
                    (Some(deleting(old.completed_by(&data, layout))), writing("c", None, data))
                } else {
                    let before = needs_old_row.then(|| old.completed_by(&data, layout));
                    (None, writing("u", before, data))
                }
            }
        })
    }
}

/// The key and the envelope of the last change. Their buffers are reused from row to row.
#[derive(Default)]
pub(super) struct Envelope {
    /// The `source` block of the current message.
    source: String,
    /// Whether that block has no place in the source's log, but only a time.
    pub is_rough: bool,
    key: String,
    value: String,
}

impl Envelope {
    pub fn set_source(&mut self, source: &Source<'_>) {
        self.is_rough = source.place.is_none();
        let out = &mut self.source;
        out.clear();
        out.push_str("{\"ts_ms\":");
        match source.time_ms {
            Some(ms) => out.push_str(itoa::Buffer::new().format(ms)),
            None => out.push_str("null"),
        }
        // Writing to a string cannot fail.
        let _ = match source.place {
            Some(Place::Binlog { file, offset }) => write!(out, ",\"file\":{file},\"pos\":{offset},\"row\":0"),
            // A place of one number would be taken for PostgreSQL's.
            Some(Place::Commit(timestamp)) => write!(out, ",\"scn\":\"{timestamp}\",\"txSeq\":0"),
            None => Ok(()),
        };
        for (label, name) in [(",\"db\":", &source.database), (",\"table\":", &source.table)] {
            match name {
                // A name is borrowed from its message only if it has no escapes.
                Cow::Borrowed(plain) => out.extend([label, "\"", plain, "\""]),
                Cow::Owned(name) => out.extend([label, &serde_json::to_string(name).unwrap_or_default()]),
            }
        }
        out.push('}');
    }

    /// Spells a change of the current message, and returns its key and its envelope.
    pub fn spell(&mut self, change: &Change<'_>, layout: &Layout) -> (Option<Body<'_>>, Body<'_>) {
        self.value.clear();
        for (label, image) in [("{\"before\":", &change.before), (",\"after\":", &change.after)] {
            self.value.push_str(label);
            match image {
                Some(image) => write_object(&mut self.value, image.0.iter(), layout),
                None => self.value.push_str("null"),
            }
        }
        self.value.extend([",\"source\":", &self.source, ",\"op\":\"", change.op, "\"}"]);

        self.key.clear();
        let image = change.after.as_ref().or(change.before.as_ref()).filter(|_| !layout.key.is_empty());
        if let Some(image) = image {
            write_object(&mut self.key, layout.key.iter().filter_map(|&column| image.cell(column)), layout);
        }
        (image.map(|_| Body::Json(self.key.as_bytes().into())), Body::Json(self.value.as_bytes().into()))
    }
}

fn write_object<'a>(out: &mut String, cells: impl Iterator<Item = &'a Cell<'a>>, layout: &Layout) {
    out.push('{');
    for (number, cell) in cells.enumerate() {
        if number > 0 {
            out.push(',');
        }
        out.push_str(cell.name);
        out.push(':');
        cell.column.map_or(&Spelling::AsSent, |at| &layout.columns[at].spelling).write(out, cell.value);
    }
    out.push('}');
}

//! Reads one record's key and value into the next row of some columns.

use super::column::{Cell, ColumnBuilder};
use super::framing::Body;
use super::position::Position;
use super::shape::{Envelope, KeyShape, Role, Shape, Targets, ValueShape};
use super::value::{read_field, unknown_field};
use super::wire::{AvroInput, Decoded, Input, JsonInput, Node, Refusal, Scalar, Wire};
use crate::config::Settings;
use crate::schema::stored_name;

/// What a value asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    /// A row from a snapshot, which never holds a placeholder.
    Read,
    Write,
    Update,
    Delete,
    Truncate,
    /// A message that Debezium passes on for an application.
    Ignore,
}

pub struct RowReader<'a> {
    pub settings: &'a Settings,
    pub shape: &'a Shape,
    pub columns: &'a mut [ColumnBuilder],
    /// The row to fill, which no column has yet.
    pub row: usize,
}

impl RowReader<'_> {
    pub fn value(&mut self, value: &ValueShape, body: &Body<'_>, position: &mut Position) -> Decoded<Verb> {
        match body {
            Body::Json(bytes) => self.whole_value(&mut JsonInput::new(bytes)?, value, position),
            Body::Avro(datum) => self.whole_value(&mut AvroInput::new(datum), value, position),
        }
    }

    pub fn key(&mut self, key: &KeyShape, body: &Body<'_>, targets: &Targets) -> Decoded<()> {
        let read = match body {
            Body::Json(bytes) => JsonInput::new(bytes).and_then(|mut input| self.whole_key(&mut input, key, targets)),
            Body::Avro(datum) => self.whole_key(&mut AvroInput::new(datum), key, targets),
        };
        read.map_err(|refusal| refusal.within("its key"))
    }

    pub fn clear(&mut self) {
        self.columns.iter_mut().for_each(|column| column.truncate(self.row));
    }

    fn whole_key(&mut self, input: &mut impl Input, key: &KeyShape, targets: &Targets) -> Decoded<()> {
        self.image(input, &key.node, &key.node, targets, None)?;
        input.finish()
    }

    fn whole_value(&mut self, input: &mut impl Input, value: &ValueShape, position: &mut Position) -> Decoded<Verb> {
        let (verb, old_image) = match &value.envelope {
            Some(envelope) => self.envelope(input, envelope, value, position)?,
            None => {
                let start = (input.mark(), &value.row);
                match self.image(input, &value.row, &value.row, &value.for_upsert, value.deleted_field)? {
                    Image::Null => return Err(Refusal::new("its value is null inside, which is no tombstone")),
                    Image::Row => (Verb::Write, None),
                    Image::Deleted => (Verb::Delete, Some(start)),
                }
            }
        };
        input.finish()?;
        if !matches!(verb, Verb::Read | Verb::Write | Verb::Update) {
            self.clear();
        }
        if let (Verb::Delete, Some((mark, outer)), true) =
            (verb, old_image, value.for_delete.iter().any(Option::is_some))
        {
            input.rewind(mark);
            self.image(input, outer, &value.row, &value.for_delete, None)?;
            self.drop_made_up_ordering();
        }
        Ok(verb)
    }

    /// Returns the verb, and where `before` is. It comes first, but is of use only to a delete.
    fn envelope<'n>(
        &mut self,
        input: &mut impl Input,
        envelope: &'n Envelope,
        value: &ValueShape,
        position: &mut Position,
    ) -> Decoded<(Verb, Option<(usize, &'n Node)>)> {
        let (mut verb, mut before, mut after) = (None, None, Image::Null);
        if input.is_null(&envelope.node)? {
            return Err(Refusal::new("its value is null inside, which is no tombstone"));
        }
        input.fields(
            &envelope.node,
            |_| Ok(()),
            |input, at| {
                let node = &envelope.node.fields()[at].node;
                match envelope.roles[at] {
                    Role::Before => {
                        before = Some((input.mark(), node));
                        input.skip(node)
                    }
                    Role::After => {
                        self.image(input, node, &value.row, &value.for_upsert, None).map(|image| after = image)
                    }
                    Role::Source => position.read(input, node, &envelope.source_roles),
                    Role::Op => read_verb(input, node).map(|found| verb = found),
                    Role::Other => input.skip(node),
                }
            },
        )?;
        match verb {
            None => Err(Refusal::new("its `op` is none of c, u, d, r, t and m")),
            Some(Verb::Read | Verb::Write | Verb::Update) if after == Image::Null => {
                Err(Refusal::new("it writes a row, but its `after` is null"))
            }
            Some(verb) => Ok((verb, before)),
        }
    }

    /// Reads a row's fields into their targets. `outer` says how its null is encoded, which `before` and `after` may do differently.
    #[inline]
    fn image<I: Input>(
        &mut self,
        input: &mut I,
        outer: &Node,
        row: &Node,
        targets: &Targets,
        deleted_field: Option<usize>,
    ) -> Decoded<Image> {
        let Self { settings, shape, columns, row: at_row } = self;
        let mut read = |input: &mut I, node: &Node, target: Option<usize>| match target {
            Some(at) => read_field(input, node, &mut columns[at], *at_row)
                .map_err(|refusal| refusal.within(format!("column `{}`", shape.columns[at].name))),
            None => input.skip(node),
        };
        let start = input.mark();
        if input.is_null(outer)? {
            return Ok(Image::Null);
        }
        let Wire::Struct(fields) = &row.wire else {
            input.rewind(start);
            return read(input, outer, targets.first().copied().flatten()).map(|()| Image::Row);
        };
        let mut image = Image::Row;
        // The flattening transform's own fields start with two underscores.
        let unknown = |name: &str| {
            if name.starts_with("__") || settings.exclude.contains(&stored_name(name)) {
                Ok(())
            } else {
                Err(unknown_field(name))
            }
        };
        input.fields(row, unknown, |input, at| {
            let node = &fields[at].node;
            if Some(at) != deleted_field {
                return read(input, node, targets.get(at).copied().flatten());
            }
            if !input.is_null(node)? {
                match input.scalar(node)? {
                    Scalar::Text("true") | Scalar::Boolean(true) => image = Image::Deleted,
                    Scalar::Text("false") | Scalar::Boolean(false) => {}
                    _ => return Err(Refusal::new("its `__deleted` is neither true nor false")),
                }
            }
            Ok(())
        })?;
        Ok(image)
    }

    /// Under PostgreSQL's default replica identity, a delete's other columns hold their default, or 0, "" or the epoch.
    fn drop_made_up_ordering(&mut self) {
        let Some((at, default)) = self.shape.ordering.as_ref().filter(|(at, _)| !self.shape.key_columns.contains(at))
        else {
            return;
        };
        let value = self.columns[*at].cell(self.row);
        if value.is_some_and(Cell::is_zero) || value == default.cell(0) {
            self.columns[*at].truncate(self.row);
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Image {
    Null,
    Row,
    /// A flattened record that marks a delete.
    Deleted,
}

fn read_verb(input: &mut impl Input, node: &Node) -> Decoded<Option<Verb>> {
    if input.is_null(node)? {
        return Ok(None);
    }
    Ok(match input.scalar(node)? {
        Scalar::Text("c") => Some(Verb::Write),
        Scalar::Text("u") => Some(Verb::Update),
        Scalar::Text("r") => Some(Verb::Read),
        Scalar::Text("d") => Some(Verb::Delete),
        Scalar::Text("t") => Some(Verb::Truncate),
        Scalar::Text("m") => Some(Verb::Ignore),
        _ => None,
    })
}

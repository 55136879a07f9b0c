//! Reads one record's key and value into the next row of some columns.

use varved_core::config::Settings;
use varved_core::schema::stored_name;

use crate::encoding::column::{Cell, ColumnBuilder};
use crate::encoding::value::{read_field, unknown_field};
use crate::encoding::{AvroInput, DecodeError, Decoded, Input, JsonInput, Node, Scalar, Wire};
use crate::format::debezium::framing::Body;
use crate::format::debezium::position::Position;
use crate::format::debezium::shape::{Envelope, KeyShape, Markers, Role, Shape, Targets, ValueShape};

/// What a value asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    /// A row from a snapshot, which never holds a placeholder.
    Read,
    /// A plain row, which does not say whether it is new.
    Write,
    Create,
    Update,
    /// MongoDB's update with no document. The document was deleted before the lookup, or is never looked up.
    UpdateWithoutDocument,
    Delete,
    Truncate,
    /// A message that Debezium passes on for an application.
    Ignore,
}

impl Verb {
    pub fn writes_row(self) -> bool {
        matches!(self, Self::Read | Self::Write | Self::Create | Self::Update)
    }
}

pub struct RowReader<'a> {
    settings: &'a Settings,
    shape: &'a Shape,
    columns: &'a mut [ColumnBuilder],
    /// The row to fill, which no column has yet.
    row: usize,
    /// Set once a value is read: whether it is an envelope with a `before`.
    pub has_old_row: bool,
}

impl<'a> RowReader<'a> {
    pub fn new(settings: &'a Settings, shape: &'a Shape, columns: &'a mut [ColumnBuilder], row: usize) -> Self {
        Self { settings, shape, columns, row, has_old_row: false }
    }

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
        read.map_err(|error| error.within("its key"))
    }

    /// Takes the key columns that the value did not have from the Kafka key. A router adds its shard to the key alone.
    pub fn lacking_key_columns(&mut self, key: &KeyShape, body: &Body<'_>) -> Decoded<()> {
        let is_lacking = |at: &usize| self.columns[*at].len() == self.row;
        if !key.all.iter().flatten().any(is_lacking) {
            return Ok(());
        }
        let lacking: Targets = key.all.iter().map(|target| target.filter(is_lacking)).collect();
        self.key(key, body, &lacking)
    }

    /// Reads some columns of an envelope's `before`.
    pub fn old_row(&mut self, value: &ValueShape, body: &Body<'_>, targets: &Targets) -> Decoded<()> {
        match body {
            Body::Json(bytes) => self.before(&mut JsonInput::new(bytes)?, value, targets),
            Body::Avro(datum) => self.before(&mut AvroInput::new(datum), value, targets),
        }
    }

    fn before(&mut self, input: &mut impl Input, value: &ValueShape, targets: &Targets) -> Decoded<()> {
        let Some(envelope) = &value.envelope else { return Ok(()) };
        if input.is_null(&envelope.node)? {
            return Ok(());
        }
        input.fields(
            &envelope.node,
            |_| Ok(()),
            |input, at| {
                let node = &envelope.node.fields()[at].node;
                match envelope.roles[at] {
                    Role::Before => self.image(input, node, &value.row, targets, Markers::default()).map(drop),
                    _ => input.skip(node),
                }
            },
        )
    }

    pub fn clear(&mut self) {
        self.columns.iter_mut().for_each(|column| column.truncate(self.row));
    }

    fn whole_key(&mut self, input: &mut impl Input, key: &KeyShape, targets: &Targets) -> Decoded<()> {
        self.image(input, &key.node, &key.node, targets, Markers::default())?;
        input.finish()
    }

    fn whole_value(&mut self, input: &mut impl Input, value: &ValueShape, position: &mut Position) -> Decoded<Verb> {
        let (verb, old_image) = match &value.envelope {
            Some(envelope) => self.envelope(input, envelope, value, position)?,
            None => {
                let start = (input.mark(), &value.row);
                if !value.position_roles.is_empty() {
                    position.read(input, &value.row, &value.position_roles)?;
                    input.rewind(start.0);
                }
                match self.image(input, &value.row, &value.row, &value.for_upsert, value.markers)? {
                    None => return Err(DecodeError::new("its value is null inside, which is no tombstone")),
                    Some(verb) => (verb, Some(start)),
                }
            }
        };
        input.finish()?;
        if !verb.writes_row() {
            self.clear();
        }
        if let (Verb::Delete, Some((mark, outer)), true) =
            (verb, old_image, value.for_delete.iter().any(Option::is_some))
        {
            input.rewind(mark);
            self.image(input, outer, &value.row, &value.for_delete, Markers::default())?;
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
        let mut verb = None;
        let mut before = None;
        let mut has_after = false;
        if input.is_null(&envelope.node)? {
            return Err(DecodeError::new("its value is null inside, which is no tombstone"));
        }
        input.fields(
            &envelope.node,
            |_| Ok(()),
            |input, at| {
                let node = &envelope.node.fields()[at].node;
                match envelope.roles[at] {
                    Role::Before => {
                        let start = input.mark();
                        if input.is_null(node)? {
                            return Ok(());
                        }
                        before = Some((start, node));
                        input.rewind(start);
                        input.skip(node)
                    }
                    Role::After => {
                        let after = self.image(input, node, &value.row, &value.for_upsert, Markers::default())?;
                        has_after = after.is_some();
                        Ok(())
                    }
                    Role::Source => position.read(input, node, &envelope.source_roles),
                    Role::Op => read_verb(input, node).map(|found| verb = found),
                    Role::Other => input.skip(node),
                }
            },
        )?;
        self.has_old_row = before.is_some();
        let is_document = matches!(value.row.wire, Wire::Text);
        match verb {
            None => Err(DecodeError::new("its `op` is none of c, u, d, r, t and m")),
            Some(Verb::Update) if !has_after && is_document => Ok((Verb::UpdateWithoutDocument, None)),
            Some(verb) if verb.writes_row() && !has_after => {
                Err(DecodeError::new("it writes a row, but its `after` is null"))
            }
            Some(verb) => Ok((verb, before)),
        }
    }

    /// Reads a row's fields into their targets. `outer` says how its null is encoded, which `before` and `after` may do differently.
    ///
    /// Returns `None` for a null, and otherwise what the row's markers ask for.
    #[inline]
    fn image<I: Input>(
        &mut self,
        input: &mut I,
        outer: &Node,
        row: &Node,
        targets: &Targets,
        markers: Markers,
    ) -> Decoded<Option<Verb>> {
        let Self { settings, shape, columns, row: at_row, .. } = self;
        let mut read = |input: &mut I, node: &Node, target: Option<usize>| match target {
            Some(at) => read_field(input, node, &mut columns[at], *at_row)
                .map_err(|error| error.within(format!("column `{}`", shape.columns[at].name))),
            None => input.skip(node),
        };
        let start = input.mark();
        if input.is_null(outer)? {
            return Ok(None);
        }
        let Wire::Struct(fields) = &row.wire else {
            input.rewind(start);
            return read(input, outer, targets.first().copied().flatten()).map(|()| Some(Verb::Write));
        };
        let mut verb = Verb::Write;
        let mut is_deleted = false;
        // The flattening transform's own fields start with two underscores.
        let unknown = |name: &str| {
            if name.starts_with("__") || settings.excludes(&stored_name(name)) {
                Ok(())
            } else {
                Err(unknown_field(name))
            }
        };
        input.fields(row, unknown, |input, at| {
            let node = &fields[at].node;
            if Some(at) == markers.op {
                let start = input.mark();
                if let Ok(Some(op @ (Verb::Read | Verb::Create | Verb::Update | Verb::Delete))) = read_verb(input, node)
                {
                    verb = op;
                }
                input.rewind(start);
            }
            if Some(at) != markers.deleted {
                return read(input, node, targets.get(at).copied().flatten());
            }
            if !input.is_null(node)? {
                match input.scalar(node)? {
                    Scalar::Text("true") | Scalar::Boolean(true) => is_deleted = true,
                    Scalar::Text("false") | Scalar::Boolean(false) => {}
                    _ => return Err(DecodeError::new("its `__deleted` is neither true nor false")),
                }
            }
            Ok(())
        })?;
        Ok(Some(if is_deleted { Verb::Delete } else { verb }))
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

fn read_verb(input: &mut impl Input, node: &Node) -> Decoded<Option<Verb>> {
    if input.is_null(node)? {
        return Ok(None);
    }
    Ok(match input.scalar(node)? {
        Scalar::Text("c") => Some(Verb::Create),
        Scalar::Text("u") => Some(Verb::Update),
        Scalar::Text("r") => Some(Verb::Read),
        Scalar::Text("d") => Some(Verb::Delete),
        Scalar::Text("t") => Some(Verb::Truncate),
        Scalar::Text("m") => Some(Verb::Ignore),
        _ => None,
    })
}

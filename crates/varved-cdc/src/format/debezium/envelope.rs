//! Reads one record's key and value into the next row of a batch's columns.
//!
//! A value is an envelope, `{"before": …, "after": …, "source": …, "op": "u"}`, or else a flattened row. `op` follows
//! the rows, so `after` is read into the columns at once, and taken back if the record writes no row. `before` is only
//! marked, and the input is rewound to it if the record turns out to be a delete.

use varved_core::config::Settings;
use varved_core::schema::stored_name;

use super::document;
use super::position::Position;
use super::shape::OrderingColumn;
use super::shape::{Envelope, KeyShape, Markers, Role, Shape, Targets, ValueShape};
use crate::encoding::{
    Body, Cell, ColumnBuilder, DecodeError, Decoded, Input, Node, Scalar, Wire, read_body, read_field, unknown_field,
};

/// What a record's value does to its row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Action {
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

impl Action {
    fn writes_row(self) -> bool {
        matches!(self, Self::Read | Self::Write | Self::Create | Self::Update)
    }
}

/// Where a message has the row that a delete removes.
struct OldRow<'n> {
    mark: usize,
    node: &'n Node,
}

pub(crate) struct RowReader<'a> {
    settings: &'a Settings,
    shape: &'a Shape,
    columns: &'a mut [ColumnBuilder],
    /// The row to fill, which no column has yet.
    row: usize,
    /// Set once a value is read: whether it is an envelope with a `before`.
    pub has_old_row: bool,
    /// Set once a delete is read: whether all of its `before` is in the columns.
    pub has_deleted_row: bool,
}

impl<'a> RowReader<'a> {
    pub fn new(settings: &'a Settings, shape: &'a Shape, columns: &'a mut [ColumnBuilder], row: usize) -> Self {
        Self { settings, shape, columns, row, has_old_row: false, has_deleted_row: false }
    }

    pub fn read_value(&mut self, value: &ValueShape, body: &Body<'_>, position: &mut Position) -> Decoded<Action> {
        read_body!(body, |input| self.read_whole_value(input, value, position))
    }

    pub fn read_key(&mut self, key: &KeyShape, body: &Body<'_>, targets: &Targets) -> Decoded<()> {
        let read = read_body!(body, |input| self.read_whole_key(input, key, targets));
        read.map_err(|error| error.within("its key"))
    }

    /// Takes the key columns that the value did not have from the Kafka key. A router adds its shard to the key alone.
    pub fn read_missing_key_columns(&mut self, key: &KeyShape, body: &Body<'_>) -> Decoded<()> {
        let is_lacking = |at: &usize| self.columns[*at].len() == self.row;
        if !key.targets.iter().flatten().any(is_lacking) {
            return Ok(());
        }
        let lacking: Targets = key.targets.iter().map(|target| target.filter(is_lacking)).collect();
        self.read_key(key, body, &lacking)
    }

    /// Reads some columns of an envelope's `before`.
    pub fn read_old_row(&mut self, value: &ValueShape, body: &Body<'_>, targets: &Targets) -> Decoded<()> {
        read_body!(body, |input| self.read_before(input, value, targets))
    }

    fn read_before(&mut self, input: &mut impl Input, value: &ValueShape, targets: &Targets) -> Decoded<()> {
        let Some(envelope) = &value.envelope else { return Ok(()) };
        read_one_part(input, envelope, Role::Before, |input, node| {
            self.read_image(input, node, &value.row, targets, Markers::default()).map(drop)
        })
    }

    fn clear(&mut self) {
        self.columns.iter_mut().for_each(|column| column.truncate(self.row));
    }

    fn read_whole_key(&mut self, input: &mut impl Input, key: &KeyShape, targets: &Targets) -> Decoded<()> {
        self.read_image(input, &key.node, &key.node, targets, Markers::default())?;
        input.finish()
    }

    fn read_whole_value(
        &mut self,
        input: &mut impl Input,
        value: &ValueShape,
        position: &mut Position,
    ) -> Decoded<Action> {
        let (action, old_row) = match &value.envelope {
            Some(envelope) => self.read_envelope(input, envelope, value, position)?,
            None => {
                let start = input.mark();
                if !value.position_roles.is_empty() {
                    position.read(input, &value.row, &value.position_roles)?;
                    input.rewind(start);
                }
                match self.read_image(input, &value.row, &value.row, &value.for_upsert, value.markers)? {
                    None => return Err(null_inside()),
                    Some(action) => (action, Some(OldRow { mark: start, node: &value.row })),
                }
            }
        };
        input.finish()?;
        if !action.writes_row() {
            self.clear();
        }
        if action == Action::Delete
            && let Some(old_row) = old_row
        {
            self.read_deleted_row(input, value, &old_row)?;
        }
        Ok(action)
    }

    fn read_deleted_row(&mut self, input: &mut impl Input, value: &ValueShape, old_row: &OldRow<'_>) -> Decoded<()> {
        let mut read = |reader: &mut Self, targets: &Targets| {
            reader.clear();
            input.rewind(old_row.mark);
            reader.read_image(input, old_row.node, &value.row, targets, Markers::default())
        };
        self.has_deleted_row = self.has_old_row && read(self, &value.for_deleted_row).is_ok();
        // A bad value in a column that the delete does not need must not refuse the delete.
        if !self.has_deleted_row && value.for_delete.iter().any(Option::is_some) {
            read(self, &value.for_delete)?;
        } else if !self.has_deleted_row {
            self.clear();
        }
        self.drop_made_up_ordering();
        Ok(())
    }

    /// Reads an envelope, and returns its action and where its `before` is.
    fn read_envelope<'n>(
        &mut self,
        input: &mut impl Input,
        envelope: &'n Envelope,
        value: &ValueShape,
        position: &mut Position,
    ) -> Decoded<(Action, Option<OldRow<'n>>)> {
        let mut action = None;
        let mut before = None;
        let mut has_after = false;
        if input.is_null(&envelope.node)? {
            return Err(null_inside());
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
                        before = Some(OldRow { mark: start, node });
                        input.rewind(start);
                        input.skip(node)
                    }
                    Role::After => {
                        let after = self.read_image(input, node, &value.row, &value.for_upsert, Markers::default())?;
                        has_after = after.is_some();
                        Ok(())
                    }
                    Role::Source => position.read_block(input, node, &envelope.source_roles),
                    Role::Op => read_action(input, node).map(|found| action = found),
                    Role::Other => input.skip(node),
                }
            },
        )?;
        self.has_old_row = before.is_some();
        let is_document = matches!(value.row.wire, Wire::Text);
        match action {
            None => Err(DecodeError::new("its `op` is none of c, u, d, r, t and m")),
            Some(Action::Update) if !has_after && is_document => Ok((Action::UpdateWithoutDocument, None)),
            Some(action) if action.writes_row() && !has_after => {
                Err(DecodeError::new("it writes a row, but its `after` is null"))
            }
            Some(action) => Ok((action, before)),
        }
    }

    /// Reads a row's fields into their targets. `outer` says how a null row is encoded, in which `before` and `after`
    /// may differ.
    ///
    /// Returns `None` for a null, and otherwise what the row's markers ask for.
    #[inline]
    fn read_image<I: Input>(
        &mut self,
        input: &mut I,
        outer: &Node,
        row: &Node,
        targets: &Targets,
        markers: Markers,
    ) -> Decoded<Option<Action>> {
        let Self { settings, shape, columns, row: row_index, .. } = self;
        let mut read = |input: &mut I, node: &Node, target: Option<usize>| match target {
            Some(at) => read_field(input, node, &mut columns[at], *row_index)
                .map_err(|error| error.within(format!("column `{}`", shape.columns[at].name))),
            None => input.skip(node),
        };
        let start = input.mark();
        if input.is_null(outer)? {
            return Ok(None);
        }
        let Wire::Struct(fields) = &row.wire else {
            // A Kafka key may be a plain value too, and has one target.
            let document_fields = shape.value.as_ref().and_then(|value| value.document_fields.as_ref());
            if let (Some(fields), [text_target, field_targets @ ..]) = (document_fields, &targets[..])
                && !field_targets.is_empty()
            {
                let Scalar::Text(text) = input.scalar(outer)? else {
                    return Err(DecodeError::new("its document is no text"));
                };
                if targets.iter().flatten().any(|&at| columns[at].len() > *row_index) {
                    return Err(DecodeError::new("a field comes twice"));
                }
                text_target.iter().try_for_each(|&at| columns[at].push(Cell::Bytes(text.as_bytes())))?;
                return document::read_fields(text, fields, field_targets, columns).map(|()| Some(Action::Write));
            }
            input.rewind(start);
            return read(input, outer, targets.first().copied().flatten()).map(|()| Some(Action::Write));
        };
        let mut action = Action::Write;
        let mut is_deleted = false;
        // The fields that the flattening transform adds start with two underscores, and need not be declared.
        let unknown = |name: &str| {
            if name.starts_with("__") || settings.withholds(&stored_name(name), &shape.schema.key) {
                Ok(())
            } else {
                Err(unknown_field(name))
            }
        };
        input.fields(row, unknown, |input, at| {
            let node = &fields[at].node;
            if Some(at) == markers.op {
                let start = input.mark();
                if let Ok(Some(op @ (Action::Read | Action::Create | Action::Update | Action::Delete))) =
                    read_action(input, node)
                {
                    action = op;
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
        Ok(Some(if is_deleted { Action::Delete } else { action }))
    }

    /// Drops a delete's ordering values if the source may have made them up. Under PostgreSQL's default replica identity,
    /// the columns outside the key hold their default, or 0, "" or the epoch.
    fn drop_made_up_ordering(&mut self) {
        let shape = self.shape;
        let outside_key = || shape.ordering.iter().filter(|ordering| !shape.key_columns.contains(&ordering.column));
        let may_be_made_up = |ordering: &OrderingColumn| {
            let value = self.columns[ordering.column].cell(self.row);
            value.is_none_or(Cell::is_zero) || value == ordering.default.cell(0)
        };
        if outside_key().all(may_be_made_up) {
            outside_key().for_each(|ordering| self.columns[ordering.column].truncate(self.row));
        }
    }
}

/// Reads a value's position and nothing else, so that a row that cannot be read is no obstacle.
pub(crate) fn read_position(value: &ValueShape, body: &Body<'_>, position: &mut Position) -> Decoded<()> {
    read_body!(body, |input| read_only_position(input, value, position))
}

fn read_only_position(input: &mut impl Input, value: &ValueShape, position: &mut Position) -> Decoded<()> {
    match &value.envelope {
        Some(envelope) => read_one_part(input, envelope, Role::Source, |input, node| {
            position.read(input, node, &envelope.source_roles)
        }),
        None if value.position_roles.is_empty() => Ok(()),
        None => position.read(input, &value.row, &value.position_roles),
    }
}

/// Reads the field of an envelope that has this role, and skips the others.
fn read_one_part<I: Input>(
    input: &mut I,
    envelope: &Envelope,
    role: Role,
    mut read: impl FnMut(&mut I, &Node) -> Decoded<()>,
) -> Decoded<()> {
    if input.is_null(&envelope.node)? {
        return Ok(());
    }
    input.fields(
        &envelope.node,
        |_| Ok(()),
        |input, at| {
            let node = &envelope.node.fields()[at].node;
            if envelope.roles[at] == role { read(input, node) } else { input.skip(node) }
        },
    )
}

fn read_action(input: &mut impl Input, node: &Node) -> Decoded<Option<Action>> {
    if input.is_null(node)? {
        return Ok(None);
    }
    Ok(match input.scalar(node)? {
        Scalar::Text("c") => Some(Action::Create),
        Scalar::Text("u") => Some(Action::Update),
        Scalar::Text("r") => Some(Action::Read),
        Scalar::Text("d") => Some(Action::Delete),
        Scalar::Text("t") => Some(Action::Truncate),
        Scalar::Text("m") => Some(Action::Ignore),
        _ => None,
    })
}

#[cold]
fn null_inside() -> DecodeError {
    DecodeError::new("its value is null inside, which is no tombstone")
}

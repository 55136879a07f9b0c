//! What a pair of key and value schemas means for the table: worked out once, and used for every message that has them.

use std::sync::Arc;

use varved_core::config::{Format, Settings, is_near_miss};
use varved_core::schema::ROW_ID_COLUMN;
use varved_core::schema::{Column, ColumnOrigin, Kind, Schema, stored_name};

use super::adopted::AdoptedTypes;
use super::defaults::sent_in;
use super::mongodb::{self, DOCUMENT_COLUMN, ID_COLUMN};
use super::position;
use super::streamer::{self, FromEnvelope};
use crate::encoding::{
    ColumnBuilder, DecodeError, Decoded, Field, Input, JsonInput, Logical, Node, Wire, add_column, read_value,
};

/// Marks a delete in a flattened record.
pub(crate) const DELETED_FIELD: &str = "__deleted";
/// Holds the `op` of a flattened record, with `add.fields=op`.
pub(crate) const OP_FIELD: &str = "__op";

/// For each field of a struct, the column that it goes to.
pub(crate) type Targets = Vec<Option<usize>>;

/// The plan for reading messages of one pair of schemas. Every list of numbers here indexes `columns`.
pub(crate) struct Shape {
    /// The columns as they are decoded, before any is hashed.
    pub columns: Vec<Column>,
    pub schema: Arc<Schema>,
    pub value: Option<ValueShape>,
    pub key: Option<KeyShape>,
    pub key_columns: Vec<usize>,
    /// Whether the source table has no key, so that each record gets an id.
    pub is_keyless: bool,
    /// Where the table's key lacks some of the Kafka key's columns: those columns, which tell the source's rows apart.
    pub identity: Option<Arc<[String]>>,
    pub excluded: Arc<[String]>,
    pub hashed: Vec<usize>,
    pub partition_columns: Vec<usize>,
    /// The columns that can hold a placeholder.
    pub large_columns: Vec<usize>,
    pub ordering: Vec<OrderingColumn>,
    /// In a table that Hudi Streamer made: the columns that come from the envelope.
    pub from_envelope: Vec<FromEnvelope>,
    /// In such a table: the lists that are stored as text.
    pub lists_as_text: Vec<usize>,
}

/// What is known of the records' Kafka key.
#[derive(Clone, Copy)]
pub(crate) enum KafkaKey<'a> {
    /// The type of the last key, if a record has had one.
    Typed(Option<&'a Node>),
    /// The records have none, since their source table has no key.
    Absent,
}

/// A column that `ordering_field` names.
pub(crate) struct OrderingColumn {
    pub column: usize,
    /// One row with the column's default, or no row if it has none.
    pub default: ColumnBuilder,
}

pub(crate) struct ValueShape {
    /// `None` for a row on its own.
    pub envelope: Option<Envelope>,
    pub row: Node,
    /// For MongoDB: a struct of the document's fields that `columns` names. Their targets follow that of the document.
    pub document_fields: Option<Node>,
    pub origin: ColumnOrigin,
    /// For each field, the name of its column, whether it is stored or not.
    names: Vec<String>,
    /// Every field that is stored.
    pub for_upsert: Targets,
    /// The ordering value, and the key unless the Kafka key has it. All else in a delete may be made up.
    pub for_delete: Targets,
    /// Those fields and all outside the key. They tell which row a delete removes, if two rows share its key.
    pub for_deleted_row: Targets,
    pub markers: Markers,
    /// Which fields of a flattened record tell its position. Empty if none does.
    pub position_roles: Vec<Option<usize>>,
}

/// The fields of a flattened record that say what it does.
#[derive(Clone, Copy, Default)]
pub(crate) struct Markers {
    pub deleted: Option<usize>,
    pub op: Option<usize>,
}

pub(crate) struct Envelope {
    pub node: Node,
    pub roles: Vec<Role>,
    pub source_roles: Vec<Option<usize>>,
}

/// What a field of an envelope is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Before,
    After,
    Source,
    Op,
    Other,
}

pub(crate) struct KeyShape {
    /// A struct, or else one plain value.
    pub node: Node,
    pub targets: Targets,
    /// Whether the Kafka key has every column of the table's key.
    pub is_complete: bool,
}

/// Whether an object has the fields of an envelope. `has` tells whether it has a field of some name.
pub(crate) fn is_envelope(has: impl Fn(&str) -> bool) -> bool {
    has("op") && (has("after") || has("before"))
}

/// The row within an envelope. A plain table may have columns called `op` and `after` too, but none that is a struct.
pub(crate) fn image_of(value: &Node) -> Option<&Node> {
    let is_struct = |field: &Field| matches!(field.node.wire, Wire::Struct(_));
    let image = value.field("op").and(value.field("after").or(value.field("before")))?;
    (is_struct(image) || value.field("source").is_some_and(is_struct)).then_some(&image.node)
}

impl Shape {
    pub fn new(
        settings: &Settings,
        adopted: &AdoptedTypes,
        kafka_key: KafkaKey<'_>,
        value: Option<&Node>,
    ) -> Decoded<Self> {
        let key = if let KafkaKey::Typed(key) = kafka_key { key } else { None };
        let mut key_names: Vec<String> = match key {
            Some(key) if settings.key.is_empty() => key.fields().iter().map(|field| stored_name(&field.name)).collect(),
            _ => settings.key.clone(),
        };
        let mut columns = Vec::new();
        let mut value =
            value.map(|value| ValueShape::new(settings, adopted, key, value, &key_names, &mut columns)).transpose()?;
        // Only an envelope says whether its row is new, and what the row was before.
        let has_images = |value: &ValueShape| value.envelope.is_some() && matches!(value.row.wire, Wire::Struct(_));
        let is_keyless = matches!(kafka_key, KafkaKey::Absent) && value.as_ref().is_some_and(has_images);
        if is_keyless {
            key_names.push(ROW_ID_COLUMN.into());
            add_column(&mut columns, Column::new(ROW_ID_COLUMN, Kind::String))?;
        }
        let is_enveloped = value.as_ref().is_some_and(|value| value.envelope.is_some());
        let from_envelope =
            if is_enveloped { streamer::add_columns(settings, &key_names, &mut columns)? } else { Vec::new() };
        let key = key.map(|key| KeyShape::new(settings, adopted, key, &key_names, &mut columns)).transpose()?;

        let find = |name: &String| columns.iter().position(|column| column.name == *name);
        let find_all = |names: &[String]| names.iter().filter_map(find).collect::<Vec<usize>>();
        let key_columns = find_all(&key_names);
        let hashed: Vec<usize> = (0..columns.len()).filter(|&at| settings.hashes(&columns[at].name)).collect();
        if value.is_some()
            && let Some(absent) = key_names.iter().find(|name| find(name).is_none())
        {
            return Err(missing_key_column(settings, absent, &columns));
        }
        if let Some(&nested) = key_columns.iter().find(|&&at| columns[at].kind.is_nested()) {
            return Err(DecodeError::new(format!(
                "key column `{}` is no plain value; set `key`",
                columns[nested].name
            )));
        }
        let ordering = find_all(&settings.ordering_fields);
        let has_whole_key = key.as_ref().is_some_and(|key| key.is_complete);
        if let Some(value) = &mut value {
            let is_read = |at: &usize| {
                (key_columns.contains(at) && !has_whole_key) || (ordering.contains(at) && !key_columns.contains(at))
            };
            value.for_delete = value.for_upsert.iter().map(|target| target.filter(is_read)).collect();
            let describes_row = |at: &usize| is_read(at) || !key_columns.contains(at);
            value.for_deleted_row = value.for_upsert.iter().map(|target| target.filter(describes_row)).collect();
        }

        let kafka_key = key.iter().flat_map(|key| key.node.fields()).map(|field| stored_name(&field.name));
        let identity: Arc<[String]> =
            kafka_key.filter(|name| is_enveloped && !key_names.contains(name) && find(name).is_some()).collect();

        let sent = value.as_ref().map(|value| Arc::new(sent_in(value, &columns, &hashed)));
        let mut stored = columns.clone();
        let is_list_as_text = |at: &usize| adopted.is_list_as_text(settings, &columns[*at]);
        let lists_as_text: Vec<usize> = (0..columns.len()).filter(is_list_as_text).collect();
        for &at in hashed.iter().chain(&lists_as_text) {
            stored[at].kind = Kind::String;
        }
        let key_names = if key_columns.len() == key_names.len() { key_names } else { Vec::new() };
        let with_default = |column: usize| OrderingColumn {
            column,
            default: default_of(value.as_ref(), column, &columns[column].kind),
        };
        let can_be_large =
            |at: &usize| matches!(columns[*at].kind, Kind::String | Kind::Bytes | Kind::List(_) | Kind::Map(_));
        Ok(Self {
            excluded: value
                .iter()
                .flat_map(|value| value.names.iter().filter(|name| settings.withholds(name, &key_names)).cloned())
                .collect(),
            schema: Arc::new(Schema { labels_key: settings.labels_key(), sent, ..Schema::new(stored, key_names) }),
            partition_columns: find_all(&settings.partition_by).into_iter().filter(|at| !hashed.contains(at)).collect(),
            large_columns: (0..columns.len()).filter(|at| can_be_large(at) && !key_columns.contains(at)).collect(),
            ordering: ordering.into_iter().map(with_default).collect(),
            from_envelope,
            lists_as_text,
            identity: Some(identity).filter(|names| !names.is_empty()),
            columns,
            value,
            key,
            key_columns,
            is_keyless,
            hashed,
        })
    }
}

/// A name in `key` that nearly matches a column is a slip in the config, so it stops the table.
fn missing_key_column(settings: &Settings, absent: &String, columns: &[Column]) -> DecodeError {
    let is_near = |name: &&str| name.eq_ignore_ascii_case(absent) || is_near_miss(absent, name);
    match columns.iter().map(|column| column.name.as_str()).find(is_near) {
        Some(nearest) if settings.key.contains(absent) => {
            DecodeError::stop(format!("`key` names `{absent}`, which the rows lack; the nearest is `{nearest}`"))
        }
        _ => DecodeError::new(format!("the rows lack the key column `{absent}`")),
    }
}

/// One row with a column's default. It is empty if the column has no default that can be read.
fn default_of(value: Option<&ValueShape>, column: usize, kind: &Kind) -> ColumnBuilder {
    let mut default = ColumnBuilder::new(kind, 1);
    let Some(value) = value else { return default };
    let field_index = value.for_upsert.iter().position(|&target| target == Some(column));
    let Some(Field { node, default: Some(json), .. }) = field_index.and_then(|at| value.row.fields().get(at)) else {
        return default;
    };
    let read = JsonInput::new(json.as_bytes())
        .and_then(|mut input| read_value(&mut input, node, &mut default).and(input.finish()));
    if read.is_err() {
        default.truncate(0);
    }
    default
}

/// Adds a field's column, and drops the field's logical type if the table stores it raw.
fn add_field(
    settings: &Settings,
    adopted: &AdoptedTypes,
    name: &str,
    node: &mut Node,
    columns: &mut Vec<Column>,
) -> Decoded<usize> {
    if settings.raw.iter().any(|raw| raw == name) {
        node.logical = Logical::Plain;
    }
    adopted.keep_type(settings, name, node);
    if settings.orders_by(name) && matches!(node.logical, Logical::VariableDecimal | Logical::WideDecimal { .. }) {
        return Err(DecodeError::new(format!(
            "`ordering_field` names `{name}`, a number that is stored as text, whose order is not the number's"
        )));
    }
    let kind = node.kind().map_err(|error| error.within(format!("column `{name}`")))?;
    add_column(columns, Column::new(name, kind))
}

impl ValueShape {
    fn new(
        settings: &Settings,
        adopted: &AdoptedTypes,
        kafka_key: Option<&Node>,
        value: &Node,
        key: &[String],
        columns: &mut Vec<Column>,
    ) -> Decoded<Self> {
        let looks_enveloped =
            image_of(value).is_some() || (settings.format.is_some() && is_envelope(|name| value.field(name).is_some()));
        let envelope = match (settings.format, looks_enveloped) {
            (Some(Format::Debezium), false) => {
                return Err(DecodeError::new("it is no Debezium envelope, though `format` says so"));
            }
            (Some(Format::Rows), _) | (_, false) => None,
            (_, true) => Some(Envelope::new(value)),
        };
        let image = envelope.as_ref().and(value.field("after").or(value.field("before")));
        let mut row = image.map_or(value, |field| &field.node).clone();
        let mut markers = Markers::default();
        let mut names = Vec::new();
        let mut for_upsert = Vec::new();
        let mut document_fields = None;
        let is_flattened_document = envelope.is_none() && mongodb::is_flattened_document(settings, kafka_key, value);
        match &mut row.wire {
            Wire::Struct(fields) => {
                for (at, field) in fields.iter_mut().enumerate() {
                    let is_own_id = is_flattened_document && field.name == ID_COLUMN;
                    let name = if is_own_id { mongodb::column_of_own_id(settings)? } else { stored_name(&field.name) };
                    let marks_deletes = envelope.is_none() && field.name == DELETED_FIELD;
                    let marks_op = envelope.is_none() && field.name == OP_FIELD;
                    if marks_deletes {
                        markers.deleted.get_or_insert(at);
                    }
                    if marks_op {
                        markers.op.get_or_insert(at);
                    }
                    // Without schemas, `__op` is read even if `columns` does not make a column of it.
                    let is_undeclared =
                        matches!((&field.node.wire, &field.node.logical), (Wire::Untyped, Logical::Plain));
                    let is_stored = !(marks_deletes || (marks_op && is_undeclared) || settings.withholds(&name, key));
                    let target = if is_stored {
                        Some(add_field(settings, adopted, &name, &mut field.node, columns)?)
                    } else {
                        None
                    };
                    for_upsert.push(target);
                    names.push(name);
                }
            }
            Wire::Text if envelope.is_some() => {
                mongodb::check_privacy(settings, key)?;
                document_fields = mongodb::declared_fields(settings)?;
                let mut document = Field::new(DOCUMENT_COLUMN, Node::plain(Wire::Text));
                let fields = document_fields.iter_mut().flat_map(Node::fields_mut);
                for field in std::iter::once(&mut document).chain(fields) {
                    let name = stored_name(&field.name);
                    let is_stored = !settings.withholds(&name, key);
                    let target = is_stored.then(|| add_field(settings, adopted, &name, &mut field.node, columns));
                    for_upsert.push(target.transpose()?);
                    names.push(name);
                }
            }
            _ => return Err(DecodeError::new("its value is no struct")),
        }
        let position_roles = if envelope.is_none() { position::flattened_roles(&row) } else { Vec::new() };
        let origin = match document_fields {
            Some(_) => ColumnOrigin::DeclaredFields,
            None if is_flattened_document => ColumnOrigin::OneDocument,
            None => ColumnOrigin::Table,
        };
        Ok(Self {
            envelope,
            row,
            document_fields,
            origin,
            names,
            for_upsert,
            for_delete: Vec::new(),
            for_deleted_row: Vec::new(),
            markers,
            position_roles,
        })
    }
}

impl Envelope {
    fn new(node: &Node) -> Self {
        let role = |field: &Field| match field.name.as_str() {
            "before" => Role::Before,
            "after" => Role::After,
            "source" if matches!(field.node.wire, Wire::Struct(_)) => Role::Source,
            "op" => Role::Op,
            _ => Role::Other,
        };
        let source_roles = node.field("source").map(|source| position::roles(&source.node)).unwrap_or_default();
        Self { node: node.clone(), roles: node.fields().iter().map(role).collect(), source_roles }
    }
}

impl KeyShape {
    fn new(
        settings: &Settings,
        adopted: &AdoptedTypes,
        key: &Node,
        names: &[String],
        columns: &mut Vec<Column>,
    ) -> Decoded<Self> {
        let mut node = key.clone();
        let parts: Vec<(String, &mut Node)> = match (&mut node, names) {
            (Node { wire: Wire::Struct(fields), .. }, _) => {
                fields.iter_mut().map(|field| (stored_name(&field.name), &mut field.node)).collect()
            }
            (plain, [only]) => vec![(only.clone(), plain)],
            (_, []) => return Err(DecodeError::new("its Kafka key names no columns; set `key`")),
            _ => Vec::new(),
        };
        let mut targets = Vec::new();
        for (name, part) in parts {
            let in_row = columns.iter().position(|column| column.name == name);
            let target = match in_row {
                _ if !names.contains(&name) => None,
                _ if settings.excludes(&name) => {
                    return Err(DecodeError::new(format!("`exclude` names the key column `{name}`; use `hash`")));
                }
                Some(_) => {
                    // The row has added the column, but the key's field needs the same checks and the same `raw`.
                    add_field(settings, adopted, &name, part, &mut Vec::new())?;
                    in_row
                }
                None => Some(add_field(settings, adopted, &name, part, columns)?),
            };
            targets.push(target);
        }
        let is_complete = !names.is_empty() && targets.iter().flatten().count() == names.len();
        Ok(Self { node, targets, is_complete })
    }
}

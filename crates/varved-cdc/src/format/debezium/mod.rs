//! Debezium's messages: envelopes, flattened rows and CloudEvents, in JSON, Avro or Protobuf.
//!
//! `chunk` takes each record through these steps:
//!
//! 1. `framing` finds the value's schema and body, and `key` finds the key's. `notice` spots records that hold no row.
//! 2. When a schema changes, `shape` works out which field goes to which column, with `logical` for the types,
//!    `defaults` for older rows, and `fitted` for the columns whose type follows their values.
//! 3. `envelope` walks the message by that shape, and `position` reads its `source` block, by its `source_layout`.
//! 4. `batch` checks the row and collects it, and `placeholder` spots the values that the database left out.
//!
//! `mongodb` knows a collection's columns, and `document` reads the fields of its documents. `declared` and `cloud_event`
//! serve messages that lack a schema or an envelope. `transactions` reads transaction metadata and
//! `side_topics` the connector's heartbeats and notifications, both with `walk`. `redact` keeps private
//! columns out of dead letters. `adopted` and `streamer` go on with the types and the columns that Hudi's writers gave a table.

mod adopted;
pub(super) mod batch;
mod chunk;
mod cloud_event;
pub(super) mod declared;
mod defaults;
mod document;
mod envelope;
mod fitted;
mod framing;
mod key;
pub(crate) mod logical;
mod mongodb;
mod notice;
mod placeholder;
mod position;
pub mod redact;
pub(super) mod shape;
mod side_topics;
mod source_layout;
mod streamer;
mod transactions;
mod walk;

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use aws_lc_rs::hmac;
use varved_core::changes::ChangeBatch;
use varved_core::config::{Format, RegistryKind, Secret, Settings};
use varved_core::env::SentChange;
use varved_core::env::lock;
use varved_core::schema::retype::Evaluate;
use varved_core::schema::{Kind, Schema, sql};
use varved_core::{DeadLetter, Result};

use super::{Boundary, MessageFormat, SnapshotReport, TransactionStamp};
use crate::encoding::Wire;
use crate::encoding::{Body, DecodeError, Decoded, Node, check_columns, connect, json_object};
use crate::records::{Record, Records, Side};
use crate::registry::{Registered, Registry, SchemaId};
use adopted::AdoptedTypes;
use declared::Declared;
use framing::{Framing, SchemaCache};
use notice::Notice;
use placeholder::Placeholder;
use shape::{KafkaKey, Shape};

/// Debezium's format for one table: the settings, and what is remembered from chunk to chunk.
pub(crate) struct Debezium {
    settings: Arc<Settings>,
    /// The types of messages without schemas, if the table has `columns`.
    declared: Option<Declared>,
    placeholder: Placeholder,
    hash_key: Option<hmac::Key>,
    registry: Option<Arc<Registry>>,
    connect_schemas: SchemaCache,
    cloud_event_schemas: SchemaCache,
    /// The schema of a recent value. A key without a schema takes its types from it, since a tombstone brings none.
    recent_value_schema: Mutex<Option<Arc<Node>>>,
    /// The table's columns that hold text, or lists of text.
    text_columns: HashSet<String>,
    adopted: AdoptedTypes,
    /// Set once a Kafka key that names no columns was seen to differ from its row's key.
    has_other_keys: AtomicBool,
    /// Set once the table or a record has shown a key. From then on, a record without one is a bad record.
    has_keys: AtomicBool,
    /// Whether records may lack a key even so, as in a table that is being reloaded.
    takes_any_key: bool,
    evaluate: Option<Evaluate>,
}

impl MessageFormat for Debezium {
    fn set_table_schema(&mut self, schema: &Schema) {
        // Only key columns of text or integers can type a key, since every converter spells those alike.
        let key_columns: Vec<sql::Declared> = schema
            .columns
            .iter()
            .filter(|column| schema.key.contains(&column.name))
            .filter(|column| matches!(column.kind, Kind::Int | Kind::Long | Kind::String))
            .map(|column| sql::Declared {
                name: column.name.clone(),
                of: sql::DeclaredType::Plain(column.kind.clone()),
            })
            .collect();
        let row = connect::declared_row(&key_columns, None);
        self.has_keys = AtomicBool::new(schema.is_defined() && !schema.is_keyless());
        self.recent_value_schema = Mutex::new(schema.is_defined().then(|| Arc::new(row)));

        let text_kinds = [Kind::String, Kind::List(Box::new(Kind::String))];
        let text_columns = schema.columns.iter().filter(|column| text_kinds.contains(&column.kind));
        self.text_columns = text_columns.map(|column| column.name.clone()).collect();
        self.adopted = AdoptedTypes::of(&self.settings, schema);
    }

    fn prepare_reload(&mut self, replaced: &Schema) {
        self.takes_any_key = true;
        self.adopted = AdoptedTypes::of(&self.settings, replaced);
    }

    fn set_evaluator(&mut self, evaluate: Evaluate) {
        self.evaluate = Some(evaluate);
    }

    fn decode(&self, records: &Records) -> Result<Vec<ChangeBatch>> {
        chunk::decode(self, records)
    }

    fn is_side_topic(&self, records: &Records) -> Option<bool> {
        let mut values = Framing::new(Side::Value);
        let mut is_side = None;
        for record in records.iter() {
            let value = match (values.open(self, &record), record.value) {
                (Ok(Some(body)), _) => body,
                // JSON with no schema and no `columns` still shows what it is.
                (Err(_), Some(bytes)) if json_object::members(bytes).is_ok() => Body::Json(bytes.into()),
                _ => continue,
            };
            if side_topics::is_signal_or_notification(&self.settings.topic, &value, values.node.as_deref()) {
                return Some(true);
            }
            match Notice::of(&value, values.node.as_deref(), record.key) {
                None => return Some(false),
                Some(notice) if notice.marks_side_topic(&self.settings.topic) => is_side = Some(true),
                Some(_) => {}
            }
        }
        is_side
    }

    fn stamps(&self, records: &Records, changes: &[ChangeBatch]) -> Vec<TransactionStamp> {
        transactions::stamps(self, records, changes)
    }

    fn boundaries(&self, records: &Records) -> Vec<Result<Boundary, String>> {
        transactions::boundaries(self, records)
    }

    fn last_change(&self, records: &Records) -> Option<SentChange> {
        transactions::last_change(self, records)
    }

    fn latest_heartbeat_ms(&self, records: &Records) -> Option<i64> {
        side_topics::latest_heartbeat_ms(self, records)
    }

    fn snapshot_reports(&self, records: &Records) -> Vec<SnapshotReport> {
        side_topics::snapshot_reports(self, records)
    }
}

impl Debezium {
    pub fn new(settings: Arc<Settings>, hash_key: Option<&Secret>, registry: Option<Arc<Registry>>) -> Result<Self> {
        let columns = settings.columns.as_deref().map(sql::parse_columns).transpose()?;
        Ok(Self {
            declared: columns.map(|columns| Declared::new(connect::declared_row(&columns, settings.decimals))),
            placeholder: Placeholder::new(settings.unavailable_value()?),
            hash_key: settings.hash_key(hash_key)?,
            registry,
            connect_schemas: SchemaCache::new(),
            cloud_event_schemas: SchemaCache::new(),
            recent_value_schema: Mutex::default(),
            text_columns: HashSet::new(),
            adopted: AdoptedTypes::default(),
            has_other_keys: AtomicBool::new(false),
            has_keys: AtomicBool::new(false),
            takes_any_key: false,
            evaluate: None,
            settings,
        })
    }

    /// The schema of the chunk's first value, or else that of an earlier chunk's.
    fn nearest_value_schema(&self, records: &Records) -> Option<Arc<Node>> {
        let mut framing = Framing::new(Side::Value);
        let first = records.iter().find(|record| record.value.is_some());
        let is_row = first.is_some_and(|first| {
            matches!(framing.open(self, &first), Ok(Some(body)) if !self.is_stray_notice(&first, &body, &framing))
        });
        let mut recent = lock(&self.recent_value_schema);
        if is_row && framing.node.is_some() {
            *recent = framing.node;
        }
        recent.clone()
    }

    pub(super) fn shape(&self, key: KafkaKey<'_>, value: Option<&Node>) -> Decoded<Shape> {
        let mut shape = Shape::new(&self.settings, &self.adopted, key, value)?;
        check_columns(&shape.columns)?;
        fitted::mark(&mut shape, &self.settings, &self.text_columns);
        Ok(shape)
    }

    /// The shape of an envelope with no columns, which is enough to read a truncate.
    pub(super) fn shape_of_truncates(&self) -> Decoded<Shape> {
        let settings = Settings { format: Some(Format::Debezium), ..Settings::default() };
        let envelope = declared::envelope_around(&Node::plain(Wire::Struct(Vec::new())));
        Shape::new(&settings, &self.adopted, KafkaKey::Typed(None), Some(&envelope))
    }

    /// Whether a record that has no Kafka key may be of a source table that has no key.
    fn takes_keyless_records(&self) -> bool {
        let needs_key = !self.settings.key.is_empty() || self.settings.reads_stored_rows();
        !needs_key && (self.takes_any_key || !self.has_keys.load(Ordering::Relaxed))
    }

    /// Whether a value is a notice among a table's rows, which is skipped.
    #[inline]
    fn is_stray_notice(&self, record: &Record<'_>, value: &Body<'_>, values: &Framing) -> bool {
        values.could_be_notice
            && self.settings.format != Some(Format::Rows)
            && Notice::of(value, values.node.as_deref(), record.key)
                .is_some_and(|notice| !notice.belongs_in(&self.settings.topic))
    }

    fn registry_kind(&self) -> RegistryKind {
        self.registry.as_ref().map(|registry| registry.kind()).unwrap_or_default()
    }

    fn registered_schema(&self, id: SchemaId, side: Side) -> Decoded<Registered> {
        let registry = self
            .registry
            .as_ref()
            .ok_or_else(|| DecodeError::new("it names a schema in a registry, but the config has no `[registry]`"))?;
        registry.schema(id, &self.settings.topic, side)
    }

    pub(super) fn dead_letter(&self, record: &Record<'_>, error: &DecodeError) -> DeadLetter {
        let letter = DeadLetter {
            topic: self.settings.topic.clone(),
            partition: record.partition,
            offset: record.offset,
            reason: error.to_string(),
            key: record.key.map(<[u8]>::to_vec),
            payload: record.value.map(<[u8]>::to_vec),
            headers: record.headers.to_vec(),
            is_incomplete: error.is_incomplete(),
            ..DeadLetter::default()
        };
        redact::redact(&self.settings, letter)
    }
}

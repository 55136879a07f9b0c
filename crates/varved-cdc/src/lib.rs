//! Decoding Debezium's messages, straight into Arrow.
//!
//! `framing` finds a message's schema and `key` its key's. `shape` works out once what those mean for the table,
//! `message` and `value` walk the message by them, and `run` collects the rows. A record that cannot be stored becomes a
//! dead letter in its place, and the records around it go on.

mod encoding;
mod format;
mod records;
mod registry;

use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use aws_lc_rs::hmac;
use lru::LruCache;
use varved_core::changes::{ChangeBatch, Op};
use varved_core::config::{Format, RegistryKind, Secret, Settings};
use varved_core::env::{Env, lock};
use varved_core::schema::{Column, Kind, Schema, sql};
use varved_core::{DeadLetter, Error, Result};

use crate::encoding::{DecodeError, Decoded, Node, connect};
use format::debezium::batch::Run;
pub use format::debezium::batch::{MAX_KEY_BYTES, keyed_hashes};
use format::debezium::framing::{Body, Declared, Framing, Side};
use format::debezium::key::Keys;
use format::debezium::notice::Notice;
use format::debezium::placeholder::Placeholder;
pub use format::debezium::redact;
use format::debezium::shape::Shape;
pub use format::debezium::transactions::{Boundary, Stamp};
use format::debezium::{fitted, framing, logical};
pub use records::{FULL_CHUNK_BYTES, Headers, Record, Records, is_wanted_header};
use registry::SchemaId;
pub use registry::{Registry, http_client};

/// The largest key and value, together, that are decoded.
pub const MAX_RECORD_BYTES: usize = 16 << 20;
const CACHED_SCHEMAS: NonZeroUsize = NonZeroUsize::new(8).unwrap();

/// Decodes one table's records. It serves many threads at once.
pub struct Decoder {
    settings: Arc<Settings>,
    declared: Option<Declared>,
    placeholder: Placeholder,
    hash_key: Option<hmac::Key>,
    registry: Option<Arc<Registry>>,
    connect_schemas: SchemaCache,
    cloud_event_schemas: SchemaCache,
    /// The schema of a recent value. A key that has no schema needs it, and a tombstone brings none.
    recent_value: Mutex<Option<Arc<Node>>>,
    /// The table's columns that hold text, or lists of it.
    text_columns: HashSet<String>,
    /// Set once a Kafka key that names no columns was seen to differ from its row's key.
    has_other_keys: AtomicBool,
}

/// The schemas of recent messages, by their text.
struct SchemaCache(Mutex<LruCache<String, Arc<Node>>>);

impl SchemaCache {
    fn new() -> Self {
        Self(Mutex::new(LruCache::new(CACHED_SCHEMAS)))
    }

    fn get(&self, text: &str, parse: fn(&str) -> Decoded<Node>) -> Decoded<Arc<Node>> {
        if let Some(node) = lock(&self.0).get(text) {
            return Ok(node.clone());
        }
        let node = Arc::new(parse(text)?);
        lock(&self.0).put(text.into(), node.clone());
        Ok(node)
    }
}

/// What a record turns out to be, once its schemas are found.
enum Opened<'a> {
    Change {
        key: Option<Body<'a>>,
        value: Option<Body<'a>>,
    },
    /// It tells of something other than a row.
    Notice,
    /// It does no harm if it only follows a delete.
    TombstoneWithoutKey(DecodeError),
}

impl Decoder {
    pub fn new(settings: Arc<Settings>, hash_key: Option<&Secret>, registry: Option<Arc<Registry>>) -> Result<Self> {
        let columns = settings.columns.as_deref().map(sql::parse_columns).transpose()?;
        Ok(Self {
            declared: columns.map(|columns| Declared::new(connect::declared_row(&columns, settings.decimals))),
            placeholder: Placeholder::new(settings.unavailable_value()?),
            hash_key: settings.hash_key(hash_key)?,
            registry,
            connect_schemas: SchemaCache::new(),
            cloud_event_schemas: SchemaCache::new(),
            recent_value: Mutex::default(),
            text_columns: HashSet::new(),
            has_other_keys: AtomicBool::new(false),
            settings,
        })
    }

    /// Tells it which of the table's columns are text, and the table's key, as far as that is text or integers, which
    /// every converter spells alike.
    pub fn knowing(self, schema: &Schema) -> Self {
        let key = schema.columns.iter().filter(|column| {
            schema.key.contains(&column.name) && matches!(column.kind, Kind::Int | Kind::Long | Kind::String)
        });
        let declare = |column: &Column| sql::Declared {
            name: column.name.clone(),
            of: sql::DeclaredType::Plain(column.kind.clone()),
        };
        let row = connect::declared_row(&key.map(declare).collect::<Vec<_>>(), None);
        let text_kinds = [Kind::String, Kind::List(Box::new(Kind::String))];
        let text_columns = schema.columns.iter().filter(|column| text_kinds.contains(&column.kind));
        Self {
            recent_value: Mutex::new(schema.is_defined().then(|| Arc::new(row))),
            text_columns: text_columns.map(|column| column.name.clone()).collect(),
            ..self
        }
    }

    /// The schema of the first of these values, or else of an earlier one.
    fn nearest_value(&self, records: &Records) -> Option<Arc<Node>> {
        let mut framing = Framing::new(Side::Value);
        let is_opened = records.iter().find(|record| record.value.is_some()).is_some_and(|first| {
            matches!(framing.open(self, &first), Ok(Some(body)) if !self.is_passed_over(&first, &body, &framing))
        });
        let mut recent = lock(&self.recent_value);
        *recent = framing.node.filter(|_| is_opened).or(recent.take());
        recent.clone()
    }

    /// Fetches the schemas that the records name, waiting out any outage, and then decodes them on a worker thread.
    pub async fn decode_on(self: Arc<Self>, env: Arc<Env>, records: Records) -> Result<Vec<ChangeBatch>> {
        self.fetch_schemas(&env, &records).await;
        env.cpu.run(move || self.decode(&records)).await
    }

    pub async fn fetch_schemas(&self, env: &Env, records: &Records) {
        if let Some(registry) = &self.registry {
            registry.fetch_for(env, &self.settings.topic, records).await;
        }
    }

    /// Gives one run of changes for each run of records with the same schemas.
    pub fn decode(&self, records: &Records) -> Result<Vec<ChangeBatch>> {
        let mut keys = Keys::new(self.nearest_value(records));
        let mut values = Framing::new(Side::Value);
        let no_shape = || Shape::new(&self.settings, None, None).map(Arc::new).map_err(Error::internal);
        let mut run = Run::new(self, no_shape()?, 0);
        let mut unusable_shape = None;
        let mut finished = Vec::new();
        for (number, record) in records.iter().enumerate() {
            if record.is_marker {
                run.skip(&record);
                continue;
            }
            let (key, value) = match self.open(&record, &mut keys, &mut values) {
                Ok(Opened::Change { key, value }) => (key, value),
                Ok(Opened::Notice) => {
                    run.skip(&record);
                    continue;
                }
                Ok(Opened::TombstoneWithoutKey(error)) => {
                    run.refuse(&record, &error, Op::Tombstone);
                    continue;
                }
                Err(error) => {
                    run.refuse(&record, &error, Op::Refused);
                    continue;
                }
            };
            if keys.has_changed || values.has_changed {
                keys.has_changed = false;
                values.has_changed = false;
                match self.shape(keys.node.as_deref(), values.node.as_deref()) {
                    Ok(shape) => {
                        // Only the first run can count on the rest of the records: shapes may alternate.
                        let rows = if finished.len() <= 1 { records.len() - number } else { 0 };
                        let ended = std::mem::replace(&mut run, Run::new(self, Arc::new(shape), rows));
                        finished.extend((!ended.is_empty()).then(|| ended.finish()).transpose()?);
                        unusable_shape = None;
                    }
                    Err(error) => {
                        // The next record may be a tombstone, which has no part in this value's schema.
                        values.forget();
                        unusable_shape = Some(error);
                    }
                }
            }
            match &unusable_shape {
                Some(error) => run.refuse(&record, error, Op::Refused),
                None => run.push(&record, key.as_ref(), value.as_ref()),
            }
        }
        finished.extend((!run.is_empty()).then(|| run.finish()).transpose()?);
        Ok(finished)
    }

    fn shape(&self, key: Option<&Node>, value: Option<&Node>) -> Decoded<Shape> {
        let mut shape = Shape::new(&self.settings, key, value)?;
        logical::check_columns(&shape.columns)?;
        fitted::mark(&mut shape, &self.settings, &self.text_columns);
        Ok(shape)
    }

    #[inline]
    fn open<'a>(&self, record: &Record<'a>, keys: &mut Keys, values: &mut Framing) -> Decoded<Opened<'a>> {
        if [record.key, record.value].into_iter().flatten().map(<[u8]>::len).sum::<usize>() > MAX_RECORD_BYTES {
            return Err(DecodeError::new(format!("it is larger than the limit of {} MiB", MAX_RECORD_BYTES >> 20)));
        }
        let value = values.open(self, record)?;
        if let Some(body) = &value {
            if self.is_passed_over(record, body, values) {
                // The next record may be a tombstone, which has no part in this value's schema.
                values.forget();
                return Ok(Opened::Notice);
            }
            if self.declared.is_some() && values.has_own_schema() {
                values.forget();
                return Err(DecodeError::stop(
                    "it has a schema, but `columns` is only for JSON without schemas; take `columns` out of the config",
                ));
            }
        }
        if let Some(node) = values.node.as_ref().filter(|_| values.has_changed) {
            keys.follow(node);
        }
        match keys.open(self, record, value.as_ref()) {
            Ok(key) => Ok(Opened::Change { key, value }),
            Err(error) if value.is_none() && !self.settings.key.is_empty() => Ok(Opened::TombstoneWithoutKey(error)),
            Err(error) => Err(error),
        }
    }

    /// Whether a value is a notice among a table's rows.
    #[inline]
    fn is_passed_over(&self, record: &Record<'_>, value: &Body<'_>, values: &Framing) -> bool {
        values.could_be_notice
            && self.settings.format != Some(Format::Rows)
            && Notice::of(value, values.node.as_deref(), record.key)
                .is_some_and(|notice| !notice.is_at_home_in(&self.settings.topic))
    }

    /// Whether these records are of one of Debezium's own topics: transactions, heartbeats, messages or schema changes.
    /// `None` if none of them says.
    pub fn is_side_topic(&self, records: &Records) -> Option<bool> {
        let mut values = Framing::new(Side::Value);
        let mut is_side = None;
        for record in records.iter() {
            let value = match (values.open(self, &record), record.value) {
                (Ok(Some(body)), _) => body,
                // JSON with no schema and no `columns` still shows what it is.
                (Err(_), Some(bytes)) if framing::members(bytes).is_ok() => Body::Json(bytes.into()),
                _ => continue,
            };
            match Notice::of(&value, values.node.as_deref(), record.key) {
                None => return Some(false),
                Some(notice) if notice.marks_side_topic(&self.settings.topic) => is_side = Some(true),
                Some(_) => {}
            }
        }
        is_side
    }

    pub fn has_registry(&self) -> bool {
        self.registry.is_some()
    }

    fn registry_kind(&self) -> RegistryKind {
        self.registry.as_ref().map(|registry| registry.kind()).unwrap_or_default()
    }

    fn registered(&self, id: SchemaId, side: Side) -> Decoded<Arc<Node>> {
        let registry = self
            .registry
            .as_ref()
            .ok_or_else(|| DecodeError::new("it looks like Avro, but the config has no `[registry] url`"))?;
        registry.schema(id, &self.settings.topic, side)
    }

    fn dead_letter(&self, record: &Record<'_>, error: &DecodeError) -> DeadLetter {
        let letter = DeadLetter {
            topic: self.settings.topic.clone(),
            partition: record.partition,
            offset: record.offset,
            reason: error.to_string(),
            key: record.key.map(<[u8]>::to_vec),
            payload: record.value.map(<[u8]>::to_vec),
            headers: record.headers.to_vec(),
            ..DeadLetter::default()
        };
        redact::redact(&self.settings, letter)
    }
}

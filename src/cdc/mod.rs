//! Decoding Debezium's messages, straight into Arrow.
//!
//! `framing` finds a message's schema, `shape` works out once what that schema means for the table, `message` and
//! `value` walk the message by it, and `run` collects the rows. A record that cannot be stored becomes a dead letter in
//! its place, and the records around it go on.

mod column;
mod framing;
mod logical;
mod message;
mod placeholder;
mod position;
mod records;
pub mod redact;
mod registry;
mod run;
mod shape;
mod transactions;
mod value;
mod wire;

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use aws_lc_rs::hmac;
use lru::LruCache;

pub use records::{Headers, Record, Records, is_wanted_header};
pub use registry::{Registry, http_client};

use crate::config::{RegistryKind, Secret, Settings};
use crate::env::{Env, lock};
use crate::error::{Error, Result};
use crate::schema::{Column, Kind, Schema, sql};
use crate::table::{Changes, DeadLetter, Op};
use framing::{Body, Declared, Framing, Side};
use placeholder::Placeholder;
use registry::SchemaId;
use run::Run;
pub use run::{MAX_KEY_BYTES, keyed_hashes};
use shape::Shape;
pub use transactions::{Boundary, Stamp};
use wire::{Decoded, Node, Refusal, connect};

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
    connect_schemas: Mutex<LruCache<String, Arc<Node>>>,
    /// The schema of a recent value. A key that has no schema needs it, and a tombstone brings none.
    recent_value: Mutex<Option<Arc<Node>>>,
}

impl Decoder {
    pub fn new(settings: Arc<Settings>, hash_key: Option<&Secret>, registry: Option<Arc<Registry>>) -> Result<Self> {
        let columns = settings.columns.as_deref().map(sql::parse_columns).transpose()?;
        Ok(Self {
            declared: columns.map(|columns| Declared::new(connect::declared_row(&columns, settings.decimals))),
            placeholder: Placeholder::new(settings.unavailable_value()?),
            hash_key: settings.hash_key(hash_key)?,
            registry,
            connect_schemas: Mutex::new(LruCache::new(CACHED_SCHEMAS)),
            recent_value: Mutex::default(),
            settings,
        })
    }

    /// Tells it the table's key, as far as that is text or integers, which every converter spells alike.
    pub fn knowing(self, schema: &Schema) -> Self {
        let key = schema.columns.iter().filter(|column| {
            schema.key.contains(&column.name) && matches!(column.kind, Kind::Int | Kind::Long | Kind::String)
        });
        let declare = |column: &Column| sql::Declared {
            name: column.name.clone(),
            of: sql::DeclaredType::Plain(column.kind.clone()),
        };
        let row = connect::declared_row(&key.map(declare).collect::<Vec<_>>(), None);
        Self { recent_value: Mutex::new(schema.is_defined().then(|| Arc::new(row))), ..self }
    }

    /// The schema of the first of these values, or else of an earlier one.
    fn nearest_value(&self, records: &Records) -> Option<Arc<Node>> {
        let mut framing = Framing::new(Side::Value);
        let is_opened = records
            .iter()
            .find(|record| record.value.is_some())
            .is_some_and(|first| framing.open(self, &first).is_ok());
        let mut recent = lock(&self.recent_value);
        *recent = framing.node.filter(|_| is_opened).or(recent.take());
        recent.clone()
    }

    /// Fetches the schemas that the records name, waiting out any outage, and then decodes them on a worker thread.
    pub async fn decode_on(self: Arc<Self>, env: Arc<Env>, records: Records) -> Result<Vec<Changes>> {
        self.fetch_schemas(&env, &records).await;
        env.cpu.run(move || self.decode(&records)).await
    }

    pub async fn fetch_schemas(&self, env: &Env, records: &Records) {
        if let Some(registry) = &self.registry {
            registry.fetch_for(env, records).await;
        }
    }

    /// Gives one run of changes for each run of records with the same schemas.
    pub fn decode(&self, records: &Records) -> Result<Vec<Changes>> {
        let (mut key_framing, mut value_framing) = (Framing::new(Side::Key), Framing::new(Side::Value));
        key_framing.value_schema = self.nearest_value(records);
        let no_shape = || Shape::new(&self.settings, None, None).map(Arc::new).map_err(Error::internal);
        let mut run = Run::new(self, no_shape()?, 0);
        let mut unusable_shape = None;
        let mut finished = Vec::new();
        for (number, record) in records.iter().enumerate() {
            if record.is_marker {
                run.skip(&record);
                continue;
            }
            let opened = self.open(&record, &mut key_framing, &mut value_framing);
            if opened.is_ok() && (key_framing.has_changed || value_framing.has_changed) {
                (key_framing.has_changed, value_framing.has_changed) = (false, false);
                match Shape::new(&self.settings, key_framing.node.as_deref(), value_framing.node.as_deref()) {
                    Ok(shape) => {
                        // Only the first run can count on the rest of the records: shapes may alternate.
                        let rows = if finished.len() <= 1 { records.len() - number } else { 0 };
                        let ended = std::mem::replace(&mut run, Run::new(self, Arc::new(shape), rows));
                        finished.extend((!ended.is_empty()).then(|| ended.finish()).transpose()?);
                        unusable_shape = None;
                    }
                    Err(refusal) => {
                        // The next record may be a tombstone, which has no part in this value's schema.
                        value_framing.forget();
                        unusable_shape = Some(refusal);
                    }
                }
            }
            match (&opened, &unusable_shape) {
                (Err(refusal), _) | (_, Some(refusal)) => run.refuse(&record, refusal, Op::Refused),
                (Ok((key, value)), None) => run.push(&record, key.as_ref(), value.as_ref()),
            }
        }
        finished.extend((!run.is_empty()).then(|| run.finish()).transpose()?);
        Ok(finished)
    }

    #[inline]
    fn open<'a>(
        &self,
        record: &Record<'a>,
        key: &mut Framing,
        value: &mut Framing,
    ) -> Decoded<(Option<Body<'a>>, Option<Body<'a>>)> {
        if [record.key, record.value].into_iter().flatten().map(<[u8]>::len).sum::<usize>() > MAX_RECORD_BYTES {
            return Err(Refusal::new(format!("it is larger than the limit of {} MiB", MAX_RECORD_BYTES >> 20)));
        }
        let (body, framing) = (value.open(self, record)?, value);
        if framing.has_changed && framing.node.is_some() {
            key.value_schema.clone_from(&framing.node);
        }
        match key.open(self, record) {
            Ok(key) => Ok((key, body)),
            // With `key` set, the row has the key.
            Err(_) if !self.settings.key.is_empty() => Ok((None, body)),
            Err(refusal) => Err(refusal.within("its key")),
        }
    }

    /// Whether these records are of one of Debezium's own topics: transactions, heartbeats, messages or schema changes.
    /// `None` if none of them says.
    pub fn is_side_topic(&self, records: &Records) -> Option<bool> {
        records.iter().find_map(|record| {
            let mut framing = Framing::new(Side::Value);
            let opened = framing.open(self, &record);
            let names: Vec<String> =
                match framing.node.filter(|_| self.declared.is_none() || matches!(opened, Ok(Some(Body::Avro(_))))) {
                    Some(node) => node.fields().iter().map(|field| field.name.clone()).collect(),
                    None => {
                        let outer = framing::members(record.value?).ok()?;
                        let inner = framing::unwrap(&outer)
                            .map(|(_, payload)| framing::members(payload.as_bytes()))
                            .transpose()
                            .ok()?;
                        inner.unwrap_or(outer).into_iter().map(|(name, _)| name).collect()
                    }
                };
            let has = |wanted: &[&str]| wanted.iter().all(|wanted| names.iter().any(|name| name == wanted));
            let marks: [&[&str]; 5] = [
                &["status", "id", "event_count", "data_collections"],
                &["op", "source", "message"],
                &["source", "ddl"],
                &["source", "tableChanges"],
                &["source", "position", "databaseName"],
            ];
            Some(names == ["ts_ms"] || marks.into_iter().any(has))
        })
    }

    pub fn has_registry(&self) -> bool {
        self.registry.is_some()
    }

    fn registry_kind(&self) -> RegistryKind {
        self.registry.as_ref().map(|registry| registry.kind()).unwrap_or_default()
    }

    fn registered(&self, id: &SchemaId) -> Decoded<Arc<Node>> {
        let registry = self
            .registry
            .as_ref()
            .ok_or_else(|| Refusal::new("it looks like Avro, but the config has no `[registry] url`"))?;
        registry.schema(id)
    }

    fn connect_schema(&self, text: &str) -> Decoded<Arc<Node>> {
        if let Some(node) = lock(&self.connect_schemas).get(text) {
            return Ok(node.clone());
        }
        let node = Arc::new(connect::parse(text)?);
        lock(&self.connect_schemas).put(text.into(), node.clone());
        Ok(node)
    }

    fn dead_letter(&self, record: &Record<'_>, refusal: &Refusal) -> DeadLetter {
        let letter = DeadLetter {
            topic: self.settings.topic.clone(),
            partition: record.partition,
            offset: record.offset,
            reason: refusal.to_string(),
            key: record.key.map(<[u8]>::to_vec),
            payload: record.value.map(<[u8]>::to_vec),
            headers: record.headers.to_vec(),
            ..DeadLetter::default()
        };
        redact::redact(&self.settings, letter)
    }
}

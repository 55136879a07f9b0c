//! Builds Debezium's messages, as its JSON converter writes them.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::{Value, json};

pub const PLACEHOLDER: &str = "__debezium_unavailable_value";

/// A field of a Connect schema. `of` is a plain type, `decimal(p,s)`, or a plain type and a logical one: `int32/time.Date`.
pub fn field(name: &str, of: &str) -> Value {
    if let Some((precision, scale)) =
        of.strip_prefix("decimal(").and_then(|rest| rest.trim_end_matches(')').split_once(','))
    {
        let parameters = json!({"scale": scale, "connect.decimal.precision": precision});
        return json!({"field": name, "type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": parameters});
    }
    match of.split_once('/') {
        Some((plain, logical)) => json!({"field": name, "type": plain, "name": format!("io.debezium.{logical}")}),
        None => json!({"field": name, "type": of}),
    }
}

/// The unscaled bytes of a decimal.
pub fn decimal(unscaled: i128) -> Value {
    BASE64.encode(unscaled.to_be_bytes()).into()
}

/// Records in the shape of `kcat -J`. The public fields say how the next one is made.
#[derive(Clone)]
pub struct Topic {
    pub name: String,
    pub records: Vec<Value>,
    pub columns: Vec<Value>,
    /// How many of the first columns make the key.
    pub key_columns: usize,
    pub partition: i32,
    pub offsets: BTreeMap<i32, i64>,
    pub lsn: i64,
    pub time_ms: i64,
    /// In place of PostgreSQL's.
    pub source: Option<Value>,
    /// More fields of the `source` block, such as `snapshot` or `table`.
    pub source_extras: Value,
    /// Whether records have no Kafka key, as those of a table with no primary key.
    pub is_keyless: bool,
}

impl Topic {
    /// `columns` is as in `"id:int64 name:string"`.
    pub fn new(columns: &str) -> Self {
        let (records, offsets) = Default::default();
        let mut topic = Self {
            name: "t".into(),
            records,
            columns: Vec::new(),
            key_columns: 1,
            partition: 0,
            offsets,
            lsn: 100,
            time_ms: 1_790_000_000_000,
            source: None,
            source_extras: json!({}),
            is_keyless: false,
        };
        topic.alter(columns);
        topic
    }

    pub fn alter(&mut self, columns: &str) -> &mut Self {
        self.columns = columns
            .split_whitespace()
            .map(|column| column.split_once(':').unwrap())
            .map(|(name, of)| field(name, of))
            .collect();
        self
    }

    pub fn named(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    pub fn on(&mut self, partition: i32) -> &mut Self {
        self.partition = partition;
        self
    }

    pub fn at(&mut self, lsn: i64) -> &mut Self {
        self.lsn = lsn;
        self
    }

    /// Leaves offsets unused, as a transaction's marker or log compaction does.
    pub fn skip(&mut self, offsets: i64) -> &mut Self {
        *self.offsets.entry(self.partition).or_default() += offsets;
        self
    }

    pub fn raw(&mut self, key: Option<&[u8]>, payload: Option<&[u8]>) -> &mut Self {
        let offset = self.offsets.get(&self.partition).copied().unwrap_or(0);
        let (key, payload) = (key.map(|key| BASE64.encode(key)), payload.map(|payload| BASE64.encode(payload)));
        self.records.push(json!({"topic": self.name, "partition": self.partition, "offset": offset, "key_base64": key, "payload_base64": payload}));
        self.skip(1)
    }

    /// A row is an array of values, in the order of the columns.
    fn object(&self, row: &Value, columns: usize) -> Value {
        let pairs = self.columns[..columns].iter().zip(row.as_array().unwrap());
        pairs.map(|(column, value)| (column["field"].as_str().unwrap().to_string(), value.clone())).collect()
    }

    pub fn key(&self, row: &Value) -> Vec<u8> {
        let schema = json!({"type": "struct", "fields": self.columns[..self.key_columns]});
        json!({"schema": schema, "payload": self.object(row, self.key_columns)}).to_string().into()
    }

    pub fn value(&mut self, op: &str, row: &Value) -> Vec<u8> {
        self.envelope(op, (op == "d").then_some(row), "cur".contains(op).then_some(row))
    }

    fn envelope(&mut self, op: &str, before: Option<&Value>, after: Option<&Value>) -> Vec<u8> {
        let mut source = self.source.clone().unwrap_or_else(|| json!({"ts_ms": self.time_ms, "lsn": self.lsn}));
        source.as_object_mut().unwrap().extend(self.source_extras.as_object().unwrap().clone());
        self.lsn += 1;
        let typed = |(name, value): (&String, &Value)| field(name, if value.is_string() { "string" } else { "int64" });
        let schema = json!({"type": "struct", "fields": [
            {"field": "before", "type": "struct", "fields": self.columns},
            {"field": "after", "type": "struct", "fields": self.columns},
            {"field": "source", "type": "struct", "fields": source.as_object().unwrap().iter().map(typed).collect::<Vec<_>>()},
            {"field": "op", "type": "string"},
        ]});
        let image = |row: Option<&Value>| row.map(|row| self.object(row, self.columns.len()));
        let payload = json!({"before": image(before), "after": image(after), "source": source, "op": op});
        json!({"schema": schema, "payload": payload}).to_string().into()
    }

    pub fn event(&mut self, op: &str, row: Value) -> &mut Self {
        let value = self.value(op, &row);
        self.keyed(&row, &value)
    }

    fn keyed(&mut self, row: &Value, value: &[u8]) -> &mut Self {
        let key = (!self.is_keyless).then(|| self.key(row));
        self.raw(key.as_deref(), Some(value))
    }

    /// An update with its `before`, as under REPLICA IDENTITY FULL.
    pub fn update(&mut self, before: Value, after: Value) -> &mut Self {
        let value = self.envelope("u", Some(&before), Some(&after));
        self.keyed(&after, &value)
    }

    /// A whole snapshot: each row with its partition. They share a position, and the first and the last are marked.
    pub fn snapshot(&mut self, rows: &[(i32, Value)]) -> &mut Self {
        let lsn = self.lsn;
        for (number, (partition, row)) in rows.iter().enumerate() {
            let is_last = number + 1 == rows.len();
            let mark = if is_last {
                "last"
            } else if number == 0 {
                "first"
            } else {
                "true"
            };
            self.source_extras["snapshot"] = mark.into();
            self.on(*partition).at(lsn).event("r", row.clone());
        }
        self.source_extras["snapshot"] = "false".into();
        self
    }

    pub fn upsert(&mut self, row: Value) -> &mut Self {
        self.event("u", row)
    }

    /// A delete and its tombstone.
    pub fn delete(&mut self, row: Value) -> &mut Self {
        self.event("d", row.clone()).tombstone(row)
    }

    pub fn tombstone(&mut self, row: Value) -> &mut Self {
        self.raw(Some(&self.key(&row)), None)
    }

    pub fn truncate(&mut self) -> &mut Self {
        let value = self.value("t", &json!([]));
        self.raw(None, Some(&value))
    }

    /// The first half of a key change.
    pub fn give_up_key(&mut self, old: Value, new: &Value) -> &mut Self {
        self.event("d", old.clone())
            .key_header("__debezium.newkey", new)
            .tombstone(old)
            .key_header("__debezium.newkey", new)
    }

    /// The second half. It must be given the first one's position.
    pub fn take_key(&mut self, old: &Value, new: Value) -> &mut Self {
        self.event("c", new).key_header("__debezium.oldkey", old)
    }

    fn key_header(&mut self, name: &str, row: &Value) -> &mut Self {
        let key = self.object(row, self.key_columns).to_string();
        self.header(name, &key)
    }

    pub fn header(&mut self, name: &str, value: &str) -> &mut Self {
        self.records.last_mut().unwrap()["headers"] = json!([name, value]);
        self
    }

    pub fn lines(&self) -> String {
        self.records.iter().map(|record| format!("{record}\n")).collect()
    }
}

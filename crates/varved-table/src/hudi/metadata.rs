//! The content of timeline files: commit metadata, compaction plans and cleans.
//!
//! Each is an Avro container of one record. Anyone may publish an instant, and all must write the same bytes, so the
//! records are encoded here in a fixed order, with a fixed sync marker. Fields that Hudi has defaults for are left out.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use varved_core::Instant;
use varved_core::varint::{write_bytes, write_long};

use super::paths::file_name;

const SYNC_MARKER: &[u8; 16] = b"varved-timeline-";
const OVERWRITE: &str = "INSERT_OVERWRITE_TABLE";

/// One file that a commit wrote.
pub struct WriteStat<'a> {
    pub file_id: &'a str,
    pub partition: &'a str,
    pub path: &'a str,
    pub rows: u64,
    pub inserts: u64,
    pub deletes: u64,
    pub size: u64,
    /// For a log: the instant and path of its slice's base file.
    pub base: Option<(Instant, &'a str)>,
}

pub enum Operation<'a> {
    Upsert,
    Compact,
    /// Replaces file groups. It holds the ids of the replaced ones, by partition.
    Replace(BTreeMap<&'a str, Vec<&'a str>>),
}

/// One file slice of a compaction plan.
pub struct PlannedSlice<'a> {
    pub file_id: &'a str,
    pub partition: &'a str,
    pub base_instant: Instant,
    /// The base file's path and size.
    pub base: (&'a str, u64),
    /// The path and size of each log.
    pub logs: Vec<(&'a str, u64)>,
}

/// The values that these records hold. In a record, each is the second branch of a union with null.
enum Datum {
    Null,
    Boolean(bool),
    Number(i64),
    Double(f64),
    Text(String),
    Array(Vec<Datum>),
    Map(Vec<(String, Datum)>),
    Record(Vec<Datum>),
    /// A field whose union has null second.
    Version(i64),
    /// A record whose fields are in no union.
    Bare(Vec<Datum>),
}

fn text(value: impl ToString) -> Datum {
    Datum::Text(value.to_string())
}

impl Datum {
    fn write(&self, out: &mut Vec<u8>) {
        match self {
            Self::Null => {}
            Self::Boolean(value) => out.push(u8::from(*value)),
            Self::Number(value) | Self::Version(value) => write_long(out, *value),
            Self::Double(value) => out.extend(value.to_le_bytes()),
            Self::Text(value) => write_bytes(out, value.as_bytes()),
            Self::Array(items) => write_block(out, items, |out, item| item.write(out)),
            Self::Map(entries) => write_block(out, entries, |out, (key, value)| {
                write_bytes(out, key.as_bytes());
                value.write(out);
            }),
            Self::Bare(fields) => fields.iter().for_each(|field| field.write(out)),
            Self::Record(fields) => {
                for field in fields {
                    write_long(out, i64::from(!matches!(field, Self::Null | Self::Version(_))));
                    field.write(out);
                }
            }
        }
    }
}

/// Writes the items of an Avro array or map: one block that holds them all, and then the empty block that ends it.
fn write_block<T>(out: &mut Vec<u8>, items: &[T], write: impl Fn(&mut Vec<u8>, &T)) {
    if !items.is_empty() {
        write_long(out, items.len() as i64);
        for item in items {
            write(out, item);
        }
    }
    write_long(out, 0);
}

/// An Avro container file that holds one record.
fn container(schema: &Value, record: &Datum) -> Vec<u8> {
    let mut out = b"Obj\x01".to_vec();
    Datum::Map(vec![("avro.schema".into(), text(schema)), ("avro.codec".into(), text("null"))]).write(&mut out);
    out.extend(SYNC_MARKER);
    let mut body = Vec::new();
    record.write(&mut body);
    write_long(&mut out, 1);
    write_bytes(&mut out, &body);
    out.extend(SYNC_MARKER);
    out
}

/// The schema of a [`Datum::Record`], whose every field is in a union with null.
fn record(name: &str, fields: &[(&str, Value)]) -> Value {
    let field = |(name, of): &(&str, Value)| match *name {
        "version" => json!({"name": name, "type": [of, "null"], "default": 1}),
        _ => json!({"name": name, "type": ["null", of], "default": null}),
    };
    let fields: Vec<Value> = fields.iter().map(field).collect();
    json!({"type": "record", "name": name, "namespace": "org.apache.hudi.avro.model", "fields": fields})
}

fn string() -> Value {
    json!({"type": "string", "avro.java.string": "String"})
}

fn array_of(items: Value) -> Value {
    json!({"type": "array", "items": items})
}

fn map_of(values: Value) -> Value {
    json!({"type": "map", "values": values, "avro.java.string": "String"})
}

fn write_stat_schema() -> Value {
    let texts = ["fileId", "path", "partitionPath", "prevCommit"].map(|name| (name, string()));
    let counts = ["numWrites", "numInserts", "numUpdateWrites", "numDeletes", "totalWriteBytes", "fileSizeInBytes"];
    let log_fields = [
        ("logVersion", json!("int")),
        ("logOffset", json!("long")),
        ("baseFile", string()),
        ("logFiles", array_of(string())),
    ];
    record("HoodieWriteStat", &[&texts[..], &counts.map(|name| (name, json!("long"))), &log_fields].concat())
}

impl WriteStat<'_> {
    fn datum(&self) -> Datum {
        let previous = self.base.map_or(text("null"), |(instant, _)| text(instant));
        let mut fields = vec![text(self.file_id), text(self.path), text(self.partition), previous];
        let counts = [self.rows, self.inserts, self.rows - self.inserts, self.deletes, self.size, self.size];
        fields.extend(counts.map(|count| Datum::Number(count as i64)));
        fields.extend(match self.base {
            Some((_, base)) => [
                Datum::Number(1),
                Datum::Number(0),
                text(file_name(base)),
                Datum::Array(vec![text(file_name(self.path))]),
            ],
            None => [Datum::Null, Datum::Null, Datum::Null, Datum::Null],
        });
        Datum::Record(fields)
    }
}

/// The file of a completed instant. Among `extra`, `schema` is the table's Avro schema without Hudi's meta columns.
pub fn completed(operation: &Operation<'_>, stats: &[WriteStat<'_>], extra: &[(&str, String)]) -> Vec<u8> {
    let mut partitions: BTreeMap<&str, Vec<Datum>> = BTreeMap::new();
    for stat in stats {
        partitions.entry(stat.partition).or_default().push(stat.datum());
    }
    let (name, operation_type) = match operation {
        Operation::Upsert => ("HoodieCommitMetadata", "UPSERT"),
        Operation::Compact => ("HoodieCommitMetadata", "COMPACT"),
        Operation::Replace(_) => ("HoodieReplaceCommitMetadata", OVERWRITE),
    };
    let mut fields = vec![
        ("partitionToWriteStats", map_of(array_of(write_stat_schema()))),
        ("compacted", json!("boolean")),
        ("extraMetadata", map_of(string())),
        ("version", json!("int")),
        ("operationType", string()),
    ];
    let mut values = vec![
        Datum::Map(partitions.into_iter().map(|(partition, stats)| (partition.into(), Datum::Array(stats))).collect()),
        Datum::Boolean(matches!(operation, Operation::Compact)),
        Datum::Map(extra.iter().map(|(name, value)| (name.to_string(), text(value))).collect()),
        Datum::Version(1),
        text(operation_type),
    ];
    if let Operation::Replace(replaced) = operation {
        fields.push(("partitionToReplaceFileIds", map_of(array_of(string()))));
        let ids = replaced
            .iter()
            .map(|(partition, ids)| (partition.to_string(), Datum::Array(ids.iter().map(text).collect())));
        values.push(Datum::Map(ids.collect()));
    }
    container(&record(name, &fields), &Datum::Record(values))
}

/// The file of a requested `replacecommit`.
pub(crate) fn requested_replace() -> Vec<u8> {
    let schema = record("HoodieRequestedReplaceMetadata", &[("operationType", string()), ("version", json!("int"))]);
    container(&schema, &Datum::Record(vec![text(OVERWRITE), Datum::Version(1)]))
}

/// The file of a completed clean. From it Spark knows to refuse time travel to before `earliest`.
pub fn clean(instant: Instant, earliest: Instant) -> Vec<u8> {
    let bare = |name: &str, fields: &[(&str, Value)]| {
        let fields: Vec<Value> = fields.iter().map(|(name, of)| json!({"name": name, "type": of})).collect();
        json!({"type": "record", "name": name, "namespace": "org.apache.hudi.avro.model", "fields": fields})
    };
    let lists =
        ["deletePathPatterns", "successDeleteFiles", "failedDeleteFiles"].map(|name| (name, array_of(string())));
    let partition = [&[("partitionPath", string()), ("policy", string())], &lists[..]].concat();
    let fields = [
        ("startCleanTime", string()),
        ("timeTakenInMillis", json!("long")),
        ("totalFilesDeleted", json!("int")),
        ("earliestCommitToRetain", string()),
        ("partitionMetadata", map_of(bare("HoodieCleanPartitionMetadata", &partition))),
        ("version", json!(["int", "null"])),
    ];
    let version = Datum::Record(vec![Datum::Version(2)]);
    let values =
        vec![text(instant), Datum::Number(0), Datum::Number(0), text(earliest), Datum::Map(Vec::new()), version];
    container(&bare("HoodieCleanMetadata", &fields), &Datum::Bare(values))
}

/// The file of a requested compaction.
pub(crate) fn compaction_plan(slices: &[PlannedSlice<'_>]) -> Vec<u8> {
    let operation = record(
        "HoodieCompactionOperation",
        &[
            ("baseInstantTime", string()),
            ("deltaFilePaths", array_of(string())),
            ("dataFilePath", string()),
            ("fileId", string()),
            ("partitionPath", string()),
            ("metrics", map_of(json!("double"))),
        ],
    );
    let schema = record("HoodieCompactionPlan", &[("operations", array_of(operation)), ("version", json!("int"))]);
    let operations = Datum::Array(slices.iter().map(PlannedSlice::datum).collect());
    container(&schema, &Datum::Record(vec![operations, Datum::Version(2)]))
}

impl PlannedSlice<'_> {
    fn datum(&self) -> Datum {
        let log_bytes: u64 = self.logs.iter().map(|(_, size)| size).sum();
        let (base_path, base_bytes) = self.base;
        let read_mb = (base_bytes + log_bytes) >> 20;
        let write_mb = base_bytes >> 20;
        let metrics = [
            ("TOTAL_LOG_FILES", self.logs.len() as u64),
            ("TOTAL_LOG_FILES_SIZE", log_bytes),
            ("TOTAL_IO_MB", read_mb + write_mb),
            ("TOTAL_IO_READ_MB", read_mb),
            ("TOTAL_IO_WRITE_MB", write_mb),
        ];
        Datum::Record(vec![
            text(self.base_instant),
            Datum::Array(self.logs.iter().map(|(path, _)| text(file_name(path))).collect()),
            text(file_name(base_path)),
            text(self.file_id),
            text(self.partition),
            Datum::Map(metrics.map(|(name, value)| (name.into(), Datum::Double(value as f64))).into()),
        ])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_back(bytes: &[u8]) -> Value {
        let mut records: Vec<_> = apache_avro::Reader::new(bytes).unwrap().map(Result::unwrap).collect();
        assert_eq!(records.len(), 1);
        records.remove(0).try_into().unwrap()
    }

    #[test]
    fn the_avro_library_reads_a_commit() {
        let base = Some((Instant::EARLIEST, "p=1/base"));
        let stat = WriteStat {
            file_id: "f",
            partition: "p=1",
            path: "p=1/.log",
            rows: 5,
            inserts: 2,
            deletes: 1,
            size: 99,
            base,
        };
        let replaced = Operation::Replace([("p=1", vec!["old"])].into());
        let commit = read_back(&completed(&replaced, &[stat], &[("schema", "{}".into())]));
        let stat = &commit["partitionToWriteStats"]["p=1"][0];
        assert_eq!(json!([stat["numUpdateWrites"], stat["baseFile"], stat["logFiles"]]), json!([3, "base", [".log"]]));
        assert_eq!(
            json!([commit["extraMetadata"], commit["partitionToReplaceFileIds"]]),
            json!([{"schema": "{}"}, {"p=1": ["old"]}])
        );
    }

    #[test]
    fn the_avro_library_reads_a_plan() {
        let slice = PlannedSlice {
            file_id: "f",
            partition: "",
            base_instant: Instant::EARLIEST,
            base: ("b", 7),
            logs: vec![("l", 9)],
        };
        let plan = read_back(&compaction_plan(&[slice]));
        assert_eq!(json!([plan["version"], plan["operations"][0]["metrics"]["TOTAL_LOG_FILES_SIZE"]]), json!([2, 9.0]));
        assert_eq!(read_back(&requested_replace())["operationType"], OVERWRITE);
    }
}

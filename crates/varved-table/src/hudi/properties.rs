//! `.hoodie/hoodie.properties`, which tells stock readers what the table is.

use std::collections::BTreeMap;
use std::fmt::Write;

use varved_core::config::Settings;

pub const PATH: &str = ".hoodie/hoodie.properties";
/// Once this folder exists, stock readers see only the files that it lists.
pub(crate) const METADATA_TABLE: &str = ".hoodie/metadata";
pub const MOVED: &str = "# varved has moved this table to";
const DATABASE: &str = "default";
pub(crate) const EVENT_TIME: [(&str, &str); 3] = [
    ("record.merge.mode", "EVENT_TIME_ORDERING"),
    ("record.merge.strategy.id", "eeb8d96f-b1e4-49fd-bbf8-28ac514178e5"),
    ("compaction.payload.class", "org.apache.hudi.common.model.DefaultHoodieRecordPayload"),
];
pub(crate) const COMMIT_TIME: [(&str, &str); 3] = [
    ("record.merge.mode", "COMMIT_TIME_ORDERING"),
    ("record.merge.strategy.id", "ce9acb64-bde0-424c-9b91-f6ebba25356d"),
    ("compaction.payload.class", "org.apache.hudi.common.model.OverwriteWithLatestAvroPayload"),
];
/// Spark's writers take these as defaults. Without them they add a metadata table and move to version 9.
const NO_UPGRADES: [(&str, &str); 3] =
    [("metadata.enable", "false"), ("write.auto.upgrade", "false"), ("write.table.version", "8")];

/// The content of the file. Methods take names without their leading `hoodie.`, and treat an empty value as missing.
#[derive(Debug, Clone, Default)]
pub struct Properties(pub BTreeMap<String, String>);

impl Properties {
    /// Parses as much of Java's syntax for properties as Java itself writes.
    pub fn parse(bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes);
        let pairs = text.lines().filter(|line| !line.starts_with(['#', '!'])).filter_map(|line| line.split_once('='));
        Self(pairs.map(|(name, value)| (name.trim().into(), unescape(value.trim_start()))).collect())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(&format!("hoodie.{name}")).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    pub fn flag(&self, name: &str) -> Option<bool> {
        self.get(name).map(|value| value.eq_ignore_ascii_case("true"))
    }

    pub fn list(&self, name: &str) -> Vec<String> {
        self.get(name).into_iter().flat_map(|names| names.split(',')).map(|name| name.trim().into()).collect()
    }

    pub(crate) fn set(&mut self, pairs: &[(&str, &str)]) {
        self.0.extend(pairs.iter().map(|(name, value)| (format!("hoodie.{name}"), value.to_string())));
    }

    /// Switches the metadata table off, as Hudi's own tools do before they delete it.
    pub(crate) fn without_metadata_table(mut self) -> Self {
        let names = ["table.metadata.partitions", "table.metadata.partitions.inflight", "table.index.defs.path"];
        self.set(&names.map(|name| (name, "")));
        self
    }

    pub fn encode(&self) -> String {
        let set = self.0.iter().filter(|(_, value)| !value.is_empty());
        set.map(|(name, value)| format!("{name}={}\n", escape(value))).collect()
    }

    /// The properties that do not depend on who writes the table: its name, its key and its folders.
    fn describing(settings: &Settings, key: &[String]) -> Self {
        let partition_by = settings.partition_folders();
        let mut properties = match &settings.adoption {
            Some(adoption) => Self(adoption.properties.clone()).without_metadata_table(),
            None => Self::of_new_table(settings, key),
        };
        let has_other_folders = properties.list("table.partition.fields") != partition_by
            || properties.has_timestamp_generator() != settings.time_folders.is_some();
        if settings.adoption.is_none() || has_other_folders {
            let generator = match (key.len(), partition_by.len()) {
                (1, 0) if !settings.labels_key() => "NON_PARTITION",
                (1, 1) if !settings.labels_key() => "SIMPLE",
                _ => "COMPLEX",
            };
            properties.set(&[
                ("table.partition.fields", &partition_by.join(",")),
                ("table.keygenerator.type", generator),
                ("table.keygenerator.class", ""),
            ]);
        }
        if settings.adoption.is_none() || !partition_by.is_empty() {
            properties.set(&[
                ("datasource.write.hive_style_partitioning", &(!settings.folders.is_bare).to_string()),
                ("datasource.write.partitionpath.urlencode", &(!settings.folders.is_unescaped).to_string()),
            ]);
        }
        properties.set(&[("table.timeline.timezone", "UTC")]);
        properties
    }

    fn of_new_table(settings: &Settings, key: &[String]) -> Self {
        let mut properties = Self::default();
        properties.set(&[
            ("table.name", &settings.name),
            ("database.name", DATABASE),
            ("table.checksum", &crc32fast::hash(format!("{DATABASE}.{}", settings.name).as_bytes()).to_string()),
            ("table.type", if settings.is_copy_on_write() { "COPY_ON_WRITE" } else { "MERGE_ON_READ" }),
            ("table.version", "8"),
            ("table.initial.version", "8"),
            ("timeline.layout.version", "2"),
            ("timeline.path", "timeline"),
            ("timeline.history.path", "history"),
            ("table.recordkey.fields", &key.join(",")),
            ("datasource.write.drop.partition.columns", "false"),
        ]);
        properties.set(&COMMIT_TIME);
        properties.set(&NO_UPGRADES);
        properties
    }

    /// The columns that the table declares for its order, by either name of the setting, whether or not it merges by them.
    pub(crate) fn declared_ordering(&self) -> Vec<String> {
        let older_name = "table.precombine.field";
        self.list(if self.get(older_name).is_some() { older_name } else { "table.ordering.fields" })
    }

    /// The columns whose greatest values win.
    pub fn ordering_fields(&self) -> Vec<String> {
        let by_payload = self.get("compaction.payload.class") == Some(COMMIT_TIME[2].1);
        let is_by_commit = self.get("record.merge.mode").map_or(by_payload, |mode| mode == COMMIT_TIME[0].1);
        if is_by_commit { Vec::new() } else { self.declared_ordering() }
    }

    pub(crate) fn has_timestamp_generator(&self) -> bool {
        self.get("table.keygenerator.type").is_some_and(|kind| kind.starts_with("TIMESTAMP"))
    }

    /// Spark's reader would otherwise look for a key only in the file group of its bucket.
    fn forget_bucket_index(&mut self) {
        self.0.retain(|name, value| {
            let is_index_type = name == "hoodie.index.type" && value.eq_ignore_ascii_case("BUCKET");
            !is_index_type && !name.starts_with("hoodie.bucket.index.") && !name.starts_with("hoodie.index.bucket.")
        });
    }

    /// The name of a property that is not as expected. Hudi's tools may add others, which change no row.
    pub(crate) fn first_difference(&self, expected: &Self) -> Option<String> {
        let names = expected.0.keys().filter_map(|name| name.strip_prefix("hoodie."));
        let mut names = names.filter(|name| expected.get(name).is_some()).chain(["table.partition.fields"]);
        if let Some(name) = names.find(|name| self.get(name) != expected.get(name)) {
            return Some(format!("hoodie.{name}"));
        }
        if self.ordering_fields() != expected.ordering_fields() {
            return Some("hoodie.table.precombine.field".into());
        }
        None
    }

    fn order_by(&mut self, fields: &[String]) {
        self.set(if fields.is_empty() { &COMMIT_TIME } else { &EVENT_TIME });
        self.set(&[("table.precombine.field", &fields.join(",")), ("table.ordering.fields", "")]);
    }
}

/// The file's content while varved writes the table.
pub fn encode(settings: &Settings, key: &[String]) -> String {
    let mut properties = Properties::describing(settings, key);
    properties.order_by(&[]);
    properties.forget_bucket_index();
    properties.set(&NO_UPGRADES);
    properties.encode()
}

/// The file's content once the table is handed back. Spark's writer must then merge as varved did, and spell keys as
/// the stored ones are spelled.
pub fn handed_back(settings: &Settings, key: &[String]) -> String {
    let mut properties = Properties::describing(settings, key);
    // A table that Streamer ordered by the source's log goes back to that, since varved has kept those columns filled.
    let original = properties.ordering_fields();
    let is_by_log = !settings.has_ordering() && original.iter().all(|name| settings.envelope_columns().contains(name));
    if !is_by_log && original != settings.ordering_fields {
        properties.order_by(&settings.ordering_fields);
    }
    if settings.bucket_index().is_none_or(|index| index.buckets.is_none()) {
        properties.forget_bucket_index();
    }
    if key.len() == 1 && properties.get("table.keygenerator.type").is_some_and(|kind| kind.starts_with("COMPLEX")) {
        properties.set(&[
            ("write.complex.keygen.new.encoding", &(!settings.labels_key()).to_string()),
            ("write.complex.keygen.validation.enable", "false"),
        ]);
    }
    properties.encode()
}

/// The file's content in a folder that the table has left. Unless it stays readable, it gets an unknown version, which
/// every client refuses. Otherwise it names a lock provider that does not exist, which stops only writers, since they
/// take the table's properties as their defaults.
pub fn moved(settings: &Settings, key: &[String], to: &str, stays_readable: bool) -> String {
    let text = format!("{MOVED} {to}\n{}", encode(settings, key));
    let lock = "hoodie.write.concurrency.mode=OPTIMISTIC_CONCURRENCY_CONTROL\nhoodie.write.lock.provider=varved.ThisTableHasMoved\n";
    if stays_readable { text + lock } else { text.replace("hoodie.table.version=8", "hoodie.table.version=9999") }
}

fn unescape(text: &str) -> String {
    let mut units = Vec::new();
    let mut letters = text.chars();
    while let Some(letter) = letters.next() {
        let escaped = if letter == '\\' { letters.next() } else { None };
        let letter = match escaped {
            Some('u') => {
                units.extend(u16::from_str_radix(&letters.by_ref().take(4).collect::<String>(), 16));
                continue;
            }
            Some('n') => '\n',
            Some('r') => '\r',
            Some('t') => '\t',
            _ => escaped.unwrap_or(letter),
        };
        units.extend_from_slice(letter.encode_utf16(&mut [0; 2]));
    }
    String::from_utf16_lossy(&units)
}

fn escape(value: &str) -> String {
    let mut text = String::new();
    for unit in value.encode_utf16() {
        let _ = match u8::try_from(unit) {
            Ok(byte @ (b'\\' | b':' | b'=')) => write!(text, "\\{}", char::from(byte)),
            Ok(byte @ b' '..=b'~') => write!(text, "{}", char::from(byte)),
            _ => write!(text, "\\u{unit:04X}"),
        };
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_come_back_as_java_wrote_them() {
        let read =
            Properties::parse(b"#date=now\r\nhoodie.a = {\"x\"\\:\"\\u00E9\\\\\\uD83D\\uDE00\"}\\n1\r\nhoodie.b=\n");
        assert_eq!((read.get("a"), read.get("b")), (Some("{\"x\":\"é\\😀\"}\n1"), None));
        assert_eq!(Properties::parse(read.encode().as_bytes()).get("a"), read.get("a"));
    }
}

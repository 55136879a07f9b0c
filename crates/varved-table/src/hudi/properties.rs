//! `.hoodie/hoodie.properties`, which tells stock readers what the table is.

use std::collections::BTreeMap;
use std::fmt::Write;

use varved_core::config::Settings;

pub const PATH: &str = ".hoodie/hoodie.properties";
/// Once this folder exists, stock readers see only the files that it lists.
pub const METADATA_TABLE: &str = ".hoodie/metadata";
pub const MOVED: &str = "# varved has moved this table to";
const DATABASE: &str = "default";
const EVENT_TIME: [(&str, &str); 3] = [
    ("record.merge.mode", "EVENT_TIME_ORDERING"),
    ("record.merge.strategy.id", "eeb8d96f-b1e4-49fd-bbf8-28ac514178e5"),
    ("compaction.payload.class", "org.apache.hudi.common.model.DefaultHoodieRecordPayload"),
];
const COMMIT_TIME: [(&str, &str); 3] = [
    ("record.merge.mode", "COMMIT_TIME_ORDERING"),
    ("record.merge.strategy.id", "ce9acb64-bde0-424c-9b91-f6ebba25356d"),
    ("compaction.payload.class", "org.apache.hudi.common.model.OverwriteWithLatestAvroPayload"),
];
/// Spark's writers take these as defaults. Without them they add a metadata table and move to version 9.
const STAY_AS_IT_IS: [(&str, &str); 3] =
    [("metadata.enable", "false"), ("write.auto.upgrade", "false"), ("write.table.version", "8")];

/// Names are given without their leading `hoodie.`. An empty value is none.
#[derive(Debug, Clone, Default)]
pub struct Properties(pub BTreeMap<String, String>);

impl Properties {
    /// Java's syntax, as far as Java writes it.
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

    fn set(&mut self, pairs: &[(&str, &str)]) {
        self.0.extend(pairs.iter().map(|(name, value)| (format!("hoodie.{name}"), value.to_string())));
    }

    /// How Hudi's own tools switch a metadata table off, before they delete it.
    pub fn without_metadata_table(mut self) -> Self {
        let names = ["table.metadata.partitions", "table.metadata.partitions.inflight", "table.index.defs.path"];
        self.set(&names.map(|name| (name, "")));
        self
    }

    pub fn encode(&self) -> String {
        let set = self.0.iter().filter(|(_, value)| !value.is_empty());
        set.map(|(name, value)| format!("{name}={}\n", escape(value))).collect()
    }

    /// What holds whoever writes: the table's name, its key and its folders.
    fn describing(settings: &Settings, key: &[String]) -> Self {
        let partition_by = settings.partition_folders();
        let mut all = match &settings.adoption {
            Some(adoption) => Self(adoption.properties.clone()).without_metadata_table(),
            None => Self::of_new_table(settings, key),
        };
        if settings.adoption.is_none() || all.list("table.partition.fields") != partition_by {
            let generator = match (key.len(), partition_by.len()) {
                (1, 0) if !settings.labels_key() => "NON_PARTITION",
                (1, 1) if !settings.labels_key() => "SIMPLE",
                _ => "COMPLEX",
            };
            all.set(&[
                ("table.partition.fields", &partition_by.join(",")),
                ("table.keygenerator.type", generator),
                ("table.keygenerator.class", ""),
            ]);
        }
        if settings.adoption.is_none() || !partition_by.is_empty() {
            all.set(&[
                ("datasource.write.hive_style_partitioning", &(!settings.folders.is_bare).to_string()),
                ("datasource.write.partitionpath.urlencode", &(!settings.folders.is_unescaped).to_string()),
            ]);
        }
        all.set(&[("table.timeline.timezone", "UTC")]);
        all
    }

    fn of_new_table(settings: &Settings, key: &[String]) -> Self {
        let mut all = Self::default();
        all.set(&[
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
        all.set(&COMMIT_TIME);
        all.set(&STAY_AS_IT_IS);
        all
    }

    /// The column whose greatest value wins, by either of its names.
    pub fn ordering_field(&self) -> Option<&str> {
        let by_payload = self.get("compaction.payload.class") == Some(COMMIT_TIME[2].1);
        let is_by_commit = self.get("record.merge.mode").map_or(by_payload, |mode| mode == COMMIT_TIME[0].1);
        self.get("table.precombine.field").or(self.get("table.ordering.fields")).filter(|_| !is_by_commit)
    }

    /// The name of a property that is not as expected. Hudi's tools may add others, which change no row.
    pub fn first_difference(&self, expected: &Self) -> Option<String> {
        let names = expected.0.keys().filter_map(|name| name.strip_prefix("hoodie."));
        let mut names = names.filter(|name| expected.get(name).is_some()).chain(["table.partition.fields"]);
        let name = names.find(|name| self.get(name) != expected.get(name));
        let ordering = (self.ordering_field() != expected.ordering_field()).then_some("table.precombine.field");
        name.or(ordering).map(|name| format!("hoodie.{name}"))
    }

    fn order_by(&mut self, field: Option<&str>) {
        self.set(if field.is_some() { &EVENT_TIME } else { &COMMIT_TIME });
        self.set(&[("table.precombine.field", field.unwrap_or_default()), ("table.ordering.fields", "")]);
    }
}

/// While varved writes the table.
pub fn encode(settings: &Settings, key: &[String]) -> String {
    let mut all = Properties::describing(settings, key);
    all.order_by(None);
    all.set(&STAY_AS_IT_IS);
    all.encode()
}

/// For Spark's writer, which must now merge as varved did, and spell keys as they are spelled.
pub fn handed_back(settings: &Settings, key: &[String]) -> String {
    let mut all = Properties::describing(settings, key);
    if all.ordering_field() != settings.ordering_field.as_deref() {
        all.order_by(settings.ordering_field.as_deref());
    }
    if key.len() == 1 && all.get("table.keygenerator.type").is_some_and(|kind| kind.starts_with("COMPLEX")) {
        all.set(&[
            ("write.complex.keygen.new.encoding", &(!settings.labels_key()).to_string()),
            ("write.complex.keygen.validation.enable", "false"),
        ]);
    }
    all.encode()
}

/// Those of a folder that the table has left. Every client refuses a version that it does not know. A writer takes the
/// table's properties as its defaults, and so fails on a lock provider that does not exist.
pub fn moved(settings: &Settings, key: &[String], to: &str, stays_readable: bool) -> String {
    let text = format!("{MOVED} {to}\n{}", encode(settings, key));
    let lock = "hoodie.write.concurrency.mode=OPTIMISTIC_CONCURRENCY_CONTROL\nhoodie.write.lock.provider=varved.ThisTableHasMoved\n";
    if stays_readable { text + lock } else { text.replace("hoodie.table.version=8", "hoodie.table.version=9999") }
}

fn unescape(text: &str) -> String {
    let (mut units, mut letters) = (Vec::new(), text.chars());
    while let Some(letter) = letters.next() {
        let letter = match (letter == '\\').then(|| letters.next()).flatten() {
            Some('u') => {
                units.extend(u16::from_str_radix(&letters.by_ref().take(4).collect::<String>(), 16));
                continue;
            }
            Some('n') => '\n',
            Some('r') => '\r',
            Some('t') => '\t',
            escaped => escaped.unwrap_or(letter),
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

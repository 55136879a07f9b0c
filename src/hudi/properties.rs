//! `.hoodie/hoodie.properties`, which tells stock readers what the table is.

use crate::config::Settings;

pub const PATH: &str = ".hoodie/hoodie.properties";
/// Once this folder exists, stock readers see only the files that it lists.
pub const METADATA_TABLE: &str = ".hoodie/metadata";
pub const MOVED: &str = "# varved has moved this table to";
const DATABASE: &str = "default";

/// Names hold only ASCII letters, digits, `_` and `-`, so nothing needs escaping.
pub fn encode(settings: &Settings, key: &[String]) -> String {
    let (name, partition_by) = (settings.name.as_str(), settings.partition_folders());
    let checksum = crc32fast::hash(format!("{DATABASE}.{name}").as_bytes()).to_string();
    let (key_fields, partition_fields) = (key.join(","), partition_by.join(","));
    let generator = match (key.len(), partition_by.len()) {
        (1, 0) => "NON_PARTITION",
        (1, 1) => "SIMPLE",
        _ => "COMPLEX",
    };
    let properties = [
        ("table.name", name),
        ("database.name", DATABASE),
        ("table.checksum", &checksum),
        ("table.type", if settings.is_copy_on_write() { "COPY_ON_WRITE" } else { "MERGE_ON_READ" }),
        ("table.version", "8"),
        ("table.initial.version", "8"),
        ("table.timeline.timezone", "UTC"),
        ("timeline.layout.version", "2"),
        ("timeline.path", "timeline"),
        ("timeline.history.path", "history"),
        ("table.recordkey.fields", &key_fields),
        ("table.partition.fields", &partition_fields),
        ("table.keygenerator.type", generator),
        ("datasource.write.hive_style_partitioning", "true"),
        ("datasource.write.partitionpath.urlencode", "true"),
        ("datasource.write.drop.partition.columns", "false"),
        ("record.merge.mode", "COMMIT_TIME_ORDERING"),
        ("record.merge.strategy.id", "ce9acb64-bde0-424c-9b91-f6ebba25356d"),
        ("compaction.payload.class", "org.apache.hudi.common.model.OverwriteWithLatestAvroPayload"),
        // Spark's writers take these as defaults. Without them they add a metadata table and move to version 9.
        ("metadata.enable", "false"),
        ("write.auto.upgrade", "false"),
        ("write.table.version", "8"),
    ];
    let set = properties.iter().filter(|(_, value)| !value.is_empty());
    set.map(|(name, value)| format!("hoodie.{name}={value}\n")).collect()
}

/// Those of a folder that the table has left. Every client refuses a version that it does not know. A writer takes the
/// table's properties as its defaults, and so fails on a lock provider that does not exist.
pub fn moved(settings: &Settings, key: &[String], to: &str, stays_readable: bool) -> String {
    let text = format!("{MOVED} {to}\n{}", encode(settings, key));
    let lock = "hoodie.write.concurrency.mode=OPTIMISTIC_CONCURRENCY_CONTROL\nhoodie.write.lock.provider=varved.ThisTableHasMoved\n";
    if stays_readable { text + lock } else { text.replace("hoodie.table.version=8", "hoodie.table.version=9999") }
}

/// Whether the properties still describe a table of the version that varved writes.
pub fn is_version_8(properties: &[u8]) -> bool {
    String::from_utf8_lossy(properties).lines().any(|line| line.trim() == "hoodie.table.version=8")
}

pub fn partition_fields(properties: &[u8]) -> Option<String> {
    String::from_utf8_lossy(properties)
        .lines()
        .find_map(|line| Some(line.strip_prefix("hoodie.table.partition.fields=")?.into()))
}

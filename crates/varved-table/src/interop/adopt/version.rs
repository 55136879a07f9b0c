//! The table versions that can be adopted, and their properties in the terms of version 8, which varved writes.

use super::payload::Payload;
use crate::hudi::properties::{COMMIT_TIME, EVENT_TIME, Properties};

/// The merge strategy of a table whose payload class merges its rows.
pub const BY_PAYLOAD: &str = "00000000-0000-0000-0000-000000000000";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TableVersion {
    /// Hudi 0.14 and 0.15.
    Six,
    /// Hudi 1.0.
    Eight,
    /// Hudi 1.1 and later.
    Nine,
}

impl TableVersion {
    pub fn of(properties: &Properties) -> Option<Self> {
        match properties.get("table.version")? {
            "6" => Some(Self::Six),
            "8" => Some(Self::Eight),
            "9" => Some(Self::Nine),
            _ => None,
        }
    }

    /// What the change to version 8 means for the table's readers.
    pub fn consequence(self) -> Option<&'static str> {
        match self {
            Self::Six => Some(
                "change the table version from 6 to 8, which shuts out every reader of Hudi 0.x: Spark, Flink and Hive with \
                 a 0.x bundle, as older EMR and Glue have, and the Hudi connectors built on one, such as Athena's, Redshift \
                 Spectrum's and those of older Trino and Presto. Move them to Hudi 1.0 or later first, or to `[iceberg]`",
            ),
            Self::Eight => None,
            Self::Nine => {
                Some("change the table from version 9 to 8, which shuts out no reader: all that read 9 read 8")
            }
        }
    }

    /// The properties that Hudi's own upgrade or downgrade would leave.
    pub fn as_version_8(self, found: &Properties, payload: Payload) -> Properties {
        let mut properties = found.clone();
        if found.get("table.keygenerator.type").is_none() {
            let kind = found.get("table.keygenerator.class").and_then(generator_type);
            properties.set(&[("table.keygenerator.type", kind.unwrap_or_default())]);
        }
        if self == Self::Eight {
            return properties;
        }
        properties.0.retain(|name, _| !name.starts_with("hoodie.record.merge.property."));
        let is_by_commit = found.ordering_fields().is_empty();
        properties.set(if is_by_commit { &COMMIT_TIME } else { &EVENT_TIME });
        properties.set(&[
            ("table.version", "8"),
            ("table.initial.version", if self == Self::Six { "6" } else { "8" }),
            ("timeline.layout.version", "2"),
            ("timeline.path", "timeline"),
            ("timeline.history.path", "history"),
            ("table.precombine.field", &found.declared_ordering().join(",")),
            ("table.ordering.fields", ""),
            ("table.legacy.payload.class", ""),
            ("table.partial.update.mode", ""),
            ("compaction.record.merger.strategy", ""),
        ]);
        if let Some((class, ordering_field)) = payload.class_and_ordering_field() {
            properties.set(&[
                ("record.merge.mode", "CUSTOM"),
                ("record.merge.strategy.id", BY_PAYLOAD),
                ("compaction.payload.class", class),
                ("table.precombine.field", ordering_field),
            ]);
        }
        properties
    }
}

/// Version 8's word for a key generator's class, if varved knows that generator.
fn generator_type(class: &str) -> Option<&'static str> {
    match class.strip_prefix("org.apache.hudi.keygen.")?.replace("Avro", "").as_str() {
        "SimpleKeyGenerator" => Some("SIMPLE"),
        "ComplexKeyGenerator" => Some("COMPLEX"),
        "NonpartitionedKeyGenerator" => Some("NON_PARTITION"),
        "TimestampBasedKeyGenerator" => Some("TIMESTAMP"),
        _ => None,
    }
}

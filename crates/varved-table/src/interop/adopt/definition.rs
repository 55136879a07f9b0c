//! From Hudi's properties and Avro schema to a table's settings and columns.

use arrow::datatypes::{DataType, TimeUnit};
use varved_core::Result;
use varved_core::config::{Adoption, Folders, Settings, TableType};
use varved_core::schema::{Column, META_COLUMNS, Schema, foreign, stored_name};

use super::refusal::Refuser;
use crate::hudi::foreign::columns_of;
use crate::hudi::properties::Properties;
use crate::write::check_settings;

/// A row in which this is true is a delete.
pub const DELETED_COLUMN: &str = "_hoodie_is_deleted";
/// The payload classes that keep one whole row, chosen by commit time or by a column.
const PLAIN_PAYLOADS: [&str; 3] =
    ["OverwriteWithLatestAvroPayload", "DefaultHoodieRecordPayload", "EventTimeAvroPayload"];
/// The key generators whose keys and folders varved can spell.
const PLAIN_GENERATORS: [&str; 3] = ["simple", "complex", "nonpartition"];

/// A Hudi table's settings and columns, in varved's terms.
#[derive(Clone)]
pub struct Definition {
    pub settings: Settings,
    pub schema: Schema,
    /// The columns whose type changes for stock readers.
    pub retyped: Vec<String>,
    /// What a delete's ordering value is multiplied by, since times become microseconds.
    pub ordering_factor: i64,
}

/// Refuses what the properties alone rule out.
pub fn check(properties: &Properties, refuse: &Refuser) -> Result<()> {
    let get = |name| properties.get(name);
    if get("table.version") != Some("8") {
        return Err(refuse.version(get("table.version").unwrap_or("0")));
    }
    let is_plain = |class: &&str| {
        class.strip_prefix("org.apache.hudi.common.model.").is_some_and(|name| PLAIN_PAYLOADS.contains(&name))
    };
    let generator = get("table.keygenerator.type").or(get("table.keygenerator.class")).unwrap_or("SIMPLE");
    let word = generator.trim_start_matches("org.apache.hudi.keygen.").replace('_', "").to_ascii_lowercase();
    let differs = |name, usual: &str| get(name).filter(|value| !value.eq_ignore_ascii_case(usual));
    let unusual = [
        ("record.merge.mode", get("record.merge.mode").filter(|mode| !mode.ends_with("_TIME_ORDERING"))),
        ("table.base.file.format", differs("table.base.file.format", "PARQUET")),
        ("populate.meta.fields", differs("populate.meta.fields", "true")),
        ("datasource.write.drop.partition.columns", differs("datasource.write.drop.partition.columns", "false")),
        (
            "datasource.write.slash.separated.date.partitioning",
            differs("datasource.write.slash.separated.date.partitioning", "false"),
        ),
        ("table.cdc.enabled", differs("table.cdc.enabled", "false")),
        ("bootstrap.base.path", get("bootstrap.base.path")),
        ("timeline.path", differs("timeline.path", "timeline")),
        ("timeline.history.path", differs("timeline.history.path", "history")),
    ];
    let cause = if let Some(class) = get("compaction.payload.class").filter(|class| !is_plain(class)) {
        format!("it merges rows with the custom payload class {class}")
    } else if let Some((name, Some(value))) = unusual.into_iter().find(|(_, value)| value.is_some()) {
        format!("it has hoodie.{name}={value}")
    } else if !PLAIN_GENERATORS.iter().any(|plain| word.starts_with(plain)) {
        format!("its keys and folders come from the key generator {generator}")
    } else if get("table.recordkey.fields").is_none() {
        "it has no key".into()
    } else {
        return Ok(());
    };
    Err(refuse.needs_copy(cause))
}

impl Definition {
    pub fn of(properties: &Properties, avro_schema: &str, refuse: &Refuser) -> Result<Self> {
        let stored = columns_of(avro_schema).map_err(|error| refuse.needs_copy(format!("its schema has {error}")))?;
        let mut columns = Vec::new();
        let mut retyped = Vec::new();
        for field in stored.fields().iter().filter(|field| !META_COLUMNS.contains(&field.name().as_str())) {
            let name = field.name();
            let held = field.data_type();
            if stored_name(name) != *name && name != DELETED_COLUMN {
                return Err(refuse.needs_copy(format!("it has a column `{name}`, a name that varved keeps for itself")));
            }
            if let Some(inner) = misnamed_field(held) {
                return Err(
                    refuse.needs_copy(format!("`{name}` has a field `{inner}`, a name that varved cannot keep"))
                );
            }
            let kind = foreign::kind_of(held).map_err(|error| refuse.needs_copy(error.within(format!("`{name}`"))))?;
            retyped.extend(changed_types(name, held, &kind.arrow()));
            columns.push(Column::new(name, kind));
        }
        let schema = Schema::new(columns, properties.list("table.recordkey.fields"));

        // Hudi names a column `ts` by default, whether or not there is one.
        let ordering_field =
            properties.ordering_field().filter(|name| *name != "ts" || schema.index_of(name).is_some());
        let ordering_type =
            ordering_field.and_then(|name| stored.field_with_name(name).ok()).map(|field| field.data_type());
        let partition_by = properties.list("table.partition.fields");
        let is_on = |name| partition_by.is_empty() || properties.flag(name) == Some(true);
        let settings = Settings {
            name: properties.get("table.name").unwrap_or(&refuse.name).into(),
            table_type: match properties.get("table.type") {
                Some("MERGE_ON_READ") => TableType::MergeOnRead,
                _ => TableType::CopyOnWrite,
            },
            key: schema.key.clone(),
            ordering_field: ordering_field.map(String::from),
            folders: Folders {
                is_bare: !is_on("datasource.write.hive_style_partitioning"),
                is_unescaped: !is_on("datasource.write.partitionpath.urlencode"),
                slashes: 0,
            },
            partition_by,
            adoption: Some(Adoption { properties: properties.0.clone(), ..Adoption::default() }),
            ..Settings::default()
        };
        let mut named = schema.key.iter().chain(&settings.partition_by).chain(&settings.ordering_field);
        if let Some(name) = named.find(|name| schema.index_of(name).is_none()) {
            return Err(
                refuse.needs_copy(format!("it is keyed, partitioned or ordered by `{name}`, which is no plain column"))
            );
        }
        check_settings(&settings, &schema, &schema, &[]).map_err(|error| refuse.needs_copy(error))?;
        let is_in_millis =
            matches!(ordering_type, Some(DataType::Timestamp(TimeUnit::Millisecond, _) | DataType::Time32(_)));
        Ok(Self { settings, schema, retyped, ordering_factor: if is_in_millis { 1000 } else { 1 } })
    }

    /// Sets whether a key of one column is spelled `column:value`.
    pub fn label_key(&mut self, labels_key: bool) {
        self.schema.labels_key = labels_key;
        if let Some(adoption) = &mut self.settings.adoption {
            adoption.labels_key = labels_key;
        }
    }
}

/// A phrase for each plain value in a column, however deep, that is stored with another type.
fn changed_types(path: &str, held: &DataType, stored: &DataType) -> Vec<String> {
    match (held, stored) {
        (DataType::List(held), DataType::List(stored)) | (DataType::Map(held, _), DataType::Map(stored, _)) => {
            changed_types(path, held.data_type(), stored.data_type())
        }
        (DataType::Struct(held), DataType::Struct(stored)) => (held.iter().zip(stored))
            .flat_map(|(held, stored)| {
                changed_types(&format!("{path}.{}", held.name()), held.data_type(), stored.data_type())
            })
            .collect(),
        _ if held == stored => Vec::new(),
        _ => vec![format!("`{path}` from {held} to {stored}")],
    }
}

/// A nested field that would be stored under another name. Fields are matched by name, so its values would be lost.
fn misnamed_field(held: &DataType) -> Option<&str> {
    match held {
        DataType::List(inner) | DataType::Map(inner, _) => misnamed_field(inner.data_type()),
        DataType::Struct(fields) => fields.iter().find_map(|field| {
            let name = field.name().as_str();
            if stored_name(name) == name { misnamed_field(field.data_type()) } else { Some(name) }
        }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, AsArray, Time32MillisecondArray};
    use arrow::datatypes::Int64Type;
    use serde_json::{Value, json};

    use super::*;
    use varved_core::schema::{Kind, conform_array};

    /// The definition of a table with the key `id`, and a column `v` of this Avro type.
    fn definition(of: Value, more_properties: &str) -> Result<Definition> {
        let fields = json!([{"name": "id", "type": "long"}, {"name": "v", "type": of}]);
        let schema = json!({"type": "record", "name": "t", "fields": fields}).to_string();
        let properties = Properties::parse(format!("hoodie.table.recordkey.fields=id\n{more_properties}").as_bytes());
        Definition::of(&properties, &schema, &Refuser { path: "lake/t".into(), name: "t".into() })
    }

    #[test]
    fn a_nested_field_keeps_its_name_or_the_table_is_refused() {
        let list_with = |name: &str| {
            let item = json!({"type": "record", "name": "item", "fields": [{"name": name, "type": "string"}]});
            definition(json!({"type": "array", "items": item}), "").map(drop)
        };
        list_with("note").unwrap();
        assert!(list_with("_change").unwrap_err().to_string().contains("`v` has a field `_change`"));
    }

    #[test]
    fn a_nested_value_whose_type_changes_is_reported() {
        let retyped = |unit: &str| {
            let at = json!({"name": "at", "type": {"type": "long", "logicalType": format!("timestamp-{unit}")}});
            let item = json!({"type": "record", "name": "item", "fields": [{"name": "n", "type": "int"}, at]});
            definition(json!({"type": "map", "values": {"type": "array", "items": item}}), "").unwrap().retyped
        };
        assert_eq!(retyped("micros"), [""; 0]);
        assert!(matches!(&retyped("millis")[..], [one] if one.starts_with("`v.value.at` from Timestamp(ms")));
    }

    #[test]
    fn a_time_of_day_in_milliseconds_keeps_its_meaning() {
        let of = json!({"type": "int", "logicalType": "time-millis"});
        let Definition { schema, ordering_factor, .. } = definition(of, "hoodie.table.precombine.field=v").unwrap();
        assert_eq!((&schema.columns[1].kind, ordering_factor), (&Kind::Time, 1000));
        let noon: ArrayRef = Arc::new(Time32MillisecondArray::from(vec![43_200_000]));
        let stored = conform_array(&noon, &Kind::Time.arrow()).unwrap();
        assert_eq!(stored.as_primitive::<Int64Type>().value(0), 43_200_000_000);
    }
}

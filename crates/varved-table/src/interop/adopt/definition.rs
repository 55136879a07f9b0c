//! From Hudi's properties and Avro schema to a table's settings and columns.

use arrow::datatypes::{DataType, TimeUnit};
use varved_core::Result;
use varved_core::config::{Adoption, EnvelopeColumn, Folders, Settings, TableType};
use varved_core::schema::{Column, META_COLUMNS, Schema, foreign, stored_name};

use super::payload::{MergeRules, Payload};
use super::refusal::Refuser;
use super::timestamp_generator;
use super::version::TableVersion;
use crate::hudi::foreign::columns_of;
use crate::hudi::properties::Properties;

/// A row in which this is true is a delete.
pub const DELETED_COLUMN: &str = "_hoodie_is_deleted";
/// The key generators whose keys and folders varved can spell.
const KNOWN_GENERATORS: [&str; 4] = ["simple", "complex", "nonpartition", "timestamp"];

/// A Hudi table's settings and columns, in varved's terms.
#[derive(Clone)]
pub struct Definition {
    pub settings: Settings,
    pub schema: Schema,
    /// The columns whose type changes for stock readers.
    pub retyped: Vec<String>,
    pub rules: MergeRules,
    /// The columns of the rules' ordering fields.
    pub ordering: Vec<OrderingColumn>,
}

#[derive(Clone)]
pub struct OrderingColumn {
    /// Where it lies among the table's own columns.
    pub place: usize,
    /// What a delete's value in it is multiplied by, since times become microseconds.
    pub factor: i64,
}

/// Refuses what the properties alone rule out, and returns the table's version and payload.
pub fn check(properties: &Properties, refuse: &Refuser) -> Result<(TableVersion, Payload)> {
    let get = |name| properties.get(name);
    let version = TableVersion::of(properties).ok_or_else(|| refuse.version(get("table.version").unwrap_or("0")))?;
    let payload = Payload::of(properties).map_err(|cause| refuse.needs_copy(cause))?;
    let generator = get("table.keygenerator.type").or(get("table.keygenerator.class")).unwrap_or("SIMPLE");
    let word = generator.trim_start_matches("org.apache.hudi.keygen.").replace('_', "").to_ascii_lowercase();
    let differs = |name, usual: &str| get(name).filter(|value| !value.eq_ignore_ascii_case(usual));
    let unusual = [
        ("table.format", differs("table.format", "native")),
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
    let cause = if let Some((name, Some(value))) = unusual.into_iter().find(|(_, value)| value.is_some()) {
        format!("it has hoodie.{name}={value}")
    } else if !KNOWN_GENERATORS.iter().any(|known| word.starts_with(known)) {
        format!("its keys and folders come from the key generator {generator}")
    } else if get("table.recordkey.fields").is_none() {
        "it has no key".into()
    } else {
        return Ok((version, payload));
    };
    Err(refuse.needs_copy(cause))
}

impl Definition {
    /// `properties` are in the terms of version 8. The settings are not checked yet, since the files complete them.
    pub fn of(properties: &Properties, mut rules: MergeRules, avro_schema: &str, refuse: &Refuser) -> Result<Self> {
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
        rules.ordering_fields.retain(|name| name != "ts" || schema.index_of(name).is_some());
        let envelope_columns = envelope_columns_in(&schema);
        // varved follows the source's log by itself, and knows more of it than Streamer's columns say.
        let is_by_log = rules.ordering_fields.iter().all(|name| envelope_columns.contains(name));
        let ordering_fields = if rules.orders_base && !is_by_log { rules.ordering_fields.clone() } else { Vec::new() };
        let time_folders = properties.has_timestamp_generator().then(|| timestamp_generator::time_folders(properties));
        let time_folders = time_folders.transpose().map_err(|error| refuse.needs_generator_settings(error))?;
        let partition_by = properties.list("table.partition.fields");
        let is_on = |name| partition_by.is_empty() || properties.flag(name) == Some(true);
        let settings = Settings {
            name: properties.get("table.name").unwrap_or(&refuse.name).into(),
            table_type: match properties.get("table.type") {
                Some("MERGE_ON_READ") => TableType::MergeOnRead,
                _ => TableType::CopyOnWrite,
            },
            key: schema.key.clone(),
            ordering_fields,
            time_folders,
            folders: Folders {
                is_bare: !is_on("datasource.write.hive_style_partitioning"),
                is_unescaped: !is_on("datasource.write.partitionpath.urlencode"),
                slashes: 0,
            },
            partition_by,
            adoption: Some(Adoption { properties: properties.0.clone(), envelope_columns, ..Adoption::default() }),
            ..Settings::default()
        };
        let mut named = schema.key.iter().chain(&settings.partition_by).chain(&rules.ordering_fields);
        if let Some(name) = named.find(|name| schema.index_of(name).is_none()) {
            return Err(
                refuse.needs_copy(format!("it is keyed, partitioned or ordered by `{name}`, which is no plain column"))
            );
        }
        let ordering_column = |name: &String| {
            let held = stored.field_with_name(name).ok()?.data_type();
            let is_in_millis = matches!(held, DataType::Timestamp(TimeUnit::Millisecond, _) | DataType::Time32(_));
            Some(OrderingColumn { place: schema.index_of(name)?, factor: if is_in_millis { 1000 } else { 1 } })
        };
        let ordering = rules.ordering_fields.iter().filter_map(ordering_column).collect();
        Ok(Self { settings, schema, retyped, rules, ordering })
    }

    /// Sets whether a key of one column is spelled `column:value`.
    pub fn label_key(&mut self, labels_key: bool) {
        self.schema.labels_key = labels_key;
        if let Some(adoption) = &mut self.settings.adoption {
            adoption.labels_key = labels_key;
        }
    }
}

/// The columns that Hudi Streamer's sources for Debezium have added, if they made the table.
fn envelope_columns_in(schema: &Schema) -> Vec<String> {
    if schema.index_of(EnvelopeColumn::OPERATION).is_none() {
        return Vec::new();
    }
    let present = EnvelopeColumn::ALL.iter().filter(|column| schema.index_of(column.name).is_some());
    present.map(|column| column.name.into()).collect()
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
        let rules = MergeRules::of(&properties, TableVersion::Eight, Payload::Plain);
        Definition::of(&properties, rules, &schema, &Refuser { path: "lake/t".into(), name: "t".into() })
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
        let Definition { schema, ordering, .. } = definition(of, "hoodie.table.precombine.field=v").unwrap();
        assert_eq!((&schema.columns[1].kind, ordering[0].factor), (&Kind::Time, 1000));
        let noon: ArrayRef = Arc::new(Time32MillisecondArray::from(vec![43_200_000]));
        let stored = conform_array(&noon, &Kind::Time.arrow()).unwrap();
        assert_eq!(stored.as_primitive::<Int64Type>().value(0), 43_200_000_000);
    }
}

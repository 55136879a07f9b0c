//! From a row to its partition's path, and from a path back to what it says of its rows.
//!
//! Plain columns have a Hive-style folder each. All transforms share a last one, whose value names them:
//!
//! ```text
//! region=eu/_varved_partition=created_at_day_2026-03-01.id_bucket16_7
//! ```
//!
//! So a path explains itself, and paths of other transforms can lie beside it.

use std::collections::BTreeMap;
use std::fmt::Write;

use arrow::array::Array;
use percent_encoding::percent_decode_str;

use crate::config::{Folders, Settings};
use crate::folders::{NULL_PARTITION, escape_last_dots, write_partition_folder};
use crate::key::Sortable;
use crate::schema::calendar::{DAY_US, date_from_days, days_from_date};
use crate::schema::partition::{Field, Transform};
use crate::schema::text::write_text;
use crate::schema::{Column, Kind, PARTITION_COLUMN, Schema};
use crate::time_folders::TimeFormatter;

const HOUR_US: i64 = DAY_US / 24;
const NULL: &str = "null";
const NO_TRANSFORMS: &str = "none";

/// Makes the paths of one schema's rows.
pub struct Partitioner {
    fields: Vec<BoundField>,
    has_partition_column: bool,
    folders: Folders,
    time_formatter: Option<TimeFormatter>,
    /// A buffer for one folder's value, which is kept so that a row costs no allocation.
    value: String,
    /// The existing partitions that have a last dot unescaped, by the path that a new one would get.
    with_last_dots: BTreeMap<String, String>,
}

/// An entry of `partition_by`, with its column found in the schema.
struct BoundField {
    transform: Transform,
    column: Column,
    /// Where the column lies among the table's own.
    index: usize,
}

impl Partitioner {
    pub fn new(settings: &Settings, schema: &Schema) -> Self {
        Self::of(settings.partition_fields(), settings.has_partition_column(), settings, schema)
    }

    /// The partitioner that made this path, which may date from before an `alter`.
    pub fn behind(path: &str, settings: &Settings, schema: &Schema) -> Self {
        let fields = parse(path, settings).into_iter().map(|(field, _)| field).collect();
        Self::of(fields, transforms_in(path).is_some(), settings, schema).keeping([path])
    }

    /// Makes rows go to these existing partitions as they are spelled. Hudi leaves a trailing dot unescaped, and so did
    /// earlier releases of varved.
    pub fn keeping<'a>(mut self, partitions: impl IntoIterator<Item = &'a str>) -> Self {
        let respelled = |partition: &str| Some((escape_last_dots(partition)?, partition.to_string()));
        self.with_last_dots.extend(partitions.into_iter().filter_map(respelled));
        self
    }

    fn of(fields: Vec<Field>, has_partition_column: bool, settings: &Settings, schema: &Schema) -> Self {
        let bind = |field: Field| {
            let index = schema.index_of(&field.column)?;
            Some(BoundField { transform: field.transform, column: schema.columns[index].clone(), index })
        };
        Self {
            fields: fields.into_iter().filter_map(bind).collect(),
            has_partition_column,
            folders: settings.folders,
            // The settings were checked before they were stored.
            time_formatter: settings.time_folders.as_ref().and_then(|time_folders| time_folders.formatter().ok()),
            value: String::new(),
            with_last_dots: BTreeMap::new(),
        }
    }

    pub fn is_constant(&self) -> bool {
        self.fields.is_empty()
    }

    /// Replaces `path` with that of a row. `cell` gives the array and the place in it of the row's value in a column.
    pub fn write<'a>(&mut self, path: &mut String, cell: impl Fn(usize) -> (&'a dyn Array, usize)) {
        self.write_escaped(path, cell);
        if let Some(existing) = self.with_last_dots.get(path) {
            path.clone_from(existing);
        }
    }

    fn write_escaped<'a>(&mut self, path: &mut String, cell: impl Fn(usize) -> (&'a dyn Array, usize)) {
        path.clear();
        for BoundField { column, index, .. } in self.fields.iter().filter(|field| field.transform == Transform::Plain) {
            let (array, row) = cell(*index);
            self.value.clear();
            match &self.time_formatter {
                Some(formatter) => formatter.write(&mut self.value, &column.kind, array, row),
                None => write_text(&mut self.value, &column.kind, array, row),
            }
            write_partition_folder(path, &column.name, &self.value, self.folders);
        }
        if !self.has_partition_column {
            return;
        }
        self.value.clear();
        let transformed = self.fields.iter().filter(|field| field.transform != Transform::Plain);
        for BoundField { transform, column, index } in transformed {
            let (array, row) = cell(*index);
            if !self.value.is_empty() {
                self.value.push('.');
            }
            let _ = write!(self.value, "{}_{}_", column.name, transform.word());
            write_transformed(&mut self.value, *transform, &column.kind, Sortable::of(&column.kind, array, row));
        }
        let value = if self.value.is_empty() { NO_TRANSFORMS } else { &self.value };
        write_partition_folder(path, PARTITION_COLUMN, value, self.folders);
    }
}

fn write_transformed(out: &mut String, transform: Transform, kind: &Kind, value: Option<Sortable<'_>>) {
    let _ = match (transform, value) {
        (Transform::Bucket(buckets), Some(value)) => write!(out, "{}", bucket(&value.to_bytes(), buckets)),
        (_, Some(Sortable::Long(number))) => {
            let days = if *kind == Kind::Date { number } else { number.div_euclid(DAY_US) };
            let (year, month, day) = date_from_days(days);
            match transform {
                Transform::Year => write!(out, "{year:04}"),
                Transform::Month => write!(out, "{year:04}-{month:02}"),
                Transform::Day => write!(out, "{year:04}-{month:02}-{day:02}"),
                _ => write!(out, "{year:04}-{month:02}-{day:02}-{:02}", number.rem_euclid(DAY_US) / HOUR_US),
            }
        }
        _ => write!(out, "{NULL}"),
    };
}

/// The bucket of a value, from its sortable bytes.
pub fn bucket(value: &[u8], buckets: u32) -> u32 {
    (xxhash_rust::xxh3::xxh3_64(value) % u64::from(buckets)) as u32
}

/// The value of `_varved_partition` in the path of a partition or of a data file, if it has one.
pub fn transforms_in(path: &str) -> Option<&str> {
    path.split('/').find_map(|folder| folder.strip_prefix(PARTITION_COLUMN)?.strip_prefix('='))
}

/// The fields of a path, each with its value as it is written there.
pub fn parse<'a>(path: &'a str, settings: &Settings) -> Vec<(Field, &'a str)> {
    if !settings.folders.is_default() {
        let fields = settings.partition_fields();
        let value = |folder: &'a str| match folder.split_once('=') {
            Some((_, value)) if !settings.folders.is_bare => value,
            _ => folder,
        };
        let values = path.splitn(fields.len(), '/').map(value);
        return fields.into_iter().zip(values).collect();
    }
    let folders = path.split('/').filter_map(|folder| folder.split_once('='));
    let plain =
        folders.filter(|(name, _)| *name != PARTITION_COLUMN).map(|(name, value)| (name, Transform::Plain, value));
    let transformed = transforms_in(path).into_iter().flat_map(|all| all.split('.')).filter_map(|one| {
        let (rest, value) = one.rsplit_once('_')?;
        let (name, word) = rest.rsplit_once('_')?;
        Some((name, Transform::from_word(word)?, value))
    });
    plain.chain(transformed).map(|(name, transform, value)| (Field { column: name.into(), transform }, value)).collect()
}

/// What a path says of one column's values, which are given as sortable bytes.
pub enum PartitionBounds {
    Null,
    /// Null, or the empty string.
    Blank,
    Between(Vec<u8>, Vec<u8>),
    InBucket {
        bucket: u32,
        of: u32,
    },
}

impl PartitionBounds {
    /// What a folder's value says of its column. `None` if nothing can be concluded from it.
    pub fn from_folder(transform: Transform, value: &str, kind: &Kind, folders: Folders) -> Option<Self> {
        Some(match (transform, value) {
            // In a table that does not escape values, a `%` may or may not start an escape.
            _ if folders.is_unescaped && value.contains('%') => return None,
            (Transform::Plain, NULL_PARTITION) if *kind == Kind::String => Self::Blank,
            (Transform::Plain, NULL_PARTITION) => Self::Null,
            (Transform::Plain, _) => {
                let text = percent_decode_str(value).decode_utf8().ok()?;
                let bytes = Sortable::parse(kind, &text, &mut Vec::new())?.to_bytes();
                Self::Between(bytes.clone(), bytes)
            }
            (_, NULL) => Self::Null,
            (Transform::Bucket(of), _) => Self::InBucket { bucket: value.parse().ok()?, of },
            _ => {
                let parts: Vec<i64> = value.split('-').map(str::parse).collect::<Result<_, _>>().ok()?;
                let (first_hour, end_hour) = span_of(&parts)?;
                let in_column_units = |hour: i64| match kind {
                    Kind::Date => Some(hour.div_euclid(24)),
                    _ => hour.checked_mul(HOUR_US),
                };
                let min = Sortable::Long(in_column_units(first_hour)?);
                let max = Sortable::Long(in_column_units(end_hour)? - 1);
                Self::Between(min.to_bytes(), max.to_bytes())
            }
        })
    }
}

/// The first hour since 1970 of a year, a month, a day or an hour, and the hour after its last.
fn span_of(parts: &[i64]) -> Option<(i64, i64)> {
    let hour = |year, month, day| days_from_date(year, month, day).map(|days| days * 24);
    match *parts {
        [year] => hour(year, 1, 1).zip(hour(year + 1, 1, 1)),
        [year, month] => hour(year, month, 1).zip(hour(year + month / 12, month % 12 + 1, 1)),
        [year, month, day] => hour(year, month, day).map(|first| (first, first + 24)),
        [year, month, day, within] => hour(year, month, day).map(|first| (first + within, first + within + 1)),
        _ => None,
    }
}

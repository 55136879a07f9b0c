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

const HOUR_US: i64 = DAY_US / 24;
const NULL: &str = "null";
const NO_TRANSFORMS: &str = "none";

/// Makes the paths of one schema's rows.
pub struct Partitioner {
    /// Each with its column, and where that lies among the table's own.
    fields: Vec<(Transform, Column, usize)>,
    has_partition_column: bool,
    folders: Folders,
    value: String,
    /// The existing partitions that have a last dot unescaped, by the path that a new one would get.
    with_last_dots: BTreeMap<String, String>,
}

impl Partitioner {
    pub fn new(settings: &Settings, schema: &Schema) -> Self {
        Self::of(settings.partition_fields(), settings.has_partition_column(), settings.folders, schema)
    }

    /// The one that made this path.
    pub fn behind(path: &str, settings: &Settings, schema: &Schema) -> Self {
        let fields = parse(path, settings).into_iter().map(|(field, _)| field).collect();
        Self::of(fields, transforms_in(path).is_some(), settings.folders, schema).keeping([path])
    }

    /// Rows go on to these partitions as they are spelled. Hudi leaves a last dot unescaped, and earlier releases did.
    pub fn keeping<'a>(mut self, partitions: impl IntoIterator<Item = &'a str>) -> Self {
        let respelled = |partition: &str| Some((escape_last_dots(partition)?, partition.to_string()));
        self.with_last_dots.extend(partitions.into_iter().filter_map(respelled));
        self
    }

    fn of(fields: Vec<Field>, has_partition_column: bool, folders: Folders, schema: &Schema) -> Self {
        let place =
            |field: Field| schema.index_of(&field.column).map(|at| (field.transform, schema.columns[at].clone(), at));
        Self {
            fields: fields.into_iter().filter_map(place).collect(),
            has_partition_column,
            folders,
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
        for (_, column, at) in self.fields.iter().filter(|(transform, ..)| *transform == Transform::Plain) {
            let (array, row) = cell(*at);
            self.value.clear();
            write_text(&mut self.value, &column.kind, array, row);
            write_partition_folder(path, &column.name, &self.value, self.folders);
        }
        if !self.has_partition_column {
            return;
        }
        self.value.clear();
        for (transform, column, at) in self.fields.iter().filter(|(transform, ..)| *transform != Transform::Plain) {
            let ((array, row), dot) = (cell(*at), if self.value.is_empty() { "" } else { "." });
            let _ = write!(self.value, "{dot}{}_{}_", column.name, transform.word());
            write_transformed(&mut self.value, *transform, &column.kind, Sortable::of(&column.kind, array, row));
        }
        write_partition_folder(
            path,
            PARTITION_COLUMN,
            if self.value.is_empty() { NO_TRANSFORMS } else { &self.value },
            self.folders,
        );
    }
}

fn write_transformed(out: &mut String, transform: Transform, kind: &Kind, value: Option<Sortable<'_>>) {
    let _ = match (transform, value) {
        (Transform::Bucket(buckets), Some(value)) => write!(out, "{}", bucket(&value.to_bytes(), buckets)),
        (_, Some(Sortable::Long(number))) => {
            let (year, month, day) =
                date_from_days(if *kind == Kind::Date { number } else { number.div_euclid(DAY_US) });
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
        let value = |folder: &'a str| {
            folder.split_once('=').filter(|_| !settings.folders.is_bare).map_or(folder, |(_, value)| value)
        };
        let values = path.splitn(fields.len(), '/').map(value);
        return fields.into_iter().zip(values).collect();
    }
    let folders = path.split('/').filter_map(|folder| folder.split_once('='));
    let plain =
        folders.filter(|(name, _)| *name != PARTITION_COLUMN).map(|(name, value)| (name, Transform::Plain, value));
    let hidden = transforms_in(path).into_iter().flat_map(|all| all.split('.')).filter_map(|one| {
        let (rest, value) = one.rsplit_once('_')?;
        let (name, word) = rest.rsplit_once('_')?;
        Some((name, Transform::from_word(word)?, value))
    });
    plain.chain(hidden).map(|(name, transform, value)| (Field { column: name.into(), transform }, value)).collect()
}

/// What a path says of one column's values, which are given as sortable bytes.
pub enum Told {
    Null,
    /// Null, or the empty string.
    Blank,
    Between(Vec<u8>, Vec<u8>),
    InBucket {
        bucket: u32,
        of: u32,
    },
}

impl Told {
    pub fn by(transform: Transform, value: &str, kind: &Kind, folders: Folders) -> Option<Self> {
        Some(match (transform, value) {
            // It may or may not be an escape.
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
                let (first, after) = span_of(&value.split('-').map(str::parse).collect::<Result<Vec<_>, _>>().ok()?)?;
                let bytes = |hour: i64| match kind {
                    Kind::Date => Some(hour.div_euclid(24)),
                    _ => hour.checked_mul(HOUR_US),
                };
                Self::Between(Sortable::Long(bytes(first)?).to_bytes(), Sortable::Long(bytes(after)? - 1).to_bytes())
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

//! The folders of a table that Hudi's timestamp key generator partitions: a column's time, in a format of the user's.
//!
//! ```text
//! created_ms = 1772323200000   ->   2026/03/01
//! ```

use std::fmt::Write;

use arrow::array::timezone::Tz;
use arrow::array::{Array, AsArray};
use arrow::datatypes::{Float32Type, Float64Type};
use chrono::format::{self, Item, Parsed, StrftimeItems};
use chrono::{DateTime, NaiveDateTime, TimeDelta, TimeZone, Utc};
use serde::{Deserialize, Serialize};

use crate::key::Sortable;
use crate::schema::Kind;
use crate::schema::calendar::DAY_US;
use crate::{Error, Result};

/// How the partition column's value becomes its folder. This is a stored format, whose patterns are `strftime`'s.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TimeFolders {
    /// How many nanoseconds a number counts in.
    pub unit_ns: Option<i64>,
    /// The patterns by which a text is read.
    pub input_patterns: Vec<String>,
    /// The zone of a text that names none. The default is UTC.
    pub input_zone: Option<String>,
    pub output_pattern: String,
    /// The zone of the folders. The default is that of the text, or else UTC.
    pub output_zone: Option<String>,
}

/// [`TimeFolders`], with its patterns and zones parsed.
pub struct TimeFormatter {
    unit_ns: i128,
    inputs: Vec<Vec<Item<'static>>>,
    input_zone: Option<Tz>,
    output: Vec<Item<'static>>,
    output_zone: Option<Tz>,
}

impl TimeFolders {
    /// Refuses a partition column whose values it cannot read as times.
    pub fn check(&self, column: &str, kind: &Kind) -> Result<()> {
        let fits = match kind {
            Kind::String => !self.input_patterns.is_empty(),
            _ if kind.is_number() => self.unit_ns.is_some(),
            _ => kind.is_date_or_timestamp(),
        };
        if fits {
            return self.formatter().map(drop);
        }
        Err(Error::input(format!("the timestamp key generator is not set up for `{column}`, a {kind}")))
    }

    pub fn formatter(&self) -> Result<TimeFormatter> {
        let items = |pattern: &String| {
            let unknown = |_| Error::input(format!("`{pattern}` is no pattern of a time"));
            StrftimeItems::new(pattern).parse_to_owned().map_err(unknown)
        };
        let zone = |name: &String| name.parse().map_err(|_| Error::input(format!("the time zone `{name}` is unknown")));
        Ok(TimeFormatter {
            unit_ns: self.unit_ns.unwrap_or_default().into(),
            inputs: self.input_patterns.iter().map(items).collect::<Result<_>>()?,
            input_zone: self.input_zone.as_ref().map(zone).transpose()?,
            output: items(&self.output_pattern)?,
            output_zone: self.output_zone.as_ref().map(zone).transpose()?,
        })
    }
}

impl TimeFormatter {
    /// Appends the folder of a value. As in Hudi, a null counts as the start of 1970. So does a value that is no time, at
    /// which Hudi's writer would fail.
    pub fn write(&self, out: &mut String, kind: &Kind, array: &dyn Array, row: usize) {
        let time = match Sortable::of(kind, array, row) {
            Some(Sortable::Bytes(_)) => self.parse(array.as_string::<i32>().value(row)),
            Some(value) => self.of_number(value, kind, array, row),
            None if kind.is_date_or_timestamp() || kind.is_number() => from_ns(self.unit_ns),
            None => None,
        };
        // At the very ends of chrono's range, a zone's offset would overflow.
        let has_room =
            |time: &ZonedTime| [1, -1].iter().all(|&days| time.checked_add_signed(TimeDelta::days(days)).is_some());
        let time = time.filter(has_room).unwrap_or_else(|| DateTime::<Utc>::UNIX_EPOCH.fixed_offset());
        let local = self.output_zone.map_or(time.naive_local(), |zone| time.with_timezone(&zone).naive_local());
        let _ = write!(out, "{}", local.format_with_items(self.output.iter()));
    }

    fn of_number(&self, value: Sortable<'_>, kind: &Kind, array: &dyn Array, row: usize) -> Option<ZonedTime> {
        let (count, unit_ns) = match (kind, value) {
            (Kind::Float, _) => (array.as_primitive::<Float32Type>().value(row) as i128, self.unit_ns),
            (Kind::Double, _) => (array.as_primitive::<Float64Type>().value(row) as i128, self.unit_ns),
            (Kind::Decimal(_, scale), Sortable::Wide(unscaled)) => {
                (unscaled / 10i128.pow((*scale).into()), self.unit_ns)
            }
            (Kind::Date, Sortable::Long(days)) => (days.into(), i128::from(DAY_US) * 1000),
            (Kind::Timestamp | Kind::TimestampTz, Sortable::Long(micros)) => (micros.into(), 1000),
            (_, Sortable::Long(count)) => (count.into(), self.unit_ns),
            _ => return None,
        };
        from_ns(count.checked_mul(unit_ns)?)
    }

    /// Reads a text by the first pattern that fits it.
    fn parse(&self, text: &str) -> Option<ZonedTime> {
        let parsed = self.inputs.iter().find_map(|items| {
            let mut parsed = Parsed::new();
            format::parse(&mut parsed, text, items.iter()).ok().map(|()| parsed)
        })?;
        let local = with_least_parts(parsed.clone())?;
        match (parsed.to_fixed_offset(), self.input_zone) {
            (Ok(offset), None) => offset.from_local_datetime(&local).single(),
            (Ok(offset), Some(zone)) => {
                Some(offset.from_local_datetime(&local).single()?.with_timezone(&zone).fixed_offset())
            }
            (Err(_), Some(zone)) => Some(zone.from_local_datetime(&local).earliest()?.fixed_offset()),
            (Err(_), None) => Some(local.and_utc().fixed_offset()),
        }
    }
}

type ZonedTime = DateTime<chrono::FixedOffset>;

/// Hudi counts whole milliseconds, and cuts the rest towards zero.
fn from_ns(ns: i128) -> Option<ZonedTime> {
    Some(DateTime::from_timestamp_millis((ns / 1_000_000).try_into().ok()?)?.fixed_offset())
}

/// The time that was read, with the least value for each part that its pattern lacks.
fn with_least_parts(mut parsed: Parsed) -> Option<NaiveDateTime> {
    // A part that is set already refuses another value.
    let _ = (parsed.set_ampm(false), parsed.set_hour12(12), parsed.set_minute(0));
    if parsed.to_naive_date().is_err() {
        let _ = (parsed.set_month(1), parsed.set_day(1));
    }
    Some(parsed.to_naive_date().ok()?.and_time(parsed.to_naive_time().ok()?))
}

#[cfg(test)]
mod tests {
    use arrow::array::Int64Array;

    use super::*;

    #[test]
    fn a_time_at_either_end_of_the_calendar_counts_as_none() {
        let ends = [DateTime::<Utc>::MIN_UTC, DateTime::<Utc>::MAX_UTC].map(|end| end.timestamp_millis());
        let millis = Int64Array::from(ends.to_vec());
        for (row, zone, folder) in [(0, "America/New_York", "1969/12/31"), (1, "Asia/Tokyo", "1970/01/01")] {
            let folders = TimeFolders {
                unit_ns: Some(1_000_000),
                output_pattern: "%Y/%m/%d".into(),
                output_zone: Some(zone.into()),
                ..TimeFolders::default()
            };
            let mut written = String::new();
            folders.formatter().unwrap().write(&mut written, &Kind::Long, &millis, row);
            assert_eq!(written, folder);
        }
    }
}

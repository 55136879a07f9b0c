//! The values that Debezium sends as text, in its spelling.

use std::borrow::Cow;
use std::fmt;

use varved_core::schema::calendar;

use crate::value::Value;

const MICROS_PER_MINUTE: i64 = 60_000_000;
const MICROS_PER_HOUR: i64 = 60 * MICROS_PER_MINUTE;
/// A twelfth of 365.25 days.
const DAYS_PER_MONTH: f64 = 30.4375;

pub(super) fn decimal(digits: &str) -> &str {
    match digits {
        "NaN" => "NAN",
        "Infinity" => "POSITIVE_INFINITY",
        "-Infinity" => "NEGATIVE_INFINITY",
        finite => finite,
    }
}

/// `12:00:00.5Z`, with no zeros at the end of the fraction.
pub(super) fn zoned_time(micros: i64) -> String {
    let minutes = micros / MICROS_PER_MINUTE;
    let seconds = seconds(micros % MICROS_PER_MINUTE);
    let padding = if micros % MICROS_PER_MINUTE < 10_000_000 { "0" } else { "" };
    format!("{:02}:{:02}:{padding}{seconds}Z", minutes / 60, minutes % 60)
}

/// A moment in UTC, with as many digits of a second as its column has.
pub(super) fn zoned_timestamp(micros: i64, digits: u8) -> String {
    let mut text = String::new();
    calendar::write_timestamp(&mut text, micros, "");
    if let Some(point) = text.rfind('.') {
        text.truncate(if digits == 0 { point } else { point + 1 + usize::from(digits) });
        text.push('Z');
    }
    text
}

/// Microseconds as seconds, with no zeros at the end of the fraction.
fn seconds(micros: i64) -> String {
    let sign = if micros < 0 { "-" } else { "" };
    let text = format!("{sign}{}.{:06}", micros.unsigned_abs() / 1_000_000, micros.unsigned_abs() % 1_000_000);
    text.trim_end_matches('0').trim_end_matches('.').into()
}

pub(super) fn json_object(entries: &[(Cow<'_, str>, Value<'_>)]) -> String {
    let member = |(key, value): &(Cow<'_, str>, Value<'_>)| match value {
        Value::Text(text) => (key.to_string(), text.as_ref().into()),
        _ => (key.to_string(), serde_json::Value::Null),
    };
    serde_json::Value::Object(entries.iter().map(member).collect()).to_string()
}

/// An interval, in the parts that PostgreSQL prints.
pub(super) struct Interval {
    months: i32,
    days: i32,
    hours: i64,
    minutes: i64,
    micros: i64,
}

impl Interval {
    pub fn new(months: i32, days: i32, micros: i64) -> Self {
        let minutes = micros % MICROS_PER_HOUR / MICROS_PER_MINUTE;
        Self { months, days, hours: micros / MICROS_PER_HOUR, minutes, micros: micros % MICROS_PER_MINUTE }
    }

    /// Debezium computes this in floats, so the steps here must stay in its order to round as it does.
    pub fn approximate_micros(&self) -> i64 {
        let days = f64::from(self.months) * DAYS_PER_MONTH + f64::from(self.days);
        let seconds = (self.micros / 1_000_000) as f64 + (self.micros % 1_000_000) as f64 / 1e6;
        let all_seconds = ((days * 24.0 + self.hours as f64) * 60.0 + self.minutes as f64) * 60.0 + seconds;
        (all_seconds * 1e6) as i64
    }
}

impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { months, days, hours, minutes, micros } = self;
        write!(f, "P{}Y{}M{days}DT{hours}H{minutes}M{}S", months / 12, months % 12, seconds(*micros))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_spelled_as_debezium_spells_them() {
        assert_eq!(zoned_time(12 * MICROS_PER_HOUR + 500_000), "12:00:00.5Z");
        assert_eq!(zoned_time(10_000_000), "00:00:10Z");
        assert_eq!(zoned_timestamp(120_000, 3), "1970-01-01T00:00:00.120Z");
        assert_eq!(zoned_timestamp(0, 0), "1970-01-01T00:00:00Z");
        assert_eq!(zoned_timestamp(i64::MIN, 6), "-infinity");
        assert_eq!(Interval::new(14, 3, 14_706_780_000).to_string(), "P1Y2M3DT4H5M6.78S");
        assert_eq!(Interval::new(0, -400, -3_723_500_000).to_string(), "P0Y0M-400DT-1H-2M-3.5S");
        assert_eq!(Interval::new(0, 0, 0).to_string(), "P0Y0M0DT0H0M0S");
    }
}

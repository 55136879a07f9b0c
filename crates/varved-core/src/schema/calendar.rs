//! Dates and times as ISO 8601 text, over the whole range that databases allow.
//!
//! PostgreSQL's dates reach the year 5,874,897, far past the calendar libraries, so the arithmetic is here.

use std::fmt::Write;

pub const DAY_US: i64 = 86_400_000_000;
/// Infinity is the greatest value of its type, and minus infinity is the negation of that.
pub const INFINITE_DAYS: i32 = i32::MAX;
pub const INFINITE_US: i64 = i64::MAX;

/// The days in an era of 400 years, after which the calendar repeats.
const ERA_DAYS: i64 = 146_097;
/// The days from 1 March of the year 0 to 1970. Counting from March puts the leap day last.
const EPOCH_DAYS: i64 = 719_468;

/// Days since 1970, if the date exists.
pub fn days_from_date(year: i64, month: i64, day: i64) -> Option<i64> {
    if year.unsigned_abs() > 9_999_999 || !(1..=12).contains(&month) || !(1..=31).contains(&day) {
        return None;
    }
    let march_year = if month <= 2 { year - 1 } else { year };
    let year_of_era = march_year.rem_euclid(400);
    let day_of_year = (153 * ((month + 9) % 12) + 2) / 5 + day - 1;
    let day_of_era = year_of_era * 365 + year_of_era / 4 - year_of_era / 100 + day_of_year;
    let days = march_year.div_euclid(400) * ERA_DAYS + day_of_era - EPOCH_DAYS;
    (day <= 28 || date_from_days(days) == (year, month, day)).then_some(days)
}

/// The year, month and day that lie this many days after 1970 began.
pub(crate) fn date_from_days(days: i64) -> (i64, i64, i64) {
    let day_of_era = (days + EPOCH_DAYS).rem_euclid(ERA_DAYS);
    let year_of_era = (day_of_era - day_of_era / 1460 + day_of_era / 36_524 - day_of_era / 146_096) / 365;
    let day_of_year = day_of_era - (365 * year_of_era + year_of_era / 4 - year_of_era / 100);
    let from_march = (5 * day_of_year + 2) / 153;
    let month = (from_march + 2) % 12 + 1;
    let year = (days + EPOCH_DAYS).div_euclid(ERA_DAYS) * 400 + year_of_era + i64::from(month <= 2);
    (year, month, day_of_year - (153 * from_march + 2) / 5 + 1)
}

fn infinity(positive: bool) -> &'static str {
    if positive { "infinity" } else { "-infinity" }
}

pub(crate) fn write_date(out: &mut String, days: i32) {
    if days.unsigned_abs() >= INFINITE_DAYS as u32 {
        return out.push_str(infinity(days > 0));
    }
    let (year, month, day) = date_from_days(days.into());
    let _ = match year {
        0..=9999 => write!(out, "{year:04}-{month:02}-{day:02}"),
        _ => write!(out, "{year:+05}-{month:02}-{day:02}"),
    };
}

/// `HH:MM:SS.ffffff`. MySQL's times can be negative, and longer than a day.
pub(crate) fn write_time(out: &mut String, micros: i64) {
    let sign = if micros < 0 { "-" } else { "" };
    let seconds = micros.unsigned_abs() / 1_000_000;
    let fraction = micros.unsigned_abs() % 1_000_000;
    let _ = write!(out, "{sign}{:02}:{:02}:{:02}.{fraction:06}", seconds / 3600, seconds / 60 % 60, seconds % 60);
}

pub fn write_timestamp(out: &mut String, micros: i64, zone: &str) {
    if micros.unsigned_abs() >= INFINITE_US as u64 {
        return out.push_str(infinity(micros > 0));
    }
    write_date(out, micros.div_euclid(DAY_US) as i32);
    out.push('T');
    write_time(out, micros.rem_euclid(DAY_US));
    out.push_str(zone);
}

/// Writes a timestamp that lies `nanos` past a microsecond. It gets seven digits after the point, as in SQL Server, or
/// nine if it needs them.
pub fn write_fine_timestamp(out: &mut String, micros: i64, nanos: u16) {
    let ending = if nanos.is_multiple_of(100) { format!("{}Z", nanos / 100) } else { format!("{nanos:03}Z") };
    write_timestamp(out, micros, &ending);
}

/// 1 for infinity, -1 for minus infinity.
fn infinite_sign(text: &str) -> Option<i32> {
    [1, -1].into_iter().find(|&sign| text.eq_ignore_ascii_case(infinity(sign > 0)))
}

/// Days since 1970, from `2017-09-15` or `2017-09-15Z`.
pub fn parse_date(text: &str) -> Option<i32> {
    if let Some(sign) = infinite_sign(text) {
        return Some(sign * INFINITE_DAYS);
    }
    let mut scanner = Scanner(text.as_bytes());
    let days = scanner.date()?;
    scanner.eat(b'Z');
    if !scanner.0.is_empty() {
        return None;
    }
    days.try_into().ok()
}

/// Nanoseconds since midnight. With an offset, the time is moved to UTC.
pub fn parse_time_ns(text: &str) -> Option<i64> {
    let mut scanner = Scanner(text.as_bytes());
    let sign = if scanner.eat(b'-') { -1 } else { 1 };
    let nanos = sign * scanner.time_ns(999)?;
    Some(time_in_utc(nanos, scanner.offset_seconds()?))
}

fn time_in_utc(nanos: i64, offset_seconds: i64) -> i64 {
    match offset_seconds {
        0 => nanos,
        _ => (nanos - offset_seconds * 1_000_000_000).rem_euclid(DAY_US * 1000),
    }
}

/// Nanoseconds since 1970, from a date with an optional time and offset. No offset means UTC.
pub fn parse_timestamp_ns(text: &str) -> Option<i128> {
    if let Some(sign) = infinite_sign(text) {
        return Some(i128::from(sign) * i128::from(INFINITE_US) * 1000);
    }
    let mut scanner = Scanner(text.as_bytes());
    let days = scanner.date()?;
    let nanos = if scanner.eat(b'T') || scanner.eat(b' ') { scanner.time_ns(24)? } else { 0 };
    let in_utc = nanos - scanner.offset_seconds()? * 1_000_000_000;
    Some(i128::from(days) * i128::from(DAY_US) * 1000 + i128::from(in_utc))
}

/// The part of a text that is not parsed yet.
struct Scanner<'a>(&'a [u8]);

impl Scanner<'_> {
    fn eat(&mut self, byte: u8) -> bool {
        let found = self.0.first() == Some(&byte);
        if found {
            self.0 = &self.0[1..];
        }
        found
    }

    /// Reads from `min` to `max` digits. Returns their value, and how many there were.
    fn digits(&mut self, min: usize, max: usize) -> Option<(i64, usize)> {
        let count = self.0.iter().take(max).take_while(|byte| byte.is_ascii_digit()).count();
        let (digits, rest) = self.0.split_at(count);
        self.0 = rest;
        if count < min {
            return None;
        }
        let value = digits.iter().fold(0, |sum, digit| sum * 10 + i64::from(digit - b'0'));
        Some((value, count))
    }

    fn two_digits_after(&mut self, separator: u8) -> Option<i64> {
        if !self.eat(separator) {
            return None;
        }
        Some(self.digits(2, 2)?.0)
    }

    fn sign(&mut self) -> Option<i64> {
        if self.eat(b'+') {
            Some(1)
        } else if self.eat(b'-') {
            Some(-1)
        } else {
            None
        }
    }

    fn date(&mut self) -> Option<i64> {
        let year = self.sign().unwrap_or(1) * self.digits(4, 7)?.0;
        days_from_date(year, self.two_digits_after(b'-')?, self.two_digits_after(b'-')?)
    }

    fn time_ns(&mut self, max_hours: i64) -> Option<i64> {
        let hours = self.digits(2, 3)?.0;
        let minutes = self.two_digits_after(b':')?;
        let seconds = if self.0.first() == Some(&b':') { self.two_digits_after(b':')? } else { 0 };
        let (fraction, places) = if self.eat(b'.') { self.digits(1, 9)? } else { (0, 9) };
        let nanos = (hours * 3600 + minutes * 60 + seconds) * 1_000_000_000 + fraction * 10i64.pow(9 - places as u32);
        (hours <= max_hours && minutes < 60 && seconds < 60).then_some(nanos)
    }

    /// Reads an optional `Z` or offset from UTC, which must end the text.
    fn offset_seconds(&mut self) -> Option<i64> {
        let mut seconds = 0;
        if let Some(sign) = self.sign() {
            for unit in [3600, 60, 1] {
                if unit == 3600 || !self.0.is_empty() {
                    self.eat(b':');
                    seconds += sign * unit * self.digits(2, 2)?.0;
                }
            }
        } else {
            self.eat(b'Z');
        }
        self.0.is_empty().then_some(seconds)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_agree_with_arrow() {
        for days in (-719_162..2_932_897).step_by(13) {
            let mut text = String::new();
            write_date(&mut text, days);
            assert_eq!(text, arrow::temporal_conversions::date32_to_datetime(days).unwrap().date().to_string());
            assert_eq!(parse_date(&text), Some(days));
        }
    }

    #[test]
    fn extreme_dates_survive_text() {
        for days in [i32::MAX, -i32::MAX, i32::MAX - 1, 1 - i32::MAX, -719_529] {
            let mut text = String::new();
            write_date(&mut text, days);
            assert_eq!(parse_date(&text), Some(days), "{text}");
        }
    }

    #[test]
    fn offsets_move_to_utc() {
        assert_eq!(parse_timestamp_ns("1970-01-01T02:00:00.5+02:00"), Some(500_000_000));
        assert_eq!(parse_timestamp_ns("1969-12-31 23:59:59.999999999"), Some(-1));
        assert_eq!(parse_time_ns("01:00:00+02"), Some(23 * 3_600_000_000_000));
        assert_eq!(parse_time_ns("24:00:00Z"), Some(DAY_US * 1000));
    }

    #[test]
    fn refuses_what_is_no_date() {
        for text in ["2023-02-29", "2024-13-01", "24-01-01", "2024-01-01T25:00:00", "2024-01-01T10:00:00+", ""] {
            assert_eq!(parse_timestamp_ns(text), None, "{text}");
        }
    }
}

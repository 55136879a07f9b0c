//! A point on a table's timeline.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::schema::calendar;
use crate::{Error, Result};

const DAY_MS: i64 = 86_400_000;

/// A time in milliseconds, which names a commit. Hudi spells it `yyyyMMddHHmmssSSS`, in UTC.
///
/// It parses from those 17 digits, from the first 14, or from a date and time such as `2026-03-01 12:00:00+01:00`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Instant(i64);

impl Instant {
    /// Before every commit.
    pub const EARLIEST: Self = Self(0);

    /// Parses an instant, and also accepts `earliest`, or Hudi's `0` for that.
    pub fn or_earliest(text: &str) -> Result<Self> {
        if text == "0" || text.eq_ignore_ascii_case("earliest") {
            Ok(Self::EARLIEST)
        } else {
            text.parse().map_err(Error::input)
        }
    }

    /// The instant this many milliseconds after 1970 began.
    pub fn from_unix_ms(ms: i64) -> Self {
        const END_OF_9999_MS: i64 = 253_402_300_799_999;
        Self(ms.clamp(0, END_OF_9999_MS))
    }

    /// Milliseconds since 1970 began.
    pub fn unix_ms(self) -> i64 {
        self.0
    }

    pub fn plus_ms(self, ms: i64) -> Self {
        Self::from_unix_ms(self.0.saturating_add(ms))
    }

    /// The clock's time, or the next millisecond if the clock has not passed this instant.
    pub fn next(self, now_ms: i64) -> Self {
        Self::from_unix_ms(now_ms.max(self.0 + 1))
    }

    /// Reads exactly the 17 digits that names of files hold.
    pub fn from_digits(text: &str) -> Option<Self> {
        if text.len() != 17 || !text.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let part =
            |from: usize, to: usize| text[from..to].bytes().fold(0, |sum, digit| sum * 10 + i64::from(digit - b'0'));
        let days = calendar::days_from_date(part(0, 4), part(4, 6), part(6, 8))?;
        let [hour, minute, second] = [8, 10, 12].map(|from| part(from, from + 2));
        let time_ms = ((hour * 60 + minute) * 60 + second) * 1000 + part(14, 17);
        (hour < 24 && minute < 60 && second < 60).then(|| Self::from_unix_ms(days * DAY_MS + time_ms))
    }

    /// Reads the instant in a file's name: 17 digits, or the 14 that older releases of Hudi wrote.
    pub fn in_name(text: &str) -> Option<Self> {
        if text.len() == 14 { Self::from_digits(&format!("{text}000")) } else { Self::from_digits(text) }
    }

    fn from_iso(text: &str) -> Option<Self> {
        let ms = calendar::parse_timestamp_ns(text)?.div_euclid(1_000_000);
        Some(Self::from_unix_ms(ms.try_into().ok()?))
    }
}

impl fmt::Display for Instant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (year, month, day) = calendar::date_from_days(self.0 / DAY_MS);
        let ms = self.0 % DAY_MS;
        write!(f, "{year:04}{month:02}{day:02}{:02}{:02}{:05}", ms / 3_600_000, ms / 60_000 % 60, ms % 60_000)
    }
}

impl fmt::Debug for Instant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Instant {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::in_name(text).or_else(|| Self::from_iso(text)).ok_or_else(|| {
            Error::config(format!(
                "`{text}` is no instant: give 17 or 14 digits, or a time such as 2026-03-01T12:00:00Z"
            ))
        })
    }
}

impl From<Instant> for String {
    fn from(instant: Instant) -> Self {
        instant.to_string()
    }
}

impl TryFrom<String> for Instant {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_every_spelling() {
        for text in ["20240229235958000", "20240229235958", "2024-02-29 23:59:58", "2024-03-01T00:59:58+01:00"] {
            assert_eq!(text.parse::<Instant>().unwrap().to_string(), "20240229235958000");
        }
        assert!("20240230000000".parse::<Instant>().is_err());
        assert!("1709251198000".parse::<Instant>().is_err());
    }

    #[test]
    fn moves_on_when_the_clock_does_not() {
        let instant: Instant = "20241231235959999".parse().unwrap();
        assert_eq!(instant.next(5).to_string(), "20250101000000000");
    }
}

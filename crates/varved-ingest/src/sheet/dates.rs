//! Reads dates and times as people spell them: `2024/1/5`, `05.01.2024 9:30`, `Jan 5, 2024 9:30 PM`.
//!
//! This module only rewrites them in ISO 8601. `calendar` then checks and converts them, because it covers
//! PostgreSQL's whole range of dates, which `chrono` does not.

use std::sync::LazyLock;

use chrono::Month;
use regex::Regex;
use varved_core::schema::calendar;

/// Captures the date's first part, the separator after it, its second and third parts, and the time.
static DATE: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let weekday = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+)?";
    let part = r"([0-9]{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?";
    Regex::new(&format!(r"^{weekday}{part}([-/.,\s]+){part}[-/.,\s]+{part}(?:(?:t|,?\s+)(.+))?$")).ok()
});
/// Captures the hour, the minutes with the seconds, `am` or `pm`, a name for UTC, and an offset.
static TIME: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(r"^([0-9]{1,2})(:[0-9]{2}(?::[0-9]{2}(?:[.,][0-9]+)?)?)\s*([ap]m)?\s*(z|utc|gmt)?([-+][0-9:]+)?$").ok()
});

/// How to read a date such as `01/02/2024`.
#[derive(Clone, Copy, PartialEq)]
enum Order {
    DayFirst,
    MonthFirst,
}

/// The text in ISO 8601, read with the day first and then with the month first. An impossible reading is `None`.
pub fn readings(text: &str) -> [Option<String>; 2] {
    if calendar::parse_timestamp_ns(text).is_some() {
        return [Some(text.into()), Some(text.into())];
    }
    let text = text.to_lowercase();
    [read(&text, Order::DayFirst), read(&text, Order::MonthFirst)]
}

fn read(text: &str, order: Order) -> Option<String> {
    let found = DATE.as_ref()?.captures(text)?;
    let first = &found[1];
    let second = &found[3];
    let third = &found[4];
    // No country writes the month first with dots.
    let has_dots = found[2].starts_with('.');
    let (year, month, day) = if first.len() == 4 && first.parse::<u32>().is_ok() {
        (first, second, third)
    } else if month_named(first).is_some() {
        (third, first, second)
    } else if order == Order::DayFirst || has_dots || month_named(second).is_some() {
        (third, second, first)
    } else {
        (third, first, second)
    };
    let month = month_named(month).or(month.parse().ok())?;
    let day: u32 = day.parse().ok()?;
    let time = match found.get(5) {
        Some(spelled) => format!("T{}", time(spelled.as_str())?),
        None => String::new(),
    };
    let iso = format!("{year}-{month:02}-{day:02}{time}");
    calendar::parse_timestamp_ns(&iso)?;
    Some(iso)
}

/// The number of the month whose English name starts with these three or more lower-case letters, such as `sept`.
fn month_named(letters: &str) -> Option<u32> {
    let month: Month = letters.get(..3)?.parse().ok()?;
    month.name().to_ascii_lowercase().starts_with(letters).then_some(month.number_from_month())
}

/// Rewrites a time of day, such as `9:30 PM`, in ISO 8601.
pub fn time(text: &str) -> Option<String> {
    let text = text.to_lowercase();
    let found = TIME.as_ref()?.captures(&text)?;
    let hour: u32 = match (found[1].parse().ok()?, found.get(3).map(|half| half.as_str())) {
        (hour, None) => hour,
        (hour @ 1..=12, Some("am")) => hour % 12,
        (hour @ 1..=12, Some("pm")) => hour % 12 + 12,
        _ => return None,
    };
    let zone = match found.get(5) {
        Some(offset) => offset.as_str(),
        None if found.get(4).is_some() => "Z",
        None => "",
    };
    Some(format!("{hour:02}{}{zone}", found[2].replace(',', ".")))
}

#[cfg(test)]
mod tests {
    #[test]
    fn reads_both_ways() {
        for (text, day_first, month_first) in [
            ("2024/1/5", "2024-01-05", "2024-01-05"),
            ("05.01.2024 9:30", "2024-01-05T09:30", "2024-01-05T09:30"),
            ("Fri, January 5th, 2024 12:30:01 AM UTC", "2024-01-05T00:30:01Z", "2024-01-05T00:30:01Z"),
            ("5-Jan-2024", "2024-01-05", "2024-01-05"),
            ("5 Sept 2024", "2024-09-05", "2024-09-05"),
            ("5 Septic 2024", "", ""),
            ("05/01/2024", "2024-01-05", "2024-05-01"),
            ("13/01/2024", "2024-01-13", ""),
            ("05/01/24", "", ""),
            ("2024-01-05 10:00 EST", "", ""),
        ] {
            assert_eq!(super::readings(text).map(Option::unwrap_or_default), [day_first, month_first], "{text}");
        }
    }
}

//! Dates and times as people spell them: `2024/1/5`, `05.01.2024 9:30`, `Jan 5, 2024 9:30 PM`.

use std::sync::LazyLock;

use chrono::Month;
use regex::Regex;
use varved_core::schema::calendar;

static DATE: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let weekday = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+)?";
    let part = r"([0-9]{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?";
    Regex::new(&format!(r"^{weekday}{part}([-/.,\s]+){part}[-/.,\s]+{part}(?:(?:t|,?\s+)(.+))?$")).ok()
});
static TIME: LazyLock<Option<Regex>> = LazyLock::new(|| {
    Regex::new(r"^([0-9]{1,2})(:[0-9]{2}(?::[0-9]{2}(?:[.,][0-9]+)?)?)\s*([ap]m)?\s*(z|utc|gmt)?([-+][0-9:]+)?$").ok()
});

/// The moment in ISO 8601, if the text is one with the day first, and if it is one with the month first.
pub fn readings(text: &str) -> [Option<String>; 2] {
    if calendar::parse_timestamp_ns(text).is_some() {
        return [Some(text.into()), Some(text.into())];
    }
    let text = text.to_lowercase();
    [read(&text, true), read(&text, false)]
}

fn read(text: &str, is_day_first: bool) -> Option<String> {
    let found = DATE.as_ref()?.captures(text)?;
    let (first, second, third) = (&found[1], &found[3], &found[4]);
    let (year, month, day) = match () {
        _ if first.len() == 4 && first.parse::<u32>().is_ok() => (first, second, third),
        _ if month_named(first).is_some() => (third, first, second),
        // No country writes the month first with dots.
        _ if is_day_first || month_named(second).is_some() || found[2].starts_with('.') => (third, second, first),
        _ => (third, first, second),
    };
    let (month, day): (u32, u32) = (month_named(month).or(month.parse().ok())?, day.parse().ok()?);
    let time = match found.get(5) {
        Some(spelled) => format!("T{}", time(spelled.as_str())?),
        None => String::new(),
    };
    Some(format!("{year}-{month:02}-{day:02}{time}")).filter(|iso| calendar::parse_timestamp_ns(iso).is_some())
}

/// The number of the month whose English name starts with these three or more lower-case letters, such as `sept`.
fn month_named(letters: &str) -> Option<u32> {
    let month: Month = letters.get(..3)?.parse().ok()?;
    month.name().to_ascii_lowercase().starts_with(letters).then_some(month.number_from_month())
}

/// A time of day in ISO 8601.
pub fn time(text: &str) -> Option<String> {
    let text = text.to_lowercase();
    let found = TIME.as_ref()?.captures(&text)?;
    let hour: u32 = match (found[1].parse().ok()?, found.get(3)) {
        (hour, None) => hour,
        (hour @ 1..=12, Some(half)) => hour % 12 + if half.as_str() == "pm" { 12 } else { 0 },
        _ => return None,
    };
    let zone = found.get(5).map(|offset| offset.as_str()).or(found.get(4).map(|_| "Z")).unwrap_or_default();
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

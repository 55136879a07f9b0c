//! From the settings of Hudi's timestamp key generator to [`TimeFolders`].

use std::iter::Peekable;
use std::str::Chars;

use varved_core::time_folders::TimeFolders;
use varved_core::{Error, Result};

use crate::hudi::properties::Properties;

/// The generator's settings have one of these before their names. The second is from before Hudi 0.14.
pub const PREFIXES: [&str; 2] = ["keygen.timebased.", "deltastreamer.keygen.timebased."];
const SECOND_NS: i64 = 1_000_000_000;
/// Java's units of time, and their nanoseconds.
pub const UNITS: [(&str, i64); 7] = [
    ("MILLISECONDS", 1_000_000),
    ("SECONDS", SECOND_NS),
    ("MICROSECONDS", 1000),
    ("NANOSECONDS", 1),
    ("DAYS", 86_400 * SECOND_NS),
    ("HOURS", 3600 * SECOND_NS),
    ("MINUTES", 60 * SECOND_NS),
];

/// The unit is `None` if the properties do not tell it, as those of Hudi 0.x do not.
pub fn time_folders(properties: &Properties) -> Result<TimeFolders> {
    let get = |name: &str| PREFIXES.iter().find_map(|prefix| properties.get(&format!("{prefix}{name}")));
    let unit = match get("timestamp.type") {
        Some("EPOCHMILLISECONDS") => Some("MILLISECONDS"),
        Some("EPOCHMICROSECONDS") => Some("MICROSECONDS"),
        Some("UNIX_TIMESTAMP") => Some("SECONDS"),
        Some("SCALAR") => get("timestamp.scalar.time.unit").or(Some("SECONDS")),
        _ => None,
    };
    let unit = unit.and_then(|unit| UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit)));
    let delimiter = get("input.dateformat.list.delimiter.regex").unwrap_or(",").replace('\\', "");
    let inputs = get("input.dateformat").into_iter().flat_map(|list| list.split(&delimiter));
    let output = get("output.dateformat").ok_or_else(|| Error::input("the format of its folders is not stored"))?;
    Ok(TimeFolders {
        unit_ns: unit.map(|&(_, ns)| ns),
        input_patterns: inputs.map(|pattern| strftime_of(pattern.trim(), Use::Reading)).collect::<Result<_>>()?,
        input_zone: get("timezone").or(get("input.timezone")).map(zone_of),
        output_pattern: strftime_of(output, Use::Writing)?,
        output_zone: get("timezone").or(get("output.timezone")).map(zone_of),
    })
}

/// Java's `GMT+8:00` as `+08:00`. A zone's name stays as it is.
fn zone_of(java: &str) -> String {
    let Some((sign, offset)) = java.strip_prefix("GMT").and_then(|rest| rest.split_at_checked(1)) else {
        return java.into();
    };
    let hour_digits = if offset.len() > 2 { offset.len() - 2 } else { offset.len() };
    let (hours, minutes) = offset.split_once(':').or(offset.split_at_checked(hour_digits)).unwrap_or_default();
    format!("{sign}{hours:0>2}:{minutes:0>2}")
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Use {
    Reading,
    Writing,
}

/// A pattern of Joda-Time, such as `yyyy-MM-dd'T'HH`, as one of `strftime`.
fn strftime_of(joda: &str, purpose: Use) -> Result<String> {
    let mut pattern = String::new();
    let mut letters = joda.chars().peekable();
    while let Some(letter) = letters.next() {
        if !letter.is_ascii_alphabetic() {
            let text = if letter == '\'' { quoted(&mut letters) } else { letter.into() };
            pattern += &text.replace('%', "%%");
            continue;
        }
        let count = 1 + std::iter::from_fn(|| letters.next_if_eq(&letter)).count();
        let item = match (letter, count) {
            ('y' | 'Y', 2) => "%y",
            ('y' | 'Y', _) => "%Y",
            ('x', 4) => "%G",
            ('M', 1) => "%-m",
            ('M', 2) => "%m",
            ('M', 3) => "%b",
            ('M', _) => "%B",
            ('w', 1) => "%-V",
            ('w', 2) => "%V",
            ('D', 1) => "%-j",
            ('D', 3) => "%j",
            ('d', 1) => "%-d",
            ('d', 2) => "%d",
            ('E', 1..=3) => "%a",
            ('E', _) => "%A",
            ('a', _) => "%p",
            ('H', 1) => "%-H",
            ('H', 2) => "%H",
            ('h', 1) => "%-I",
            ('h', 2) => "%I",
            ('m', 1) => "%-M",
            ('m', 2) => "%M",
            ('s', 1) => "%-S",
            ('s', 2) => "%S",
            // Joda reads fewer digits of a fraction than its pattern has, and so does `%.f`.
            ('S', _) if purpose == Use::Reading && pattern.ends_with('.') => {
                pattern.pop();
                "%.f"
            }
            ('S', 3) => "%3f",
            ('Z', 1 | 2) if purpose == Use::Reading => "%#z",
            _ => return Err(Error::input(format!("varved cannot follow the `{letter}` in its time pattern `{joda}`"))),
        };
        pattern += item;
    }
    Ok(pattern)
}

/// The text after an opening quote. Two quotes in a row stand for one.
fn quoted(letters: &mut Peekable<Chars<'_>>) -> String {
    if letters.next_if_eq(&'\'').is_some() {
        return "'".into();
    }
    let mut text = String::new();
    while let Some(letter) = letters.next() {
        if letter == '\'' && letters.next_if_eq(&'\'').is_none() {
            break;
        }
        text.push(letter);
    }
    text
}

#[cfg(test)]
mod tests {
    use arrow::array::StringArray;
    use varved_core::schema::Kind;

    use super::*;

    /// The folder of a text, under settings of the generator that are separated by semicolons.
    fn folder(settings: &str, value: Option<&str>) -> String {
        let lines = String::from_iter(settings.split("; ").map(|line| format!("hoodie.keygen.timebased.{line}\n")));
        let formatter = time_folders(&Properties::parse(lines.as_bytes())).unwrap().formatter().unwrap();
        let mut folder = String::new();
        formatter.write(&mut folder, &Kind::String, &StringArray::from(vec![value]), 0);
        folder
    }

    #[test]
    fn a_text_is_read_in_its_zone_and_written_in_the_folders() {
        let halves = "input.dateformat=yyyy-MM-dd hh:mm:ss; output.dateformat=yyyy-MM-dd hh; timezone=GMT+8:00";
        assert_eq!(folder(halves, Some("2020-01-06 12:12:12")), "2020-01-06 12");
        assert_eq!(folder(halves, None), "1970-01-01 08");

        let two = "input.dateformat=yyyy-MM-dd'T'HH:mm:ssZ,yyyy-MM-dd'T'HH:mm:ss.SSSZ; output.dateformat=yyyyMMddHH";
        assert_eq!(folder(two, Some("2020-04-01T13:01:33.4-05:00")), "2020040113");
        assert_eq!(folder(&format!("{two}; output.timezone=UTC"), Some("2020-04-01T13:01:33-05:00")), "2020040118");
        assert_eq!(folder(&format!("{two}; output.timezone=Asia/Tokyo"), Some("2020-04-01T23:00:00Z")), "2020040208");

        assert_eq!(folder("input.dateformat=yyyyMM; output.dateformat='m''s 'M/d/yy", Some("202004")), "m's 4/1/20");
    }

    #[test]
    fn an_unknown_letter_is_named() {
        assert!(strftime_of("yyyy G", Use::Writing).unwrap_err().to_string().contains("the `G` in"));
    }
}

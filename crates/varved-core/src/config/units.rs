//! Sizes and spans of time, as people write them.

use std::time::Duration;

use serde::Deserialize;

/// Bytes, from text such as `"512MiB"` or `"1.5 GB"`.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Size(pub u64);

impl TryFrom<String> for Size {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let text = text.trim();
        let (number, unit) =
            text.split_at(text.find(|letter: char| !letter.is_ascii_digit() && letter != '.').unwrap_or(text.len()));
        let unit = unit.trim().to_ascii_lowercase();
        let factor = match unit.strip_suffix('b').unwrap_or(&unit).as_bytes() {
            [] => Some(1u64),
            [prefix, binary @ ..] if matches!(binary, [] | [b'i']) => {
                let base: u64 = if binary.is_empty() { 1000 } else { 1024 };
                b"kmgt".iter().position(|known| known == prefix).map(|at| base.pow(at as u32 + 1))
            }
            _ => None,
        };
        let bytes =
            number.parse::<f64>().ok().zip(factor).map(|(number, factor)| Self((number * factor as f64) as u64));
        bytes.ok_or_else(|| format!("`{text}` is no size such as \"512MiB\""))
    }
}

/// From text such as `"250ms"` or `"1h 30m"`.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Span(pub Duration);

impl Span {
    pub fn ms(self) -> i64 {
        self.0.as_millis() as i64
    }
}

impl TryFrom<String> for Span {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
        let span = humantime::parse_duration(text.trim())
            .map_err(|_| format!("`{text}` is no span of time such as \"10s\""))?;
        Ok(Self(span.min(CENTURY)))
    }
}

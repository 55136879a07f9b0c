//! Sizes and spans of time, as people write them.

use std::time::Duration;

use bytesize::ByteSize;
use serde::Deserialize;

/// Bytes, from text such as `"512MiB"` or `"1.5 GB"`.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Size(pub u64);

impl TryFrom<String> for Size {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let size: ByteSize =
            text.trim().parse().map_err(|_| format!("`{}` is no size such as \"512MiB\"", text.trim()))?;
        Ok(Self(size.as_u64()))
    }
}

/// A duration, from text such as `"250ms"` or `"1h 30m"`.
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

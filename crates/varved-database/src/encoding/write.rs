//! Writing a value in its encoding, as Avro.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use num_bigint::BigInt;
use varved_core::schema::calendar::INFINITE_DAYS;
use varved_core::schema::decimal;
use varved_core::varint::{write_bytes, write_long};

use super::{BinaryText, Encoding, TimeUnit, spelling};
use crate::value::Value;

/// The branches of the union that every value is.
const NULL: i64 = 0;
const NOT_NULL: i64 = 1;

impl Encoding {
    /// Appends a value. One that the encoding cannot express, such as a decimal's NaN, is null, as Debezium has it.
    #[inline]
    pub(crate) fn write(&self, value: &Value<'_>, out: &mut Vec<u8>) {
        let start = out.len();
        write_long(out, NOT_NULL);
        if self.try_write(value, out).is_none() {
            out.truncate(start);
            write_long(out, NULL);
        }
    }

    fn try_write(&self, value: &Value<'_>, out: &mut Vec<u8>) -> Option<()> {
        match (self, value) {
            (Self::Int | Self::Long | Self::Instant, Value::Int(number)) => write_long(out, *number),
            (Self::Text, Value::Text(text)) => write_bytes(out, text.as_bytes()),
            (Self::Bytes, Value::Bytes(bytes)) => write_bytes(out, bytes),
            (Self::Boolean, Value::Boolean(flag)) => out.push(u8::from(*flag)),
            (Self::Boolean, Value::Int(number)) => out.push(u8::from(*number != 0)),
            (Self::Boolean, Value::Bytes(bits)) => out.push(u8::from(bits.iter().any(|&byte| byte != 0))),
            (Self::Float, Value::Float(number)) => out.extend(number.to_le_bytes()),
            (Self::Double, Value::Double(number)) => out.extend(number.to_le_bytes()),
            (Self::Double, Value::Text(digits)) => out.extend(digits.parse::<f64>().ok()?.to_le_bytes()),
            (Self::Uuid, Value::Bytes(bytes)) => {
                let uuid = uuid::Uuid::from_slice(bytes).ok()?.hyphenated();
                write_bytes(out, uuid.encode_lower(&mut uuid::Uuid::encode_buffer()).as_bytes());
            }
            (Self::BytesAsText(mode), Value::Bytes(bytes)) => write_bytes(out, mode.spell(bytes).as_bytes()),
            (Self::Decimal(size), Value::Text(digits)) => write_unscaled(out, digits, size.scale)?,
            (Self::UnsignedDecimal, Value::Int(number)) => write_unscaled(out, &number.cast_unsigned().to_string(), 0)?,
            (Self::VariableDecimal, Value::Text(digits)) => {
                let scale = digits.split_once('.').map_or(0, |(_, fraction)| fraction.trim_end_matches('0').len());
                Self::Int.write(&Value::Int(scale as i64), out);
                write_long(out, NOT_NULL);
                write_unscaled(out, digits, scale as i32)?;
            }
            (Self::DecimalAsText, Value::Text(digits)) => write_bytes(out, spelling::decimal(digits).as_bytes()),
            (Self::Date, Value::Int(days)) => {
                write_long(out, (*days).clamp((-INFINITE_DAYS).into(), INFINITE_DAYS.into()))
            }
            (Self::Time(unit) | Self::Timestamp(unit), Value::Int(micros)) => write_long(out, unit.count(*micros)),
            (Self::ZonedTime, Value::Int(micros)) => write_bytes(out, spelling::zoned_time(*micros).as_bytes()),
            (Self::ZonedTimestamp { digits }, Value::Int(micros)) => {
                write_bytes(out, spelling::zoned_timestamp(*micros, *digits).as_bytes());
            }
            (Self::Duration, &Value::Interval { months, days, micros }) => {
                write_long(out, spelling::Interval::new(months, days, micros).approximate_micros());
            }
            (Self::IntervalAsText, &Value::Interval { months, days, micros }) => {
                write_bytes(out, spelling::Interval::new(months, days, micros).to_string().as_bytes());
            }
            (Self::Bits { is_padded: true, .. }, Value::Bytes(bits)) => write_bytes(out, bits),
            (Self::Bits { .. }, Value::Bytes(bits)) => {
                write_bytes(out, &bits[..bits.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]);
            }
            (Self::MapAsJson, Value::Named(entries)) => write_bytes(out, spelling::json_object(entries).as_bytes()),
            (Self::List(item), Value::List(items)) => write_block(out, items, |value, out| item.write(value, out)),
            (Self::Map(of), Value::Named(entries)) => write_block(out, entries, |(key, value), out| {
                write_bytes(out, key.as_bytes());
                of.write(value, out);
            }),
            (Self::Struct(fields), Value::Named(values)) => {
                for (name, encoding) in fields {
                    let value = values.iter().find(|(given, _)| given == name);
                    encoding.write(value.map_or(&Value::Null, |(_, value)| value), out);
                }
            }
            _ => return None,
        }
        Some(())
    }
}

/// Writes the items of an array or a map, after their count. A count of 0 ends them.
fn write_block<T>(out: &mut Vec<u8>, items: &[T], write: impl Fn(&T, &mut Vec<u8>)) {
    if !items.is_empty() {
        write_long(out, items.len() as i64);
        items.iter().for_each(|item| write(item, out));
    }
    write_long(out, 0);
}

/// Writes a decimal without its point, in the fewest bytes of big-endian two's complement.
fn write_unscaled(out: &mut Vec<u8>, digits: &str, scale: i32) -> Option<()> {
    if let Some(unscaled) = decimal::parse(digits, scale.max(0)).filter(|_| scale >= 0) {
        let sign_bits = if unscaled < 0 { unscaled.leading_ones() } else { unscaled.leading_zeros() };
        write_bytes(out, &unscaled.to_be_bytes()[(sign_bits as usize - 1) / 8..]);
        return Some(());
    }
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let number: BigInt = format!("{whole}{fraction}").parse().ok()?;
    let shift = scale - fraction.len() as i32;
    let power = BigInt::from(10).pow(shift.unsigned_abs());
    let unscaled = if shift < 0 { number / power } else { number * power };
    write_bytes(out, &unscaled.to_signed_bytes_be());
    Some(())
}

impl TimeUnit {
    /// Microseconds in this unit. An infinite timestamp stays at the end of the range.
    fn count(self, micros: i64) -> i64 {
        match self {
            _ if micros.unsigned_abs() >= i64::MAX.unsigned_abs() => micros,
            Self::Milli => micros.div_euclid(1000),
            Self::Micro => micros,
            Self::Nano => micros.saturating_mul(1000),
        }
    }
}

impl BinaryText {
    fn spell(self, bytes: &[u8]) -> String {
        match self {
            Self::Base64 => STANDARD.encode(bytes),
            Self::UrlSafeBase64 => URL_SAFE.encode(bytes),
            Self::Hex => hex::encode(bytes),
        }
    }

    /// The mode in which these values were spelled.
    pub fn of_samples(samples: &[&str]) -> Self {
        let has = |test: fn(u8) -> bool| samples.iter().any(|sample| sample.bytes().any(test));
        if has(|byte| b"-_".contains(&byte)) {
            Self::UrlSafeBase64
        } else if has(|_| true) && !has(|byte| !matches!(byte, b'0'..=b'9' | b'a'..=b'f')) {
            Self::Hex
        } else {
            Self::Base64
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decimal_has_the_bytes_that_java_gives_it() {
        let bytes = |digits, scale| {
            let mut out = Vec::new();
            write_unscaled(&mut out, digits, scale).map(|()| out[1..].to_vec())
        };
        assert_eq!(bytes("0.00", 2), Some(vec![0]));
        assert_eq!(bytes("1.27", 2), Some(vec![0x7f]));
        assert_eq!(bytes("1.28", 2), Some(vec![0, 0x80]));
        assert_eq!(bytes("-1.28", 2), Some(vec![0x80]));
        assert_eq!(bytes("-1.29", 2), Some(vec![0xff, 0x7f]));
        assert_eq!(bytes("1200", -2), Some(vec![12]));
        assert_eq!(bytes("340282366920938463463374607431768211456", 0), Some([vec![1], vec![0; 16]].concat()));
        assert_eq!(bytes("NaN", 2), None);
    }
}

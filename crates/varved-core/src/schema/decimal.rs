//! Exact decimals. None passes through a float.

/// The most digits that stock readers allow.
pub const MAX_PRECISION: u8 = 38;

/// Writes an integer's digits with the point `scale` places from the right.
pub fn write(out: &mut String, unscaled: &str, scale: i32) {
    let digits = unscaled.trim_start_matches('-');
    out.push_str(&unscaled[..unscaled.len() - digits.len()]);
    let places = scale.unsigned_abs() as usize;
    if scale <= 0 {
        out.push_str(digits);
        if digits != "0" {
            out.extend(std::iter::repeat_n('0', places));
        }
        return;
    }
    let (whole, fraction) = digits.split_at(digits.len().saturating_sub(places));
    out.push_str(if whole.is_empty() { "0" } else { whole });
    out.push('.');
    out.extend(std::iter::repeat_n('0', places - fraction.len()));
    out.push_str(fraction);
}

/// The unscaled value of text such as `-1.5` or `1E+3`, if it is exact at this scale.
pub fn parse(text: &str, scale: i32) -> Option<i128> {
    let (number, exponent) = match text.split_once(['e', 'E']) {
        Some((number, exponent)) => (number, exponent.parse::<i16>().ok()?),
        None => (text, 0),
    };
    let unsigned = number.strip_prefix('-').unwrap_or(number);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    if whole.is_empty() && fraction.is_empty() {
        return None;
    }
    let fraction = fraction.trim_end_matches('0');
    let mut value: i128 = 0;
    for digit in whole.chars().chain(fraction.chars()) {
        value = value.checked_mul(10)?.checked_add(digit.to_digit(10)?.into())?;
    }
    let value = if unsigned.len() < number.len() { -value } else { value };
    shift(value, scale + i32::from(exponent) - i32::try_from(fraction.len()).ok()?)
}

/// Multiplies by a power of ten, if the result is exact.
pub fn shift(value: i128, places: i32) -> Option<i128> {
    if value == 0 || places == 0 {
        return Some(value);
    }
    let factor = 10i128.checked_pow(places.unsigned_abs())?;
    if places > 0 { value.checked_mul(factor) } else { (value % factor == 0).then(|| value / factor) }
}

/// Reads big-endian two's complement.
pub fn from_bytes(bytes: &[u8]) -> Option<i128> {
    let fill = if *bytes.first()? >= 0x80 { 0xff } else { 0 };
    let (padding, tail) = bytes.split_at(bytes.len().saturating_sub(16));
    let mut wide = [fill; 16];
    wide[16 - tail.len()..].copy_from_slice(tail);
    let value = i128::from_be_bytes(wide);
    let fits_i128 = padding.iter().all(|&byte| byte == fill) && (value < 0) == (fill != 0);
    fits_i128.then_some(value)
}

pub fn fits(unscaled: i128, precision: u8) -> bool {
    unscaled.unsigned_abs() < 10u128.pow(precision.into())
}

/// The fewest bytes that hold any decimal of this precision.
pub fn size_in_bytes(precision: u8) -> usize {
    let bits = 128 - (10u128.pow(precision.into()) - 1).leading_zeros() as usize;
    (bits + 1).div_ceil(8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_plain_text() {
        let spelled = [("-4", 2), ("733", 2), ("0", 1), ("12", -2), ("0", -2), ("5", 0)].map(|(digits, scale)| {
            let mut out = String::new();
            write(&mut out, digits, scale);
            out
        });
        assert_eq!(spelled, ["-0.04", "7.33", "0.0", "1200", "0", "5"]);
    }

    #[test]
    fn parses_only_what_is_exact() {
        let parsed = ["1.5", "-0.010", "1E+3", "12e-2", "1.005", "", "-", "1,5", "1e99"].map(|text| parse(text, 2));
        assert_eq!(parsed, [Some(150), Some(-1), Some(100_000), Some(12), None, None, None, None, None]);
    }

    #[test]
    fn reads_twos_complement() {
        assert_eq!([from_bytes(&[0x04, 0x08]), from_bytes(&[0xfc]), from_bytes(&[])], [Some(1032), Some(-4), None]);
        assert_eq!([from_bytes(&[0xff; 20]), from_bytes(&[0x01; 17])], [Some(-1), None]);
        assert_eq!([2, 3, 9, 10, 18, 19, 38].map(size_in_bytes), [1, 2, 4, 5, 8, 9, 16]);
    }
}

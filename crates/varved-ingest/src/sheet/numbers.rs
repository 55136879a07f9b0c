//! Reads numbers as people spell them: `1,234.50`, `1.234,50`, `1 234,5`.

/// The index in [`readings`] of the reading with a decimal point.
pub const DECIMAL_POINT: usize = 0;

/// The number in plain spelling, read with a decimal point and then with a decimal comma. An impossible reading is
/// `None`.
pub fn readings(text: &str) -> [Option<String>; 2] {
    [read(text, '.', ','), read(text, ',', '.')]
}

fn read(text: &str, mark: char, other_mark: char) -> Option<String> {
    let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    let (sign, text) = match text.strip_prefix(['-', '\u{2212}']) {
        Some(rest) => ("-", rest),
        None => ("", text.strip_prefix('+').unwrap_or(text)),
    };
    let (number, exponent) = text.split_at(text.find(['e', 'E']).unwrap_or(text.len()));
    let (whole, fraction) = number.split_once(mark).unwrap_or((number, ""));
    let is_exponent = exponent.is_empty() || exponent[1..].parse::<i16>().is_ok();
    if !is_exponent || !is_digits(fraction) || whole.len() + fraction.len() == 0 {
        return None;
    }
    let point = if fraction.is_empty() { "" } else { "." };
    if is_digits(whole) {
        return Some([sign, whole, point, fraction, exponent].concat());
    }
    // The whole part is not plain digits, so it must be digits in groups.
    let separator =
        [other_mark, ' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}'].into_iter().find(|&one| whole.contains(one))?;
    let groups: Vec<&str> = whole.split(separator).collect();
    let fits = |(at, group): (usize, &&str)| match at {
        0 => (1..=3).contains(&group.len()) && !group.starts_with('0'),
        // India groups by two before the last three.
        _ => group.len() == 3 || (group.len() == 2 && separator == ',' && at + 1 < groups.len()),
    };
    let digits = groups.concat();
    if !is_digits(&digits) || !groups.iter().enumerate().all(fits) {
        return None;
    }
    Some([sign, &digits, point, fraction, exponent].concat())
}

#[cfg(test)]
mod tests {
    #[test]
    fn reads_both_ways() {
        for (text, with_point, with_comma) in [
            ("-12", "-12", "-12"),
            ("1,234.50", "1234.50", ""),
            ("1.234,50", "", "1234.50"),
            ("1 234,5", "", "1234.5"),
            ("1,234", "1234", "1.234"),
            ("0,125", "", "0.125"),
            ("12,34,567", "1234567", ""),
            ("1.5e3", "1.5e3", ""),
            ("10.0.0.1", "", ""),
            ("e5", "", ""),
        ] {
            assert_eq!(super::readings(text).map(Option::unwrap_or_default), [with_point, with_comma], "{text}");
        }
    }
}

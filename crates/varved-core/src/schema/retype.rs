//! Giving values a type that may not hold them all, as the `types` setting and `alter --type` do.
//!
//! A value is spelled as `read` prints it, and parsed as the new type. So any two types convert by the same rules as
//! the values in a user's files.

use arrow::array::{Array, ArrayRef, RecordBatch};
use serde::{Deserialize, Serialize};

use super::text::write_text;
use super::{Column, Kind, convert, decimal, parse};
use crate::{Error, Result};

/// Computes an SQL expression for each of some rows, which have these columns. It gives the results with their type.
pub type Evaluate = fn(&str, &[Column], &RecordBatch) -> Result<(ArrayRef, Kind)>;

/// What becomes of a value that is more precise than the new type.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Excess {
    /// It does not fit.
    Refuse,
    /// As in SQL's casts, a number is rounded half away from zero, and a timestamp is cut to its date.
    Round,
}

/// Values in their new type.
pub struct Retyped {
    pub values: ArrayRef,
    /// The rows whose value does not fit, in order. They are null in `values`.
    pub misfits: Vec<usize>,
}

/// What `alter --type` did to a column's stored values. Records that still have the old type get the same done to them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conversion {
    /// The column as it was.
    pub from: Column,
    pub to: Kind,
    /// An SQL expression over a row in its old types, which gives the new value.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub using: Option<String>,
}

impl Conversion {
    /// Whether a record's column still has the type from before the conversion.
    pub fn applies_to(&self, sent: &Column) -> bool {
        let was_held = holds(&self.from.kind, &sent.kind) && !holds(&self.to, &sent.kind);
        sent.kind == self.from.kind || (sent.is_fitted && self.from.is_fitted) || was_held
    }

    /// Converts the column at `place` of these rows.
    pub fn apply(
        &self,
        columns: &[Column],
        rows: &RecordBatch,
        place: usize,
        evaluate: Option<Evaluate>,
    ) -> Result<Retyped> {
        let kind = &columns[place].kind;
        let Some(expression) = &self.using else { return retype(rows.column(place), kind, &self.to, Excess::Round) };
        let evaluate = evaluate.ok_or_else(|| Error::internal("nothing here evaluates SQL"))?;
        if let Ok((results, kind)) = evaluate(expression, columns, rows) {
            return retype(&results, &kind, &self.to, Excess::Round);
        }
        // One bad value fails the expression for all rows, so each row is tried alone.
        let mut texts = vec![None; rows.num_rows()];
        let mut failed = Vec::new();
        for (row, text) in texts.iter_mut().enumerate() {
            match evaluate(expression, columns, &rows.slice(row, 1)) {
                Ok((result, kind)) => *text = spelled(&result, 0, &kind, &self.to, Excess::Round),
                Err(_) => failed.push(row),
            }
        }
        let mut retyped = parsed(texts, &self.to)?;
        retyped.misfits.extend(failed);
        retyped.misfits.sort_unstable();
        Ok(retyped)
    }
}

/// Whether the type `wide` holds every value of `narrow`.
pub fn holds(wide: &Kind, narrow: &Kind) -> bool {
    Column::new("", wide.clone())
        .widened(&Column::new("", narrow.clone()), false)
        .is_some_and(|both| both.kind == *wide)
}

pub fn retype(values: &ArrayRef, from: &Kind, to: &Kind, excess: Excess) -> Result<Retyped> {
    if holds(to, from)
        && let Ok(values) = convert(values, from, &Column::new("", to.clone()))
    {
        return Ok(Retyped { values, misfits: Vec::new() });
    }
    parsed((0..values.len()).map(|row| spelled(values, row, from, to, excess)).collect(), to)
}

/// One value as the text from which the type `to` is parsed.
fn spelled(values: &ArrayRef, row: usize, from: &Kind, to: &Kind, excess: Excess) -> Option<String> {
    if values.is_null(row) {
        return None;
    }
    let mut text = String::new();
    write_text(&mut text, from, values, row);
    if *to == Kind::String {
        return Some(text);
    }
    let text = text.trim();
    let rounds = excess == Excess::Round;
    let rounded_text = match (from, to) {
        (Kind::Boolean, _) if to.is_number() => Some(u8::from(text == "true").to_string()),
        (Kind::Timestamp | Kind::TimestampTz, Kind::Date) if rounds => text.split_once('T').map(|(day, _)| day.into()),
        (_, Kind::Decimal(_, scale)) if rounds => rounded(text, *scale),
        (_, Kind::Int | Kind::Long) if rounds && from.is_number() => rounded(text, 0),
        _ if to.is_number() => text.strip_prefix('+').map(String::from),
        _ => None,
    };
    Some(rounded_text.unwrap_or_else(|| text.into()))
}

/// A number with this many places. `None` if the text is no number.
fn rounded(text: &str, scale: u8) -> Option<String> {
    let has_exponent = text.contains(['e', 'E']);
    let plain = if has_exponent { text.parse::<f64>().ok()?.to_string() } else { text.trim_start_matches('+').into() };
    let (whole, fraction) = plain.split_once('.').unwrap_or((&plain, ""));
    if !fraction.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let (kept, cut) = fraction.split_at(fraction.len().min(scale.into()));
    let mut unscaled = decimal::parse(&format!("{whole}.{kept}"), scale.into())?;
    if cut.starts_with(|digit| digit >= '5') {
        unscaled = unscaled.checked_add(if whole.starts_with('-') { -1 } else { 1 })?;
    }
    let mut out = String::new();
    decimal::write(&mut out, &unscaled.to_string(), scale.into());
    Some(out)
}

fn parsed(mut texts: Vec<Option<String>>, kind: &Kind) -> Result<Retyped> {
    if let Ok(values) = parse::column(kind, &texts) {
        return Ok(Retyped { values, misfits: Vec::new() });
    }
    let misfits: Vec<usize> = (0..texts.len()).filter(|&row| parse::column(kind, &texts[row..=row]).is_err()).collect();
    for &row in &misfits {
        texts[row] = None;
    }
    let values =
        parse::column(kind, &texts).map_err(|_| Error::internal("values that fit alone do not fit together"))?;
    Ok(Retyped { values, misfits })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The text of a value after its conversion, or `None` if it does not fit.
    fn converted(text: &str, from: Kind, to: Kind, excess: Excess) -> Option<String> {
        let values = parse::column(&from, &[Some(text.into())]).unwrap();
        let Retyped { values, misfits } = retype(&values, &from, &to, excess).unwrap();
        let mut out = String::new();
        write_text(&mut out, &to, &values, 0);
        misfits.is_empty().then_some(out)
    }

    #[test]
    fn values_convert_as_sql_casts_them() {
        let cents = || Kind::Decimal(10, 2);
        for (text, from, to, expected) in [
            (" 007 ", Kind::String, Kind::Int, Some("7")),
            ("+7", Kind::String, Kind::Long, Some("7")),
            ("12.5", Kind::String, Kind::Int, None),
            ("", Kind::String, Kind::Int, None),
            ("3000000000", Kind::Long, Kind::Int, None),
            ("1.005", Kind::Decimal(9, 3), cents(), Some("1.01")),
            ("-0.005", Kind::Decimal(9, 3), cents(), Some("-0.01")),
            ("1.004", Kind::String, cents(), Some("1.00")),
            ("1e-7", Kind::Double, cents(), Some("0.00")),
            ("2.5", cents(), Kind::Int, Some("3")),
            ("true", Kind::Boolean, Kind::String, Some("true")),
            ("true", Kind::Boolean, cents(), Some("1.00")),
            ("yes", Kind::String, Kind::Boolean, Some("true")),
            ("2026-03-01T23:59:00", Kind::Timestamp, Kind::Date, Some("2026-03-01")),
        ] {
            assert_eq!(converted(text, from, to, Excess::Round).as_deref(), expected, "{text}");
        }
    }

    #[test]
    fn a_value_that_would_be_rounded_can_be_refused() {
        assert_eq!(converted("1.005", Kind::Decimal(9, 3), Kind::Decimal(10, 2), Excess::Refuse), None);
        assert_eq!(converted("1.500", Kind::Decimal(9, 3), Kind::Decimal(10, 2), Excess::Refuse).unwrap(), "1.50");
    }
}

//! Converts a file's cells to a column's type. A value that cannot be converted exactly is an error.

use arrow::array::{Array, ArrayRef};
use varved_core::schema::text::write_text;
use varved_core::schema::{Kind, calendar, parse};

use super::profile::{Spelling, is_null};
use crate::sheet::numbers::DECIMAL_POINT;
use crate::sheet::{Cells, dates, numbers};

/// The index of a row in its batch, and what is wrong with that row.
pub type RowError = (usize, String);

pub fn column(cells: &Cells, kind: &Kind, spelling: Spelling) -> Result<ArrayRef, RowError> {
    let spelled: Vec<Option<String>>;
    let (texts, spelling) = match cells {
        Cells::Parquet(own, array) if own == kind || (own.arrow() == kind.arrow() && kind.is_date_or_timestamp()) => {
            return Ok(array.clone());
        }
        Cells::Parquet(own, array) => {
            spelled = (0..array.len()).map(|row| as_text(own, array, row)).collect::<Result<_, _>>()?;
            (&spelled, Spelling { mark: Some(DECIMAL_POINT), ..spelling })
        }
        Cells::Json { texts, .. } => (texts, Spelling { mark: spelling.mark.or(Some(DECIMAL_POINT)), ..spelling }),
        Cells::Csv(texts) => (texts, spelling),
    };
    let row_error = |row: usize, cause: String| {
        let text = texts[row].as_deref().unwrap_or_default();
        let shown: String = text.chars().take(40).flat_map(char::escape_debug).collect();
        (row, format!("`{shown}` {cause}"))
    };
    let inexact = |row| row_error(row, format!("is no exact {kind}"));
    if *kind == Kind::String {
        return parse::column(kind, texts).map_err(inexact);
    }
    let is_csv = matches!(cells, Cells::Csv(_));
    // Base64 may be empty, and a program's base64 may happen to spell a word such as `null`.
    let is_base64 = |text: &str| *kind == Kind::Bytes && (text.is_empty() || !is_csv);
    let mut plain_texts = Vec::with_capacity(texts.len());
    for (row, text) in texts.iter().enumerate() {
        plain_texts.push(match text.as_deref().map(str::trim) {
            Some(text) if !is_null(text) || is_base64(text) => {
                Some(plain(text, kind, spelling, is_csv).map_err(|cause| row_error(row, cause))?)
            }
            _ => None,
        });
    }
    parse::column(kind, &plain_texts).map_err(inexact)
}

fn as_text(kind: &Kind, array: &ArrayRef, row: usize) -> Result<Option<String>, RowError> {
    if array.is_null(row) {
        return Ok(None);
    }
    if let Some(bytes) = arrow::array::AsArray::as_binary_opt::<i32>(array) {
        return String::from_utf8(bytes.value(row).into()).map(Some).map_err(|_| (row, "its bytes are no text".into()));
    }
    let mut text = String::new();
    write_text(&mut text, kind, array, row);
    Ok(Some(text))
}

/// Rewrites a value in the spelling that `parse` takes. Text that has no reading is left for `parse` to refuse.
fn plain(text: &str, kind: &Kind, spelling: Spelling, is_csv: bool) -> Result<String, String> {
    let (readings, choice, advice) = match kind {
        Kind::Time if calendar::parse_time_ns(text).is_none() => return Ok(dates::time(text).unwrap_or(text.into())),
        Kind::Int | Kind::Long if is_csv && text.contains("E+") => {
            return Err("may have lost digits in a spreadsheet; save the column as text".into());
        }
        _ if kind.is_number() => {
            let is_point = !spelling.may_be_continental && !text.contains(',');
            let mark = if is_point { spelling.mark.or(Some(DECIMAL_POINT)) } else { spelling.mark };
            (numbers::readings(text), mark, "--decimal point or --decimal comma")
        }
        _ if kind.is_date_or_timestamp() => {
            let is_compact = text.len() == 8 && text.bytes().all(|byte| byte.is_ascii_digit());
            let readings = if is_compact {
                dates::readings(&format!("{}-{}-{}", &text[..4], &text[4..6], &text[6..]))
            } else {
                dates::readings(text)
            };
            (readings, spelling.order, "--date-order dmy or --date-order mdy")
        }
        _ => return Ok(text.into()),
    };
    let reading = match (readings, choice) {
        ([None, None], _) if kind.is_date_or_timestamp() => {
            return Err("is no date with a year of four digits, such as 2024-01-31".into());
        }
        ([None, None], _) => return Ok(text.into()),
        ([Some(one), Some(other)], None) if one != other => {
            return Err(format!("may be {one} or {other}; give {advice}"));
        }
        ([first, second], None) => first.or(second),
        (mut readings, Some(choice)) => readings[choice].take(),
    };
    let reading = reading.ok_or("is spelled unlike the other values, or unlike the options say")?;
    let is_midnight = |time: &str| time.bytes().all(|byte| b"0:.Z".contains(&byte));
    Ok(match reading.split_once(['T', ' ']) {
        Some((date, time)) if *kind == Kind::Date && is_midnight(time) => date.into(),
        _ => reading,
    })
}

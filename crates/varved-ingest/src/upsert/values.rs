//! A file's cells as a column's values. Each is exact, or refused with the reason.

use arrow::array::{Array, ArrayRef};
use varved_core::schema::text::write_text;
use varved_core::schema::{Kind, calendar, parse};

use super::survey::{Spelling, is_null};
use crate::sheet::{Cells, dates, numbers};

/// A row of the sheet, and what is wrong with it.
pub type Refusal = (usize, String);

pub fn column(cells: &Cells, kind: &Kind, spelling: Spelling) -> Result<ArrayRef, Refusal> {
    let spelled: Vec<Option<String>>;
    let (texts, spelling) = match cells {
        Cells::Values(own, array) if own == kind || (own.arrow() == kind.arrow() && kind.is_moment()) => {
            return Ok(array.clone());
        }
        Cells::Values(own, array) => {
            spelled = (0..array.len()).map(|row| as_text(own, array, row)).collect::<Result<_, _>>()?;
            (&spelled, Spelling { mark: Some(0), ..spelling })
        }
        Cells::Json(texts, _) => (texts, Spelling { mark: spelling.mark.or(Some(0)), ..spelling }),
        Cells::Typed(texts) => (texts, spelling),
    };
    let refusal = |row: usize, cause: String| {
        let text = texts[row].as_deref().unwrap_or_default();
        let shown: String = text.chars().take(40).flat_map(char::escape_debug).collect();
        (row, format!("`{shown}` {cause}"))
    };
    let misfit = |row| refusal(row, format!("is no exact {kind}"));
    if *kind == Kind::String {
        return parse::column(kind, texts).map_err(misfit);
    }
    let is_typed = matches!(cells, Cells::Typed(_));
    let respell = |(row, text): (usize, &Option<String>)| {
        let text = text
            .as_deref()
            .map(str::trim)
            .filter(|text| !is_null(text) || (*kind == Kind::Bytes && (text.is_empty() || !is_typed)));
        text.map(|text| plain(text, kind, spelling, is_typed).map_err(|cause| refusal(row, cause))).transpose()
    };
    parse::column(kind, &texts.iter().enumerate().map(respell).collect::<Result<Vec<_>, _>>()?).map_err(misfit)
}

fn as_text(kind: &Kind, array: &ArrayRef, row: usize) -> Result<Option<String>, Refusal> {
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

/// The text as `parse` takes it. One that cannot be mended is left for that to refuse.
fn plain(text: &str, kind: &Kind, spelling: Spelling, is_typed: bool) -> Result<String, String> {
    let (readings, choice, advice) = match kind {
        Kind::Time if calendar::parse_time_ns(text).is_none() => return Ok(dates::time(text).unwrap_or(text.into())),
        Kind::Int | Kind::Long if is_typed && text.contains("E+") => {
            return Err("may have lost digits in a spreadsheet; save the column as text".into());
        }
        _ if kind.is_number() => {
            let is_point = !spelling.may_be_continental && !text.contains(',');
            (numbers::readings(text), spelling.mark.or(is_point.then_some(0)), "--decimal point or --decimal comma")
        }
        _ if kind.is_moment() => {
            let is_compact = text.len() == 8 && text.bytes().all(|byte| byte.is_ascii_digit());
            let dashed = is_compact.then(|| format!("{}-{}-{}", &text[..4], &text[4..6], &text[6..]));
            (dates::readings(dashed.as_deref().unwrap_or(text)), spelling.order, "--date-order dmy or --date-order mdy")
        }
        _ => return Ok(text.into()),
    };
    let reading = match (readings, choice) {
        ([None, None], _) if kind.is_moment() => {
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

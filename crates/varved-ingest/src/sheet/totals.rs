//! Finds rows of totals, such as `Total,,300`, which a spreadsheet has below its data.
//!
//! Nothing in a CSV file marks such a row, and a real key may be "Total" too. So a row that looks like one is never
//! stored or left out on a guess: the user says which.

use std::collections::HashSet;
use std::sync::LazyLock;

use varved_core::schema::{CHANGE_COLUMN, stored_name};
use varved_core::{Error, Result};

use super::{Cells, Sheet, Sheets, numbers};

/// What spreadsheets and their users call a row of totals, in lower case. A label starts or ends with one of them.
const WORDS: &str = "total totals subtotal subtotals grandtotal tot ttl sum sums overall average avg mean count \
    summe gesamt gesamtsumme gesamtergebnis ergebnis zwischensumme insgesamt totaux somme totale totali totales totais \
    suma soma somma totaal eindtotaal subtotaal totalt summa totalsumma yhteensä razem ogółem celkem součet spolu \
    összesen végösszeg toplam jumlah ukupno tổng итого итог всего сумма разом всього σύνολο σ ∑ المجموع الإجمالي סה\"כ कुल รวม";
/// Such words in scripts that put no space between words. A label ends with one of them.
const ENDINGS: [&str; 11] = ["合计", "总计", "小计", "汇总", "合計", "総計", "總計", "小計", "集計", "합계", "총계"];

/// What becomes of a row that looks like the totals of others.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Totals {
    #[default]
    Refuse,
    Skip,
    Keep,
}

/// A summary of one column over the data rows above the current row.
#[derive(Default, Clone)]
struct ColumnSummary {
    sum: f64,
    numbers: u64,
    has_text: bool,
    has_blank: bool,
}

struct Finder {
    totals: Totals,
    key: Vec<String>,
    above: Vec<ColumnSummary>,
}

/// Passes the sheets of a CSV file on, and treats each row of totals as `totals` says.
pub fn apply(sheets: Sheets, key: &[String], totals: Totals) -> Sheets {
    if totals == Totals::Keep {
        return sheets;
    }
    let mut finder = Finder { totals, key: key.to_vec(), above: Vec::new() };
    let mut sheets = sheets.peekable();
    Box::new(std::iter::from_fn(move || {
        let sheet = sheets.next()?;
        let ends_file = sheets.peek().is_none();
        Some(sheet.and_then(|sheet| finder.apply_to(sheet, ends_file)))
    }))
}

impl Finder {
    fn apply_to(&mut self, mut sheet: Sheet, ends_file: bool) -> Result<Sheet> {
        // A file with `_change` is a pull's output, which has no totals.
        if sheet.columns.iter().any(|(name, _)| name.eq_ignore_ascii_case(CHANGE_COLUMN)) {
            return Ok(sheet);
        }
        let is_key = |name: &str| self.key.iter().any(|key| key.eq_ignore_ascii_case(&stored_name(name)));
        let in_key: Vec<bool> = sheet.columns.iter().map(|(name, _)| is_key(name)).collect();
        self.above.resize(in_key.len(), ColumnSummary::default());

        let mut is_data = Vec::new();
        for (row, line) in sheet.lines.iter().enumerate() {
            let cells: Vec<&str> = sheet.columns.iter().map(|(_, cells)| text_at(cells, row)).collect();
            let is_last = ends_file && row + 1 == sheet.lines.len();
            let is_totals = self.looks_like_totals(&cells, &in_key, is_last);
            if is_totals && self.totals == Totals::Refuse {
                return Err(Error::input(format!(
                    "line {line}: it looks like a row of totals; give --totals skip to leave such rows out, or --totals keep if they are data"
                )));
            }
            if is_totals {
                sheet.lines_of_totals.push(*line);
            } else {
                for (above, cell) in self.above.iter_mut().zip(cells) {
                    above.add(cell);
                }
            }
            is_data.push(!is_totals);
        }
        if !sheet.lines_of_totals.is_empty() {
            keep_where(&mut sheet.lines, &is_data);
            for (_, cells) in &mut sheet.columns {
                if let Cells::Csv(texts) = cells {
                    keep_where(texts, &is_data);
                }
            }
        }
        Ok(sheet)
    }

    fn looks_like_totals(&self, cells: &[&str], in_key: &[bool], is_last: bool) -> bool {
        let labels = || (0..cells.len()).filter(|&at| in_key[at]);
        let is_labelled = labels().any(|at| names_totals(cells[at]));
        if !is_labelled && !is_last {
            return false;
        }
        let values = || (0..cells.len()).filter(|&at| !in_key[at]);
        let adds_up = values().any(|at| self.above[at].adds_up_to(cells[at]));
        let has_only_figures = values().any(|at| is_figure(cells[at])) && !values().any(|at| is_words(cells[at]));
        let has_gap = cells.iter().zip(&self.above).any(|(cell, above)| cell.is_empty() && !above.has_blank);
        if is_labelled {
            return adds_up || (has_only_figures && (is_last || has_gap));
        }
        // The last row may have a label that `WORDS` lacks, such as "All regions", so it needs every other sign.
        labels().any(|at| cells[at].len() > 2 && is_words(cells[at])) && adds_up && has_only_figures && has_gap
    }
}

impl ColumnSummary {
    fn add(&mut self, cell: &str) {
        if cell.is_empty() {
            self.has_blank = true;
        } else if !self.has_text {
            match number(cell) {
                Some(value) => {
                    self.sum += value;
                    self.numbers += 1;
                }
                None => self.has_text = true,
            }
        }
    }

    fn adds_up_to(&self, cell: &str) -> bool {
        // A spreadsheet rounds the values that it shows.
        const TOLERANCE: f64 = 1e-4;
        let is_sum = |value: f64| (value - self.sum).abs() < self.sum.abs() * TOLERANCE;
        !self.has_text && self.numbers > 1 && number(cell).is_some_and(is_sum)
    }
}

fn text_at(cells: &Cells, row: usize) -> &str {
    match cells {
        Cells::Csv(texts) => texts[row].as_deref().unwrap_or_default().trim(),
        _ => "",
    }
}

fn number(cell: &str) -> Option<f64> {
    cell.parse().ok().or_else(|| numbers::readings(cell).into_iter().flatten().next()?.parse().ok())
}

/// Whether the cell has a digit, as in `300`, `$300.00`, `3 items` or `=SUM(C2:C9)`.
fn is_figure(cell: &str) -> bool {
    cell.contains(|letter: char| letter.is_ascii_digit())
}

fn is_words(cell: &str) -> bool {
    cell.contains(char::is_alphabetic) && !is_figure(cell)
}

fn names_totals(label: &str) -> bool {
    static KNOWN: LazyLock<HashSet<&str>> = LazyLock::new(|| WORDS.split(' ').collect());
    if label.bytes().all(|byte| byte.is_ascii_digit()) {
        return false;
    }
    let label = label.to_lowercase();
    let label = label.trim_matches(|letter: char| letter.is_ascii_punctuation() || letter == '：');
    let mut words = label.split([' ', '\u{a0}', ':', '(']).filter(|word| !word.is_empty());
    let is_known = |word: &str| KNOWN.contains(word) || word.ends_with("-total");
    words.next().is_some_and(is_known)
        || words.next_back().is_some_and(is_known)
        || ENDINGS.iter().any(|ending| label.ends_with(ending))
}

fn keep_where<T>(items: &mut Vec<T>, is_kept: &[bool]) {
    let mut is_kept = is_kept.iter();
    items.retain(|_| is_kept.next() == Some(&true));
}

//! The first pass over a file, which learns its columns, how it spells dates and numbers, and what types hold them.
//!
//! `01/02/2024` and `1,234` each have two readings, and the value alone cannot tell which is meant. Other values can:
//! `13/01/2024` has only the reading with the day first, so it settles its column. A column without such a value
//! follows the file's other columns, if those agree.

use std::collections::HashMap;

use varved_core::Result;
use varved_core::schema::Kind;
use varved_core::schema::decimal::MAX_PRECISION;

use super::UpsertOptions;
use super::names::Names;
use crate::sheet::numbers::DECIMAL_POINT;
use crate::sheet::{Cells, FilePass, MAX_FILE_COLUMNS, RowFile, dates, numbers, too_wide};

/// Any number of this many digits comes back from a double as it was written.
const EXACT_IN_DOUBLE: usize = 15;

/// What a column's values show about which of two readings is meant.
#[derive(Default)]
struct Evidence {
    /// The index, in `dates::readings` or `numbers::readings`, chosen by the first value that has only one reading.
    choice: Option<usize>,
    /// Whether some value has no reading, or only the other one.
    is_refuted: bool,
}

/// The most digits that any number of a column has.
#[derive(Default, Clone, Copy)]
struct Digits {
    whole: usize,
    scale: usize,
    significant: usize,
    has_exponent: bool,
}

/// What the values of one column have shown.
#[derive(Default)]
pub struct ColumnProfile {
    pub name: String,
    has_values: bool,
    /// The type, if the file's format tells it.
    kind: Option<Kind>,
    is_not_boolean: bool,
    mark: Evidence,
    /// The digits under each reading of the decimal mark.
    digits: [Digits; 2],
    /// Whether some value has a leading zero or plus, as a postcode or a phone number does. Such a column is text.
    is_code: bool,
    order: Evidence,
    has_time: bool,
    has_zone: bool,
}

pub struct ProfiledFile {
    pub file: RowFile,
    pub profile: FileProfile,
}

pub struct FileProfile {
    pub columns: Vec<ColumnProfile>,
    /// The index of each column, by its name in lower case.
    places: HashMap<String, usize>,
    /// The spellings that all columns agree on.
    common: Spelling,
    pub lines_of_totals: Vec<u64>,
}

/// How one column of a file is read. A choice is `None` where nothing settles it.
#[derive(Clone, Copy)]
pub struct Spelling {
    /// The decimal mark, as an index into `numbers::readings`.
    pub mark: Option<usize>,
    /// The order of day and month, as an index into `dates::readings`.
    pub order: Option<usize>,
    /// Whether `1.234` may be a thousand.
    pub may_be_continental: bool,
}

/// Whether the text stands for null, in a column of any type but text.
pub fn is_null(trimmed: &str) -> bool {
    ["", "null", "none", "na", "n/a", "#n/a", "\\n"].iter().any(|word| word.eq_ignore_ascii_case(trimmed))
}

impl Evidence {
    fn note(&mut self, readings: &[Option<String>; 2]) {
        match readings {
            [Some(_), Some(_)] => {}
            [None, None] => self.is_refuted = true,
            [first, _] => {
                let only_reading = usize::from(first.is_none());
                let choice = *self.choice.get_or_insert(only_reading);
                self.is_refuted |= choice != only_reading;
            }
        }
    }
}

impl Digits {
    fn note(&mut self, plain: &str) {
        let number = plain.trim_start_matches('-').split(['e', 'E']).next().unwrap_or_default();
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        self.whole = self.whole.max(whole.len());
        self.scale = self.scale.max(fraction.len());
        self.significant =
            self.significant.max(number.trim_matches(['0', '.']).bytes().filter(u8::is_ascii_digit).count());
        self.has_exponent |= plain.contains(['e', 'E']);
        // Only some numbers of 19 digits fit a long. Counting the others as 20 digits makes the column a decimal.
        if self.whole == 19 && whole.len() == 19 && plain.parse::<i64>().is_err() {
            self.whole = 20;
        }
    }

    /// The type that holds these digits exactly. `is_from_program` says that long fractions are doubles, printed in
    /// full.
    fn kind(self, is_from_program: bool) -> Kind {
        let max_digits = if is_from_program && self.whole <= EXACT_IN_DOUBLE { 17 } else { EXACT_IN_DOUBLE };
        match self {
            Self { scale: 0, whole: ..=19, has_exponent: false, .. } => Kind::Long,
            _ if (self.scale > 0 || self.has_exponent) && self.significant <= max_digits => Kind::Double,
            _ if !self.has_exponent && self.whole + self.scale <= MAX_PRECISION.into() => {
                Kind::Decimal(MAX_PRECISION, self.scale as u8)
            }
            _ => Kind::String,
        }
    }
}

impl ColumnProfile {
    /// `wanted` is the type of the table's column, if there is one.
    fn note(&mut self, text: &str, wanted: Option<&Kind>) {
        if is_null(text) {
            return;
        }
        self.has_values = true;
        self.is_not_boolean |= !text.eq_ignore_ascii_case("true") && !text.eq_ignore_ascii_case("false");
        if wanted.map_or(!self.mark.is_refuted, Kind::is_number) {
            let readings = numbers::readings(text);
            self.mark.note(&readings);
            for (digits, plain) in self.digits.iter_mut().zip(&readings) {
                if let Some(plain) = plain {
                    digits.note(plain);
                }
            }
            self.is_code |= matches!(text.as_bytes(), [b'+', ..] | [b'0', b'0'..=b'9', ..]);
        }
        if wanted.map_or(!self.order.is_refuted, Kind::is_date_or_timestamp) {
            let readings = dates::readings(text);
            self.order.note(&readings);
            if let Some((_, time)) = readings.iter().flatten().next().and_then(|iso| iso.split_once(['T', ' '])) {
                self.has_time = true;
                self.has_zone |= time.contains(['Z', '+', '-']);
            }
        }
    }

    /// Takes the column's cells in one sheet into account.
    fn note_cells(&mut self, cells: &Cells, wanted: Option<&Kind>) {
        let texts = match cells {
            Cells::Parquet(kind, _) => {
                self.kind = Some(kind.clone());
                return;
            }
            Cells::Json { texts, has_text } if *has_text || wanted.is_some_and(Kind::is_number) => {
                self.kind = Some(Kind::String);
                // JSON spells numbers in one way, so only the order of its dates is left to learn.
                if !wanted.is_some_and(Kind::is_date_or_timestamp) {
                    return;
                }
                texts
            }
            Cells::Json { texts, .. } | Cells::Csv(texts) => texts,
        };
        for text in texts.iter().flatten() {
            self.note(text.trim(), wanted);
        }
    }

    /// The type for a new column, or `None` if all its values are null.
    pub fn kind(&self, spelling: Spelling) -> Option<Kind> {
        if self.kind.is_some() || !self.has_values {
            return self.kind.clone();
        }
        Some(if !self.is_not_boolean {
            Kind::Boolean
        } else if !self.mark.is_refuted && !self.is_code {
            self.digits[spelling.mark.unwrap_or(DECIMAL_POINT)].kind(!spelling.may_be_continental)
        } else if self.order.is_refuted {
            Kind::String
        } else if self.has_zone {
            Kind::TimestampTz
        } else if self.has_time {
            Kind::Timestamp
        } else {
            Kind::Date
        })
    }
}

impl FileProfile {
    pub fn of(pass: FilePass, known: &Names, mut on_rows: impl FnMut(usize)) -> Result<Self> {
        let mut columns: Vec<ColumnProfile> = Vec::new();
        let mut places = HashMap::new();
        let mut lines_of_totals = Vec::new();
        for sheet in pass.sheets {
            let sheet = sheet?;
            lines_of_totals.extend(&sheet.lines_of_totals);
            for (name, cells) in &sheet.columns {
                let at = *places.entry(name.to_ascii_lowercase()).or_insert_with(|| {
                    columns.push(ColumnProfile { name: name.clone(), ..ColumnProfile::default() });
                    columns.len() - 1
                });
                columns[at].note_cells(cells, known.find(name).map(|column| &column.kind));
            }
            // Each line of JSON may bring new columns.
            if columns.len() > MAX_FILE_COLUMNS {
                return Err(too_wide());
            }
            // Parquet states its types, so its first sheet shows all that there is to learn.
            if matches!(sheet.columns.first(), Some((_, Cells::Parquet(..)))) {
                break;
            }
            on_rows(sheet.lines.len());
        }
        let common = Spelling {
            mark: agreed(columns.iter().map(|column| &column.mark)),
            order: agreed(columns.iter().map(|column| &column.order)),
            may_be_continental: pass.may_be_continental,
        };
        Ok(Self { columns, places, common, lines_of_totals })
    }

    /// How to read a column. An option decides, or else the column's own values, or else the other columns if they
    /// agree.
    pub fn spelling(&self, name: &str, options: &UpsertOptions) -> Spelling {
        let own = self.places.get(&name.to_ascii_lowercase()).map(|&at| &self.columns[at]);
        let own_mark = own.and_then(|column| column.mark.choice);
        let own_order = own.and_then(|column| column.order.choice);
        Spelling {
            mark: options.decimal_comma.map(usize::from).or(own_mark).or(self.common.mark),
            order: options.month_first.map(usize::from).or(own_order).or(self.common.order),
            ..self.common
        }
    }
}

/// The reading that the columns have chosen, unless they differ.
fn agreed<'a>(columns: impl Iterator<Item = &'a Evidence>) -> Option<usize> {
    let mut choices = columns.filter(|evidence| !evidence.is_refuted).filter_map(|evidence| evidence.choice);
    let first = choices.next()?;
    choices.all(|other| other == first).then_some(first)
}

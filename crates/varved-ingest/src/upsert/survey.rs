//! A first reading of a file: which columns it has, how it spells dates and numbers, and what types would hold them.

use std::collections::HashMap;

use varved_core::Result;
use varved_core::schema::Kind;
use varved_core::schema::decimal::MAX_PRECISION;

use super::UpsertOptions;
use super::names::Names;
use crate::sheet::{Cells, MAX_FILE_COLUMNS, Reading, dates, numbers, too_wide};

/// Any number of this many digits comes back from a double as it was written.
const EXACT_IN_DOUBLE: usize = 15;

/// Which of two readings holds, as an index into those of `dates` or `numbers`.
#[derive(Default)]
struct Evidence {
    first: Option<usize>,
    /// Whether some value has no reading, or only the other one.
    is_refuted: bool,
}

#[derive(Default, Clone, Copy)]
struct Digits {
    whole: usize,
    scale: usize,
    significant: usize,
    has_exponent: bool,
}

#[derive(Default)]
pub struct Tally {
    pub name: String,
    has_values: bool,
    /// Set where the format tells.
    kind: Option<Kind>,
    is_not_boolean: bool,
    mark: Evidence,
    digits: [Digits; 2],
    /// A leading zero or plus, as in a postcode or a phone number.
    is_code: bool,
    order: Evidence,
    has_time: bool,
    has_zone: bool,
}

pub struct Survey {
    pub columns: Vec<Tally>,
    /// The place of each column, by its name in lower case.
    places: HashMap<String, usize>,
    /// The spellings that all columns agree on.
    common: Spelling,
    pub lines_of_totals: Vec<u64>,
}

/// How one column of a file is read. `None` where nothing settles it.
#[derive(Clone, Copy)]
pub struct Spelling {
    pub mark: Option<usize>,
    pub order: Option<usize>,
    /// Whether `1.234` may be a thousand.
    pub may_be_continental: bool,
}

/// In a column that is not text.
pub fn is_null(trimmed: &str) -> bool {
    ["", "null", "none", "na", "n/a", "#n/a", "\\n"].iter().any(|word| word.eq_ignore_ascii_case(trimmed))
}

impl Evidence {
    fn note(&mut self, readings: &[Option<String>; 2]) {
        match readings {
            [Some(_), Some(_)] => {}
            [None, None] => self.is_refuted = true,
            [first, _] => {
                self.is_refuted |=
                    *self.first.get_or_insert(usize::from(first.is_none())) != usize::from(first.is_none())
            }
        }
    }
}

impl Digits {
    fn note(&mut self, plain: &str) {
        let number = plain.trim_start_matches('-').split(['e', 'E']).next().unwrap_or_default();
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        (self.whole, self.scale) = (self.whole.max(whole.len()), self.scale.max(fraction.len()));
        self.significant =
            self.significant.max(number.trim_matches(['0', '.']).bytes().filter(u8::is_ascii_digit).count());
        self.has_exponent |= plain.contains(['e', 'E']);
        if self.whole == 19 && whole.len() == 19 && plain.parse::<i64>().is_err() {
            self.whole = 20;
        }
    }

    /// `is_from_program` says that long fractions are doubles, printed in full.
    fn kind(self, is_from_program: bool) -> Kind {
        let most_digits = if is_from_program && self.whole <= EXACT_IN_DOUBLE { 17 } else { EXACT_IN_DOUBLE };
        match self {
            Self { scale: 0, whole: ..=19, has_exponent: false, .. } => Kind::Long,
            _ if (self.scale > 0 || self.has_exponent) && self.significant <= most_digits => Kind::Double,
            _ if !self.has_exponent && self.whole + self.scale <= MAX_PRECISION.into() => {
                Kind::Decimal(MAX_PRECISION, self.scale as u8)
            }
            _ => Kind::String,
        }
    }
}

impl Tally {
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
            self.digits
                .iter_mut()
                .zip(&readings)
                .for_each(|(digits, plain)| plain.iter().for_each(|plain| digits.note(plain)));
            self.is_code |= matches!(text.as_bytes(), [b'+', ..] | [b'0', b'0'..=b'9', ..]);
        }
        if wanted.map_or(!self.order.is_refuted, Kind::is_moment) {
            let readings = dates::readings(text);
            self.order.note(&readings);
            if let Some((_, time)) = readings.iter().flatten().next().and_then(|iso| iso.split_once(['T', ' '])) {
                (self.has_time, self.has_zone) = (true, self.has_zone || time.contains(['Z', '+', '-']));
            }
        }
    }

    /// The type for a new column. `None` if it has no value that tells.
    pub fn kind(&self, spelling: Spelling) -> Option<Kind> {
        let inferred = self.has_values.then(|| match self {
            Self { is_not_boolean: false, .. } => Kind::Boolean,
            _ if !self.mark.is_refuted && !self.is_code => {
                self.digits[spelling.mark.unwrap_or(0)].kind(!spelling.may_be_continental)
            }
            _ if self.order.is_refuted => Kind::String,
            Self { has_zone: true, .. } => Kind::TimestampTz,
            Self { has_time: true, .. } => Kind::Timestamp,
            _ => Kind::Date,
        });
        self.kind.clone().or(inferred)
    }
}

impl Survey {
    pub fn of(reading: Reading, known: &Names, mut on_rows: impl FnMut(usize)) -> Result<Self> {
        let mut columns: Vec<Tally> = Vec::new();
        let mut places = HashMap::new();
        let mut lines_of_totals = Vec::new();
        for sheet in reading.sheets {
            let sheet = sheet?;
            lines_of_totals.extend(&sheet.lines_of_totals);
            for (name, cells) in &sheet.columns {
                let at = *places.entry(name.to_ascii_lowercase()).or_insert_with(|| {
                    columns.push(Tally { name: name.clone(), ..Tally::default() });
                    columns.len() - 1
                });
                let tally = &mut columns[at];
                let wanted = known.find(name).map(|column| &column.kind);
                match cells {
                    // Its footer says all.
                    Cells::Values(kind, _) => tally.kind = Some(kind.clone()),
                    Cells::Json(texts, has_text) if *has_text || wanted.is_some_and(Kind::is_number) => {
                        tally.kind = Some(Kind::String);
                        texts
                            .iter()
                            .flatten()
                            .filter(|_| wanted.is_some_and(Kind::is_moment))
                            .for_each(|text| tally.note(text.trim(), wanted));
                    }
                    Cells::Json(texts, _) | Cells::Typed(texts) => {
                        texts.iter().flatten().for_each(|text| tally.note(text.trim(), wanted))
                    }
                }
            }
            // Each line of JSON may bring new columns.
            if columns.len() > MAX_FILE_COLUMNS {
                return Err(too_wide());
            }
            if matches!(sheet.columns.first(), Some((_, Cells::Values(..)))) {
                break;
            }
            on_rows(sheet.lines.len());
        }
        let common = Spelling {
            mark: agreed(columns.iter().map(|tally| &tally.mark)),
            order: agreed(columns.iter().map(|tally| &tally.order)),
            may_be_continental: reading.may_be_continental,
        };
        Ok(Self { columns, places, common, lines_of_totals })
    }

    /// An option decides, or else the column's other values, or else the other columns if they agree.
    pub fn spelling(&self, name: &str, options: &UpsertOptions) -> Spelling {
        let own = self.places.get(&name.to_ascii_lowercase()).map(|&at| &self.columns[at]);
        let own_mark = own.and_then(|tally| tally.mark.first);
        let own_order = own.and_then(|tally| tally.order.first);
        Spelling {
            mark: options.decimal_comma.map(usize::from).or(own_mark).or(self.common.mark),
            order: options.month_first.map(usize::from).or(own_order).or(self.common.order),
            ..self.common
        }
    }
}

/// The reading of all columns that have one, if it is the same.
fn agreed<'a>(columns: impl Iterator<Item = &'a Evidence>) -> Option<usize> {
    let mut readings = columns.filter(|evidence| !evidence.is_refuted).filter_map(|evidence| evidence.first);
    readings.next().filter(|&first| readings.all(|other| other == first))
}

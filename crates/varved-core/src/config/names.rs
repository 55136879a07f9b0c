//! Finding the name that a user meant.

/// The candidate that is most like a name.
pub fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name = name.to_lowercase();
    let likeness = |candidate: &str| strsim::jaro_winkler(&name, &candidate.to_lowercase());
    candidates.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

/// Whether a name looks like a typo of a column's: `emial`, `emails` or `e_mail` for `email`.
///
/// Two names of one or two letters are too short to tell, and `phone1` beside `phone2` is no typo.
pub fn is_near_miss(name: &str, column: &str) -> bool {
    const LONG_NAME: usize = 8;
    if name.eq_ignore_ascii_case(column) {
        return false;
    }
    let name = name.replace('_', "").to_ascii_lowercase();
    let column = column.replace('_', "").to_ascii_lowercase();
    if name == column {
        return true;
    }
    let stem = |text: &str| text.trim_end_matches(|letter: char| letter.is_ascii_digit()).to_string();
    let are_numbered = stem(&name) == stem(&column) && stem(&name) != name && stem(&column) != column;
    if are_numbered || name.len().min(column.len()) < 2 || name.len().max(column.len()) < 3 {
        return false;
    }
    let max_edits = if name.len().min(column.len()) >= LONG_NAME { 2 } else { 1 };
    name.len().abs_diff(column.len()) <= max_edits && strsim::osa_distance(&name, &column) <= max_edits
}

/// Lists columns for a message, without repeats. A long list is cut short.
pub fn listed(columns: &[&str]) -> String {
    const MAX_SHOWN: usize = 40;
    let mut shown: Vec<&str> = Vec::new();
    for column in columns {
        if shown.len() == MAX_SHOWN {
            return format!("{} and more", shown.join(", "));
        }
        if !shown.contains(column) {
            shown.push(column);
        }
    }
    shown.join(", ")
}

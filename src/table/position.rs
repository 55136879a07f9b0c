//! Where a change stood in its source: the text of `_varved_position`, and how two of them compare.
//!
//! The text is `<place>@<the source's time in milliseconds>`, and either half may be empty. A place is numbers joined
//! by `:`, such as PostgreSQL's `26605584` or MySQL's `2:117894:0`.
//!
//! Positions settle only what Kafka's order cannot, since no source's places rise in all cases.

use std::cmp::Ordering;

/// A source that is restored or replaced counts its places from the start again. So where the times disagree with the
/// places by more than this, the times are right. Less than this is a coarse or stepping clock.
const RESTART_MS: u64 = 2000;

/// `None` if they have nothing in common to compare.
pub fn order(a: Option<&str>, b: Option<&str>) -> Option<Ordering> {
    let ((a_place, a_time), (b_place, b_time)) = (split(a?), split(b?));
    let has_places = !a_place.is_empty() && !b_place.is_empty();
    match a_time.zip(b_time) {
        Some((a, b)) if !has_places || a.abs_diff(b) > RESTART_MS => Some(a.cmp(&b)),
        _ => has_places.then(|| numbers(a_place).cmp(numbers(b_place))),
    }
}

pub fn precedes(a: Option<&str>, b: Option<&str>) -> bool {
    order(a, b) == Some(Ordering::Less)
}

pub fn time_ms(position: Option<&str>) -> Option<i64> {
    split(position?).1
}

fn split(position: &str) -> (&str, Option<i64>) {
    position.rsplit_once('@').map_or((position, None), |(place, time)| (place, time.parse().ok()))
}

/// Decimal or hex digits compare by their count first.
fn numbers(place: &str) -> impl Iterator<Item = (usize, &str)> {
    place.split(':').map(|number| number.trim_start_matches('0')).map(|digits| (digits.len(), digits))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn earlier_positions_precede_later_ones() {
        for (earlier, later) in [
            ("9@100", "10@100"),
            ("9@1100", "10@100"),
            ("9:900:3@5", "10:4:0@5"),
            ("0000002a:00000758@", "000000a0:00000001@"),
            ("@100", "7@101"),
            ("900000@100", "5@60000"),
        ] {
            assert!(precedes(Some(earlier), Some(later)) && !precedes(Some(later), Some(earlier)), "{earlier} {later}");
        }
        assert_eq!([order(Some("5@"), Some("@9")), order(None, Some("5@9"))], [None, None]);
    }
}

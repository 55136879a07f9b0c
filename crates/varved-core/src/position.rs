//! Where a change stood in its source: the text of `_varved_position`, and how two of them compare.
//!
//! The text is `<place>@<the source's time in milliseconds>`, and either half may be empty. A place is numbers joined
//! by `:`, such as PostgreSQL's `26605584` or MySQL's `2:117894:0`.
//!
//! Positions settle only what Kafka's order cannot, since no source's places rise in all cases.
//!
//! Places and times can disagree, for two reasons that look alike:
//!
//! - The source was restored or replaced, and counts its places from the start again. The times are right.
//! - The time is not that of the log. MySQL stamps a statement when it starts, so a `TRUNCATE` that waits for a
//!   transaction is logged after rows with later times. A snapshot is stamped by the connector, table by table. The
//!   places are right.
//!
//! A flattened record or a tombstone may have no position. It then gets `~<Kafka's timestamp>`, which serves only to
//! order one key's records across partitions: a record that is sent again has a new timestamp. A row of MongoDB's
//! snapshot has no place and the time 0, and gets `@0~<Kafka's timestamp>`, which tells one snapshot from the next.

use std::cmp::Ordering;

/// The first character of a text that holds Kafka's timestamp in place of a position.
pub const KAFKA_TIME_MARK: char = '~';
/// Times that differ by less than this prove nothing, since clocks are coarse and can step.
pub const CLOCK_SLACK_MS: u64 = 2000;
/// No statement is taken to wait longer than this. It is MariaDB's `lock_wait_timeout`.
const LONGEST_WAIT_MS: u64 = 24 * 3600 * 1000;

/// A position's text, taken apart.
#[derive(Debug, Clone, Copy)]
pub struct Position<'a> {
    pub text: &'a str,
    pub place: &'a str,
    pub time_ms: Option<i64>,
    /// Kafka's timestamp. If it is set, there is neither a place nor a time of the source.
    pub kafka_ms: Option<i64>,
}

impl<'a> Position<'a> {
    #[inline]
    pub fn parse(text: &'a str) -> Self {
        if let Some(time) = text.strip_prefix(KAFKA_TIME_MARK) {
            return Self { text, place: "", time_ms: None, kafka_ms: time.parse().ok() };
        }
        // Positions are short, and a plain loop finds the sign sooner than `rsplit_once` has set up its search.
        match text.bytes().rposition(|byte| byte == b'@') {
            Some(at) => {
                let time = &text[at + 1..];
                let time_ms = time.parse().ok().or_else(|| time.split_once(KAFKA_TIME_MARK)?.0.parse().ok());
                Self { text, place: &text[..at], time_ms, kafka_ms: None }
            }
            None => Self { text, place: text, time_ms: None, kafka_ms: None },
        }
    }

    /// Kafka's timestamp, if the text has one, alone or after a time of 0.
    pub fn sent_ms(self) -> Option<i64> {
        self.text.split_once(KAFKA_TIME_MARK)?.1.parse().ok()
    }

    /// Whether its place is one number, as PostgreSQL's LSN is.
    pub fn is_lsn(self) -> bool {
        !self.place.is_empty() && self.place.bytes().all(|byte| byte != b':')
    }

    /// The number of its binlog file, if its place is a file, an offset and a row.
    pub fn binlog_file(self) -> Option<u64> {
        let (file, rest) = self.place.split_once(':')?;
        if rest.matches(':').count() != 1 {
            return None;
        }
        file.parse().ok()
    }

    /// Compares the places alone. `None` unless both positions have one.
    pub fn order_by_place(self, other: Position<'_>) -> Option<Ordering> {
        if self.place.is_empty() || other.place.is_empty() {
            return None;
        }
        // Most places are one number each, of the same length, and those compare as text.
        if self.place.len() == other.place.len() && self.is_lsn() && other.is_lsn() {
            return Some(self.place.cmp(other.place));
        }
        Some(numbers(self.place).cmp(numbers(other.place)))
    }
}

/// Compares positions by what a table has learnt of its source.
#[derive(Debug, Clone, Default)]
pub struct Chronology {
    restarted_ms: Option<i64>,
    /// The place that the rows of the topic's first snapshot share.
    initial_snapshot: Option<String>,
}

impl Chronology {
    /// `restarted_ms` is when the source last began a new binlog. `initial_snapshot` is a position in the topic's first
    /// snapshot.
    pub fn new(restarted_ms: Option<i64>, initial_snapshot: Option<&str>) -> Self {
        let place = initial_snapshot.map(|text| Position::parse(text).place).filter(|place| !place.is_empty());
        Self { restarted_ms, initial_snapshot: place.map(String::from) }
    }

    /// The order of two positions. `None` if they have nothing in common to compare.
    pub fn order(&self, a: Option<&str>, b: Option<&str>) -> Option<Ordering> {
        self.compare(Position::parse(a?), Position::parse(b?))
    }

    pub fn precedes(&self, a: Option<&str>, b: Option<&str>) -> bool {
        self.order(a, b) == Some(Ordering::Less)
    }

    /// Whether `a` is earlier than `b` in the same log. Only that can overrule the order within a Kafka partition.
    pub fn precedes_in_log(&self, a: Option<&str>, b: Option<&str>) -> bool {
        let by_place = a.zip(b).and_then(|(a, b)| Position::parse(a).order_by_place(Position::parse(b)));
        by_place == Some(Ordering::Less) && self.precedes(a, b)
    }

    #[inline]
    pub fn compare(&self, a: Position<'_>, b: Position<'_>) -> Option<Ordering> {
        let by_place = a.order_by_place(b);
        let Some((a_ms, b_ms)) = a.time_ms.zip(b.time_ms) else { return by_place };
        let by_time = a_ms.cmp(&b_ms);
        let Some(by_place) = by_place.filter(|&by_place| by_place != by_time) else { return Some(by_time) };

        // A transaction that was open during the first snapshot has a lower place than it, and still comes after it.
        let is_initial = |position: Position<'_>| self.initial_snapshot.as_deref() == Some(position.place);
        if by_time != Ordering::Equal && is_initial(a) != is_initial(b) {
            return Some(if is_initial(a) { Ordering::Less } else { Ordering::Greater });
        }
        let apart_ms = a_ms.abs_diff(b_ms);
        let places_decide = apart_ms <= CLOCK_SLACK_MS || (apart_ms <= LONGEST_WAIT_MS && self.share_binlog(a, b));
        Some(if places_decide { by_place } else { by_time })
    }

    /// As [`Self::compare`], but Kafka's timestamp stands in for a missing position.
    #[inline]
    pub fn compare_across_partitions(&self, a: Position<'_>, b: Position<'_>) -> Option<Ordering> {
        if a.kafka_ms.is_none() && b.kafka_ms.is_none() {
            return self.compare(a, b);
        }
        Some(a.kafka_ms.or(a.time_ms)?.cmp(&b.kafka_ms.or(b.time_ms)?))
    }

    /// Whether two places are near each other in a binlog that is not known to have started again around them.
    fn share_binlog(&self, a: Position<'_>, b: Position<'_>) -> bool {
        let is_near_restart =
            self.restarted_ms.zip(a.time_ms).is_some_and(|(restart, time)| restart.abs_diff(time) <= LONGEST_WAIT_MS);
        !is_near_restart && a.binlog_file().zip(b.binlog_file()).is_some_and(|(a, b)| a.abs_diff(b) <= 1)
    }
}

/// The order of two positions, by nothing but themselves. `None` if they have nothing in common to compare.
pub fn order(a: Option<&str>, b: Option<&str>) -> Option<Ordering> {
    Chronology::default().order(a, b)
}

pub fn precedes(a: Option<&str>, b: Option<&str>) -> bool {
    order(a, b) == Some(Ordering::Less)
}

pub fn time_ms(position: Option<&str>) -> Option<i64> {
    Position::parse(position?).time_ms
}

/// The numbers of a place, each after its count of digits, so that decimal and hex numbers compare by their value.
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
            ("2:900:0@60000", "2:950:0@100"),
            ("2:900:0@60000", "3:4:0@100"),
            ("70:900:0@100", "1:4:0@60000"),
        ] {
            assert!(precedes(Some(earlier), Some(later)) && !precedes(Some(later), Some(earlier)), "{earlier} {later}");
        }
        assert_eq!([order(Some("5@"), Some("@9")), order(None, Some("5@9"))], [None, None]);
    }
}

//! Judging the suspects of a table that has no key.
//!
//! Nothing names a row there, so equal rows are counted together. A count that differs is a difference if neither side
//! has changed those rows during the audit: the table must have the very same ones as before, and the source as many at
//! a second reading. That reading is needed because a row may have come and gone, and left no trace in the table.

use varved_core::Result;
use varved_database::Pace;
use varved_table::rows::{KeySet, Reader};
use varved_table::table::state::TableState;

use super::Readings;
use super::comparison::read_again;
use super::findings::{Difference, Findings, Sides};
use super::fingerprints::{Fingerprint, Fingerprints, join};

/// Rows that one side has more often than the other.
#[derive(Default)]
struct Surplus {
    /// The ids of stored rows.
    extra: Vec<String>,
    /// Rows as the source gave them.
    missing: Vec<Vec<u8>>,
}

pub(super) async fn judge(mut findings: Findings<'_>, readings: Readings) -> Result<()> {
    let Readings { after, mut stored, mut read, mut pace, .. } = readings;
    let Findings { audit, mapping, .. } = findings;
    let buckets = stored.buckets();
    let (mut stored_later, mut read_later) = tokio::try_join!(
        Fingerprints::of_table(&audit.table, &after, mapping, buckets),
        Fingerprints::of_source(audit, mapping, &mut pace, buckets),
    )?;
    audit.require_same_definition(mapping).await?;
    let most_at_once = findings.most_at_once(&after, &pace);
    let mut surplus = Surplus::default();
    for bucket in stored.buckets_unlike(&read) {
        let sides = [&mut stored, &mut stored_later, &mut read, &mut read_later];
        join(sides, bucket, |[stored, stored_later, read, read_later]| {
            if ids(stored).eq(ids(stored_later)) && read.len() == read_later.len() {
                surplus.extra.extend(ids(stored).skip(read.len()).map(|id| String::from_utf8_lossy(id).into_owned()));
                surplus.missing.extend(read.iter().skip(stored.len()).map(|row| row.handle.to_vec()));
            }
            Ok(())
        })?;
        if surplus.extra.len() + surplus.missing.len() >= most_at_once {
            report(&mut findings, &after, &std::mem::take(&mut surplus), &mut pace).await?;
        }
    }
    report(&mut findings, &after, &surplus, &mut pace).await
}

fn ids<'a>(rows: &[Fingerprint<'a>]) -> impl Iterator<Item = &'a [u8]> {
    rows.iter().map(|row| row.handle)
}

async fn report(findings: &mut Findings<'_>, state: &TableState, surplus: &Surplus, pace: &mut Pace) -> Result<()> {
    let Findings { audit, mapping, .. } = *findings;
    let keys = KeySet::of_record_keys(&surplus.extra, &mapping.schema)?;
    let found = Reader::new(&audit.table, &mapping.schema)?.find(state, &keys).await?;
    let sides = Sides {
        stored: found.into_iter().map(|found| found.rows).collect(),
        source: read_again(audit, mapping, &Vec::from_iter(surplus.missing.iter().map(Vec::as_slice)), pace).await?,
    };
    let mut differences = Vec::new();
    for (batch, rows) in sides.stored.iter().enumerate() {
        differences.extend((0..rows.len()).map(|row| Difference::Extra((batch, row))));
    }
    for (batch, rows) in sides.source.iter().enumerate() {
        differences.extend((0..rows.hashes.len()).map(|row| Difference::Missing((batch, row))));
    }
    findings.add(state, &sides, differences).await
}

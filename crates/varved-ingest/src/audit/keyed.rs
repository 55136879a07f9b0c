//! Judging the suspects of a table that has a key.
//!
//! Each suspect is looked up in the table once that has passed the reading, and read from the source again. It is a
//! difference if it still differs, and the table's row is the one that the reading should have found:
//!
//! - No commit has touched the key since the audit began.
//! - Or one has, but with a change from before the audit, and the source's row has stood still since. The change was
//!   only late, and something that has no event came after it.
//!
//! Any other suspect has had a change since the audit began, which brought the whole row.

use foldhash::HashSet;
use varved_core::error::Doubt;
use varved_core::position::Position;
use varved_core::schema::meta;
use varved_core::{Error, Result};
use varved_database::Pace;
use varved_table::ledger::ErasedKeys;
use varved_table::rows::{KeySet, Reader};
use varved_table::table::state::TableState;
use varved_table::write::{RowHash, deleted_since};

use super::Readings;
use super::comparison::{Comparison, read_again};
use super::findings::{Difference, Findings};
use super::fingerprints::{Fingerprints, join};
use super::mapping::Mapping;
use super::spill::{Spill, entries};

struct Suspect {
    record_key: String,
    /// The hash of the source's row, if it had one.
    hash: Option<RowHash>,
    handle: Vec<u8>,
    /// Whether the reading met two rows with the key.
    is_doubled: bool,
}

pub(super) async fn judge(mut findings: Findings<'_>, readings: Readings) -> Result<()> {
    let Readings { before, after, stored, read, mut pace } = readings;
    let env = findings.audit.table.env().clone();
    let buckets = stored.buckets();
    let mut suspects = env.cpu.run(move || find_suspects(stored, read)).await?;
    let most_suspects = findings.most_at_once(&after, &pace);
    let mut gathered = Vec::new();
    for bucket in 0..buckets {
        for [record_key, hash, handle, is_doubled] in entries(&suspects.read(bucket)?) {
            gathered.push(Suspect {
                record_key: String::from_utf8_lossy(record_key).into(),
                hash: hash.try_into().ok().map(RowHash::from_le_bytes),
                handle: handle.into(),
                is_doubled: is_doubled == [1],
            });
            if gathered.len() == most_suspects {
                judge_together(&mut findings, &before, &after, &std::mem::take(&mut gathered), &mut pace).await?;
            }
        }
    }
    judge_together(&mut findings, &before, &after, &gathered, &mut pace).await
}

/// The keys on which the sides disagree. They are put in the source's order, so that neighbours are judged together.
fn find_suspects(mut stored: Fingerprints, mut read: Fingerprints) -> Result<Spill> {
    let buckets = stored.buckets();
    let batches = read.batches() as usize;
    let mut suspects = Spill::new(buckets);
    for bucket in stored.buckets_unlike(&read) {
        join([&mut stored, &mut read], bucket, |[stored, read]| match (stored, read) {
            ([stored], [read]) if stored.hash == read.hash => Ok(()),
            (_, [read, others @ ..]) => {
                let fields = [read.identity, read.hash, read.handle, &[u8::from(!others.is_empty())]];
                suspects.push(read.batch as usize * buckets / batches, &fields)
            }
            (stored, []) => {
                stored.iter().try_for_each(|stored| suspects.push(bucket, &[stored.identity, &[], &[], &[0]]))
            }
        })?;
    }
    Ok(suspects)
}

async fn judge_together(
    findings: &mut Findings<'_>,
    before: &TableState,
    after: &TableState,
    suspects: &[Suspect],
    pace: &mut Pace,
) -> Result<()> {
    if suspects.is_empty() {
        return Ok(());
    }
    let Findings { audit, mapping, .. } = *findings;
    let record_keys = suspects.iter().map(|suspect| &suspect.record_key);
    let keys = KeySet::of_record_keys(record_keys, &mapping.schema)?;
    let reader = Reader::new(&audit.table, &mapping.schema)?;
    let deleted = deleted_since(&reader.only_key(), before, after, &keys).await?;
    let stored = reader.find(after, &keys).await?.into_iter().map(|found| found.rows).collect();
    let mut comparison = Comparison::new(mapping, stored)?;
    let verdicts =
        Verdicts { since: before.last_commit.to_string(), began_ms: findings.audited.began_ms, deleted, mapping };
    let open = Vec::from_iter(suspects.iter().filter(|suspect| verdicts.is_open(suspect, &comparison)));
    let handles =
        Vec::from_iter(open.iter().filter(|suspect| suspect.hash.is_some()).map(|suspect| &suspect.handle[..]));
    comparison.set_source_rows(read_again(audit, mapping, &handles, pace).await?);
    let erased = ErasedKeys::new(&after.erasures);
    let mut differences = Vec::new();
    for suspect in open {
        let key = suspect.record_key.as_str();
        if verdicts.is_touched(key, &comparison) && comparison.source_hash(key) != suspect.hash {
            continue;
        }
        if suspect.is_doubled {
            let cause = format!("two rows of {} have one key, so the table cannot equal it", mapping.source().name);
            let error = Error::input(format!("{cause}: {key}")).quoting_values(cause);
            // Unless the config names the key, the source must have changed it.
            return Err(if after.settings.key.is_empty() { error.with_doubt(Doubt::Shape) } else { error });
        }
        match comparison.difference(key) {
            Some(Difference::Missing(_)) if erased.has_erased(key) => findings.audited.erased += 1,
            difference => differences.extend(difference),
        }
    }

    findings.add(after, &comparison.sides, differences).await
}

/// What the table's commits since the audit began say of its suspects.
struct Verdicts<'a> {
    /// The last commit before the audit.
    since: String,
    began_ms: i64,
    deleted: HashSet<String>,
    mapping: &'a Mapping,
}

impl Verdicts<'_> {
    fn is_touched(&self, key: &str, comparison: &Comparison) -> bool {
        comparison
            .meta(key, meta::COMMIT_TIME)
            .map_or_else(|| self.deleted.contains(key), |time| time > self.since.as_str())
    }

    /// Whether a suspect may still be a difference, by the table alone.
    fn is_open(&self, suspect: &Suspect, comparison: &Comparison) -> bool {
        let key = suspect.record_key.as_str();
        if comparison.stored_hash(key) == suspect.hash && !suspect.is_doubled {
            return false;
        }
        if !self.is_touched(key, comparison) {
            return true;
        }
        let Some(position) = comparison.meta(key, meta::POSITION).map(Position::parse) else { return false };
        // A binlog's times may be whole seconds, and may be of a statement that committed much later. Only a second
        // reading can then show that the source has stood still.
        let is_dependable = position.is_lsn() || (suspect.hash.is_some() && self.mapping.can_read_again());
        let latest_ms = position.time_ms.map(|ms| if ms % 1000 == 0 { ms + 999 } else { ms });
        is_dependable && !suspect.is_doubled && latest_ms.is_some_and(|ms| ms < self.began_ms)
    }
}

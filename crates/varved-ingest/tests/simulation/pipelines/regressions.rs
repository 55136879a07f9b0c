//! Failures that storms have found, shrunk to a few records. Each runs under a few storms of its own.

use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::StdRng;

use super::connector::{self, Sending};
use super::history::{Change, DUMMY, Row, Statement};
use super::scenario::{Kind, Scenario};
use super::storm;
use crate::seeds;

/// The two resent inserts fill a commit. Their partition's newest record, the truncate, never comes again there.
#[test]
fn a_group_commits_past_a_resend_whose_truncate_went_to_another_partition() {
    let changes = [insert(0), insert(2), Change::Truncate, insert(4)];
    let sendings = [first(0), first(1), first(2), again(0), again(1), again(2), first(3)];
    run(Kind::Group, changes, &sendings);
}

#[test]
fn an_idle_group_commits_a_resend_whose_truncate_went_to_another_partition() {
    let changes = [insert(0), insert(2), Change::Truncate];
    let sendings = [first(0), first(1), first(2), again(0), again(1), again(2)];
    run(Kind::Group, changes, &sendings);
}

/// The process that reads the second copy may be a new one, which knows nothing of the truncate's transaction.
#[test]
fn a_group_commits_past_a_copy_of_a_stored_truncate() {
    let changes = [insert(1), Change::Truncate, insert(0), insert(3)];
    let sendings = [first(0), first(1), first(2), late(again(1)), late(again(2)), late(first(3))];
    run(Kind::Group, changes, &sendings);
}

#[test]
fn a_new_row_wins_over_a_greater_one_that_a_late_truncate_removes() {
    let changes = [insert_with(1, 14), Change::Truncate, insert_with(1, 12)];
    run(Kind::Ordered, changes, &[first(0), late(first(1)), first(2)]);
}

#[test]
fn a_rollup_counts_again_if_it_reads_a_truncates_second_copy_first() {
    let changes = [insert_with(1, 14), Change::Truncate, insert_with(1, 12)];
    let delayed = |sending| Sending { arrives_after: Duration::from_secs(3), ..sending };
    run(Kind::Rollup, changes, &[first(0), late(first(1)), first(2), delayed(again(1)), delayed(again(2))]);
}

/// The table has forgotten the delete's first copy when it goes back, and it counts the insert after it only once.
#[test]
fn a_delete_from_before_a_truncate_takes_no_later_row_from_a_rollup() {
    let changes = [insert_with(1, 14), Change::Delete { id: 1, n: DUMMY }, Change::Truncate, insert_with(1, 12)];
    let delayed = |sending| Sending { arrives_after: Duration::from_secs(3), ..sending };
    let first_sendings = [first(0), first(1), late(first(2)), delayed(first(3))];
    let repeats = [delayed(again(1)), late(Sending { truncate_partition: 0, ..again(2) }), delayed(again(3))];
    run(Kind::Rollup, changes, &[&first_sendings[..], &repeats].concat());
}

/// These failed in ways that need a long history, or a fault at one certain moment.
#[test]
fn seeds_that_have_failed_pass() {
    for seed in [1149, 2794, 3089, 4959, 5949, 6939, 8424, 8509, 10174, 22583, 31268, 40438, 41364, 43264] {
        seeds::name_on_failure(seed, || storm::run(seed));
    }
}

/// An even id goes to partition 0.
fn insert(id: i64) -> Change {
    insert_with(id, 1)
}

fn insert_with(id: i64, n: i64) -> Change {
    Change::Insert { id, row: Row { n, region: "north".into(), body: "body".into() } }
}

/// A sending that arrives once the others have been committed.
fn late(sending: Sending) -> Sending {
    Sending { arrives_after: Duration::from_secs(8), ..sending }
}

/// A first sending, which puts a truncate in partition 0.
fn first(transaction: usize) -> Sending {
    Sending { transaction, ..Sending::default() }
}

/// A repeat, which puts a truncate in partition 1.
fn again(transaction: usize) -> Sending {
    Sending { transaction, is_repeat: true, truncate_partition: 1, ..Sending::default() }
}

/// Runs a job whose topics have two partitions. Each change is a transaction on `orders`.
fn run(kind: Kind, changes: impl IntoIterator<Item = Change>, sendings: &[Sending]) {
    let partitions = 2;
    let config = kind.config(|| "commit_records = 2\ncommit_interval = '50ms'".into());
    let transaction = |(change, lsn)| vec![Statement { table: "orders", lsn, change }];
    let history: Vec<_> = changes.into_iter().zip((1000..).step_by(10)).map(transaction).collect();
    let records = connector::send(kind, partitions, &history, sendings);
    let scenario = Scenario { kind, config, partitions, history, records };
    for seed in seeds::chosen_or(0..4) {
        seeds::name_on_failure(seed, || storm::run_scenario(&scenario, StdRng::seed_from_u64(seed)));
    }
}

//! Failures that storms have found, shrunk to a few records. Each runs under a few storms of its own.

use rand::SeedableRng;
use rand::rngs::StdRng;

use super::connector::{self, Sending};
use super::history::{Change, Row, Statement};
use super::scenario::{Kind, Scenario};
use super::storm;
use crate::seeds;

/// The two resent inserts fill a commit. Their partition's newest record, the truncate, never comes again there.
#[test]
fn a_group_commits_past_a_resend_whose_truncate_went_to_another_partition() {
    let changes = [insert(0), insert(2), Change::Truncate, insert(4)];
    let sendings = [first(0), first(1), first(2), again(0), again(1), again(2), first(3)];
    run_group(changes, &sendings);
}

#[test]
fn an_idle_group_commits_a_resend_whose_truncate_went_to_another_partition() {
    let changes = [insert(0), insert(2), Change::Truncate];
    let sendings = [first(0), first(1), first(2), again(0), again(1), again(2)];
    run_group(changes, &sendings);
}

/// An even id goes to partition 0.
fn insert(id: i64) -> Change {
    Change::Insert { id, row: Row { n: 1, region: "north".into(), body: "body".into() } }
}

/// A first sending, which puts a truncate in partition 0.
fn first(transaction: usize) -> Sending {
    Sending { transaction, ..Sending::default() }
}

/// A repeat, which puts a truncate in partition 1.
fn again(transaction: usize) -> Sending {
    Sending { transaction, is_repeat: true, truncate_partition: 1, ..Sending::default() }
}

/// Runs a group whose topics have two partitions. Each change is a transaction on `orders`.
fn run_group(changes: impl IntoIterator<Item = Change>, sendings: &[Sending]) {
    let kind = Kind::Group;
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

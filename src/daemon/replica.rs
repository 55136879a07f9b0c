//! One of several processes that share out the tables: it runs the units whose seats the consumer group deals to it.
//!
//! Seats only keep replicas out of each other's way. When two do write one table, its ledger decides between them.

use std::collections::BTreeSet;
use std::sync::Arc;

use varved_core::Result;
use varved_core::config::KafkaConfig;
use varved_core::env::Backoff;
use varved_ingest::source::Topic;

use super::Shared;
use super::supervisor::Supervisor;
use super::units::{Unit, Units};
use crate::kafka::{Kafka, Member, Seat, Share, seat};

pub(super) struct Replica {
    config: KafkaConfig,
    pub member: Member,
    held: BTreeSet<Seat>,
    /// The group waits for this to be dropped before it deals out the seats that it took.
    handing_over: Option<Share>,
}

/// Topics that make one table's name share a seat, so that their owner sees the clash.
pub(super) fn seat_of(config: &KafkaConfig, unit: &Unit) -> Seat {
    seat(config, unit.kind(), unit.name())
}

impl Replica {
    pub fn join(config: &KafkaConfig, kafka: &mut Kafka) -> Result<Self> {
        Ok(Self { config: config.clone(), member: kafka.join()?, held: BTreeSet::new(), handing_over: None })
    }

    pub fn accept(&mut self, mut share: Share, units: &mut Units) {
        self.held = std::mem::take(&mut share.seats);
        if share.is_lost {
            for unit in units.started() {
                if !self.held.contains(&seat_of(&self.config, &unit)) && units.abandon(&unit) {
                    tracing::warn!("dropping {unit}, which another replica may have by now");
                }
            }
        }
        self.handing_over = Some(share);
    }

    /// Starts and stops units until those run whose seats it holds.
    pub fn follow_seats(&mut self, daemon: &Shared, units: &mut Units) {
        let mut wanted = BTreeSet::new();
        for unit in units.wanted() {
            let seat = seat_of(&self.config, &unit);
            let is_held = self.held.contains(&seat);
            if is_held && units.start(&unit) {
                tracing::info!("taking over {unit}");
            } else if !is_held && units.stop(&unit) {
                tracing::info!("handing over {unit}");
            }
            unit.cards(&daemon.board).iter().for_each(|card| card.status().is_elsewhere = !is_held);
            if let (Some(hot), Unit::Table { .. }) = (&daemon.hot, &unit) {
                units.topics_of(&unit).iter().for_each(|topic| hot.set_elsewhere(topic, !is_held));
            }
            wanted.insert(seat);
        }
        if units.started().iter().all(|unit| self.held.contains(&seat_of(&self.config, unit))) {
            self.handing_over = None;
        }
        self.member.want(wanted);
    }
}

/// After a lasting error it says yes, so that the table's owner reports that error and waits for it to be mended.
pub(super) async fn makes_table(daemon: &Shared, topic: &Arc<dyn Topic>) -> bool {
    let mut backoff = Backoff::default();
    loop {
        match async { Supervisor::new(daemon, topic.clone())?.makes_table().await }.await {
            Err(error) if error.is_transient() => backoff.after(&error, topic.name(), &daemon.env).await,
            verdict => return verdict.unwrap_or(true),
        }
    }
}

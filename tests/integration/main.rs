//! Every test that needs no server, in one binary, which saves linking.

mod accidents;
mod adoption;
mod avro;
mod backup;
mod command_line;
mod commands;
mod config;
mod consumers;
mod damage;
mod dead_letters;
mod deletes;
mod derived;
mod erasure;
mod evolution;
mod files;
mod flight;
mod garbage;
mod groups;
mod histories;
mod hive;
mod index;
mod kafka;
mod layers;
mod layout;
mod ledger;
mod limits;
mod manual;
mod messages;
mod offsets;
mod order;
mod privacy;
mod pulls;
mod recordings;
mod redirects;
mod registries;
mod released;
mod reload;
mod replicas;
mod rollup;
mod schemas;
mod settings;
mod simulation;
mod spark;
mod sql;
mod status;
mod stops;
mod support;
mod toast;
mod transactions;
mod types;
mod upkeep;
mod upsert;

/// As in the binary. The simulation runs much faster on it.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

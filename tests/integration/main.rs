//! Every test that needs no server, in one binary, which saves linking.

mod avro;
mod backup;
mod commands;
mod config;
mod consumers;
mod damage;
mod dead_letters;
mod deletes;
mod erasure;
mod files;
mod garbage;
mod index;
mod kafka;
mod layout;
mod offsets;
mod order;
mod privacy;
mod pulls;
mod recordings;
mod released;
mod schemas;
mod simulation;
mod support;
mod toast;
mod types;
mod upkeep;
mod upsert;

/// As in the binary. The simulation runs much faster on it.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

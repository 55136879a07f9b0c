//! Debezium's messages.

pub mod batch;
pub mod cloud_event;
pub mod defaults;
pub mod envelope;
pub mod fitted;
pub mod framing;
pub mod key;
pub mod logical;
pub mod notice;
pub mod placeholder;
pub mod position;
pub mod redact;
pub mod shape;
pub mod transactions;

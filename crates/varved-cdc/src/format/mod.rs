//! The formats of change messages.

pub mod debezium;

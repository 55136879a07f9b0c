//! SQL on varved's tables: queries, tables that are derived from a query, and the Flight server.
//!
//! This crate is a part of varved, and its interface may change in any release. Programs use the crate `varved`.

#![deny(unsafe_code)]

pub mod derive;
pub mod flight;
pub mod listener;
pub mod query;

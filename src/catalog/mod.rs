//! Catalogs, through which engines find tables by name.

pub mod hive;

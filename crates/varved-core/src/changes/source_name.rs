//! The source table that a record names. The ledger stores this type.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceName {
    /// After its schema, or else its database, as in `public.orders`.
    pub table: String,
    /// The database, if the table's name begins with a schema.
    pub database: Option<String>,
}

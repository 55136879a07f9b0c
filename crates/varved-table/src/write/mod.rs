//! The write path: from decoded changes to one entry in the ledger.
//!
//! A [`Writer`] takes the records of a commit through these steps:
//!
//! 1. `input` takes the records that can commit together, and grows the schema to hold them.
//! 2. `prepare` turns them into files that no reader sees yet, and returns a `PreparedWrite`:
//!    - `deduplicate` reduces them to one whole row or delete for each key;
//!    - `route` asks the index which file groups get each;
//!    - `files` writes each group's `output` and its filter, under the pending instant of an `attempt`.
//! 3. `commit` merges the prepared writes and appends them to the ledger, with their offsets.
//!
//! | Modules | Job |
//! |---|---|
//! | `stream`, `load`, `preview` | The ways in: a topic's records, rows from no topic, and a dry run |
//! | `lookup_plan`, `recent_keys`, `duplicate_keys`, `former_keys` | Finding the keys that need their stored row |
//! | `stored_rows`, `row_merger` | Merging the records of those keys |
//! | `observe`, `progress`, `context` | What a table learns of its topic, and how its offsets move |
//! | `truncate`, `snapshots`, `backlog` | Source events that affect more than one key |
//! | `keyless` | Finding the rows that the records of a table with no key mean |
//! | `reload` | Choosing the columns of a staging table |
//! | `repair` | Rows that an audit has read from the source database |
//! | `history` | Writing every version of a row to the history table, in the same entry |
//! | `rollup`, `moments`, `counted` | Columns that aggregate their key's records |
//! | `replace`, `rewrite`, `reshape` | Commits that replace whole file groups |

mod attempt;
mod backlog;
mod batch;
mod cache;
mod check;
mod commit;
mod committed;
mod context;
mod counted;
mod dead_letter_index;
mod deduplicate;
mod duplicate_keys;
mod epochs;
mod files;
mod first_commit;
mod former_keys;
pub mod history;
mod input;
mod keyless;
mod load;
mod lookup_plan;
mod mode;
mod moments;
mod observe;
mod output;
mod prepare;
mod preview;
mod progress;
mod recent_keys;
mod reload;
mod remove;
mod repair;
mod replace;
mod reshape;
mod rewrite;
mod rollup;
mod route;
mod row_merger;
mod snapshots;
mod stored_rows;
mod stream;
mod toast;
mod truncate;
mod writer;

pub use backlog::{Answer, awaits_end_of_topic};
pub use check::check_settings;
pub use committed::Committed;
pub use epochs::Epochs;
pub use input::stored_row_bytes;
pub use keyless::{RowHash, RowHasher};
pub use load::lookup_bytes;
pub use mode::Force;
pub use preview::preview;
pub use progress::TopicInfo;
pub use reload::has_read_end_of_snapshot;
pub use repair::{deleted_since, position_after};
pub(crate) use replace::Replacement;
pub(crate) use route::new_group_id;
pub use snapshots::is_within_snapshot;
pub(crate) use snapshots::latest_snapshot;
pub use writer::Writer;

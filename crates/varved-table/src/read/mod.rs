//! Every way to read a table: its rows now or as of an instant, its changes, its timeline and its files.

mod history;
mod inspect;
mod lease;
mod pull;
mod rows;
mod scan;

pub use history::{TimelineRow, state_as_of, state_at, state_at_entry, timeline};
pub(crate) use history::{commits_after, expired, saved_state};
pub use inspect::{FileSlice, Location, files, locate};
pub use lease::lease;
pub use pull::{Pull, pull};
pub use rows::{ReadOptions, Rows, View, rows};
pub use scan::{Batches, Part, Pending, Scan, Selection, Wanted, scan, scan_with};

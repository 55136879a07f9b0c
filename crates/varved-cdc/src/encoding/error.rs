//! The error of one record, which becomes the reason in its dead letter.

use std::fmt;

use varved_core::schema::MAX_NESTING;

use super::MAX_DEPTH;
use crate::MAX_RECORD_BYTES;

/// Why one record cannot be stored. It names columns, and never quotes a value.
///
/// The details are boxed to keep results small, since every value that is read returns one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct DecodeError(Box<Details>);

#[derive(Debug, Clone, PartialEq, Eq)]
struct Details {
    reason: String,
    is_stop: bool,
    is_incomplete: bool,
}

pub(crate) type Decoded<T> = Result<T, DecodeError>;

impl DecodeError {
    #[cold]
    pub fn new(reason: impl fmt::Display) -> Self {
        Self(Box::new(Details { reason: reason.to_string(), is_stop: false, is_incomplete: false }))
    }

    /// An error that lies in the table's settings, so the table stops at the record, whatever `on_bad_record` says.
    #[cold]
    pub fn stop(reason: impl fmt::Display) -> Self {
        Self(Box::new(Details { reason: reason.to_string(), is_stop: true, is_incomplete: false }))
    }

    /// The error of a record that does not say which row it changes. The source database can tell what it did.
    #[cold]
    pub fn incomplete(reason: impl fmt::Display) -> Self {
        Self(Box::new(Details { reason: reason.to_string(), is_stop: false, is_incomplete: true }))
    }

    pub fn is_incomplete(&self) -> bool {
        self.0.is_incomplete
    }

    pub fn is_stop(&self) -> bool {
        self.0.is_stop
    }

    /// Puts where the error arose before its reason.
    #[cold]
    pub fn within(mut self, place: impl fmt::Display) -> Self {
        self.0.reason = format!("{place}: {self}");
        self
    }

    #[cold]
    pub fn no_schema() -> Self {
        Self::new(
            "it has no schema; set the table's `columns`, or the converter's `schemas.enable=true`; for Canal or Maxwell, set `format`",
        )
    }

    #[cold]
    pub fn too_large() -> Self {
        Self::new(format!("it is larger than the limit of {} MiB", MAX_RECORD_BYTES >> 20))
    }

    #[cold]
    pub(super) fn too_deep() -> Self {
        Self::new(format!("it nests deeper than {MAX_DEPTH} levels, and a column may have {MAX_NESTING}"))
    }

    #[cold]
    pub(super) fn schema_too_deep() -> Self {
        Self::new(format!("its schema nests deeper than the limit of {MAX_NESTING} levels"))
    }
}

/// Bytes as text, or the error of a record whose text is not UTF-8.
#[inline]
pub(crate) fn utf8(bytes: &[u8]) -> Decoded<&str> {
    simdutf8::basic::from_utf8(bytes).map_err(|_| DecodeError::new("it is not valid UTF-8"))
}

impl fmt::Display for DecodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.reason)
    }
}

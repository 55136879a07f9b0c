//! Converts between DataFusion's errors and ours.

use arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use varved_core::error::Cause;
use varved_core::{Error, ErrorKind};

pub fn from_datafusion(error: DataFusionError) -> Error {
    match error.find_root() {
        DataFusionError::External(inner) => inner.downcast_ref().cloned().unwrap_or_else(|| Error::input(inner)),
        DataFusionError::ResourcesExhausted(cause) => {
            tracing::debug!("{cause}");
            out_of_memory("raise `memory`")
        }
        DataFusionError::SQL(cause, _) => Error::input(cause),
        root @ DataFusionError::Internal(_) => Error::new(ErrorKind::Internal, root.message()),
        root => Error::input(root.message()),
    }
}

/// Wraps our error for a trip through DataFusion. [`from_datafusion`] gives the same error back.
pub fn to_datafusion(error: Error) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}

pub fn out_of_memory(hint: &str) -> Error {
    Error::input(format!("the query needs more memory than its share of the budget; {hint}"))
        .with_cause(Cause::OutOfMemory)
}

/// DataFusion's and Arrow's messages quote the value that they failed on, so only the kind of failure is told.
pub fn without_values(error: DataFusionError) -> Error {
    let cause = match error.find_root() {
        DataFusionError::External(inner) if inner.is::<Error>() => return from_datafusion(error),
        DataFusionError::ResourcesExhausted(_) | DataFusionError::IoError(_) => return from_datafusion(error),
        DataFusionError::ArrowError(inner, _) => match **inner {
            ArrowError::CastError(_) | ArrowError::ParseError(_) => "a value cannot be cast",
            ArrowError::DivideByZero => "it divides by zero",
            ArrowError::ArithmeticOverflow(_) => "a number overflows",
            _ => "a value cannot be computed",
        },
        _ => "a value cannot be computed",
    };
    failure_on_a_row(cause)
}

/// The error of a derived table whose query fails on a value. It says how to see the value, and does not quote it.
pub fn failure_on_a_row(cause: &str) -> Error {
    Error::input(format!("its query fails, since {cause}; run the query with `varved sql` to see the value"))
}

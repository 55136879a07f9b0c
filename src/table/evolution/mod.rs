//! Following the source's changes of columns, which show only as new shapes of its records.

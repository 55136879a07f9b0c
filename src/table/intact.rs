//! Noticing that a ledger has lost entries, before anything is read from it or written over it.

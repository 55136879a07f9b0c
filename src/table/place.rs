//! Where a table may be made: not inside another, not around one, and not among the files of one that is gone.

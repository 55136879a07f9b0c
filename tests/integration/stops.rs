//! Tests of stops.

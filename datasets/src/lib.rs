//! Bytes in, canonical records and a report out.

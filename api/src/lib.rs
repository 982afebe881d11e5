//! The HTTP API and the inference gateway.

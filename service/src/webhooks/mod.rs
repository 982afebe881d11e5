//! Webhooks: events that are queued with the change that caused them, and delivered at least once.

pub mod deliveries;
pub mod endpoints;
pub mod events;
mod message;
mod retry;
mod sending;
mod watch;

pub(crate) use self::sending::Parcel;

//! Types that the service, the worker and the run folder share. No I/O.

pub mod command;
pub mod content;
pub mod fine_tune;
pub mod model;
pub mod placeholders;
pub mod run_folder;
pub mod secret;
pub mod site;
pub mod worker;

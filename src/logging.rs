//! Structured logs, on standard error.

use std::io::IsTerminal;

use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// `interactive` commands speak to a person at a terminal, so there they log only what goes wrong.
pub fn start(format: LogFormat, interactive: bool) {
    let terminal = std::io::stderr().is_terminal();
    let default = if interactive && terminal { "warn" } else { "info,sqlx=warn,object_store=warn" };
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new(default));
    // It quotes what it cannot read of DATABASE_URL and .pgpass, passwords included.
    let filter = filter.add_directive("sqlx_postgres::options=off".parse().expect("it is a directive"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    // Complaining that standard error is closed, on standard error, would panic.
    let logs = logs.log_internal_errors(false);
    match format {
        LogFormat::Text => logs.with_target(false).with_ansi(terminal).init(),
        LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).init(),
    }
}

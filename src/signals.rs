//! Turns the signals that ask a process to end into a graceful shutdown.

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

pub fn on_termination() -> std::io::Result<CancellationToken> {
    watch(!started_by_nohup())
}

/// For a process to which SIGHUP means something else.
pub fn on_termination_but_hangup() -> std::io::Result<CancellationToken> {
    watch(false)
}

fn watch(hangup_ends: bool) -> std::io::Result<CancellationToken> {
    let token = CancellationToken::new();
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut hangup = hangup_ends.then(|| signal(SignalKind::hangup())).transpose()?;
    let stop = token.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            Some(()) = async { hangup.as_mut()?.recv().await } => {}
        }
        tracing::info!("shutting down");
        stop.cancel();
    });
    Ok(token)
}

/// Whether SIGHUP, the lowest bit of the mask, was inherited as ignored.
fn started_by_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|mask| mask & 1 == 1)
}

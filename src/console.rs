//! Talking to the person at the terminal.

/// `println!` that survives a closed pipe. Ctrl-C on `tuneryd up | tee log` ends `tee` first, and a panic
/// then would skip the orderly shutdown.
macro_rules! say {
    ($($words:tt)*) => {{
        use std::io::Write;
        _ = writeln!(std::io::stdout(), $($words)*);
    }};
}
pub(crate) use say;

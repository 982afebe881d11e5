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

/// A command's result. A reader that has seen enough, such as `head`, is no error; a full disk is.
pub fn print(result: impl std::fmt::Display) -> anyhow::Result<()> {
    use std::io::{ErrorKind, Write};
    match writeln!(std::io::stdout(), "{result}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            anyhow::bail!("cannot write the result: {error}")
        }
        _ => Ok(()),
    }
}

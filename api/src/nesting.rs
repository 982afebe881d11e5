//! How deep a JSON body may go. The parser's own limit misses the fields that it skips, which go on to engines.

use tunery_service::{Error, Result};

/// The most that serde_json reads.
const DEEPEST: usize = 127;

pub fn check(json: &[u8]) -> Result<()> {
    if json.iter().filter(|byte| matches!(byte, b'[' | b'{')).count() <= DEEPEST {
        return Ok(());
    }
    let (mut bytes, mut depth, mut in_string) = (json.iter(), 0usize, false);
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            b'[' | b'{' if !in_string => depth += 1,
            b']' | b'}' if !in_string => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > DEEPEST {
            return Err(Error::invalid(
                "invalid_json",
                format!("The body is nested more than {DEEPEST} levels deep. Flatten it."),
            ));
        }
    }
    Ok(())
}

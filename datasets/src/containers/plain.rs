//! Running text, cut into records that add up to the whole of it.

use super::text::Text;
use crate::fault::Stop;
use crate::intake::Intake;
use crate::value::Value;

/// About 1,000 tokens of English.
const RECORD_BYTES: usize = 4000;

pub fn read(text: &mut Text, intake: &mut Intake) -> Result<(), Stop> {
    intake.entered("text");
    loop {
        text.want(2 * RECORD_BYTES)?;
        let rest = text.rest();
        let mut end = rest.len();
        if end == 0 {
            return Ok(());
        }
        if end > RECORD_BYTES {
            let most = &rest[..rest.floor_char_boundary(RECORD_BYTES)];
            let cut_after =
                |gap: &str| most.rfind(gap).filter(|at| *at > RECORD_BYTES / 4).map(|at| at + gap.len());
            end = ["\n\n", "\n", ". ", " "].into_iter().find_map(cut_after).unwrap_or(most.len());
            // White space that would be left on its own goes with this record.
            if text.at_end && rest.len() < 2 * RECORD_BYTES && rest[end..].trim().is_empty() {
                end = rest.len();
            }
        }
        if !rest[..end].trim().is_empty() {
            let record =
                text.check_encoding(end).map(|()| Value::object([("text", Value::text(&rest[..end]))]));
            intake.push(Some(text.line), record)?;
        }
        text.advance(end);
    }
}

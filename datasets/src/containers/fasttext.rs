//! fastText's lines: `__label__spam Win a prize`.

use super::text::Text;
use crate::fault::Stop;
use crate::intake::Intake;
use crate::value::Value;

const MARK: &str = "__label__";

pub fn is_fasttext(head: &str) -> bool {
    head.trim_start().starts_with(MARK)
}

fn record(mut line: &str) -> Value<'_> {
    let mut labels = Vec::new();
    while let Some(rest) = line.trim_start().strip_prefix(MARK) {
        let label;
        (label, line) = rest.split_once([' ', '\t']).unwrap_or((rest, ""));
        labels.push(Value::text(label));
    }
    Value::object([("text", Value::text(line)), ("label", Value::List(labels))])
}

pub fn read(text: &mut Text, intake: &mut Intake) -> Result<(), Stop> {
    intake.entered("fasttext");
    loop {
        while !text.rest().contains('\n') && text.rest().len() <= text.record_bytes && text.fill()? {}
        let Some(line) = text.rest().lines().next() else { return Ok(()) };
        if line.len() > text.record_bytes {
            return Err(text.too_large());
        }
        if !line.trim().is_empty() {
            intake.push(Some(text.line), text.check_encoding(line.len()).map(|()| record(line)))?;
        }
        text.skip_line()?;
    }
}

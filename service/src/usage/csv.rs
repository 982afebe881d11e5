//! Usage as CSV that is safe to open in a spreadsheet.

use super::Usage;

type Column = (&'static str, fn(&Usage) -> String);

const COLUMNS: [Column; 15] = [
    ("day", |row| text(&row.day)),
    ("project_id", |row| text(&row.project_id)),
    ("project", |row| text(&row.project)),
    ("user_id", |row| text(&row.user_id)),
    ("user", |row| text(&row.user)),
    ("cluster", |row| text(&row.cluster)),
    ("model", |row| text(&row.model)),
    ("gpu_hours", |row| row.gpu_hours.to_string()),
    ("cost", |row| row.cost.map(|cost| cost.to_string()).unwrap_or_default()),
    ("trained_tokens", |row| row.trained_tokens.to_string()),
    ("requests", |row| row.requests.to_string()),
    ("input_tokens", |row| row.input_tokens.to_string()),
    ("output_tokens", |row| row.output_tokens.to_string()),
    ("images", |row| row.images.to_string()),
    ("stored_bytes", |row| row.stored_bytes.to_string()),
];

pub fn write(rows: &[Usage]) -> anyhow::Result<Vec<u8>> {
    let mut file = csv::Writer::from_writer(Vec::new());
    file.write_record(COLUMNS.map(|(name, _)| name))?;
    for row in rows {
        file.write_record(COLUMNS.map(|(_, cell)| cell(row)))?;
    }
    Ok(file.into_inner()?)
}

/// An apostrophe goes before what would begin a formula. Some locales' spreadsheets also begin a cell after `;`.
fn text(cell: &Option<String>) -> String {
    let (mut safe, mut at_start) = (String::new(), true);
    for character in cell.iter().flat_map(|cell| cell.chars()) {
        if at_start && "=+-@＝＋－＠".contains(character) {
            safe.push('\'');
        }
        at_start =
            ";\t\r\n".contains(character) || at_start && (character.is_whitespace() || character == '"');
        safe.push(character);
    }
    safe
}

//! Reading a job's logs: from either end, and whole or only the lines that hold a text.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::events::{EntryRow, cursor, entry_id};
use crate::{
    Error, Result, Service,
    access::Caller,
    text,
    wire::{Page, PageQuery, Timestamp, object_tag},
};

const PAGE_BYTES: u32 = 4 << 20;
/// A search reads so many stretches at a time, so that one for a common word ends early.
const SEARCH_BATCH: i64 = 32;

object_tag!(LogTag = "job.log");

#[derive(Debug, Serialize, ToSchema)]
pub struct LogLines {
    pub id: String,
    #[schema(inline)]
    pub object: LogTag,
    pub created_at: Timestamp,
    pub attempt: Option<i32>,
    /// An index into the attempt's `nodes`, or null for the output of the batch script itself.
    pub node: Option<i32>,
    pub text: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum LogOrder {
    #[default]
    Asc,
    Desc,
}

#[derive(Debug, Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct LogFilter {
    /// An attempt's number.
    pub attempt: Option<i32>,
    /// An index into the attempt's `nodes`, or -1 for the output of the batch script itself.
    pub node: Option<i32>,
    /// `desc` gives the newest stretch first, and `after` then goes back in time.
    #[serde(default)]
    #[param(inline)]
    pub order: LogOrder,
    /// Keeps only the lines that hold this text, whatever their case and colours.
    pub search: Option<String>,
    /// A page ends once it holds this much text, whatever its limit: 4 MiB, or less if given.
    pub page_bytes: Option<u32>,
}

impl From<EntryRow> for LogLines {
    fn from(row: EntryRow) -> Self {
        Self {
            id: entry_id(&row.job_id, row.number),
            object: LogTag::Tag,
            created_at: row.created_at,
            attempt: row.attempt,
            node: row.node,
            text: row.text.unwrap_or_default(),
        }
    }
}

/// One stretch more than fits is fetched, which shows that there are more.
macro_rules! select_stretches {
    ($beyond:literal, $order:literal) => {
        concat!(
            "SELECT * FROM (
                 SELECT *, sum(octet_length(text)) OVER (ORDER BY number ", $order, " ROWS BETWEEN UNBOUNDED PRECEDING AND 2 PRECEDING) AS before
                 FROM job_events WHERE job_id = $1 AND kind = 'log' AND number ", $beyond, " $2
                     AND ($3::int IS NULL OR attempt = $3) AND ($4::int IS NULL OR coalesce(node, -1) = $4)
                     AND ($7 = '' OR strpos(lower(text COLLATE \"C\"), $7) > 0)
                 ORDER BY number ", $order, " LIMIT $5) logs
             WHERE coalesce(before, 0) < $6 ORDER BY number ", $order
        )
    };
}

impl Service {
    pub async fn list_logs(
        &self,
        caller: &Caller,
        job_id: &str,
        filter: &LogFilter,
        query: &PageQuery,
    ) -> Result<Page<LogLines>> {
        super::require_visible(self.db(), caller, job_id).await?;
        let rows = query.rows(1000)?;
        let room = match filter.page_bytes.unwrap_or(PAGE_BYTES) {
            bytes @ 1..=PAGE_BYTES => bytes as usize,
            other => {
                return Err(Error::invalid_value(
                    "page_bytes",
                    format!("use 1 to {PAGE_BYTES}, not {other}"),
                ));
            }
        };
        let search = filter.search.as_deref().map(Search::new).transpose()?;
        let (select, start) = match filter.order {
            LogOrder::Asc => (select_stretches!(">", "ASC"), 0),
            LogOrder::Desc => (select_stretches!("<", "DESC"), i64::MAX),
        };
        let (batch_rows, batch_bytes) =
            if search.is_some() { (SEARCH_BATCH, i64::MAX) } else { (rows, room as i64) };
        let mut after = cursor(job_id, query.after.as_deref())?.unwrap_or(start);
        let (mut logs, mut bytes) = (Vec::new(), 0);
        let id = |lines: &LogLines| lines.id.clone();
        loop {
            let batch: Vec<EntryRow> = sqlx::query_as(select)
                .bind(job_id)
                .bind(after)
                .bind(filter.attempt)
                .bind(filter.node)
                .bind(batch_rows)
                .bind(batch_bytes)
                .bind(search.as_ref().map_or("", Search::longest_word))
                .fetch_all(self.db())
                .await?;
            let is_last = search.is_none() || (batch.len() as i64) < batch_rows;
            for row in batch {
                after = row.number;
                let mut lines = LogLines::from(row);
                if let Some(search) = &search {
                    lines.text = search.lines_in(&lines.text);
                    if lines.text.is_empty() {
                        continue;
                    }
                }
                let is_full = bytes >= room || logs.len() as i64 + 1 == rows;
                bytes += lines.text.len();
                logs.push(lines);
                if is_full {
                    let rows = logs.len() as i64;
                    return Ok(Page::new(logs, rows, id));
                }
            }
            if is_last {
                return Ok(Page::whole(logs, id));
            }
        }
    }
}

/// In lower case.
struct Search(String);

impl Search {
    fn new(wanted: &str) -> Result<Self> {
        text::check_length("search", wanted, 200)?;
        Ok(Self(wanted.to_lowercase()))
    }

    /// What the database looks for: colours change between words, and it may fold only ASCII's case.
    fn longest_word(&self) -> &str {
        let words = self.0.split(|letter: char| !letter.is_ascii_alphanumeric());
        words.max_by_key(|word| word.len()).unwrap_or_default()
    }

    fn lines_in(&self, text: &str) -> String {
        let is_match = |line: &&str| without_colours(line).to_lowercase().contains(&self.0);
        text.lines().filter(is_match).flat_map(|line| [line, "\n"]).collect()
    }
}

/// A terminal's control sequences run from `ESC [` to a character between `@` and `~`. Its titles and links run
/// from `ESC ]` to `BEL` or to `ESC \`.
pub fn without_colours(line: &str) -> String {
    let mut parts = line.split('\x1b');
    let first = parts.next();
    let rest = parts.filter_map(|part| match part.split_at_checked(1) {
        Some(("[", rest)) => Some(rest.split_once(|letter| ('@'..='~').contains(&letter))?.1),
        Some(("]", rest)) => Some(rest.split_once('\x07')?.1),
        Some(("\\", rest)) => Some(rest),
        _ => Some(part),
    });
    first.into_iter().chain(rest).collect()
}

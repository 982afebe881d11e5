//! The bytes of workspaces' files. A project stores each content once, whatever its paths.

use bytes::Bytes;
use futures::{Stream, StreamExt};
use serde::{Deserialize, Serialize};
use tunery_protocol::content::{Content, Hasher, Sha256};
use utoipa::ToSchema;

use super::snapshots::MOST_FILES;
use crate::{Error, Result, Service, access::Caller, text};

/// A hash, a space, a length and a line feed.
const LONGEST_HEADER: usize = 64 + 1 + 20 + 1;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Hashes {
    pub sha256: Vec<Sha256>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct ReceivedContents {
    pub files: usize,
    pub bytes: u64,
}

/// Follows a pack as it streams by, and checks each file against its header.
#[derive(Default)]
struct PackReader {
    position: u64,
    header: Vec<u8>,
    current: Option<(Content, Hasher)>,
    /// Each with the place of its first byte.
    found: Vec<(Content, u64)>,
}

impl PackReader {
    fn read(&mut self, mut chunk: &[u8]) -> Result<()> {
        while !chunk.is_empty() {
            let taken = match &mut self.current {
                Some((expected, hasher)) => {
                    let taken = (expected.bytes - hasher.bytes()).min(chunk.len() as u64) as usize;
                    hasher.update(&chunk[..taken]);
                    taken
                }
                None => self.read_header(chunk)?,
            };
            (self.position, chunk) = (self.position + taken as u64, &chunk[taken..]);
            if let Some((expected, hasher)) =
                self.current.take_if(|(expected, hasher)| hasher.bytes() == expected.bytes)
            {
                if hasher.finish() != expected {
                    let message = format!(
                        "The bytes sent as {} have another hash. If the file changed, hash it again.",
                        expected.sha256
                    );
                    return Err(Error::invalid("hash_mismatch", message));
                }
                if self.found.len() == MOST_FILES {
                    return Err(malformed("it holds too many files"));
                }
                let start = self.position - expected.bytes;
                self.found.push((expected, start));
            }
        }
        Ok(())
    }

    fn read_header(&mut self, chunk: &[u8]) -> Result<usize> {
        let chunk = &chunk[..chunk.len().min(LONGEST_HEADER)];
        let taken = memchr::memchr(b'\n', chunk).map_or(chunk.len(), |end| end + 1);
        self.header.extend_from_slice(&chunk[..taken]);
        if self.header.ends_with(b"\n") || self.header.len() >= LONGEST_HEADER {
            let parse = |header: Vec<u8>| {
                let (sha256, bytes) = str::from_utf8(&header).ok()?.strip_suffix('\n')?.split_once(' ')?;
                Some(Content { sha256: sha256.to_owned().try_into().ok()?, bytes: bytes.parse().ok()? })
            };
            let content = parse(std::mem::take(&mut self.header))
                .ok_or_else(|| malformed("a header cannot be read"))?;
            self.current = Some((content, Hasher::default()));
        }
        Ok(taken)
    }

    fn finish(self) -> Result<Vec<(Content, u64)>> {
        if self.current.is_some() || !self.header.is_empty() {
            Err(malformed("it ends inside a file"))
        } else {
            Ok(self.found)
        }
    }
}

fn malformed(problem: &str) -> Error {
    let form = "For each file send its SHA-256, a space, its length and a line feed, and then its bytes.";
    Error::invalid("invalid_body", format!("The body is not a series of files: {problem}. {form}"))
}

impl Service {
    pub async fn missing_contents(&self, caller: &Caller, workspace: &str, asked: &Hashes) -> Result<Hashes> {
        text::check_name("name", workspace)?;
        let sha256 = sqlx::query_scalar(
            "SELECT DISTINCT asked FROM unnest($2::text[]) AS asked
             WHERE NOT EXISTS (SELECT FROM packed_contents WHERE project_id = $1 AND sha256 = asked)",
        )
        .bind(&caller.project_id)
        .bind(&asked.sha256)
        .fetch_all(self.db())
        .await?;
        Ok(Hashes { sha256 })
    }

    /// The newest copy is the one that new snapshots use, so sending a file again mends a damaged one.
    pub async fn receive_contents(
        &self,
        caller: &Caller,
        workspace: &str,
        body: impl Stream<Item = Result<Bytes>>,
    ) -> Result<ReceivedContents> {
        text::check_name("name", workspace)?;
        let mut reader = PackReader::default();
        let checked = body.map(|chunk| chunk.and_then(|chunk| reader.read(&chunk).map(|()| chunk)));
        let pack = self.receive_file(caller, checked).await?;
        let found = reader.finish()?;
        let mut tx = self.db().begin().await?;
        sqlx::query(
            "INSERT INTO packed_contents (project_id, blob_id, sha256, bytes, start)
             SELECT DISTINCT ON (sha256) $1, $2, * FROM unnest($3::text[], $4::bigint[], $5::bigint[]) AS f (sha256, bytes, start)
             ORDER BY sha256
             ON CONFLICT (project_id, sha256) DO UPDATE SET blob_id = $2, start = excluded.start",
        )
        .bind(&caller.project_id)
        .bind(pack.id)
        .bind(found.iter().map(|(content, _)| content.sha256.as_str()).collect::<Vec<_>>())
        .bind(found.iter().map(|(content, _)| content.bytes as i64).collect::<Vec<_>>())
        .bind(found.iter().map(|&(_, start)| start as i64).collect::<Vec<_>>())
        .execute(&mut *tx).await?;
        crate::limits::storage::require_within_quota(&mut tx, &caller.project_id).await?;
        tx.commit().await?;
        Ok(ReceivedContents {
            files: found.len(),
            bytes: found.iter().map(|(content, _)| content.bytes).sum(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(pack: &[u8], stride: usize) -> Result<Vec<(Content, u64)>> {
        let mut reader = PackReader::default();
        pack.chunks(stride).try_for_each(|chunk| reader.read(chunk))?;
        reader.finish()
    }

    #[test]
    fn files_are_found_wherever_the_stream_is_cut_and_no_damage_passes() {
        let files = ["", "one\n", &"two ".repeat(40), ""];
        let pack = files.map(|file| format!("{} {}\n{file}", Sha256::of(file), file.len())).concat();
        for stride in 1..=pack.len() {
            let found = read(pack.as_bytes(), stride).unwrap();
            let texts =
                found.iter().map(|(content, start)| &pack[*start as usize..][..content.bytes as usize]);
            assert!(texts.eq(files), "{stride} bytes at a time");
        }
        for place in 0..pack.len() {
            let mut damaged = pack.clone().into_bytes();
            damaged[place] ^= 1;
            assert!(read(&damaged, 7).is_err(), "byte {place}");
            assert!(read(&pack.as_bytes()[..place], 7).map_or(0, |found| found.len()) < files.len());
        }
    }
}

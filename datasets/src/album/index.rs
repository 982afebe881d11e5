//! Finds one picture in a stored archive with two short reads, however many it holds.
//!
//! The index follows the tar's end, where no tar reader looks. It is the entries in order of hash, and then,
//! for each value of a hash's first ten bits, the number of entries up to and including those.
//! Numbers are big-endian.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Range;

use crate::image::media_type;

const BUCKET_BITS: u32 = 10;
const BUCKETS: usize = 1 << BUCKET_BITS;
const HEAD_BYTES: usize = 12;
/// The hash (8 bytes), the offset (8), the length (4) and the picture's head, which tells its format.
const ENTRY_BYTES: usize = 32;

pub(super) struct Entry {
    offset: u64,
    length: u32,
    head: [u8; HEAD_BYTES],
}

impl Entry {
    pub(super) fn new(offset: u64, picture: &[u8]) -> Self {
        Self {
            offset,
            length: picture.len() as u32,
            head: picture.first_chunk().copied().unwrap_or_default(),
        }
    }
}

fn bucket_of(hash: u64) -> usize {
    (hash >> (u64::BITS - BUCKET_BITS)) as usize
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, byte| (number << 8) | u64::from(*byte))
}

pub(super) fn write(entries: &BTreeMap<u64, Entry>, out: &mut impl Write) -> io::Result<()> {
    let mut counts = [0u32; BUCKETS];
    for (hash, Entry { offset, length, head }) in entries {
        counts[bucket_of(*hash)] += 1;
        out.write_all(
            &[&hash.to_be_bytes()[..], &offset.to_be_bytes(), &length.to_be_bytes(), head].concat(),
        )?;
    }
    let mut total = 0;
    counts.into_iter().try_for_each(|count| {
        total += count;
        out.write_all(&total.to_be_bytes())
    })
}

/// What to read first, of an archive of this size.
pub fn footer(archive_bytes: u64) -> Range<u64> {
    archive_bytes.saturating_sub(4 * BUCKETS as u64)..archive_bytes
}

/// What to read next: the entries among which the hash would be. `None` if there are none.
pub fn bucket(archive_bytes: u64, footer_bytes: &[u8], hash: u64) -> Option<Range<u64>> {
    let up_to = |bucket: usize| footer_bytes.chunks_exact(4).nth(bucket).map(number);
    let (bucket, total) = (bucket_of(hash), up_to(BUCKETS - 1)?);
    let place =
        |entry: u64| footer(archive_bytes).start.checked_sub(total.checked_sub(entry)? * ENTRY_BYTES as u64);
    let range = place(bucket.checked_sub(1).map_or(Some(0), up_to)?)?..place(up_to(bucket)?)?;
    (!range.is_empty()).then_some(range)
}

/// Where the picture is, and its media type.
pub fn picture(bucket_bytes: &[u8], hash: u64) -> Option<(Range<u64>, &'static str)> {
    let entry = bucket_bytes.chunks_exact(ENTRY_BYTES).find(|entry| number(&entry[..8]) == hash)?;
    let (offset, length) = (number(&entry[8..16]), number(&entry[16..20]));
    Some((offset..offset.checked_add(length)?, media_type(&entry[20..])?))
}

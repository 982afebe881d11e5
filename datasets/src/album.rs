//! A file's sound pictures, copied into one tar archive under the hashes by which records name them.

pub mod index;

use std::cell::RefCell;
use std::collections::{BTreeMap, btree_map};
use std::fs::File;
use std::io::{self, BufWriter, Write};

use crate::image::Picture;

/// A header is one block, and a file is padded to whole ones.
const TAR_BLOCK: u64 = 512;

/// The default one keeps nothing.
#[derive(Default)]
pub struct Album(Option<RefCell<Pages>>);

struct Pages {
    tar: tar::Builder<BufWriter<File>>,
    kept: BTreeMap<u64, index::Entry>,
    bytes: u64,
    /// Held until the end, so that a fault of our disk is not taken for one of the file.
    written: io::Result<()>,
}

impl Album {
    pub fn new(out: File) -> Self {
        Self(Some(RefCell::new(Pages {
            tar: tar::Builder::new(BufWriter::new(out)),
            kept: BTreeMap::new(),
            bytes: 0,
            written: Ok(()),
        })))
    }

    pub fn inspect(&self, place: String, bytes: &[u8], max_pixels: u64) -> Picture {
        let picture = Picture::inspect(place, bytes, max_pixels);
        if let (Some(pages), &Ok(hash)) = (&self.0, &picture.content) {
            pages.borrow_mut().keep(hash, bytes);
        }
        picture
    }

    pub fn finish(self) -> io::Result<()> {
        let Some(Pages { tar, kept, written, .. }) = self.0.map(RefCell::into_inner) else { return Ok(()) };
        written?;
        let mut out = tar.into_inner()?;
        index::write(&kept, &mut out)?;
        out.flush()
    }
}

impl Pages {
    fn keep(&mut self, hash: u64, bytes: &[u8]) {
        if self.written.is_ok()
            && let btree_map::Entry::Vacant(place) = self.kept.entry(hash)
        {
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes.len() as u64);
            header.set_mode(0o644);
            self.written = self.tar.append_data(&mut header, format!("{hash:016x}"), bytes);
            place.insert(index::Entry::new(self.bytes + TAR_BLOCK, bytes));
            self.bytes += TAR_BLOCK + (bytes.len() as u64).next_multiple_of(TAR_BLOCK);
        }
    }
}

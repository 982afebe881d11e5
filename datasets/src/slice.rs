//! A stretch of a file that reads and seeks like a file of its own.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use crate::fault::Stop;

#[derive(Clone)]
pub struct Slice {
    file: Arc<File>,
    start: u64,
    pub length: u64,
    position: u64,
}

impl Slice {
    fn new(file: Arc<File>, start: u64, length: u64) -> Self {
        Self { file, start, length, position: 0 }
    }

    pub fn whole(file: File) -> io::Result<Self> {
        let length = file.metadata()?.len();
        Ok(Self::new(Arc::new(file), 0, length))
    }

    /// As much of the given stretch as lies within this one.
    pub fn part(&self, start: u64, length: u64) -> Self {
        let start = start.min(self.length);
        Self::new(self.file.clone(), self.start + start, length.min(self.length - start))
    }

    pub fn load(&self, start: u64, length: u64) -> io::Result<Vec<u8>> {
        let mut part = self.part(start, length);
        let mut bytes = vec![0; part.length as usize];
        part.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}

impl Read for Slice {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.length.saturating_sub(self.position).min(buffer.len() as u64) as usize;
        if wanted == 0 {
            return Ok(0);
        }
        let read = self.file.read_at(&mut buffer[..wanted], self.start + self.position)?;
        self.position += read as u64;
        Ok(read)
    }
}

impl Seek for Slice {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.length.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or_else(|| io::Error::other("an offset lies outside the file"))?;
        Ok(self.position)
    }
}

/// One temporary file that holds many streams, end to end.
pub struct Spool<'a> {
    scratch: &'a Path,
    file: Option<Arc<File>>,
    length: u64,
}

impl<'a> Spool<'a> {
    pub fn new(scratch: &'a Path) -> Self {
        Self { scratch, file: None, length: 0 }
    }

    pub fn keep(&mut self, stream: &mut dyn Read) -> Result<Slice, Stop> {
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(Arc::new(tempfile::tempfile_in(self.scratch).map_err(Stop::Io)?)),
        };
        let start = self.length;
        self.length += io::copy(stream, &mut &**file)?;
        Ok(Slice::new(file.clone(), start, self.length - start))
    }
}

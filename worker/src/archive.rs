//! Unpacking a user's archive. The libraries keep every entry inside the folder.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use tokio_util::sync::CancellationToken;

use crate::{site::Unusable, trees};

/// A thread cannot be dropped, and must not go on filling a folder that another attempt has taken over.
struct UntilDropped<'a, R>(R, &'a CancellationToken);

impl<R: Read> Read for UntilDropped<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.is_cancelled() {
            Err(io::Error::other("it is no longer wanted"))
        } else {
            self.0.read(buffer)
        }
    }
}

impl<R: Seek> Seek for UntilDropped<'_, R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }

    fn stream_position(&mut self) -> io::Result<u64> {
        self.0.stream_position()
    }
}

/// Removes the archive afterwards. `what` names it in an error.
pub async fn unpack(archive: PathBuf, to: PathBuf, what: String) -> anyhow::Result<()> {
    let dropped = CancellationToken::new();
    let _guard = dropped.clone().drop_guard();
    let unpacking = move || {
        std::fs::create_dir_all(&to)?;
        if let Err(error) = extract(&archive, &to, &dropped) {
            let cause =
                std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source()).last();
            let is_ours = matches!(
                error.kind(),
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::StaleNetworkFileHandle
            );
            anyhow::ensure!(
                is_ours,
                Unusable(format!(
                    "{what} cannot be unpacked ({}); give a whole zip, tar, tar.gz or tar.zst archive",
                    cause.map(ToString::to_string).unwrap_or_default().escape_debug()
                ))
            );
            return Err(error.into());
        }
        trees::open_up(&to);
        Ok(std::fs::remove_file(archive)?)
    };
    tokio::task::spawn_blocking(unpacking).await?
}

fn extract(archive: &Path, to: &Path, dropped: &CancellationToken) -> io::Result<()> {
    let mut file = BufReader::with_capacity(1 << 20, File::open(archive)?);
    let tar: Box<dyn Read> = match file.fill_buf()? {
        [] => return Err(io::Error::other("it is empty")),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => {
            return Ok(zip::ZipArchive::new(UntilDropped(file, dropped))?.extract(to)?);
        }
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(file)?),
        _ => Box::new(file),
    };
    let mut tar = tar::Archive::new(UntilDropped(tar, dropped));
    // Sites purge scratch by date, and would take old files from under a job.
    tar.set_preserve_mtime(false);
    tar.unpack(to)?;
    // A tar that was cut between two files lacks its closing blocks, and a checksum comes after those.
    match io::copy(&mut tar.into_inner(), &mut io::sink())? {
        0 => Err(io::Error::other("its end is missing")),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tar_that_was_cut_anywhere_is_refused() {
        let mut builder = tar::Builder::new(Vec::new());
        for name in ["a", "b"] {
            let mut header = tar::Header::new_gnu();
            header.set_size(3);
            header.set_mode(0o644);
            builder.append_data(&mut header, name, &b"abc"[..]).unwrap();
        }
        let (whole, root) = (builder.into_inner().unwrap(), tempfile::tempdir().unwrap());
        for length in [0, 100, 512, 514, 1024, 1536, 2048, whole.len()] {
            std::fs::write(root.path().join("archive"), &whole[..length]).unwrap();
            let result = extract(
                &root.path().join("archive"),
                &root.path().join(length.to_string()),
                &CancellationToken::new(),
            );
            assert_eq!(result.is_ok(), length == whole.len(), "{length} bytes");
        }
    }
}

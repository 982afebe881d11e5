//! Unpacking a user's archive. The libraries keep every entry inside the folder.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, ErrorKind, Read},
    path::{Path, PathBuf},
};

use crate::{site::Unusable, trees};

/// Removes the archive afterwards. `what` names it in an error.
pub async fn unpack(archive: PathBuf, to: PathBuf, what: String) -> anyhow::Result<()> {
    let unpacking = move || {
        std::fs::create_dir_all(&to)?;
        if let Err(error) = extract(&archive, &to) {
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
        trees::open_up(&to)?;
        Ok(std::fs::remove_file(archive)?)
    };
    tokio::task::spawn_blocking(unpacking).await?
}

fn extract(archive: &Path, to: &Path) -> io::Result<()> {
    let mut file = BufReader::with_capacity(1 << 20, File::open(archive)?);
    let tar: Box<dyn Read> = match file.fill_buf()? {
        [] => return Err(io::Error::other("it is empty")),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => {
            return Ok(zip::ZipArchive::new(file)?.extract(to)?);
        }
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(file)?),
        _ => Box::new(file),
    };
    let mut tar = tar::Archive::new(tar);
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
            let result = extract(&root.path().join("archive"), &root.path().join(length.to_string()));
            assert_eq!(result.is_ok(), length == whole.len(), "{length} bytes");
        }
    }
}

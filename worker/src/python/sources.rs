//! The Python runtime and its lock file, carried inside the binary.

use std::{
    path::{Path, PathBuf},
    sync::LazyLock,
};

use include_dir::{Dir, include_dir};
use tunery_protocol::content::{Hasher, Sha256};

use crate::cache::{self, Cache};

pub const LOCK: &str = include_str!("../../../runtime/uv.lock");
const PROJECT: &str = include_str!("../../../runtime/pyproject.toml");
pub const VLLM_LOCK: &str = include_str!("../../../runtime/vllm/uv.lock");
const VLLM_PROJECT: &str = include_str!("../../../runtime/vllm/pyproject.toml");
static RUNTIME: Dir = include_dir!("$CARGO_MANIFEST_DIR/../runtime/tunery_runtime");
static SDK: Dir = include_dir!("$CARGO_MANIFEST_DIR/../sdk/tunery");

/// Changes whenever the code or a library does, so it is part of what tokenized data is cached by.
pub static VERSION: LazyLock<Sha256> = LazyLock::new(|| {
    let mut hasher = Hasher::default();
    for (path, contents) in files() {
        hasher.update(format!("{}\0{}\0", path.display(), contents.len()).as_bytes());
        hasher.update(contents);
    }
    hasher.finish().sha256
});

fn files() -> Vec<(PathBuf, &'static [u8])> {
    let projects = [
        ("uv.lock", LOCK),
        ("pyproject.toml", PROJECT),
        // This folder is on PYTHONPATH, where one named `vllm` would pass for the library.
        ("for-vllm/uv.lock", VLLM_LOCK),
        ("for-vllm/pyproject.toml", VLLM_PROJECT),
    ];
    let mut files = Vec::from(projects.map(|(path, text)| (PathBuf::from(path), text.as_bytes())));
    let mut folders = vec![("tunery_runtime", &RUNTIME), ("tunery", &SDK)];
    while let Some((package, folder)) = folders.pop() {
        folders.extend(
            folder.dirs().filter(|dir| !dir.path().ends_with("__pycache__")).map(|dir| (package, dir)),
        );
        files.extend(folder.files().map(|file| (Path::new(package).join(file.path()), file.contents())));
    }
    files.sort();
    files
}

/// The folder that is both uv's project and the `PYTHONPATH`.
pub async fn unpack(cache: &Cache) -> anyhow::Result<PathBuf> {
    let folder = cache.path("runtime").join(VERSION.short());
    let write = async {
        for (path, contents) in files() {
            let path = folder.join(path);
            tokio::fs::create_dir_all(path.parent().unwrap_or(&folder)).await?;
            // After a purge, jobs may be reading the files that are left.
            if tokio::fs::read(&path).await.ok().as_deref() != Some(contents) {
                tokio::fs::write(path, contents).await?;
            }
        }
        Ok(())
    };
    cache::forget_if_purged(&folder).await?;
    cache.ensure(&folder, write).await?;
    Ok(folder)
}

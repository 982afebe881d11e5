//! Where things are kept, and the private files among them.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use tunery_protocol::secret::Secret;
use url::Url;

pub fn default_data_dir() -> PathBuf {
    default_dir("/var/lib", "XDG_DATA_HOME", ".local/share")
}

pub fn default_cache_dir() -> PathBuf {
    default_dir("/var/cache", "XDG_CACHE_HOME", ".cache")
}

/// For a cluster that `up` runs.
pub fn work_dir(data_dir: &Path, cluster: &str) -> PathBuf {
    data_dir.join("clusters").join(cluster)
}

/// `data_dir` is absolute.
pub fn objects_url(data_dir: &Path) -> Url {
    Url::from_directory_path(data_dir.join("objects")).expect("an absolute path has an address")
}

pub fn secret_key_file(data_dir: &Path) -> PathBuf {
    data_dir.join("secret.key")
}

/// Held by whoever runs the folder's database. `None` if that is another process.
pub fn lock_data_dir(data_dir: &Path) -> std::io::Result<Option<File>> {
    let lock = File::create(data_dir.join("up.lock"))?;
    Ok(lock.try_lock().is_ok().then_some(lock))
}

/// Gives its real path.
pub fn create_private(folder: &Path) -> std::io::Result<PathBuf> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    folder.canonicalize()
}

/// Root's home is closed to the account that PostgreSQL runs as, so root gets the system's folders.
fn default_dir(for_root: &str, variable: &str, in_home: &str) -> PathBuf {
    let chosen = std::env::var_os(variable).filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let personal = || chosen.unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(in_home));
    if nix::unistd::geteuid().is_root() { for_root.into() } else { personal() }.join("tunery")
}

/// Replaces the file in one step, readable by its owner alone.
pub fn write_private(path: &Path, text: &str) -> std::io::Result<()> {
    let draft = path.with_added_extension("draft");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    fs::rename(draft, path)
}

/// The secret in this file, made on first use.
pub fn lasting_secret(path: &Path) -> std::io::Result<Secret> {
    if !path.try_exists()? {
        write_private(path, Secret::generate("").expose())?;
    }
    Ok(fs::read_to_string(path)?.trim().to_owned().into())
}

//! Whole folders that users' code has had, or will have, its hands on. Everything here blocks, and follows no link.

use std::{
    fs::{self, Metadata, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
    time::SystemTime,
};

/// Each folder is visited before what it holds.
fn walk(path: &Path, visit: &mut impl FnMut(&Path, &Metadata) -> io::Result<()>) -> io::Result<()> {
    let mut unvisited = vec![path.to_owned()];
    while let Some(path) = unvisited.pop() {
        let metadata = path.symlink_metadata()?;
        visit(&path, &metadata)?;
        if metadata.is_dir() {
            for entry in fs::read_dir(&path)? {
                unvisited.push(entry?.path());
            }
        }
    }
    Ok(())
}

fn set_mode(path: &Path, metadata: &Metadata, change: impl Fn(u32) -> u32) -> io::Result<()> {
    let mode = metadata.permissions().mode() & 0o7777;
    if change(mode) == mode {
        Ok(())
    } else {
        fs::set_permissions(path, Permissions::from_mode(change(mode)))
    }
}

/// Lets its owner read every file and remove every folder. What vanishes, belongs to another or lies too deep
/// to be named is passed over.
pub fn open_up(folder: &Path) {
    let mut unvisited = vec![folder.to_owned()];
    while let Some(path) = unvisited.pop() {
        match path.symlink_metadata() {
            Ok(found) if found.is_dir() => {
                _ = set_mode(&path, &found, |mode| mode | 0o700);
                unvisited.extend(
                    fs::read_dir(&path).into_iter().flatten().map_while(Result::ok).map(|entry| entry.path()),
                );
            }
            Ok(found) if found.is_file() => _ = set_mode(&path, &found, |mode| mode | 0o400),
            _ => {}
        }
    }
}

/// Makes a file of the cache read-only, and gives it a second name. It may be too large to copy.
pub fn lend(file: &Path, twin: &Path) -> io::Result<()> {
    // A cache may belong to another account, and is then safe as it is.
    _ = set_mode(file, &file.symlink_metadata()?, |mode| mode & 0o555);
    fs::create_dir_all(twin.parent().unwrap_or(twin))?;
    fs::hard_link(file, twin).or_else(|_| std::os::unix::fs::symlink(file, twin))
}

/// Makes its files read-only, and none newer than now.
pub fn protect(folder: &Path) -> io::Result<()> {
    walk(folder, &mut |path, metadata| {
        if metadata.is_file() {
            if metadata.modified()? > SystemTime::now() {
                fs::File::open(path)?.set_modified(SystemTime::now())?;
            }
            set_mode(path, metadata, |mode| mode & 0o555)?;
        }
        Ok(())
    })
}

/// New folders with links to the same files, so that adding, renaming and removing stay private.
/// Gives the newest time at which one of the files was written.
pub fn mirror(from: &Path, to: &Path) -> io::Result<SystemTime> {
    let mut newest = SystemTime::UNIX_EPOCH;
    walk(from, &mut |path, metadata| {
        let twin = to.join(path.strip_prefix(from).expect("the walk stays below its start"));
        if metadata.is_dir() {
            return fs::create_dir_all(twin);
        }
        if metadata.is_symlink() {
            return std::os::unix::fs::symlink(fs::read_link(path)?, twin);
        }
        newest = newest.max(metadata.modified()?);
        fs::hard_link(path, &twin).or_else(|_| fs::copy(path, twin).map(drop))
    })?;
    Ok(newest)
}

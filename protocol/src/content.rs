//! Naming bytes by their hash, and files by a path that cannot leave its folder.

use std::{fmt, path::Path};

use serde::{Deserialize, Serialize};
use sha2::Digest;
use utoipa::ToSchema;

/// A SHA-256 digest in lower-case hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[cfg_attr(feature = "sql", derive(sqlx::Type), sqlx(transparent))]
#[serde(try_from = "String")]
pub struct Sha256(String);

impl Sha256 {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        let mut hasher = Hasher::default();
        hasher.update(bytes.as_ref());
        hasher.finish().sha256
    }

    /// The digest of a value's JSON form, for cache keys.
    pub fn of_json(value: &impl Serialize) -> Self {
        Self::of(serde_json::to_vec(value).expect("cache keys are plain data"))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Enough digits to name a cache folder.
    pub fn short(&self) -> &str {
        &self.0[..24]
    }
}

impl TryFrom<String> for Sha256 {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let valid = text.len() == 64 && text.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'));
        if valid { Ok(Self(text)) } else { Err("expected a SHA-256 as 64 lower-case hexadecimal digits") }
    }
}

impl fmt::Display for Sha256 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[cfg_attr(feature = "sql", derive(sqlx::FromRow))]
pub struct Content {
    #[cfg_attr(feature = "sql", sqlx(try_from = "i64"))]
    pub bytes: u64,
    pub sha256: Sha256,
}

#[derive(Default)]
pub struct Hasher {
    state: sha2::Sha256,
    bytes: u64,
}

impl Hasher {
    pub fn update(&mut self, chunk: &[u8]) {
        self.state.update(chunk);
        self.bytes += chunk.len() as u64;
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn finish(self) -> Content {
        Content { bytes: self.bytes, sha256: Sha256(hex::encode(self.state.finalize())) }
    }
}

/// A relative path of plain segments, safe to join to any folder.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[cfg_attr(feature = "sql", derive(sqlx::Type), sqlx(transparent))]
#[serde(try_from = "String")]
pub struct RelativePath(String);

impl RelativePath {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for RelativePath {
    type Error = String;

    fn try_from(path: String) -> Result<Self, String> {
        let plain = |segment| !matches!(segment, "" | "." | "..");
        if path.len() <= 1024 && path.split('/').all(plain) && !path.contains(char::is_control) {
            Ok(Self(path))
        } else {
            Err(format!("{path:?} is not a plain relative path"))
        }
    }
}

impl AsRef<Path> for RelativePath {
    fn as_ref(&self) -> &Path {
        Path::new(&self.0)
    }
}

impl fmt::Display for RelativePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// One file of a checkpoint, a model or a job's results.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[cfg_attr(feature = "sql", derive(sqlx::FromRow))]
pub struct Artifact {
    pub path: RelativePath,
    #[serde(flatten)]
    #[cfg_attr(feature = "sql", sqlx(flatten))]
    pub content: Content,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relative_path_stays_inside_its_folder() {
        for path in ["", "/etc/passwd", "..", "a/../b", "a//b", "a/", "./a", "a\0b", "a\nb"] {
            assert!(RelativePath::try_from(path.to_owned()).is_err(), "{path:?}");
        }
        for path in ["model/adapter_config.json", "..hidden", "a b/é.txt"] {
            assert!(RelativePath::try_from(path.to_owned()).is_ok(), "{path:?}");
        }
    }

    #[test]
    fn hashing_in_pieces_gives_the_published_digest() {
        let mut hasher = Hasher::default();
        hasher.update(b"a");
        hasher.update(b"bc");
        let content = hasher.finish();
        assert_eq!(content.bytes, 3);
        assert_eq!(
            content.sha256.as_str(),
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
        );
    }
}

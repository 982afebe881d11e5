//! Whether an image can be opened, judged from its structure without decoding its pixels.

use memchr::memmem;
use xxhash_rust::xxh3::xxh3_64;

use crate::fault::{Flaw, flaw, quoted};
use crate::value::is_one_of;

pub const MAX_IMAGE_BYTES: u64 = 64 << 20;
const EXTENSIONS: &str = "jpg jpeg jpe jfif png gif bmp webp tif tiff heic heif avif";

#[derive(Clone, Debug, PartialEq)]
pub struct Picture {
    /// Where the image is in the uploaded file.
    pub place: Box<str>,
    /// The hash of its bytes, if it is sound.
    pub content: Result<u64, Box<Flaw>>,
}

#[derive(Clone, Copy)]
enum Format {
    Jpeg,
    Png,
    Gif,
    Webp,
    Bmp,
    Tiff,
}

fn format(bytes: &[u8]) -> Option<Format> {
    Some(match bytes {
        [0xff, 0xd8, 0xff, ..] => Format::Jpeg,
        [0x89, b'P', b'N', b'G', ..] => Format::Png,
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Format::Gif,
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Format::Webp,
        [b'B', b'M', _, _, _, _, 0, 0, 0, 0, ..] => Format::Bmp,
        [b'I', b'I', 42, 0, ..] | [b'M', b'M', 0, 42, ..] => Format::Tiff,
        _ => return None,
    })
}

pub fn has_image_magic(head: &[u8]) -> bool {
    format(head).is_some()
}

/// Judged from the first bytes. Never a type that can hold a script, as SVG can.
pub fn media_type(head: &[u8]) -> Option<&'static str> {
    Some(match format(head)? {
        Format::Jpeg => "image/jpeg",
        Format::Png => "image/png",
        Format::Gif => "image/gif",
        Format::Webp => "image/webp",
        Format::Bmp => "image/bmp",
        Format::Tiff => "image/tiff",
    })
}

pub fn has_image_extension(name: &str) -> bool {
    name.rsplit_once('.').is_some_and(|(_, extension)| is_one_of(extension, EXTENSIONS))
}

impl Picture {
    pub fn inspect(place: String, bytes: &[u8], max_pixels: u64) -> Self {
        let content = match check(bytes, max_pixels) {
            Ok(()) => Ok(xxh3_64(bytes)),
            Err((code, what)) => Err(Box::new(flaw(code, format!("The image {} {what}", quoted(&place))))),
        };
        Self { place: place.as_str().into(), content }
    }
}

fn check(bytes: &[u8], max_pixels: u64) -> Result<(), (&'static str, String)> {
    let unreadable = |what: &str| ("unreadable_image", what.to_owned());
    let damaged = || unreadable("is damaged or cut short. Replace or remove it.");
    if bytes.len() as u64 > MAX_IMAGE_BYTES {
        return Err(("image_too_large", format!("is over {MAX_IMAGE_BYTES} bytes. Scale it down.")));
    }
    let format = format(bytes).ok_or_else(|| {
        unreadable("is not a JPEG, PNG, WebP, GIF, BMP or TIFF file. Convert or remove it.")
    })?;
    let size = imagesize::blob_size(bytes).map_err(|_| damaged())?;
    let pixels = (size.width as u64).saturating_mul(size.height as u64);
    if pixels > max_pixels {
        let (width, height) = (size.width, size.height);
        let what = format!("has {width} × {height} pixels, over the limit of {max_pixels}. Scale it down.");
        return Err(("image_too_large", what));
    }
    let declared = |at: usize| bytes[at..].first_chunk().map(|length| u32::from_le_bytes(*length) as usize);
    let whole = match format {
        Format::Jpeg => jpeg_is_whole(bytes),
        Format::Png => png_is_whole(bytes),
        Format::Gif => memmem::rfind(&bytes[bytes.len().saturating_sub(64)..], b"\0;").is_some(),
        Format::Webp => declared(4).is_some_and(|length| length + 8 <= bytes.len()),
        Format::Bmp => declared(2).is_some_and(|length| length <= bytes.len()),
        Format::Tiff => true,
    };
    if whole && pixels > 0 { Ok(()) } else { Err(damaged()) }
}

/// Follows the markers to the last. Bytes that were overwritten or lost in a scan soon show as a marker
/// that has no place there, or as a restart marker out of turn.
fn jpeg_is_whole(bytes: &[u8]) -> bool {
    let (mut rest, mut scanned, mut restarts) = (&bytes[2..], false, 0u8);
    while let Some(at) = memchr::memchr(0xff, rest) {
        rest = &rest[at + 1..];
        match *rest {
            [0x00 | 0xff, ..] => {}
            [0xd9, ..] => return scanned,
            [marker @ 0xd0..=0xd7, ..] if marker - 0xd0 == restarts => restarts = (restarts + 1) % 8,
            [0xc0..=0xc3 | 0xc5..=0xc7 | 0xc9..=0xcb | 0xcd..=0xcf, ..] if scanned => break,
            // A segment is stepped over, because a thumbnail inside one has markers of its own.
            [marker @ (0xc0..=0xcf | 0xda..=0xdd | 0xe0..=0xef | 0xfe), high, low, ..] => {
                rest = rest.get(1 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
                (scanned, restarts) = (scanned || marker == 0xda, 0);
            }
            _ => break,
        }
    }
    false
}

fn png_is_whole(bytes: &[u8]) -> bool {
    let mut rest = bytes.get(8..).unwrap_or_default();
    let mut has_pixels = false;
    while let Some((length, after)) = rest.split_first_chunk() {
        let Some((chunk, after)) = after.split_at_checked(u32::from_be_bytes(*length) as usize + 4) else {
            break;
        };
        let Some((checksum, after)) = after.split_first_chunk() else { break };
        if chunk.starts_with(b"IEND") {
            return has_pixels;
        }
        let is_pixels = chunk.starts_with(b"IDAT");
        let mut crc = flate2::Crc::new();
        crc.update(chunk);
        // Decoders pass over a bad checksum only in what follows the pixels.
        if (is_pixels || !has_pixels) && crc.sum() != u32::from_be_bytes(*checksum) {
            break;
        }
        has_pixels |= is_pixels;
        rest = after;
    }
    false
}

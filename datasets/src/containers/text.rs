//! A window on a text file, decoded to UTF-8 with `\n` for every kind of line end.

use std::collections::HashSet;
use std::io::Read;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Decoder, Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

use crate::fault::{Flaw, Stop, flaw, quoted};
use crate::intake::Intake;
use crate::question::{Change, Question};

const CHUNK: usize = 256 << 10;
/// Different pairs of bytes, the second outside ASCII, that it takes to tell the older encodings apart.
const EVIDENCE: usize = 40;

pub struct Text<'a> {
    source: Box<dyn Read + 'a>,
    raw: Vec<u8>,
    /// Chosen at the first byte that is not ASCII.
    decoder: Option<Decoder>,
    /// Where the encoding was guessed, a word as it then reads.
    guess: Option<String>,
    window: String,
    start: usize,
    after_cr: bool,
    damaged: bool,
    /// The window holds all that is left of the file.
    pub at_end: bool,
    /// The line on which the window starts.
    pub line: u64,
    pub record_bytes: usize,
}

/// UTF-16 without a byte-order mark shows in its zero bytes, which keep to one side of each pair.
fn unmarked_utf16(head: &[u8]) -> Option<&'static Encoding> {
    let pairs = &head.as_chunks::<2>().0[..head.len().min(4096) / 2];
    let count = |side: usize| pairs.iter().filter(|pair| pair[side] == 0).count();
    let (even, odd) = (count(0), count(1));
    let is_utf16 =
        even.max(odd) * 10 > pairs.len() && even.min(odd) * 20 <= even.max(odd) && even.max(odd) > 2;
    is_utf16.then_some(if odd > even { UTF_16LE } else { UTF_16BE })
}

pub fn is_binary(head: &[u8]) -> bool {
    let controls = head.iter().filter(|byte| matches!(byte, 0..=8 | 14..=26 | 28..=31)).count();
    controls > 2
        && controls * 30 > head.len()
        && Encoding::for_bom(head).is_none()
        && unmarked_utf16(head).is_none()
}

/// Whether the bytes are UTF-8, perhaps with a few broken characters.
fn is_mostly_utf8(bytes: &[u8]) -> bool {
    let (mut sound, mut broken) = (0, 0);
    for chunk in bytes.utf8_chunks() {
        sound += chunk.valid().bytes().filter(|byte| *byte >= 0xc0).count();
        broken += usize::from(!chunk.invalid().is_empty());
    }
    sound * 2 > broken
}

fn guess_legacy(bytes: &[u8]) -> Result<&'static Encoding, Stop> {
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(bytes, false);
    let guess = detector.guess(None, Utf8Detection::Deny);
    let pairs: HashSet<&[u8]> = bytes.windows(2).filter(|pair| !pair[1].is_ascii()).collect();
    if pairs.len() >= EVIDENCE || guess == WINDOWS_1252 {
        return Ok(guess);
    }
    let (western, _) = WINDOWS_1252.decode_without_bom_handling(bytes);
    // Icelandic letters are how Turkish looks in the wrong encoding.
    let is_letter = |c: char| ('À'..='ÿ').contains(&c) && !"ÐÝÞðýþ".contains(c);
    let is_usual = |c: char| c.is_ascii() || is_letter(c) || "‘’“”„«»–—…•€£°©®™§¿¡µ±½²·œ\u{a0}".contains(c);
    if western.chars().all(is_usual) && bytes.split(u8::is_ascii).all(|run| run.len() <= 2) {
        return Ok(WINDOWS_1252);
    }
    let question = Question::new(format!(
        "The file is not UTF-8, and shows too little to tell its encoding: as {} it has {}. Save it as \
         UTF-8, or set `encoding` in a mapping.",
        guess.name(),
        quoted(&telling_word(&guess.decode_without_bom_handling(bytes).0)),
    ));
    let question = question.answer(Change::Encoding(guess.name().to_owned()));
    Err(Stop::Ask(question.model(Change::Encoding("ENCODING".into()))))
}

fn telling_word(text: &str) -> String {
    let mut words = text.split(|c: char| c.is_ascii() && !c.is_ascii_alphanumeric());
    words.find(|word| !word.is_ascii()).unwrap_or_default().to_owned()
}

impl<'a> Text<'a> {
    pub fn new(
        source: impl Read + 'a,
        encoding: Option<&'static Encoding>,
        record_bytes: u64,
    ) -> Result<Self, Stop> {
        let mut text = Self {
            source: Box::new(source),
            raw: Vec::new(),
            decoder: None,
            guess: None,
            window: String::new(),
            start: 0,
            after_cr: false,
            damaged: false,
            at_end: false,
            line: 1,
            record_bytes: usize::try_from(record_bytes).unwrap_or(usize::MAX),
        };
        text.source.by_ref().take(4096).read_to_end(&mut text.raw)?;
        let marked = Encoding::for_bom(&text.raw).map(|(encoding, _)| encoding);
        text.decoder = marked.or(encoding).or_else(|| unmarked_utf16(&text.raw)).map(Encoding::new_decoder);
        text.fill()?;
        Ok(text)
    }

    pub fn rest(&self) -> &str {
        &self.window[self.start..]
    }

    pub fn advance(&mut self, bytes: usize) {
        let passed = &self.rest().as_bytes()[..bytes];
        // Most records hold no line break, and finding none is quicker than counting them.
        let from = memchr::memchr(b'\n', passed);
        self.line += from.map_or(0, |from| memchr::memchr_iter(b'\n', &passed[from..]).count() as u64);
        self.start += bytes;
    }

    /// Advances to the start of the next line, or to the end of the file.
    pub fn skip_line(&mut self) -> Result<(), Stop> {
        loop {
            let end = self.rest().bytes().position(|byte| byte == b'\n');
            self.start += end.map_or(self.rest().len(), |end| end + 1);
            self.line += u64::from(end.is_some());
            if end.is_some() || !self.fill()? {
                return Ok(());
            }
        }
    }

    /// Widens the window to at least `bytes`, if the file has them.
    pub fn want(&mut self, bytes: usize) -> Result<(), Stop> {
        while self.rest().len() < bytes && self.fill()? {}
        Ok(())
    }

    /// Widens the window; false if it already reached the end.
    pub fn fill(&mut self) -> Result<bool, Stop> {
        if self.at_end {
            return Ok(false);
        }
        self.window.drain(..self.start);
        self.start = 0;
        // A long record is parsed again after each step, so the steps grow with it.
        let wanted = self.window.len().clamp(CHUNK, 8 * CHUNK);
        self.raw.reserve(wanted);
        self.at_end = self.source.by_ref().take(wanted as u64).read_to_end(&mut self.raw)? < wanted;
        let old = self.window.len();
        self.decode()?;
        self.unify_line_ends(old);
        Ok(true)
    }

    fn decode(&mut self) -> Result<(), Stop> {
        if self.decoder.is_none() {
            if self.raw.is_ascii() {
                self.window.push_str(str::from_utf8(&self.raw).unwrap_or_default());
                self.raw.clear();
                return Ok(());
            }
            let ascii = Encoding::ascii_valid_up_to(&self.raw);
            if ascii > self.raw.len() / 2 && !self.at_end {
                // The choice waits for a chunk with more to go on, keeping the word in which it falls.
                let taken = ascii - 64;
                self.window.push_str(&UTF_8.decode_without_bom_handling(&self.raw[..taken]).0);
                self.raw.drain(..taken);
                return Ok(());
            }
            let encoding = if is_mostly_utf8(&self.raw) { UTF_8 } else { guess_legacy(&self.raw)? };
            self.guess =
                (encoding != UTF_8).then(|| telling_word(&encoding.decode_without_bom_handling(&self.raw).0));
            self.decoder = Some(encoding.new_decoder_without_bom_handling());
        }
        let Some(decoder) = &mut self.decoder else { return Ok(()) };
        if self.guess.is_some() && decoder.encoding().is_single_byte() && is_mostly_utf8(&self.raw) {
            let message =
                format!("The file mixes {} and UTF-8. Save all of it as UTF-8.", decoder.encoding().name());
            return Err(Stop::refuse("invalid_encoding", message));
        }
        self.window.reserve(decoder.max_utf8_buffer_length(self.raw.len()).unwrap_or_default());
        self.damaged |= decoder.decode_to_string(&self.raw, &mut self.window, self.at_end).2;
        self.raw.clear();
        Ok(())
    }

    fn unify_line_ends(&mut self, from: usize) {
        if !self.after_cr && memchr::memchr(b'\r', &self.window.as_bytes()[from..]).is_none() {
            return;
        }
        for (index, piece) in self.window.split_off(from).split('\r').enumerate() {
            if index > 0 {
                self.window.push('\n');
                self.after_cr = true;
            }
            self.window.push_str(piece.strip_prefix('\n').filter(|_| self.after_cr).unwrap_or(piece));
            self.after_cr &= piece.is_empty();
        }
    }

    /// Refuses a record, `bytes` long from the window's start, that holds undecodable bytes.
    pub fn check_encoding(&self, bytes: usize) -> Result<(), Flaw> {
        if self.damaged && self.rest()[..bytes].contains(char::REPLACEMENT_CHARACTER) {
            let message = format!(
                "Some bytes here are not valid {}. Correct them, or set `encoding` in a mapping.",
                self.encoding()
            );
            return Err(flaw("invalid_encoding", message));
        }
        Ok(())
    }

    pub fn too_large(&self) -> Stop {
        Stop::record_too_large(Some(self.line), self.record_bytes as u64)
    }

    fn encoding(&self) -> &'static str {
        self.decoder.as_ref().map_or(UTF_8, Decoder::encoding).name()
    }

    pub fn report_encoding(&self, intake: &mut Intake) {
        intake.report.encoding = Some(self.encoding().to_lowercase());
        if let Some(word) = &self.guess {
            let message = format!(
                "The file is not UTF-8 and was read as {}, which gives {}. If that is wrong, set \
                 `encoding` in a mapping.",
                self.encoding(),
                quoted(word)
            );
            intake.warn(None, "guessed_encoding", message);
        }
    }
}

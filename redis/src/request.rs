//! Cuts a client's bytes into commands.
//!
//! A command is an array of strings, or one line as a person types it. Nothing else is taken, so nothing nests. A size
//! is refused when it is announced, and the rest of that command is skipped. Ending the connection instead would have
//! some clients send the whole pipeline again.

use bytes::{Buf, Bytes, BytesMut};
use kruh_proto::limits;

/// A command's name and its arguments. It is never empty.
pub type Request = Vec<Bytes>;

/// What an argument takes in memory besides its bytes.
const ARGUMENT_BYTES: usize = 48;
/// A sign, 19 digits and the line's end, after the type's byte.
const HEADER_BYTES: usize = 23;
/// As in Redis, a larger count or size is taken for garbage.
const MAX_ANNOUNCED: i64 = 512 << 20;
const LINE_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
pub struct Limits {
    pub arguments: usize,
    pub argument_bytes: usize,
    /// The arguments together, with what each takes besides its bytes.
    pub command_bytes: usize,
}

impl Limits {
    pub const CLIENT: Self = Self {
        arguments: 1 << 17,
        argument_bytes: limits::VALUE_BYTES,
        command_bytes: limits::TXN_BYTES + (8 << 20),
    };
    /// Enough to log in, and to be told that an ordinary command needs that.
    pub const STRANGER: Self =
        Self { arguments: 64, argument_bytes: 16 << 10, command_bytes: 32 << 10 };
}

#[derive(Debug, PartialEq)]
pub enum Refused {
    /// The command is past a limit, and the next one can be read.
    TooLarge(String),
    /// Nothing more can be read.
    Malformed(String),
}

#[derive(Default)]
pub struct Parser {
    /// The command that has begun, and how many arguments it lacks.
    begun: Request,
    lacking: usize,
    begun_bytes: usize,
    /// The command has been refused, and so many bytes are left of its present argument.
    skipping: Option<usize>,
    /// How much of a typed line has been searched for its end.
    searched: usize,
}

pub fn footprint(request: &[Bytes]) -> usize {
    request.iter().map(|argument| ARGUMENT_BYTES + argument.len()).sum()
}

impl Parser {
    /// The memory that the unfinished command takes.
    pub fn held_bytes(&self) -> usize {
        self.begun_bytes
    }

    /// Drops the command that has begun, and skips its rest. False if there is none.
    pub fn skip_command(&mut self) -> bool {
        let has_begun = self.lacking > 0 && self.skipping.is_none();
        if has_begun {
            *self = Self { lacking: self.lacking, skipping: Some(0), ..Self::default() };
        }
        has_begun
    }

    /// Takes the next command off `input`. `None` means that more bytes are needed.
    pub fn next(
        &mut self,
        input: &mut BytesMut,
        limits: Limits,
    ) -> Result<Option<Request>, Refused> {
        if !self.skip(input)? {
            return Ok(None);
        }
        while self.lacking == 0 {
            match input.first() {
                None => return Ok(None),
                Some(b'*') => {
                    let Some((count, length)) = header(input)? else { return Ok(None) };
                    // As in Redis, an array without elements is skipped.
                    self.lacking = usize::try_from(count).unwrap_or(0);
                    input.advance(length);
                    if self.lacking > limits.arguments {
                        self.skip_command();
                        return Err(too_many(limits));
                    }
                }
                Some(_) => match self.typed_line(input, limits)? {
                    Some(words) if words.is_empty() => {}
                    other => return Ok(other),
                },
            }
        }
        while self.lacking > 0 {
            let Some(argument) = self.argument(input, limits)? else { return Ok(None) };
            self.begun_bytes += ARGUMENT_BYTES + argument.len();
            self.begun.push(argument);
            self.lacking -= 1;
        }
        self.begun_bytes = 0;
        Ok(Some(std::mem::take(&mut self.begun)))
    }

    /// Drops what has come of a refused command, and tells whether that was all of it.
    fn skip(&mut self, input: &mut BytesMut) -> Result<bool, Refused> {
        while let Some(left) = &mut self.skipping {
            let dropped = input.len().min(*left);
            input.advance(dropped);
            *left -= dropped;
            if *left > 0 {
                return Ok(false);
            }
            if self.lacking == 0 {
                self.skipping = None;
            } else if let Some((size, start)) = string_header(input)? {
                *left = start + size + 2;
                self.lacking -= 1;
            } else {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn argument(&mut self, input: &mut BytesMut, limits: Limits) -> Result<Option<Bytes>, Refused> {
        let Some((size, start)) = string_header(input)? else { return Ok(None) };
        let Limits { argument_bytes, command_bytes, .. } = limits;
        if size > argument_bytes || self.begun_bytes + ARGUMENT_BYTES + size > command_bytes {
            self.skip_command();
            return Err(Refused::TooLarge(format!(
                "an argument has at most {argument_bytes} bytes, and a command {command_bytes}"
            )));
        }
        let Some(framed) = input.get(start..start + size + 2) else { return Ok(None) };
        let argument = framed.strip_suffix(b"\r\n");
        let argument = argument.ok_or_else(|| malformed("a string is longer than announced"))?;
        // A copy, so that a short argument does not keep the whole buffer in memory.
        let argument = Bytes::copy_from_slice(argument);
        input.advance(start + size + 2);
        Ok(Some(argument))
    }

    fn typed_line(
        &mut self,
        input: &mut BytesMut,
        limits: Limits,
    ) -> Result<Option<Request>, Refused> {
        // A browser can be made to send a handshake of TLS or WebRTC with a page's own bytes in it.
        if !input[0].is_ascii_alphabetic() && !input[0].is_ascii_whitespace() {
            return Err(malformed("a command starts with '*' or a letter"));
        }
        let most = LINE_BYTES.min(limits.argument_bytes);
        let end = memchr::memchr(b'\n', &input[self.searched..]).map(|at| self.searched + at);
        if end.unwrap_or(input.len()) > most {
            return Err(malformed("too big inline request"));
        }
        let Some(end) = end else {
            self.searched = input.len();
            return Ok(None);
        };
        self.searched = 0;
        let line = input.split_to(end + 1);
        if is_http(&line) {
            return Err(malformed("this is Redis's port, and takes no HTTP"));
        }
        let words = words(&line).ok_or_else(|| malformed("unbalanced quotes in request"))?;
        if words.len() > limits.arguments {
            return Err(too_many(limits));
        }
        Ok(Some(words))
    }
}

fn malformed(cause: &str) -> Refused {
    Refused::Malformed(cause.to_owned())
}

fn too_many(limits: Limits) -> Refused {
    Refused::TooLarge(format!("a command has at most {} arguments", limits.arguments))
}

/// The size of the string that `input` starts with, and where its bytes start.
fn string_header(input: &[u8]) -> Result<Option<(usize, usize)>, Refused> {
    match input.first() {
        None => return Ok(None),
        Some(b'$') => {}
        Some(other) => {
            return Err(malformed(&format!("expected '$', got '{}'", other.escape_ascii())));
        }
    }
    let Some((size, start)) = header(input)? else { return Ok(None) };
    Ok(Some((usize::try_from(size).map_err(|_| malformed("invalid bulk length"))?, start)))
}

/// The number after the first byte, and the length of its line.
fn header(input: &[u8]) -> Result<Option<(i64, usize)>, Refused> {
    let invalid = || malformed("invalid length");
    let Some(end) = input.iter().take(HEADER_BYTES).position(|&byte| byte == b'\n') else {
        return if input.len() < HEADER_BYTES { Ok(None) } else { Err(invalid()) };
    };
    let digits = input[1..end].strip_suffix(b"\r").ok_or_else(invalid)?;
    let number = std::str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok());
    Ok(Some((number.filter(|&number| number <= MAX_ANNOUNCED).ok_or_else(invalid)?, end + 1)))
}

/// Any page can have a browser send a request here, whose body would then be taken for commands.
fn is_http(line: &[u8]) -> bool {
    let mut words = line.trim_ascii().split(u8::is_ascii_whitespace);
    let (first, last) = (words.next().unwrap_or_default(), words.next_back().unwrap_or_default());
    last.starts_with(b"HTTP/")
        || first.eq_ignore_ascii_case(b"POST")
        || first.eq_ignore_ascii_case(b"Host:")
}

/// The words of a typed line. `None` if a quote is not closed at the end of a word.
fn words(line: &[u8]) -> Option<Request> {
    let mut words = Vec::new();
    let mut rest = line.trim_ascii();
    while let Some(&first) = rest.first() {
        let (word, after) = if matches!(first, b'"' | b'\'') {
            quoted_word(&rest[1..], first)?
        } else {
            let length = rest.iter().position(u8::is_ascii_whitespace).unwrap_or(rest.len());
            (rest[..length].to_vec(), &rest[length..])
        };
        if after.first().is_some_and(|byte| !byte.is_ascii_whitespace()) {
            return None;
        }
        words.push(word.into());
        rest = after.trim_ascii_start();
    }
    Some(words)
}

/// The word up to the closing `quote`, and what follows that. Only double quotes have escapes other than the quote's own.
fn quoted_word(mut rest: &[u8], quote: u8) -> Option<(Vec<u8>, &[u8])> {
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let mut word = Vec::new();
    loop {
        let (byte, length) = match *rest {
            [] => return None,
            [first, ..] if first == quote => return Some((word, &rest[1..])),
            [b'\\', next, ..] if next == quote => (quote, 2),
            [first, ..] if quote == b'\'' => (first, 1),
            [b'\\', b'x', high, low, ..] if high.is_ascii_hexdigit() && low.is_ascii_hexdigit() => {
                ((16 * digit(high)? + digit(low)?) as u8, 4)
            }
            [b'\\', b'n', ..] => (b'\n', 2),
            [b'\\', b'r', ..] => (b'\r', 2),
            [b'\\', b't', ..] => (b'\t', 2),
            [b'\\', next, ..] => (next, 2),
            [first, ..] => (first, 1),
        };
        word.push(byte);
        rest = &rest[length..];
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// The commands in `bytes`, which come in pieces of this size, and why they end early.
    fn parse(bytes: &[u8], piece: usize, limits: Limits) -> (Vec<Request>, Option<String>) {
        let (mut parser, mut input) = (Parser::default(), BytesMut::new());
        let mut requests = Vec::new();
        for piece in bytes.chunks(piece) {
            input.extend_from_slice(piece);
            loop {
                match parser.next(&mut input, limits) {
                    Ok(Some(request)) => requests.push(request),
                    Ok(None) => break,
                    Err(Refused::TooLarge(cause)) => {
                        requests.push(vec!["refused".into(), cause.into()])
                    }
                    Err(Refused::Malformed(cause)) => return (requests, Some(cause)),
                }
            }
        }
        (requests, None)
    }

    #[test]
    fn typed_lines_have_quotes_and_escapes() {
        let (requests, end) =
            parse(b"\r\n*0\r\nset \"a\\x41\\n\\\"\" 'b\\n\\'' \"\"\nping\r\n", 3, Limits::CLIENT);
        assert_eq!(requests, [vec!["set", "aA\n\"", "b\\n'", ""], vec!["ping"]]);
        assert_eq!(end, None);
    }

    #[test]
    fn what_is_nested_or_from_a_browser_is_refused_by_its_start() {
        let long_line = [b'a'; LINE_BYTES + 1];
        let cases: [(&[u8], &str); 11] = [
            (b"*1\r\n$536870913\r\n", "invalid length"),
            (b"*1\r\n*1\r\n", "expected '$', got '*'"),
            (b"*1\r\n$-1\r\n", "invalid bulk length"),
            (b"*99999999999999999999999", "invalid length"),
            (b"*1\r\n$1\r\nab\r\n", "longer than announced"),
            (&long_line, "too big"),
            (b"get \"a\"b\n", "unbalanced"),
            (b"GET /k HTTP/1.1\r\nflushall\r\n", "no HTTP"),
            (b"post /\r\nflushall\r\n", "no HTTP"),
            (b"\x16\x03\x01\nflushall\r\n", "starts with"),
            (b"\0\x01\nflushall\r\n", "starts with"),
        ];
        for (bytes, cause) in cases {
            let (requests, end) = parse(bytes, 7, Limits::CLIENT);
            assert!(requests.is_empty() && end.as_ref().unwrap().contains(cause), "{end:?}");
        }
    }

    #[test]
    fn a_command_past_a_limit_is_refused_by_its_start_and_then_skipped() {
        let string = |bytes| format!("${bytes}\r\n{}\r\n", "\n".repeat(bytes));
        for (start, rest) in [
            ("*2\r\n$20000\r\n".to_owned(), "\n".repeat(20_002) + &string(1)),
            (format!("*3\r\n{0}{0}$16000\r\n", string(16_000)), "\n".repeat(16_002)),
            ("*65\r\n".to_owned(), string(2).repeat(65)),
        ] {
            let (refused, _) = parse(start.as_bytes(), 7, Limits::STRANGER);
            assert!(matches!(&refused[..], [request] if request[0] == "refused"), "{refused:?}");
            let (all, end) = parse(format!("{start}{rest}ping\n").as_bytes(), 7, Limits::STRANGER);
            assert_eq!((&all[1..], end), (&[vec![Bytes::from("ping")]][..], None));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn commands_come_back_however_their_bytes_are_cut(
            commands in prop::collection::vec(prop::collection::vec(any::<Vec<u8>>(), 1..4), 0..4),
            piece in 1..40_usize,
        ) {
            let mut bytes = Vec::new();
            for command in &commands {
                bytes.extend(format!("*{}\r\n", command.len()).bytes());
                for argument in command {
                    bytes.extend([format!("${}\r\n", argument.len()).as_bytes(), argument, b"\r\n"].concat());
                }
            }
            let (requests, end) = parse(&bytes, piece, Limits::CLIENT);
            prop_assert_eq!(requests, commands);
            prop_assert_eq!(end, None);
        }
    }
}

//! SQL text as tokens, and the place in them that the parser has reached.
//!
//! Only sqlparser's tokenizer is used. Its parser gives operators another precedence than SQLite
//! does, and takes exponential time on some nested input.

use std::ops::Range;

use kruh_types::{Error, limits, limits::check_sql_length};
use sqlparser::{
    dialect::SQLiteDialect,
    tokenizer::{Location, Token, TokenWithSpan, Tokenizer},
};

use crate::{quote, statement::Mentions, suggestion};

/// The words that are names only in quotes, besides those of [`UNSUPPORTED`].
const RESERVED: [&str; 32] = [
    "ALL",
    "AND",
    "AS",
    "BETWEEN",
    "CASE",
    "DISTINCT",
    "ELSE",
    "ESCAPE",
    "FROM",
    "GROUP",
    "HAVING",
    "IN",
    "IS",
    "ISNULL",
    "JOIN",
    "LIMIT",
    "NOT",
    "NOTNULL",
    "NULL",
    "ON",
    "OR",
    "ORDER",
    "SELECT",
    "THEN",
    "USING",
    "WHEN",
    "WHERE",
    "EXCEPT",
    "EXISTS",
    "INTERSECT",
    "INTO",
    "UNION",
];
const UNSUPPORTED: [&str; 1] = ["COLLATE"];
/// Words that can be names, and start unsupported syntax where no name can stand.
const ALSO_UNSUPPORTED: [&str; 6] = ["FETCH", "MATCH", "NATURAL", "QUALIFY", "REGEXP", "TOP"];

/// How much of the text before an unexpected token an error repeats.
const CONTEXT_CHARS: usize = 25;

pub(crate) struct Tokens<'a> {
    text: &'a str,
    /// Every token but space and comments, each with its bytes in `text`.
    tokens: Vec<(Token, Range<usize>)>,
    at: usize,
    depth: usize,
    /// How many subqueries are open.
    pub(super) subqueries: usize,
    pub(super) mentions: Mentions,
    /// The tables of `WITH` that are in scope.
    pub(super) common_names: Vec<String>,
    /// The intervals that have not been added to anything.
    pub(super) loose_intervals: usize,
}

/// Refuses text that is too long or has too many open brackets, whether or not it parses.
pub fn check_limits(text: &str) -> Result<(), Error> {
    check_sql_length(text.as_bytes())?;
    let Ok(Tokens { tokens, .. }) = Tokens::new(text) else { return Ok(()) };
    let mut depth = 0_usize;
    for (token, _) in tokens {
        match token {
            Token::LParen if depth == limits::SQL_DEPTH => return Err(too_deep()),
            Token::LParen => depth += 1,
            Token::RParen => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    Ok(())
}

pub(crate) fn too_deep() -> Error {
    Error::invalid(format!("an expression nests at most {} deep", limits::SQL_DEPTH))
}

/// The end of a message that points at a place in a statement.
pub fn place_in(text: &str, offset: usize) -> String {
    let before = text.get(..offset).unwrap_or(text);
    let line = before.rsplit('\n').next().unwrap_or_default();
    format!(" (line {}, column {})", before.matches('\n').count() + 1, line.chars().count() + 1)
}

fn is_among(word: &str, words: &[&str]) -> bool {
    words.iter().any(|other| other.eq_ignore_ascii_case(word))
}

pub(crate) fn is_reserved(word: &str) -> bool {
    is_among(word, &RESERVED) || is_among(word, &UNSUPPORTED)
}

/// Turns the tokenizer's lines and columns into byte offsets, in one pass over the text.
struct Offsets<'a> {
    text: &'a str,
    reached: Location,
    offset: usize,
}

impl Offsets<'_> {
    fn advance_to(&mut self, location: Location) -> usize {
        while self.reached < location
            && let Some(passed) = self.text[self.offset..].chars().next()
        {
            self.offset += passed.len_utf8();
            self.reached = match passed {
                '\n' => Location::new(self.reached.line + 1, 1),
                _ => Location::new(self.reached.line, self.reached.column + 1),
            };
        }
        self.offset
    }
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str) -> Result<Self, Error> {
        check_sql_length(text.as_bytes())?;
        let located = Tokenizer::new(&SQLiteDialect {}, text)
            .tokenize_with_location()
            .map_err(|cause| Error::invalid(format!("cannot parse {}: {cause}", quote(text))))?;
        let mut offsets = Offsets { text, reached: Location::new(1, 1), offset: 0 };
        let mut tokens = Vec::with_capacity(located.len());
        for TokenWithSpan { token, span } in located {
            if !matches!(token, Token::Whitespace(_)) {
                let start = offsets.advance_to(span.start);
                let end = offsets.advance_to(span.end);
                tokens.push((token, start..end));
            }
        }
        Ok(Self {
            text,
            tokens,
            at: 0,
            depth: 0,
            subqueries: 0,
            mentions: Mentions::default(),
            common_names: Vec::new(),
            loose_intervals: 0,
        })
    }

    pub fn peek(&self, ahead: usize) -> &Token {
        self.tokens.get(self.at + ahead).map_or(&Token::EOF, |(token, _)| token)
    }

    pub fn skip(&mut self, tokens: usize) {
        self.at += tokens;
    }

    /// Where the next token starts in the text.
    pub fn offset(&self) -> usize {
        self.tokens.get(self.at).map_or(self.text.len(), |(_, bytes)| bytes.start)
    }

    /// The text from `offset` to the end of the last token taken.
    pub fn text_since(&self, offset: usize) -> &'a str {
        let last = self.at.checked_sub(1).and_then(|last| self.tokens.get(last));
        last.and_then(|(_, bytes)| self.text.get(offset..bytes.end)).unwrap_or_default()
    }

    /// The text from the next token on.
    pub fn text_ahead(&self) -> &'a str {
        &self.text[self.offset()..]
    }

    /// Whether the next token starts the right side of a comparison, or the list of an `IN`.
    pub fn follows_comparison(&self) -> bool {
        use Token::{DoubleEq, Eq, Gt, GtEq, LParen, Lt, LtEq, Neq, Word};
        let mut passed = self.tokens.iter().take(self.at).map(|(token, _)| token);
        match passed.rfind(|token| **token != LParen) {
            Some(Eq | DoubleEq | Neq | Lt | LtEq | Gt | GtEq) => true,
            Some(Word(word)) => is_among(&word.value, &["BETWEEN", "AND", "IN", "IS"]),
            _ => false,
        }
    }

    /// Whether the next token follows the last one without any space.
    pub fn is_attached(&self) -> bool {
        let pair = self.tokens.get(self.at.saturating_sub(1)..self.at + 1);
        matches!(pair, Some([(_, last), (_, next)]) if last.end == next.start)
    }

    pub fn take(&mut self, token: &Token) -> bool {
        let is_next = self.peek(0) == token;
        if is_next {
            self.at += 1;
        }
        is_next
    }

    pub fn expect(&mut self, token: &Token) -> Result<(), Error> {
        if self.take(token) { Ok(()) } else { Err(self.unexpected(&quote(token), &[])) }
    }

    /// A word that is not in quotes.
    pub fn word(&self, ahead: usize) -> Option<&str> {
        match self.peek(ahead) {
            Token::Word(word) if word.quote_style.is_none() => Some(&word.value),
            _ => None,
        }
    }

    /// Whether these words, separated by spaces, come next.
    pub fn has_words(&self, words: &str) -> bool {
        words.split(' ').enumerate().all(|(ahead, wanted)| {
            self.word(ahead).is_some_and(|word| word.eq_ignore_ascii_case(wanted))
        })
    }

    pub fn take_words(&mut self, words: &str) -> bool {
        let are_next = self.has_words(words);
        if are_next {
            self.at += words.split(' ').count();
        }
        are_next
    }

    /// Takes an optional `ALL` or `DISTINCT`, and tells whether it was `DISTINCT`.
    pub fn take_distinct(&mut self) -> bool {
        !self.take_words("ALL") && self.take_words("DISTINCT")
    }

    pub fn expect_words(&mut self, words: &str) -> Result<(), Error> {
        if self.take_words(words) { Ok(()) } else { Err(self.unexpected(words, &[words])) }
    }

    pub fn expect_end(&self, wanted: &str, keywords: &[&str]) -> Result<(), Error> {
        if self.at < self.tokens.len() {
            return Err(self.unexpected(wanted, keywords));
        }
        if self.loose_intervals > 0 {
            return Err(Error::invalid(
                "an INTERVAL can only be added to a time, or taken from one",
            ));
        }
        Ok(())
    }

    /// A name in quotes, or a word that is not reserved.
    pub fn take_name(&mut self) -> Option<String> {
        let Token::Word(word) = self.peek(0) else { return None };
        if word.quote_style.is_none() && is_reserved(&word.value) {
            return None;
        }
        let name = word.value.clone();
        self.at += 1;
        Some(name)
    }

    pub fn name(&mut self, wanted: &str) -> Result<String, Error> {
        self.take_name().ok_or_else(|| self.unexpected(wanted, &[]))
    }

    pub fn mention_name(&mut self, name: &str, offset: usize) {
        self.mentions.names.entry(name.to_owned()).or_insert(offset);
    }

    pub fn is_at_unsupported_word(&self) -> bool {
        self.word(0)
            .is_some_and(|word| is_among(word, &UNSUPPORTED) || is_among(word, &ALSO_UNSUPPORTED))
    }

    /// One or more of `item`, separated by commas.
    pub fn list<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T, Error>,
    ) -> Result<Vec<T>, Error> {
        let mut items = vec![item(self)?];
        while self.take(&Token::Comma) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// Parses something that is one level further down. All recursion goes through here.
    pub fn nested<T>(
        &mut self,
        parse: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        if self.depth == limits::SQL_DEPTH {
            return Err(too_deep());
        }
        self.depth += 1;
        let parsed = parse(self);
        self.depth -= 1;
        parsed
    }

    /// Says that the next token is not `wanted`. If it or the one before it, which may have passed
    /// for an alias, is near one of `keywords`, that is suggested.
    pub fn unexpected(&self, wanted: &str, keywords: &[&str]) -> Error {
        let cause = match self.tokens.get(self.at) {
            None => format!("it ends where {wanted} should follow"),
            Some(_) if self.has_words("SELECT") => "a subquery needs brackets".to_owned(),
            Some((token, bytes)) => {
                let found = quote(&self.text[bytes.clone()]);
                if self.is_at_unsupported_word() || !is_supported(token) {
                    format!("{found} is not supported")
                } else {
                    let place = self.describe_place(bytes.start);
                    format!("expected {wanted} {place}, found {found}{}", self.hint(keywords))
                }
            }
        };
        self.error_here(&cause)
    }

    pub fn error_here(&self, cause: &str) -> Error {
        self.placed(Error::invalid(format!("cannot parse {}: {cause}", quote(self.text))), 0)
    }

    /// Has the error point at the token that lies so many back.
    pub fn placed(&self, error: Error, back: usize) -> Error {
        let token = self.tokens.get(self.at.saturating_sub(back));
        let offset = token.map_or(self.text.trim_end().len(), |(_, bytes)| bytes.start);
        Error::invalid(format!("{error}{}", place_in(self.text, offset)))
    }

    /// Names a place in the text by what comes just before it.
    fn describe_place(&self, offset: usize) -> String {
        let before = self.text[..offset].trim_end();
        let tail = before.char_indices().nth_back(CONTEXT_CHARS - 1).map_or(0, |(at, _)| at);
        match &before[tail..] {
            "" => "at the start".to_owned(),
            before => format!("after `{before}`"),
        }
    }

    fn hint(&self, keywords: &[&str]) -> String {
        for (token, _) in self.tokens[..=self.at].iter().rev().take(2) {
            if let Token::Word(word) = token
                && word.quote_style.is_none()
                && !is_among(&word.value, keywords)
            {
                let hint = suggestion(&word.value, keywords.iter().copied());
                if !hint.is_empty() {
                    return hint;
                }
            }
        }
        if self.word(0).is_some_and(is_reserved) {
            return "; as a name it needs \"quotes\"".to_owned();
        }
        if let [.., (first, _), (second, _)] = &self.tokens[..self.at]
            && is_unreserved_word(first)
            && is_unreserved_word(second)
        {
            return "; a name with spaces needs \"quotes\"".to_owned();
        }
        String::new()
    }
}

fn is_unreserved_word(token: &Token) -> bool {
    matches!(token, Token::Word(word) if !is_reserved(&word.value))
}

fn is_supported(token: &Token) -> bool {
    use Token::*;
    matches!(token, Word(_) | Number(..) | SingleQuotedString(_) | Period | SemiColon)
        || matches!(token, Arrow | LongArrow | DoubleColon | Placeholder(_))
        || matches!(token, Plus | Minus | Mul | Div | Mod | StringConcat | Comma | LParen | RParen)
        || matches!(token, Eq | DoubleEq | Neq | Lt | LtEq | Gt | GtEq)
}

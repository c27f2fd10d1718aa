#![no_main]

use bytes::BytesMut;

use self::request::{Limits, Parser, Refused, Request, footprint};

// The parser is built by itself, since the rest of its crate needs a whole Lua.
#[path = "../redis/src/request.rs"]
mod request;

fn parse(bytes: &[u8], piece: usize, limits: Limits) -> Vec<Result<Request, Refused>> {
    let (mut parser, mut input) = (Parser::default(), BytesMut::new());
    let mut requests = Vec::new();
    for piece in bytes.chunks(piece) {
        input.extend_from_slice(piece);
        loop {
            match parser.next(&mut input, limits) {
                Ok(Some(request)) => requests.push(Ok(request)),
                Ok(None) => break,
                Err(refused @ Refused::TooLarge(_)) => requests.push(Err(refused)),
                Err(malformed) => return requests.into_iter().chain([Err(malformed)]).collect(),
            }
        }
        assert!(parser.held_bytes() <= limits.command_bytes);
    }
    requests
}

// The commands do not depend on how their bytes are cut, and stay within the limits.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for limits in [Limits::STRANGER, Limits::CLIENT] {
        let whole = parse(bytes, usize::MAX, limits);
        assert_eq!(whole, parse(bytes, 1, limits));
        for request in whole.iter().flatten() {
            assert!((1..=limits.arguments).contains(&request.len()));
            assert!(footprint(request) <= limits.command_bytes);
        }
    }
});

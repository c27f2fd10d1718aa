#![no_main]

use kruh_messages::{Request, Response};
use kruh_proto::link::fuzzing::frame;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| frame::<Request, Response>(bytes));

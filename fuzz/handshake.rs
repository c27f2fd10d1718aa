#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    kruh_proto::link::fuzzing::handshake(bytes);
});

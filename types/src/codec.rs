//! The one place that turns messages and stored values into bytes.
//!
//! The encoding is not self-describing. A new enum variant at the end is compatible; a new field or
//! a changed order is not. No encoded type may be recursive, since decoding would recurse too.

use std::{cell::RefCell, fmt, marker::PhantomData};

use bincode::{config, enc::write::SizeWriter};
use bytes::{Bytes, BytesMut};
use serde::{Deserialize, Deserializer, Serialize, de, de::DeserializeOwned};

use crate::limits;

/// Bincode counts decoded bytes, eight for an integer that took one, so this limit is above the
/// size of a frame.
const DECODED_BYTES: usize = 2 * limits::FRAME_BYTES;

/// Bytes that are not the encoding of the expected type.
#[derive(Debug, thiserror::Error)]
#[error("cannot decode: {0}")]
pub struct DecodeError(String);

pub fn encode<T: Serialize>(value: &T) -> Bytes {
    // Measuring first is cheaper than growing, and `Bytes` takes a full vector as it is.
    encode_measured(value, encoded_len(value))
}

/// [`encode`], for a caller that has the encoded length already.
pub fn encode_measured<T: Serialize>(value: &T, length: usize) -> Bytes {
    let mut bytes = Vec::with_capacity(length);
    encode_into(value, &mut bytes);
    bytes.into()
}

/// Appends the encoding to `buffer`, which must be in memory.
pub fn encode_into<T: Serialize>(value: &T, buffer: &mut impl std::io::Write) {
    bincode::serde::encode_into_std_write(value, buffer, config::standard())
        .expect("Kruh's types encode without error");
}

/// The encoding of a value that is mostly so short that it needs no allocation.
pub enum Short {
    Inline([u8; Self::INLINE_BYTES], usize),
    Spilt(Bytes),
}

impl Short {
    const INLINE_BYTES: usize = 80;

    #[inline]
    pub fn of<T: Serialize>(value: &T) -> Self {
        let mut bytes = [0; Self::INLINE_BYTES];
        match bincode::serde::encode_into_slice(value, &mut bytes, config::standard()) {
            Ok(length) => Self::Inline(bytes, length),
            Err(_) => Self::Spilt(encode(value)),
        }
    }
}

impl std::ops::Deref for Short {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Inline(bytes, length) => &bytes[..*length],
            Self::Spilt(bytes) => bytes,
        }
    }
}

/// The length of `encode(value)`, without building it.
pub fn encoded_len<T: Serialize>(value: &T) -> usize {
    let mut writer = SizeWriter::default();
    bincode::serde::encode_into_writer(value, &mut writer, config::standard())
        .expect("Kruh's types encode without error");
    writer.bytes_written
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, DecodeError> {
    match decode_front(bytes)? {
        (value, length) if length == bytes.len() => Ok(value),
        (_, length) => Err(DecodeError(format!("{} bytes left over", bytes.len() - length))),
    }
}

/// Decodes a value from the front of `bytes`, and tells how many of them it took.
pub fn decode_front<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<(T, usize), DecodeError> {
    // Borrowing checks a claimed length against the input before anything is allocated for it.
    let config = config::standard().with_limit::<DECODED_BYTES>();
    bincode::serde::borrow_decode_from_slice(bytes, config)
        .map_err(|error| DecodeError(error.to_string()))
}

thread_local! {
    /// What [`decode_frame`] is decoding. Serde has no way to pass this to a field.
    static FRAME: RefCell<Bytes> = const { RefCell::new(Bytes::new()) };
}

/// [`decode`], with which the fields that ask for a [`share`] keep parts of `frame` instead of copies.
pub fn decode_frame<T: DeserializeOwned>(frame: &Bytes) -> Result<T, DecodeError> {
    FRAME.set(frame.clone());
    let decoded = decode(frame);
    FRAME.take();
    decoded
}

/// Bytes that a field has borrowed while it is decoded, to keep. They may hold a whole frame in memory.
pub fn share(borrowed: &[u8]) -> Bytes {
    FRAME.with_borrow(|frame| {
        if frame.as_ptr_range().contains(&borrowed.as_ptr()) {
            frame.slice_ref(borrowed)
        } else {
            Bytes::copy_from_slice(borrowed)
        }
    })
}

/// Copies many small values into one allocation, instead of one for each.
pub struct SharedBuffer(BytesMut);

impl SharedBuffer {
    pub fn with_capacity(bytes: usize) -> Self {
        Self(BytesMut::with_capacity(bytes))
    }

    pub fn copy(&mut self, bytes: &[u8]) -> Bytes {
        self.0.extend_from_slice(bytes);
        self.0.split().freeze()
    }
}

/// Deserializes a list of at most [`limits::LIST_ELEMENTS`].
pub fn list<'de, D, T>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de>,
{
    struct List<T>(PhantomData<T>);

    impl<'de, T: Deserialize<'de>> de::Visitor<'de> for List<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            write!(f, "at most {} elements", limits::LIST_ELEMENTS)
        }

        fn visit_seq<A: de::SeqAccess<'de>>(self, elements: A) -> Result<Vec<T>, A::Error> {
            match elements.size_hint() {
                Some(length) if length > limits::LIST_ELEMENTS => {
                    Err(de::Error::invalid_length(length, &self))
                }
                _ => Vec::deserialize(de::value::SeqAccessDeserializer::new(elements)),
            }
        }
    }

    deserializer.deserialize_seq(List(PhantomData))
}

#[test]
fn a_field_shares_the_frame_only_while_that_is_decoded() {
    #[derive(Deserialize)]
    struct Shared(#[serde(deserialize_with = "shared")] Bytes);

    fn shared<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
        <&[u8]>::deserialize(deserializer).map(share)
    }

    let frame = encode(&["value", ""]);
    let is_within = |part: &Bytes| frame.as_ptr_range().contains(&part.as_ptr());
    let [Shared(value), Shared(empty)] = decode_frame(&frame).unwrap();
    assert!(value == "value" && empty.is_empty() && is_within(&value));
    let [Shared(value), _] = decode(&frame).unwrap();
    assert!(value == "value" && !is_within(&value));
}

#[test]
fn a_short_encoding_is_the_usual_one_at_any_length() {
    for length in 0..2 * Short::INLINE_BYTES {
        let value = ("v".repeat(length), u64::MAX);
        assert_eq!(*Short::of(&value), encode(&value));
    }
}

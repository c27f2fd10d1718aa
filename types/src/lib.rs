//! The values, keys, limits and errors that every part of Kruh shares, with their encodings as
//! bytes and as text. Nothing here knows of the ring.
//!
//! This crate is internal to Kruh: its Rust API is not stable. Programs use `kruh-client`.

pub mod codec;
pub mod compare;
pub mod limits;
pub mod spreadsheet;
pub mod text;

mod error;
mod key;
mod key_range;
mod place;
mod scalar;

pub use error::{Error, ErrorKind};
pub use key::{Key, TableName, is_name_byte};
pub use key_range::KeyRange;
pub use place::Place;
pub use scalar::{BigInteger, IBig, Scalar};

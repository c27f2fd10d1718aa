//! A leaf's entries as they are stored. Each edit replicates its whole leaf, so the leaf's size is what an
//! index costs its table's writes.
//!
//! An **item** is the lengths of an entry (2 bytes, little-endian) and of its token's form (1), and then those two,
//! padded with zeros to whole words of 8 bytes. Neighbours have like values, keys and tokens, so an item is stored as
//! its difference from the one before: for each word, a byte with a bit for each of the word's bytes
//! that differs, and then those bytes. A word that the item before lacks is compared with zeros.

use std::io;

use kruh_messages::index::FencingToken;
use kruh_proto::codec;
use kruh_sql::order::Entry;

use crate::storage::{Stored, damaged};

const WORD_BYTES: usize = 8;
const LENGTHS_BYTES: usize = 3;
/// The item of a number and a short key, which takes about a third of this when packed.
const TYPICAL_ITEM_BYTES: usize = 32;

type Word = [u8; WORD_BYTES];

pub(super) fn pack(entries: &[(Entry, FencingToken)]) -> Vec<u8> {
    let mut packed = Vec::with_capacity(entries.len() * TYPICAL_ITEM_BYTES);
    let mut item = Vec::with_capacity(2 * TYPICAL_ITEM_BYTES);
    let mut previous = Vec::with_capacity(2 * TYPICAL_ITEM_BYTES);
    for (entry, token) in entries {
        let length = u16::try_from(entry.bytes().len()).expect("an entry's key and text are short");
        item.clear();
        item.extend_from_slice(&length.to_le_bytes());
        item.push(0);
        item.extend_from_slice(entry.bytes());
        let token_start = item.len();
        codec::encode_into(&token.to_form(), &mut item);
        item[LENGTHS_BYTES - 1] = (item.len() - token_start) as u8;
        item.resize(item.len().next_multiple_of(WORD_BYTES), 0);
        previous.resize(item.len(), 0);
        for (word, before) in item.as_chunks().0.iter().zip(previous.as_chunks().0) {
            push_word(&mut packed, word, before);
        }
        std::mem::swap(&mut item, &mut previous);
    }
    packed
}

pub(super) fn unpack(mut packed: &[u8]) -> io::Result<Vec<(Entry, FencingToken)>> {
    let mut entries = Vec::with_capacity(4 * packed.len() / TYPICAL_ITEM_BYTES);
    // Each item overwrites the one before.
    let mut words = vec![Word::default()];
    while !packed.is_empty() {
        take_word(&mut packed, &mut words[0])?;
        let [low, high, token_bytes, ..] = words[0];
        let token_start = LENGTHS_BYTES + usize::from(u16::from_le_bytes([low, high]));
        let end = token_start + usize::from(token_bytes);
        words.resize(end.div_ceil(WORD_BYTES), Word::default());
        for word in &mut words[1..] {
            take_word(&mut packed, word)?;
        }
        let item = words.as_flattened();
        let entry = item[LENGTHS_BYTES..token_start].try_into().map_err(damaged)?;
        entries.push((entry, FencingToken::from_stored(&item[token_start..end])?));
    }
    Ok(entries)
}

/// The loop has no branch, since the processor could not predict it.
fn push_word(packed: &mut Vec<u8>, word: &Word, before: &Word) {
    let mut stored = [0; 2 * WORD_BYTES];
    let mut length = 1;
    let mut mask = 0;
    for at in 0..WORD_BYTES {
        let differs = word[at] != before[at];
        stored[length % stored.len()] = word[at];
        length += usize::from(differs);
        mask |= u8::from(differs) << at;
    }
    stored[0] = mask;
    packed.extend_from_slice(&stored);
    packed.truncate(packed.len() - stored.len() + length);
}

/// Takes a word's differences off the front of `packed`, and applies them.
fn take_word(packed: &mut &[u8], word: &mut Word) -> io::Result<()> {
    let cut_short = || damaged("a leaf's entries are cut short");
    let mut mask = *packed.split_off_first().ok_or_else(cut_short)?;
    while mask != 0 {
        word[mask.trailing_zeros() as usize] = *packed.split_off_first().ok_or_else(cut_short)?;
        mask &= mask - 1;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use kruh_proto::{Epoch, Key, Scalar};

    use super::*;

    fn entry(value: Scalar, key: &[u8], counter: u64) -> (Entry, FencingToken) {
        let token = FencingToken::new(Epoch { generation: 1, round: 2 }, counter);
        (Entry::new(&value, &Key::new(key).unwrap()), token)
    }

    #[test]
    fn entries_keep_their_bytes() {
        let entries = [entry(Scalar::Integer(7), b"ab", 3), entry(Scalar::Integer(8), b"ac", 3)];
        assert_eq!(
            format!("{:x}", Bytes::from(pack(&entries))),
            "3d0f0320c01c c06162 1e01010203 2020 8063 00".replace(' ', "")
        );
    }

    #[test]
    fn entries_of_any_lengths_come_back_and_no_damage_panics() {
        let text = |bytes: &[u8]| Scalar::Text(Bytes::copy_from_slice(bytes));
        let kinds = [
            entry(Scalar::Null, b"k", 0),
            entry(Scalar::Real(0.1), b"a key of some length", u64::MAX),
            entry(text(b"abc"), b"\0\0\0\0\0\0\0\0\0", 300),
            entry(text(&[0; 600]), &[0; 1024], 70_000),
        ];
        for first in &kinds {
            for second in &kinds {
                let entries = [first.clone(), second.clone(), first.clone()];
                assert_eq!(unpack(&pack(&entries)).unwrap(), entries);
            }
        }
        let packed = pack(&kinds[..3]);
        for at in 0..packed.len() {
            assert!(unpack(&packed[..at]).is_err() || unpack(&packed[..at]).unwrap().len() < 3);
            let mut changed = packed.clone();
            changed[at] ^= 0x81;
            if let Ok(entries) = unpack(&changed) {
                assert_eq!(unpack(&pack(&entries)).unwrap(), entries, "byte {at}");
            }
        }
    }
}

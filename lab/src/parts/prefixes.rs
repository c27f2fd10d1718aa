//! Binary prefixes of keys, on top of the daemon's [`Prefix`].

use anyhow::{Result, ensure};
use kruh_proto::{Id, Prefix};

use crate::net::Item;

pub fn around(key: Item, depth: u8) -> Prefix {
    Prefix::around(Id::from_top(key), depth)
}

pub fn contains(prefix: Prefix, key: Item) -> bool {
    prefix.span().contains(&key)
}

pub fn bits(prefix: Prefix) -> u64 {
    *prefix.span().start()
}

/// The subtree that shares exactly `level` bits with `prefix`.
pub fn other_side(prefix: Prefix, level: u8) -> Prefix {
    around(bits(prefix) ^ (1 << (63 - level)), level + 1)
}

/// The other half of the prefix's parent. `None` for the root.
pub fn sibling(prefix: Prefix) -> Option<Prefix> {
    Some(other_side(prefix, prefix.depth().checked_sub(1)?))
}

pub fn format_prefix(prefix: Prefix) -> String {
    let digits = format!("{:064b}", bits(prefix));
    format!("{}*", &digits[..prefix.depth().into()])
}

/// Checks that every key is in exactly one of `prefixes`.
pub fn check_tiling(prefixes: impl IntoIterator<Item = Prefix>) -> Result<()> {
    let mut prefixes: Vec<_> = prefixes.into_iter().collect();
    prefixes.sort();
    let mut next = 0;
    for prefix in prefixes {
        ensure!(
            u128::from(bits(prefix)) == next,
            "a gap or an overlap at {}",
            format_prefix(prefix)
        );
        next = u128::from(*prefix.span().end()) + 1;
    }
    ensure!(next == 1 << 64, "nobody has the last keys");
    Ok(())
}

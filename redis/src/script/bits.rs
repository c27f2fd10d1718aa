//! The `bit` that Redis gives scripts. Its operands and results are signed integers of 32 bits.

use mlua::{Lua, Table, Variadic};

type Operation = fn(i32, i32) -> i32;

/// A shift takes only the low five bits of its count.
const OPERATIONS: [(&str, Operation); 8] = [
    ("band", |left, right| left & right),
    ("bor", |left, right| left | right),
    ("bxor", |left, right| left ^ right),
    ("lshift", |bits, count| bits.wrapping_shl(count as u32)),
    ("rshift", |bits, count| (bits as u32).wrapping_shr(count as u32) as i32),
    ("arshift", |bits, count| bits.wrapping_shr(count as u32)),
    ("rol", |bits, count| bits.rotate_left(count as u32)),
    ("ror", |bits, count| bits.rotate_right(count as u32)),
];

pub(super) fn library(lua: &Lua) -> mlua::Result<Table> {
    let library = lua.create_table()?;
    for (name, operation) in OPERATIONS {
        let fold = move |_: &Lua, (first, rest): (f64, Variadic<f64>)| {
            Ok(rest.into_iter().map(to_bits).fold(to_bits(first), operation))
        };
        library.set(name, lua.create_function(fold)?)?;
    }
    library.set("tobit", lua.create_function(|_, number| Ok(to_bits(number)))?)?;
    library.set("bnot", lua.create_function(|_, number| Ok(!to_bits(number)))?)?;
    library.set("bswap", lua.create_function(|_, number| Ok(to_bits(number).swap_bytes()))?)?;
    library.set("tohex", lua.create_function(|_, (number, digits)| Ok(to_hex(number, digits)))?)?;
    Ok(library)
}

fn to_bits(number: f64) -> i32 {
    number.round_ties_even() as i64 as i32
}

/// The last digits, which are capitals if their count is negative.
fn to_hex(number: f64, digits: Option<i32>) -> String {
    let digits = digits.unwrap_or(8);
    let all = format!("{:08x}", to_bits(number));
    let last = &all[all.len().saturating_sub(digits.unsigned_abs() as usize)..];
    if digits < 0 { last.to_ascii_uppercase() } else { last.to_owned() }
}

//! Gives each column a name by which a query can tell it from the others.

use std::collections::HashSet;

use super::summary::list;
use crate::FileError;

/// An unnamed column is called by its number, and a repeated name gets that number appended.
/// Queries ignore case, so names that differ only in that are repeats.
pub fn unique_names<'a>(header: impl Iterator<Item = &'a str> + Clone) -> Vec<String> {
    let given: HashSet<_> = header.clone().map(|name| name.trim().to_ascii_lowercase()).collect();
    let mut used = HashSet::new();
    let mut names = Vec::new();
    for (number, cell) in (1_usize..).zip(header) {
        let own = cell.trim();
        let mut name = if own.is_empty() { format!("column_{number}") } else { own.to_owned() };
        loop {
            let lowercase = name.to_ascii_lowercase();
            let belongs_to_another = name != own && given.contains(&lowercase);
            if !belongs_to_another && !used.contains(&lowercase) {
                used.insert(lowercase);
                break;
            }
            name = format!("{name}_{number}");
        }
        names.push(name);
    }
    names
}

/// The column of exactly this name, or else one that differs only in case or outer space.
pub fn find_column<'a>(
    mut names: impl Iterator<Item = &'a str> + Clone,
    wanted: &str,
) -> Option<usize> {
    names.clone().position(|name| name == wanted).or_else(|| {
        let wanted = wanted.trim().to_lowercase();
        names.position(|name| name.trim().to_lowercase() == wanted)
    })
}

/// The columns that a flag names. A comma in its value may also be a part of one name.
pub fn named_columns<'a>(
    names: impl Iterator<Item = &'a str> + Clone,
    flag: &str,
    value: &str,
) -> Result<Vec<usize>, FileError> {
    if let Some(column) = find_column(names.clone(), value) {
        return Ok(vec![column]);
    }
    let find = |wanted| {
        find_column(names.clone(), wanted).ok_or_else(|| {
            let names = list(names.clone());
            FileError::new(format!("{flag}: there is no column {wanted:?} among {names}"))
        })
    };
    value.split(',').map(find).collect()
}

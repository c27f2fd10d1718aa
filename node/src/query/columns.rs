//! Notices columns that no row has. Tables have no schema, so that takes a look at the rows.

use kruh_proto::{Error, query::Examined};

use crate::sql::Fields;

const MOST_SAMPLED: usize = 256;
const LONGEST_SAMPLED_BYTES: usize = 128;
/// A name must be this similar, from 0 to 1, to be suggested.
const SIMILAR_ENOUGH: f64 = 0.8;

pub(crate) const QUOTING_ADVICE: &str =
    "; text goes in 'single quotes', and a name with spaces in \"double\" ones";

/// A keeper's notes on the rows that it examines.
pub(crate) struct Notes {
    unseen: Vec<String>,
    pub examined: Examined,
}

impl Notes {
    pub fn new(names: Vec<String>) -> Self {
        Self { unseen: names, examined: Examined::default() }
    }

    /// Whether there was a row, and each name has been seen.
    pub fn is_complete(&self) -> bool {
        self.examined.rows > 0 && self.unseen.is_empty()
    }

    pub fn take(&mut self, row: &Fields) {
        self.examined.rows += 1;
        for name in self.unseen.extract_if(.., |name| row.has(name)) {
            let own =
                row.names().find(|own| own.eq_ignore_ascii_case(&name)).filter(|own| *own != name);
            self.examined.columns_found.extend(own.map(str::to_owned).into_iter().chain([name]));
        }
        if self.examined.columns_sampled.is_empty()
            && (self.examined.rows == 1 || !self.is_complete())
        {
            let short = row.names().filter(|name| name.len() <= LONGEST_SAMPLED_BYTES);
            self.examined.columns_sampled = short.take(MOST_SAMPLED).map(str::to_owned).collect();
        }
    }
}

pub(crate) fn combine(total: &mut Examined, more: Examined) {
    total.rows = total.rows.saturating_add(more.rows);
    total.columns_found.extend(more.columns_found);
    total.columns_found.sort();
    total.columns_found.dedup();
    if total.columns_sampled.is_empty() {
        total.columns_sampled = more.columns_sampled;
    }
}

/// Fails if there were rows, and one of `names` is a column of none of them.
pub(crate) fn check(names: &[String], examined: &Examined) -> Result<(), Error> {
    check_names(names, examined, QUOTING_ADVICE)
}

/// Like [`check`], with what to advise if no column is similar.
pub(crate) fn check_names(
    names: &[String],
    examined: &Examined,
    advice: &str,
) -> Result<(), Error> {
    let unknown = names.iter().find(|name| !examined.columns_found.contains(name));
    let Some(unknown) = unknown.filter(|_| examined.rows > 0) else { return Ok(()) };
    let shown: String = unknown.chars().take(LONGEST_SAMPLED_BYTES).collect();
    let similarity =
        |name: &String| strsim::jaro_winkler(&name.to_lowercase(), &shown.to_lowercase());
    let nearest = examined.columns_sampled.iter().map(|name| (similarity(name), name));
    let hint = match nearest.max_by(|left, right| left.0.total_cmp(&right.0)) {
        Some((similarity, name)) if similarity >= SIMILAR_ENOUGH => {
            format!("; did you mean {name:?}?")
        }
        _ => advice.to_owned(),
    };
    Err(Error::invalid(format!("no row has a column {shown:?}{hint}")))
}

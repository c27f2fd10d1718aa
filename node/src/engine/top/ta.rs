//! TA, the Threshold Algorithm (Fagin, Lotem and Naor 2001).

use super::{Ceiling, Lists, Reader};

/// Reads all lists in step, and looks up each new item. No unseen one can score above the last
/// values read. Returns the depth at which it stopped.
pub async fn run<L: Lists>(
    reader: &mut Reader<L>,
    ceiling: Ceiling<'_>,
) -> Result<usize, L::Error> {
    let mut depth = 0;
    while let Some(last_values) = reader.step(depth).await? {
        depth += 1;
        if reader.kth_score() > ceiling(&last_values) {
            break;
        }
    }
    Ok(depth)
}

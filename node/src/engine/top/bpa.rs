//! BPA, the Best Position Algorithm (Akbarinia, Pacitti and Valduriez 2007).

use super::{Ceiling, Lists, Reader};

/// As TA, but the threshold comes from each list's best position: the deepest one down to which
/// every item has been seen, in any list. That is never above TA's position, so it stops no later.
/// Returns the depth at which it stopped.
pub async fn run<L: Lists>(
    reader: &mut Reader<L>,
    ceiling: Ceiling<'_>,
) -> Result<usize, L::Error> {
    let mut depth = 0;
    let mut best_positions = vec![0; reader.lists.count()];
    while reader.step(depth).await?.is_some() {
        depth += 1;
        advance(reader, &mut best_positions).await?;
        let value_at = |(list, position): (usize, &usize)| reader.items(list)[position - 1].value;
        let best_values: Vec<_> = best_positions.iter().enumerate().map(value_at).collect();
        if reader.kth_score() > ceiling(&best_values) {
            break;
        }
    }
    Ok(depth)
}

/// In the paper a lookup tells an item's positions. A trie does not know them, so the lists are
/// read on instead, which costs no lookups.
async fn advance<L: Lists>(
    reader: &mut Reader<L>,
    best_positions: &mut [usize],
) -> Result<(), L::Error> {
    loop {
        reader
            .reach(&best_positions.iter().map(|position| position + 1).collect::<Vec<_>>())
            .await?;
        let mut has_moved = false;
        for (list, position) in best_positions.iter_mut().enumerate() {
            let seen = reader.items(list)[*position..]
                .iter()
                .take_while(|item| reader.has_seen(&item.key))
                .count();
            (*position, has_moved) = (*position + seen, has_moved || seen > 0);
        }
        if !has_moved {
            return Ok(());
        }
    }
}

//! TPUT, the Three-Phase Uniform Threshold algorithm (Cao and Wang 2004), for weighted sums.
//!
//! The paper takes a partial sum as a lower bound on a score. With negative values, missing ones or
//! a filter it is none, so here the bounds λ come from items that have been looked up.

use std::collections::BTreeMap;

use kruh_proto::Key;

use super::{Ceiling, Lists, Reader, reader::MAX_IN_PAGE};

/// What each phase came to.
#[derive(Debug)]
pub struct Phases {
    /// The positions that the first took of each list.
    pub top: usize,
    /// The other items that the second found above the threshold.
    pub candidates: usize,
    /// Those of them that the third had to look up.
    pub looked_up: usize,
}

/// `ceiling` is a constant plus the values times `weights`, of which none is negative.
pub async fn run<L: Lists>(
    reader: &mut Reader<L>,
    ceiling: Ceiling<'_>,
    weights: &[f64],
) -> Result<Phases, L::Error> {
    let top = find_lower_bound(reader).await?;
    if has_seen_all(reader, top) {
        return Ok(Phases { top, candidates: 0, looked_up: 0 });
    }
    let candidates = read_to_threshold(reader, ceiling, weights, top).await?;
    Ok(Phases {
        top,
        candidates: candidates.len(),
        looked_up: look_up_the_rest(reader, candidates).await?,
    })
}

/// Phase 1: each list's top k, or more until k of them have a score. The k-th is λ1.
async fn find_lower_bound<L: Lists>(reader: &mut Reader<L>) -> Result<usize, L::Error> {
    let lists = reader.lists.count();
    let mut top = reader.k;
    loop {
        reader.reach(&vec![top; lists]).await?;
        let items = (0..lists).flat_map(|list| reader.items(list).iter().take(top));
        reader.see(items.map(|item| item.key.clone()).collect()).await?;
        if reader.kth_score() > f64::NEG_INFINITY || has_seen_all(reader, top) {
            return Ok(top);
        }
        top *= 2;
    }
}

/// Each list has every item with a score.
fn has_seen_all<L: Lists>(reader: &Reader<L>, top: usize) -> bool {
    (0..reader.lists.count()).any(|list| reader.items(list).len() < top)
}

/// Phase 2: every item that has at least λ1/m in some list; no other can reach λ1. Gives those not
/// seen yet, each with an upper bound on its score.
async fn read_to_threshold<L: Lists>(
    reader: &mut Reader<L>,
    ceiling: Ceiling<'_>,
    weights: &[f64],
    top: usize,
) -> Result<Vec<(f64, Key)>, L::Error> {
    let lists = weights.len();
    let lower_bound = reader.kth_score();
    let threshold = (lower_bound - ceiling(&vec![0.0; lists])) / lists as f64;
    let mut ends = vec![top; lists];
    let mut wanted = vec![top + 1; lists];
    // The first value below the threshold in each list that has not ended.
    let below: Vec<Option<f64>> = loop {
        reader.reach(&wanted).await?;
        let mut is_done = true;
        for (list, (end, wanted)) in ends.iter_mut().zip(&mut wanted).enumerate() {
            let items = reader.items(list);
            *end += items
                .iter()
                .skip(*end)
                .take_while(|item| weights[list] * item.value >= threshold)
                .count();
            if *end >= items.len() && items.len() >= *wanted {
                (*wanted, is_done) = (*end + (*end).clamp(1, MAX_IN_PAGE), false);
            }
        }
        let below: Vec<_> =
            (0..lists).map(|list| Some(reader.items(list).get(ends[list])?.value)).collect();
        match below.iter().copied().collect::<Option<Vec<_>>>() {
            // Rounding has left the bound just short.
            Some(values) if ceiling(&values) >= lower_bound => {
                ends.iter_mut().for_each(|end| *end += 1)
            }
            _ if is_done => break below,
            _ => {}
        }
    };

    let mut found = BTreeMap::new();
    for (list, &end) in ends.iter().enumerate() {
        for item in
            reader.items(list).iter().take(end).rev().filter(|item| !reader.has_seen(&item.key))
        {
            found.entry(&item.key).or_insert_with(|| below.clone())[list] = Some(item.value);
        }
    }
    let bounded = |(key, values): (&Key, Vec<Option<f64>>)| {
        Some((ceiling(&values.into_iter().collect::<Option<Vec<_>>>()?), key.clone()))
    };
    Ok(found.into_iter().filter_map(bounded).collect())
}

/// Phase 3: the k most promising candidates raise the bound to λ2. Those whose upper bound is below
/// it are dropped, and the others looked up.
async fn look_up_the_rest<L: Lists>(
    reader: &mut Reader<L>,
    mut candidates: Vec<(f64, Key)>,
) -> Result<usize, L::Error> {
    candidates.sort_by(|left, right| right.0.total_cmp(&left.0));
    let mut looked_up = 0;
    for most in [reader.k, usize::MAX] {
        let left = candidates[looked_up..].iter().take(most);
        let hopeful = left.take_while(|(upper_bound, _)| *upper_bound >= reader.kth_score());
        let keys: Vec<_> = hopeful.map(|(_, key)| key.clone()).collect();
        looked_up += keys.len();
        reader.see(keys).await?;
    }
    Ok(looked_up)
}

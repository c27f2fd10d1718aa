//! Pages of a top-k answer from TA, BPA or TPUT.

use kruh_proto::{
    Error,
    index::Index,
    limits,
    query::{Algorithm, Sort},
};
use serde::{Deserialize, Serialize};

use super::{
    Cursor, Queries, Work,
    gather::Gathering,
    indexed::Answer,
    lists::{Halt, Scoring},
    narrow::WHOLE_ANSWER_BYTES,
    returned::Returned,
    runs::by_expression,
};

/// What is left of an answer. The algorithm runs again for each page.
#[derive(Serialize, Deserialize)]
pub(super) struct Rest {
    sort: Sort,
    algorithm: Algorithm,
    returned: Returned,
}

impl Rest {
    pub fn all(sort: &Sort, algorithm: Algorithm) -> Self {
        Self { sort: sort.clone(), algorithm, returned: Returned::default() }
    }
}

impl Queries {
    pub(super) async fn next_ranked(&self, rest: Rest, work: &mut Work) -> Result<Answer, Error> {
        let indexes = self.ready_indexes(&rest.sort, work).await?;
        self.run_forced(rest, &indexes, work)
            .await
            .map_err(|error| Error::unavailable(format!("half-way, {error}")))
    }

    pub(super) async fn run_forced(
        &self,
        rest: Rest,
        indexes: &[Index],
        work: &mut Work,
    ) -> Result<Answer, Error> {
        let Rest { sort, algorithm, .. } = &rest;
        let name = name_of(*algorithm);
        let cannot = |cause: &str| Error::invalid(format!("{name} cannot be used: {cause}"));
        let scoring = Scoring::new(&by_expression(&sort.by)?, sort.order.values_descend, indexes)
            .map_err(|cause| cannot(&cause))?;
        if *algorithm == Algorithm::Tput && !scoring.score.is_linear {
            return Err(cannot("the score is not a weighted sum; ta and bpa take it"));
        }
        let answer = self.rank(rest, &scoring, None, work).await?;
        answer
            .ok_or_else(|| cannot("the node has no memory for so much of the table; fd needs none"))
    }

    /// With `most_rows`, it gives the whole answer in one page or nothing.
    pub(super) async fn rank(
        &self,
        rest: Rest,
        scoring: &Scoring<'_>,
        most_rows: Option<u64>,
        work: &mut Work,
    ) -> Result<Option<Answer>, Error> {
        let Rest { sort, algorithm, returned } = rest;
        let k = sort.limit.unwrap_or(0).min(limits::TOP_K.into());
        let mut gathering = Gathering::new(&sort, WHOLE_ANSWER_BYTES, returned);
        match self
            .gather_top((algorithm, k as usize), scoring, most_rows, &mut gathering, work)
            .await
        {
            Ok(()) => {}
            Err(Halt::Spent) => return Ok(None),
            Err(Halt::Failed(error)) => return Err(error),
        }
        let (rows, is_short) = gathering.finish();
        if is_short && most_rows.is_some() {
            return Ok(None);
        }
        let mut cursor = None;
        if is_short {
            let mut returned = gathering.returned;
            returned.add_keys(rows.iter().map(|row| row.place.key.clone()).collect())?;
            let after = rows.last().map(|row| row.place.clone());
            let limit = Some(k.saturating_sub(rows.len() as u64));
            let sort = Sort { after, limit, ..sort };
            cursor = Some(Cursor::Ranked(Box::new(Rest { sort, algorithm, returned })));
        }
        Ok(Some(Answer { plan: name_of(algorithm), rows, cursor }))
    }
}

fn name_of(algorithm: Algorithm) -> &'static str {
    match algorithm {
        Algorithm::Ta => "ta",
        Algorithm::Tput => "tput",
        _ => "bpa",
    }
}

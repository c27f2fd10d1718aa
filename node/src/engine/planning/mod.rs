//! What a plan needs to know of the data. Tables have no schema and no statistics, so all of it comes from
//! looking at rows: at a sample of this node's own first, and at the keepers' only where that falls short.

mod describe;
mod estimate;
mod records;
mod schema;
pub(crate) mod tables;

use bytes::BytesMut;
use kruh_proto::{Error, KeyRange, Prefix, TableName};
use kruh_sql::Fields;

pub(crate) use self::{
    describe::{Observed, describe},
    estimate::{Estimate, estimate, estimate_rows, join_order},
    records::{Verdict, check_columns, lower, warnings},
    schema::Schema,
};
use crate::{platform::Failure, storage::Snapshot};

/// How much of a table a sample of its first rows has.
const SAMPLED_RECORDS: usize = 256;
const SAMPLED_BYTES: usize = 1 << 20;

/// Shows `take` the first rows of a table among this node's own records, whatever shards they are of.
fn sample_rows(
    own: &Snapshot,
    table: &TableName,
    mut take: impl FnMut(&[u8], &Fields) -> Result<(), Error>,
) -> Result<(), Failure> {
    let mut buffer = BytesMut::new();
    let mut bytes = 0;
    let mut scan = own.scan(table, &KeyRange::default(), false, &[Prefix::RING]);
    for _ in 0..SAMPLED_RECORDS {
        let Some((key, Some(live))) = scan.step()? else { break };
        let record = live.to_row(key, &mut buffer);
        take(&record.place.key, &Fields::new(&record.place.key, &record.value))?;
        bytes += record.value.len();
        if bytes >= SAMPLED_BYTES {
            break;
        }
    }
    Ok(())
}

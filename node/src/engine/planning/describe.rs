//! Which columns a table has.

use std::{collections::BTreeMap, sync::Arc};

use kruh_messages::engine::{Examined, Output};
use kruh_proto::{Error, TableName};
use kruh_sql::plan::{Columns, PhysicalPlan, PlanSpec};

use super::sample_rows;
use crate::{
    engine::{
        coordinator::{Attempt, Execution, Origin, Scan},
        operators::{ColumnList, TableReader},
    },
    platform::Failure,
};

/// What has come out of reading a plan's tables.
#[derive(Default)]
pub(crate) struct Observed {
    pub rows: u64,
    /// For each table in `FROM`: the watched columns that it has, and those that `*` did not know of.
    pub columns: BTreeMap<usize, ColumnList>,
    /// The columns of some row, to suggest in place of an unknown one.
    pub sampled: Vec<String>,
}

impl Observed {
    pub fn add(&mut self, table: usize, examined: Examined) {
        self.rows = self.rows.saturating_add(examined.rows);
        for name in examined.columns {
            // A list that is full has more already than the next plan can take.
            let _ = self.columns.entry(table).or_default().add(&name);
        }
        if self.sampled.is_empty() {
            self.sampled = examined.sampled;
        }
    }

    /// The columns that the first table was found to have.
    pub fn found(&self) -> &[String] {
        self.columns.get(&0).map_or(&[], |columns| &columns.names)
    }

    /// All that is known of the first table, in the form in which a cursor carries it.
    pub fn to_examined(&self) -> Examined {
        Examined { rows: self.rows, columns: self.found().to_vec(), sampled: self.sampled.clone() }
    }

    pub fn has(&self, name: &str) -> bool {
        self.found().iter().any(|found| found.eq_ignore_ascii_case(name))
    }

    pub fn has_all(&self, names: &[String]) -> bool {
        names.iter().all(|name| self.has(name))
    }
}

/// Looks at rows until each of `names` has been seen as a column, which takes the whole table only if
/// one is not. No rows were observed if the table has none.
pub(crate) async fn describe(
    execution: &mut Execution,
    table: &TableName,
    names: &[String],
) -> Result<Observed, Error> {
    let is_complete = |observed: &Observed| observed.rows > 0 && observed.has_all(names);
    let spec = PlanSpec::Probe { table: table.clone(), names: Columns(names.to_vec()) };
    let physical = Arc::new(PhysicalPlan::from_spec(&spec)?);
    let own = execution.services.replicas.own_snapshot();
    let shared = physical.clone();
    let sample = move || {
        let source = shared.source(0);
        let mut reader = TableReader::new(&shared.plan, 0, &[])?;
        reader.is_probing = true;
        sample_rows(&own, &source.table, |key, row| {
            if !reader.is_satisfied() {
                reader.admits(key, row);
            }
            Ok(())
        })?;
        Ok::<_, Failure>(reader.examined)
    };
    let mut sampled = Observed::default();
    sampled.add(0, execution.services.worker.compute(sample).await?);
    if is_complete(&sampled) {
        return Ok(sampled);
    }
    // This node's replicas may be out of date, so only the keepers can say that something is absent.
    let view = execution.view_of_all();
    let mut attempt = Attempt::new(execution, spec, physical);
    attempt.view = view;
    let mut scan =
        Scan::new(&attempt, Origin::Table { step: 0, reverse: false }, 1, Output::Nothing);
    while !scan.is_done() && !is_complete(&attempt.observed) {
        scan.round(&mut attempt).await?;
    }
    Ok(std::mem::take(&mut attempt.observed))
}

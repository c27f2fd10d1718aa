//! Finds out which columns a statement's tables have. There is no schema, so this looks at rows: at a
//! few first, and at more only for a name that those do not explain.

use std::{collections::BTreeSet, sync::Arc};

use kruh_proto::Error;
use kruh_sql::{
    Fields, QUOTING_ADVICE, Statement,
    plan::{Columns, Comparisons, Plan, bind},
    quote, suggestion, unknown_column,
};

use super::{describe, describe::list_tables, sample_rows};
use crate::{
    engine::{
        coordinator::Execution,
        operators::{ColumnList, MAX_SAMPLED, MAX_SAMPLED_BYTES},
    },
    platform::Failure,
    storage::Snapshot,
};

pub(crate) struct Schema {
    statement: Arc<Statement>,
    /// The names in the statement, in lower case.
    wanted: BTreeSet<String>,
    tables: Vec<Table>,
    pub comparisons: Comparisons,
}

#[derive(Default)]
struct Table {
    exists: bool,
    /// `*` is selected, so all its columns matter, and not only the wanted ones.
    is_listed: bool,
    known: ColumnList,
    sampled: BTreeSet<String>,
}

impl Schema {
    /// Starts from a sample of this node's own records.
    pub fn sample(sql: &str, own: &Snapshot) -> Result<Self, Failure> {
        let statement = Arc::new(Statement::parse(sql)?);
        let wanted = statement.names().into_iter().map(str::to_ascii_lowercase).collect();
        let comparisons = Comparisons::of_statement(&statement);
        let mut schema =
            Self { statement: statement.clone(), wanted, tables: Vec::new(), comparisons };
        for (place, table) in statement.tables.iter().enumerate() {
            schema
                .tables
                .push(Table { is_listed: statement.selects_all_of(place), ..Table::default() });
            sample_rows(own, &table.name, |_, row| schema.take(place, row))?;
        }
        Ok(schema)
    }

    fn take(&mut self, place: usize, row: &Fields) -> Result<(), Error> {
        self.comparisons.take(place, row);
        let table = &mut self.tables[place];
        table.exists = true;
        if table.is_listed {
            table.known.take(row)?;
        }
        row.names().try_for_each(|name| self.learn(place, name))
    }

    /// Notes that some row of the table has this column.
    pub fn learn(&mut self, place: usize, name: &str) -> Result<(), Error> {
        let table = &mut self.tables[place];
        if table.sampled.contains(name) {
            return Ok(());
        }
        if table.sampled.len() < MAX_SAMPLED && name.len() <= MAX_SAMPLED_BYTES {
            table.sampled.insert(name.to_owned());
        }
        if table.is_listed || self.wanted.contains(&name.to_ascii_lowercase()) {
            table.known.add(name)?;
        }
        Ok(())
    }

    pub fn columns(&self) -> Vec<Columns> {
        self.tables.iter().map(|table| Columns(table.known.names.clone())).collect()
    }

    /// Fails if a table or a column is in no row.
    pub async fn plan(&mut self, execution: &mut Execution) -> Result<Plan, Error> {
        for place in 0..self.tables.len() {
            if !self.tables[place].exists {
                self.describe(execution, place, Vec::new()).await?;
            }
        }
        let plan = self.bind(execution).await?;
        if plan.unknown.is_empty() {
            return Ok(plan);
        }
        for place in 0..self.tables.len() {
            let unknown = plan.unknown.iter().filter(|(_, tables)| tables.contains(&place));
            let names: BTreeSet<_> = unknown.map(|(name, _)| name.clone()).collect();
            if !names.is_empty() {
                self.describe(execution, place, names.into_iter().collect()).await?;
            }
        }
        let plan = self.bind(execution).await?;
        match plan.unknown.first() {
            Some((name, tables)) => Err(self.unknown_column(name, tables.clone())),
            None => Ok(plan),
        }
    }

    async fn bind(&self, execution: &Execution) -> Result<Plan, Error> {
        let statement = self.statement.clone();
        let columns = self.columns();
        execution.services.worker.compute(move || bind(&statement, &columns)).await
    }

    /// Has the keepers look at rows until each of `names` has been seen.
    async fn describe(
        &mut self,
        execution: &mut Execution,
        place: usize,
        names: Vec<String>,
    ) -> Result<(), Error> {
        let table = self.statement.tables[place].name.clone();
        let observed = describe(execution, &table, &names).await?;
        if observed.rows == 0 {
            // This needs every shard even for a partial answer, since the rows may all be in the others.
            let tables = list_tables(
                &execution.services,
                &execution.view_of_all(),
                None,
                execution.give_up(),
            )
            .await?;
            let hint =
                suggestion(&table.to_string(), tables.iter().map(|size| size.table.as_str()));
            return Err(Error::invalid(format!("there is no table {}{hint}", quote(table))));
        }
        self.tables[place].exists = true;
        for name in observed.sampled.iter().chain(observed.found()) {
            self.learn(place, name)?;
        }
        let Table { is_listed, known, .. } = &mut self.tables[place];
        if *is_listed && known.names.is_empty() {
            known.add("_key")?;
            known.add("_value")?;
        }
        Ok(())
    }

    fn unknown_column(&self, name: &str, tables: std::ops::Range<usize>) -> Error {
        let advice = match &self.statement.tables[tables.clone()] {
            [table] if self.tables.len() > 1 => format!(" in {}", quote(&table.name)),
            _ => QUOTING_ADVICE.to_owned(),
        };
        let sampled = self.tables[tables].iter().flat_map(|table| &table.sampled).cloned();
        let aliases = self.statement.aliases().map(str::to_owned);
        let known: Vec<_> = sampled.chain(aliases.filter(|alias| alias != name)).collect();
        unknown_column(name, &known, &advice)
    }
}

//! Finds out which columns a statement's tables have. There is no schema, so it looks at rows: at a
//! few first, and at more only for a name that those do not explain.

use std::{collections::BTreeSet, sync::Arc};

use kruh_proto::{
    Error, Prefix,
    query::{Bounds, Examined},
    select::Columns,
};

use super::{attempt::Run, plan::Plan, reader::Listing};
use crate::{
    query::{Work, columns, mismatch::Comparisons},
    seam::Failure,
    sql::{Fields, Statement, quote, suggestion},
    storage::Snapshot,
};

/// How many of its own records of each table a node looks at first.
const GLANCED_RECORDS: usize = 256;
const GLANCED_BYTES: usize = 1 << 20;
/// Names to suggest in place of an unknown one.
const MOST_SAMPLED: usize = 256;
const LONGEST_SAMPLED_BYTES: usize = 128;

pub(super) struct Catalog {
    pub statement: Arc<Statement>,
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
    known: Listing,
    sampled: BTreeSet<String>,
}

impl Catalog {
    /// From this node's own records, whatever shards they are of.
    pub fn glance(sql: &str, snapshot: &Snapshot) -> Result<Self, Failure> {
        let statement = Arc::new(Statement::parse(sql)?);
        let wanted = statement.names().into_iter().map(str::to_ascii_lowercase).collect();
        let (tables, comparisons) = (Vec::new(), Comparisons::of(&statement));
        let mut catalog = Self { statement: statement.clone(), wanted, tables, comparisons };
        for (place, table) in statement.tables.iter().enumerate() {
            catalog
                .tables
                .push(Table { is_listed: statement.selects_all_of(place), ..Table::default() });
            let (everything, mut bytes) = (Bounds { from: None, to: None, prefix: None }, 0);
            for scanned in
                snapshot.scan(&table.name, &everything, None, false).take(GLANCED_RECORDS)
            {
                let Some((key, value)) = scanned?.to_row(&[Prefix::RING])? else { continue };
                catalog.take(place, &Fields::new(&key, &value))?;
                bytes += value.len();
                if bytes >= GLANCED_BYTES {
                    break;
                }
            }
        }
        Ok(catalog)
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
        if table.sampled.len() < MOST_SAMPLED && name.len() <= LONGEST_SAMPLED_BYTES {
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

    fn unknown_column(&self, name: &str, tables: std::ops::Range<usize>) -> Error {
        let advice = match &self.statement.tables[tables.clone()] {
            [table] if self.tables.len() > 1 => format!(" in {}", quote(&table.name)),
            _ => columns::QUOTING_ADVICE.to_owned(),
        };
        let sampled = self.tables[tables].iter().flat_map(|table| &table.sampled).cloned();
        let aliases = self.statement.aliases().map(str::to_owned);
        let columns_sampled = sampled.chain(aliases.filter(|alias| alias != name)).collect();
        let examined = Examined { rows: 1, columns_found: Vec::new(), columns_sampled };
        columns::check_names(&[name.to_owned()], &examined, &advice)
            .expect_err("the column was not found")
    }
}

impl Run<'_> {
    /// Fails if a table or a column is in no row.
    pub async fn plan(&mut self, catalog: &mut Catalog) -> Result<Plan, Error> {
        for place in 0..catalog.tables.len() {
            if !catalog.tables[place].exists {
                self.describe(catalog, place, Vec::new()).await?;
            }
        }
        let plan = self.bind(catalog).await?;
        if plan.unknown.is_empty() {
            return Ok(plan);
        }
        for place in 0..catalog.tables.len() {
            let unknown = plan.unknown.iter().filter(|(_, tables)| tables.contains(&place));
            let names: BTreeSet<_> = unknown.map(|(name, _)| name.clone()).collect();
            if !names.is_empty() {
                self.describe(catalog, place, names.into_iter().collect()).await?;
            }
        }
        let plan = self.bind(catalog).await?;
        match plan.unknown.first() {
            Some((name, tables)) => Err(catalog.unknown_column(name, tables.clone())),
            None => Ok(plan),
        }
    }

    async fn bind(&self, catalog: &Catalog) -> Result<Plan, Error> {
        let (statement, columns) = (catalog.statement.clone(), catalog.columns());
        self.selects.work(move || Plan::bind(&statement, &columns)).await
    }

    /// Has the keepers look at rows until each of `names` has been seen.
    async fn describe(
        &mut self,
        catalog: &mut Catalog,
        place: usize,
        names: Vec<String>,
    ) -> Result<(), Error> {
        let (table, mut work) = (catalog.statement.tables[place].name.clone(), self.catalog_work());
        let examined = self.selects.queries.describe(&table, &names, &mut work).await?;
        self.report.absorb(work);
        if examined.rows == 0 {
            // Also where a partial answer is allowed: the rows may all be in the missing shards.
            let mut work = Work::giving_up(self.catalog_work().deadline, self.give_up(), false);
            let tables = self.selects.queries.tables(None, &mut work).await?;
            let hint = suggestion(&table.to_string(), tables.iter().map(|it| it.table.as_str()));
            return Err(Error::invalid(format!("there is no table {}{hint}", quote(table))));
        }
        catalog.tables[place].exists = true;
        let Examined { columns_sampled, mut columns_found, .. } = examined;
        // A name that was asked for may be spelt otherwise in the rows.
        let spelt =
            columns_found.iter().filter(|found| !names.contains(found)).chain(&columns_sampled);
        let spelt: BTreeSet<_> = spelt.map(|name| name.to_ascii_lowercase()).collect();
        columns_found
            .retain(|found| !names.contains(found) || !spelt.contains(&found.to_ascii_lowercase()));
        columns_sampled
            .iter()
            .chain(&columns_found)
            .try_for_each(|name| catalog.learn(place, name))?;
        let Table { is_listed, known, .. } = &mut catalog.tables[place];
        if *is_listed && known.names.is_empty() {
            ["_key", "_value"].into_iter().try_for_each(|name| known.add(name))?;
        }
        Ok(())
    }
}

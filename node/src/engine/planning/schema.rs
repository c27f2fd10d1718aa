//! Finds out which columns a statement's tables have. There is no schema, so this looks at rows: at a
//! few first, and at more only for a name that those do not explain.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kruh_proto::{Error, TableName, access::Scope, select::Select};
use kruh_sql::{
    Fields, QUOTING_ADVICE, Statement, is_near, place_in,
    plan::{Bindings, Columns, Comparisons, Program, Strategy, TableColumns, Unknown},
    quote, suggestion, unknown_column,
};

use super::{describe, sample_rows, tables};
use crate::{
    engine::{
        coordinator::Execution,
        operators::{ColumnList, MAX_SAMPLED, MAX_SAMPLED_BYTES},
    },
    platform::Failure,
    storage::Snapshot,
};

/// So many unknown columns are warned of.
const MAX_WARNINGS: usize = 4;

pub(crate) struct Schema {
    pub sql: String,
    statement: Arc<Statement>,
    scope: Scope,
    /// Its columns are as of the last program.
    pub bindings: Bindings,
    /// The names in the statement, in lower case.
    wanted: BTreeSet<String>,
    tables: BTreeMap<TableName, Table>,
    comparisons: Comparisons,
}

#[derive(Default)]
struct Table {
    has_rows: bool,
    /// The keepers have been asked whether it has rows.
    is_described: bool,
    /// `*` is selected, so all its columns matter, and not only the wanted ones.
    is_listed: bool,
    known: ColumnList,
    sampled: BTreeSet<String>,
    /// The names that no row has.
    absent: BTreeSet<String>,
    /// The names with dots that lead to a value in some row. `*` does not stand for them.
    nested: BTreeSet<String>,
    /// The fields beside those that the statement has dots for, to suggest in their place.
    siblings: BTreeSet<String>,
}

impl Schema {
    /// Starts from a sample of this node's own records.
    pub fn sample(
        select: Select,
        statement: Statement,
        now_ms: u64,
        own: &Snapshot,
    ) -> Result<Self, Failure> {
        let statement = Arc::new(statement);
        let parameters = statement.parameters_from(&select.parameters)?;
        let mut schema = Self {
            sql: select.sql,
            wanted: statement.names().map(str::to_ascii_lowercase).collect(),
            comparisons: Comparisons::of_statement(&statement, &parameters),
            bindings: Bindings { parameters, now_ms, ..Bindings::default() },
            statement: statement.clone(),
            scope: select.scope,
            tables: BTreeMap::new(),
        };
        for (table, is_listed) in statement.tables() {
            // A name outside the scope may be one of `WITH`. Nothing of the stored table may show, even in an error.
            if !schema.scope.includes(table.as_str()) {
                continue;
            }
            schema.tables.insert(table.clone(), Table { is_listed, ..Table::default() });
            sample_rows(own, table, |_, row| schema.take(table, row))?;
        }
        Ok(schema)
    }

    pub fn table_count(&self) -> usize {
        self.tables.len()
    }

    fn table(&mut self, name: &TableName) -> &mut Table {
        self.tables.entry(name.clone()).or_default()
    }

    fn take(&mut self, name: &TableName, row: &Fields) -> Result<(), Error> {
        self.comparisons.take(name, row);
        let table = self.table(name);
        table.has_rows = true;
        if table.is_listed {
            table.known.take(row)?;
        }
        row.names().try_for_each(|column| self.learn(name, column))?;
        let Some(table) = self.tables.get_mut(name) else { return Ok(()) };
        for (outer, _) in
            self.wanted.iter().take(MAX_SAMPLED).filter_map(|path| path.rsplit_once('.'))
        {
            if table.siblings.len() < MAX_SAMPLED {
                table.siblings.extend(row.paths_within(outer).into_iter().take(MAX_SAMPLED));
            }
        }
        Ok(())
    }

    /// Notes that a keeper has found this name in the table. One with dots is taken for a nested field, unless it
    /// comes again as a column that `*` lacks.
    pub fn hear(&mut self, name: &TableName, column: &str) -> Result<(), Error> {
        let is_wanted_path =
            column.contains('.') && self.wanted.contains(&column.to_ascii_lowercase());
        if is_wanted_path && self.table(name).nested.insert(column.to_owned()) {
            return Ok(());
        }
        self.learn(name, column)
    }

    /// Notes that some row of the table has this column.
    fn learn(&mut self, name: &TableName, column: &str) -> Result<(), Error> {
        let Some(table) = self.tables.get_mut(name) else { return Ok(()) };
        if table.sampled.contains(column) {
            return Ok(());
        }
        if table.sampled.len() < MAX_SAMPLED && column.len() <= MAX_SAMPLED_BYTES {
            table.sampled.insert(column.to_owned());
        }
        if table.is_listed || self.wanted.contains(&column.to_ascii_lowercase()) {
            table.known.add(column)?;
        }
        Ok(())
    }

    /// Fails if a table does not exist, or a name that no row has looks like a mistake.
    pub async fn program(
        &mut self,
        execution: &mut Execution,
        strategy: Strategy,
    ) -> Result<Arc<Program>, Error> {
        self.bindings.strategy = strategy;
        // What `*` stands for decides whether a statement is well-formed.
        let listed = self.tables.iter().filter(|(_, table)| table.is_listed);
        for name in Vec::from_iter(listed.map(|(name, _)| name.clone())) {
            self.find_rows(execution, &name).await?;
        }
        let mut program = self.bind(execution).await?;
        for name in program.distinct_tables() {
            self.find_rows(execution, &name).await?;
            self.check_exists(execution, &name).await?;
        }
        let mut unknown = BTreeMap::<_, BTreeSet<_>>::new();
        for Unknown { name, tables, .. } in &program.unknown {
            for table in tables
                .iter()
                .filter(|table| self.tables.get(table).is_some_and(|table| table.may_have(name)))
            {
                unknown.entry(table.clone()).or_default().insert(name.clone());
            }
        }
        for (table, names) in unknown {
            self.describe(execution, &table, names.into_iter().collect()).await?;
        }
        if self.columns() != self.bindings.columns {
            program = self.bind(execution).await?;
        }
        if self.overwrites() {
            self.comparisons.check_keys()?;
        }
        let mut warnings = self.comparisons.warnings();
        for unknown in &program.unknown {
            warnings.extend(self.judge(unknown)?.filter(|_| warnings.len() < MAX_WARNINGS));
        }
        warnings.dedup();
        execution.report.totals.warnings = warnings;
        Ok(program.into())
    }

    fn columns(&self) -> Vec<(TableName, TableColumns)> {
        self.tables.iter().map(|(name, table)| (name.clone(), table.columns())).collect()
    }

    async fn bind(&mut self, execution: &Execution) -> Result<Program, Error> {
        self.bindings.columns = self.columns();
        let (statement, bindings) = (self.statement.clone(), self.bindings.clone());
        let bind = move || Program::new(&statement, &bindings);
        let program = execution.services.worker.compute(bind).await?;
        program.tables().try_for_each(|table| self.scope.check(table))?;
        Ok(program)
    }

    async fn find_rows(
        &mut self,
        execution: &mut Execution,
        name: &TableName,
    ) -> Result<(), Error> {
        let table = self.table(name);
        if table.has_rows || table.is_described {
            return Ok(());
        }
        self.describe(execution, name, Vec::new()).await
    }

    /// Has the keepers look at rows until each of `columns` has been seen.
    async fn describe(
        &mut self,
        execution: &mut Execution,
        name: &TableName,
        columns: Vec<String>,
    ) -> Result<(), Error> {
        let observed = describe(execution, name, &columns).await?;
        observed.sampled.iter().try_for_each(|column| self.learn(name, column))?;
        observed.found().iter().try_for_each(|column| self.hear(name, column))?;
        let table = self.table(name);
        table.is_described = true;
        table.has_rows = observed.rows > 0;
        table.absent.extend(columns.into_iter().filter(|column| !observed.has(column)));
        if table.is_listed && table.known.names.is_empty() {
            table.known.add("_key")?;
            table.known.add("_value")?;
        }
        Ok(())
    }

    async fn check_exists(&mut self, execution: &Execution, name: &TableName) -> Result<(), Error> {
        let (services, give_up) = (&execution.services, execution.give_up());
        if self.table(name).has_rows || tables::is_marked(services, name, give_up).await? {
            return Ok(());
        }
        // This needs every shard even for a partial answer, since the rows may all be in the others.
        let tables = tables::list(services, &execution.view_of_all(), None, give_up).await?;
        if tables.iter().any(|size| size.table == name.as_str()) {
            return Ok(());
        }
        let names = tables.iter().map(|size| size.table.as_str());
        let hint = suggestion(name.as_str(), names.filter(|other| self.scope.includes(other)));
        Err(Error::invalid(format!("there is no table {}{hint}", quote(name))))
    }

    fn overwrites(&self) -> bool {
        self.statement.target().is_some() && !self.statement.inserts()
    }

    /// The warning for a name that no row has, unless its tables have no rows.
    fn judge(
        &self,
        Unknown { name, tables, is_in_condition }: &Unknown,
    ) -> Result<Option<String>, Error> {
        let own = || tables.iter().filter_map(|table| self.tables.get(table));
        if !own().any(|table| table.has_rows) {
            return Ok(None);
        }
        let advice = match Vec::from_iter(tables)[..] {
            [table] if self.tables.len() > 1 => format!(" in {}", quote(table)),
            _ => QUOTING_ADVICE.to_owned(),
        };
        let sampled = own().flat_map(|table| table.sampled.iter().chain(&table.siblings)).cloned();
        let aliases = self.statement.aliases().filter(|alias| !alias.eq_ignore_ascii_case(name));
        let known: Vec<_> = sampled.chain(aliases.map(str::to_owned)).collect();
        let cause = unknown_column(name, &known, &advice);
        // A mistake would choose the wrong rows, or write null over their values.
        let is_risky = self.overwrites() && (*is_in_condition || !self.statement.assigns(name));
        if is_risky || is_near(name, &known) {
            let place = self.statement.offset_of(name).map(|offset| place_in(&self.sql, offset));
            return Err(Error::invalid(format!("{cause}{}", place.unwrap_or_default())));
        }
        Ok(Some(format!("a name counts as NULL, since {cause}")))
    }
}

impl Table {
    fn columns(&self) -> TableColumns {
        TableColumns {
            own: Columns(self.known.names.clone()),
            nested: Columns(self.nested.iter().cloned().collect()),
        }
    }

    fn may_have(&self, column: &str) -> bool {
        self.has_rows
            && !self.absent.contains(column)
            && !self.nested.contains(column)
            && !self.known.names.iter().any(|own| own == column)
    }
}

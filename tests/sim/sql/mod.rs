//! SQL on simulated clusters, with SQLite as the source of right answers.

mod agreement;
mod changes;
mod columns;
mod compose;
mod corners;
mod faults;
mod generate;
mod resources;
mod stripes;
mod values;

use kruh_messages::Request as PeerRequest;
use kruh_proto::{
    Error, ErrorKind, Scalar,
    client::{Answer, IndexOperation, Operation},
    report::Explain,
    select::{Join, Page, Request, Select, Tuple},
};
use rusqlite::{Connection, types::ValueRef};
use serde_json::{Value, json};

use crate::{client::key, script::Log, world::World};

type Rows = Vec<Vec<Scalar>>;

#[derive(Debug)]
pub struct Answered {
    columns: Vec<String>,
    pub rows: Rows,
    missing: usize,
    explain: Explain,
    /// The pages that only told of progress.
    empty_pages: usize,
}

/// The same tables in the cluster and in SQLite.
struct Twins<'a> {
    world: &'a World,
    sqlite: Connection,
}

fn select(sql: &str) -> Select {
    Select { sql: sql.to_owned(), ..Select::default() }
}

fn joined(sql: &str, join: Join) -> Select {
    Select { join, ..select(sql) }
}

/// The requests of queries among those in `log`.
fn sent(log: &Log) -> Vec<PeerRequest> {
    use PeerRequest::*;
    let mut requests = log.requests(|_, _, _| true);
    requests.retain(|request| {
        matches!(
            request,
            RunTask(_)
                | ReadRun(_)
                | FetchRows(_)
                | HoldRows(_)
                | Append(_)
                | Release(_)
                | IsRunning(_)
        )
    });
    requests
}

impl World {
    async fn sql_page(&self, host: usize, request: Request) -> Result<Page, Error> {
        match self.ask(host, Operation::Select(request)).await? {
            Answer::Selected(page) => Ok(page),
            other => panic!("{other:?}"),
        }
    }

    /// The whole answer, of which `page` is the start.
    async fn sql_rest(&self, host: usize, mut page: Page) -> Result<Answered, Error> {
        let (mut rows, mut empty_pages) = (Vec::new(), 0);
        loop {
            rows.extend(page.rows.iter().map(|row| Tuple::unpack(&row.0).unwrap()));
            let Some(cursor) = page.next else { break };
            empty_pages += usize::from(page.rows.is_empty());
            page = self.sql_page(host, Request::Next(cursor)).await?;
        }
        let Page { columns, missing, explain, .. } = page;
        Ok(Answered { columns, rows, missing: missing.len(), explain: explain.0, empty_pages })
    }

    pub async fn sql(&self, host: usize, select: Select) -> Result<Answered, Error> {
        let mut page = self.sql_page(host, Request::Start(select.clone())).await?;
        if page.changes_rows {
            page = self.sql_page(host, Request::Change(select)).await?;
        }
        self.sql_rest(host, page).await
    }

    /// The first page that has rows.
    async fn sql_start(&self, host: usize, select: Select) -> Page {
        let mut page = self.sql_page(host, Request::Start(select)).await.unwrap();
        while page.rows.is_empty() {
            page = self.sql_page(host, Request::Next(page.next.unwrap())).await.unwrap();
        }
        assert!(page.next.is_some(), "the answer is too short for the story");
        page
    }

    pub async fn index_table(&self, table: &str, columns: &[&str]) {
        for column in columns {
            let create = || {
                let (table, column) = (table.parse().unwrap(), column.to_string());
                Operation::Index(IndexOperation::Create { table, column, force: true })
            };
            self.until(async || match self.ask(0, create()).await {
                Ok(Answer::Indexes(indexes)) if indexes.0.iter().all(|it| it.is_ready()) => Ok(()),
                other => Err(format!("{other:?}")),
            })
            .await;
        }
    }

    async fn load_table(&self, table: &str, records: impl IntoIterator<Item = (String, Value)>) {
        let records =
            records.into_iter().map(|(name, row)| (key(&name), row.to_string().into(), None));
        for batch in records.collect::<Vec<_>>().chunks(4096) {
            let put = Operation::PutMany { table: table.parse().unwrap(), records: batch.to_vec() };
            self.ask(0, put).await.unwrap();
        }
    }
}

impl<'a> Twins<'a> {
    /// Each table has a unique `id`, and with repeats and nulls: integers `n`, reals `x` that add
    /// up exactly, text `s`, all three kinds in `m`, and in `ref` the keys of any of the tables.
    async fn new(world: &'a World, tables: &[(&str, u64)]) -> Self {
        let sqlite = Connection::open_in_memory().unwrap();
        let or_null = |value: Value| if world.random(0..8) == 0 { Value::Null } else { value };
        let small = || world.random(0..24) as i64 - 8;
        let word =
            || world.pick(&["", "a", "A", "ab", "b%", "Abc", " b ", "žába", "12", "3x", "-1.5"]);
        for &(table, rows) in tables {
            let row = |id: u64| {
                let mixed =
                    world.pick(&[json!(small()), json!(small() as f64 + 0.5), json!(word())]);
                let row = json!({
                    "id": id, "n": or_null(small().into()), "x": or_null((small() as f64 / 4.0).into()),
                    "s": or_null(word().into()), "m": or_null(mixed),
                    "ref": or_null(format!("k{:05}", world.random(0..40)).into()),
                });
                (format!("k{id:05}"), row)
            };
            let records: Vec<_> = (0..rows).map(row).collect();
            // Columns without a type compare as Kruh's do.
            let columns = ["id", "n", "x", "s", "m", "ref"];
            let cells = columns.map(|column| format!("value ->> '{column}'")).join(", ");
            let create = format!("CREATE TABLE {table} (_key PRIMARY KEY, {})", columns.join(", "));
            let insert = format!("INSERT INTO {table} SELECT key, {cells} FROM json_each(?)");
            sqlite.execute(&create, ()).unwrap();
            sqlite.execute(&insert, [Value::from_iter(records.clone()).to_string()]).unwrap();
            world.load_table(table, records).await;
        }
        Self { world, sqlite }
    }

    fn wanted(&self, sql: &str) -> Rows {
        let mut statement =
            self.sqlite.prepare(sql).unwrap_or_else(|cause| panic!("{sql}: {cause}"));
        let columns = statement.column_count();
        let scalar = |value: ValueRef| match value {
            ValueRef::Null => Scalar::Null,
            ValueRef::Integer(integer) => Scalar::Integer(integer),
            ValueRef::Real(real) => Scalar::Real(real),
            ValueRef::Text(text) | ValueRef::Blob(text) => Scalar::Text(text.to_vec().into()),
        };
        let rows = statement
            .query_map((), |row| (0..columns).map(|at| row.get_ref(at).map(scalar)).collect());
        rows.unwrap().collect::<Result<_, _>>().unwrap()
    }

    /// Whether SQLite refuses the statement, in which case Kruh must have refused it too. Of a column
    /// that no row has, it may warn instead.
    #[track_caller]
    fn both_refuse(&self, sql: &str, answered: &Result<Answered, Error>) -> bool {
        let Err(cause) = self.sqlite.prepare(sql) else { return false };
        let is_refused = answered.as_ref().is_err_and(|error| error.kind() == ErrorKind::Invalid);
        let warns = |answered: &Answered| {
            answered.explain.warnings.concat().contains("no row has a column")
        };
        let is_warned_of =
            cause.to_string().contains("no such column") && answered.as_ref().is_ok_and(warns);
        assert!(is_refused || is_warned_of, "{sql}\nSQLite says {cause}, and Kruh {answered:?}");
        true
    }

    /// The order of the rows counts if the statement has an `ORDER BY`.
    #[track_caller]
    fn check(&self, sql: &str, answered: &Answered) {
        let (mut rows, mut wanted) = (answered.rows.clone(), self.wanted(sql));
        if !sql.contains("ORDER BY") {
            rows.sort();
            wanted.sort();
        }
        let difference =
            (0..rows.len().max(wanted.len())).find(|&at| rows.get(at) != wanted.get(at));
        if let Some(at) = difference {
            let (row, wanted, steps) = (rows.get(at), wanted.get(at), &answered.explain.steps);
            panic!("{sql}\nrow {at} is {row:?}, and SQLite has {wanted:?}\n{steps:#?}");
        }
    }

    async fn agree(&self, host: usize, select: Select) -> Answered {
        let sql = select.sql.clone();
        let answered =
            self.world.sql(host, select).await.unwrap_or_else(|cause| panic!("{sql}: {cause}"));
        self.check(&sql, &answered);
        answered
    }
}

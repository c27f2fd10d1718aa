//! Statements over tables in memory, beside SQLite. The keepers' part is only what [`Strategy::Central`] leaves them.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use bytes::Bytes;
use kruh_types::{Error, Scalar};
use rusqlite::{Connection, types::Value};

use super::*;
use crate::{
    Fields, Slots, Statement,
    plan::{Bindings, Columns, Fetch, Stage, Strategy, TableColumns},
};

const AMPLE: usize = 256 << 20;
const COLUMNS: [&str; 4] = ["id", "g", "n", "s"];
const QUERIES: &str = include_str!("queries.sql");

#[derive(Default)]
struct Memory {
    budget_bytes: usize,
    used_bytes: AtomicUsize,
    files: AtomicUsize,
}

impl Resources for Memory {
    fn budget_bytes(&self) -> usize {
        self.budget_bytes
    }

    fn reserve(&self, bytes: usize) -> bool {
        let add = |used: usize| Some(used + bytes).filter(|&used| used <= self.budget_bytes);
        self.used_bytes.fetch_update(Relaxed, Relaxed, add).is_ok()
    }

    fn release(&self, bytes: usize) {
        self.used_bytes.fetch_sub(bytes, Relaxed);
    }

    fn scratch_file(&self) -> Result<Box<dyn ScratchFile>, Error> {
        self.files.fetch_add(1, Relaxed);
        Ok(Box::new(Mutex::new(Vec::new())))
    }

    fn check(&self) -> Result<(), Error> {
        Ok(())
    }
}

impl ScratchFile for Mutex<Vec<u8>> {
    fn write_at(&self, bytes: &[u8], offset: u64) -> Result<(), Error> {
        let mut file = self.lock().unwrap();
        assert_eq!(file.len() as u64, offset);
        file.extend_from_slice(bytes);
        Ok(())
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<(), Error> {
        buffer.copy_from_slice(&self.lock().unwrap()[offset as usize..][..buffer.len()]);
        Ok(())
    }
}

/// The tables `a`, `b` and `c`, here and in SQLite.
struct Tables {
    records: BTreeMap<String, Vec<Bytes>>,
    sqlite: Connection,
}

impl Tables {
    fn new(rows: u64) -> Self {
        let sqlite = Connection::open_in_memory().unwrap();
        let mut records = BTreeMap::<_, Vec<_>>::new();
        for (table, salt) in [("a", 3), ("b", 5), ("c", 11)] {
            sqlite.execute(&format!("CREATE TABLE {table} (id UNIQUE, g, n, s)"), ()).unwrap();
            for id in salt - 3..rows + salt - 3 {
                let scattered = |modulus: u64| (id * 7919 + salt).pow(2) % 1009 % modulus;
                let g = (scattered(7) != 0).then(|| scattered(5) as i64);
                let n = (scattered(6) != 0).then(|| (scattered(23) * (1 + id / 100)) as i64 - 4);
                let s = (scattered(9) != 0).then(|| format!("s{}", scattered(11)));
                let row = serde_json::json!({"id": id, "g": g, "n": n, "s": s});
                records.entry(table.to_owned()).or_default().push(row.to_string().into());
                sqlite
                    .execute(
                        &format!("INSERT INTO {table} VALUES (?, ?, ?, ?)"),
                        (id as i64, g, n, s),
                    )
                    .unwrap();
            }
        }
        Self { records, sqlite }
    }

    fn ours(&self, sql: &str, memory: &Arc<Memory>) -> Result<Vec<Vec<Scalar>>, Error> {
        let known = || TableColumns {
            own: Columns(COLUMNS.map(str::to_owned).into()),
            ..TableColumns::default()
        };
        let columns = self.records.keys().map(|table| (table.parse().unwrap(), known())).collect();
        let bindings = Bindings {
            columns,
            strategy: Strategy::Central,
            now_ms: 86_400_000,
            ..Bindings::default()
        };
        let program = Program::new(&Statement::parse(sql)?, &bindings)?;
        assert_eq!(program.unknown, [], "{sql}");
        let resources: Arc<dyn Resources> = memory.clone();
        let mut stages = Vec::new();
        for stage in &program.stages {
            stages.push(Arc::new(match stage {
                Stage::Compute(computation) => {
                    compute(&program, computation, &stages, &resources)?.rows
                }
                Stage::Fetch(fetch) => self.fetch(&program, fetch, &stages, &resources)?,
            }));
        }
        let mut reader = stages.last().unwrap().reader();
        Ok(std::iter::from_fn(|| reader.next_row().unwrap()).collect())
    }

    fn fetch(
        &self,
        program: &Program,
        fetch: &Fetch,
        stages: &[Arc<Spool>],
        resources: &Arc<dyn Resources>,
    ) -> Result<Spool, Error> {
        let arguments: Vec<_> =
            fetch.needs(program).into_iter().map(|need| argument(need, stages).unwrap()).collect();
        let plan = fetch.plan(program, &arguments)?;
        let [source] = &plan.sources[..] else { panic!("a central plan joins nothing") };
        let mut spool = Spool::new(resources);
        for value in &self.records[source.table.as_str()] {
            let record = Fields::new(value, value);
            if source.filter.as_ref().is_none_or(|filter| filter.holds(&record)) {
                let slots: Vec<_> =
                    plan.slots.iter().map(|column| column.leaf.output(&record)).collect();
                spool.push_row(&Vec::from_iter(
                    plan.outputs.iter().map(|output| output.output(&Slots::new(&slots))),
                ))?;
            }
        }
        Ok(spool)
    }

    fn theirs(&self, sql: &str) -> Vec<Vec<Scalar>> {
        let mut statement =
            self.sqlite.prepare(sql).unwrap_or_else(|error| panic!("{sql}: {error}"));
        let width = statement.column_count();
        let scalar = |value| match value {
            Value::Integer(integer) => Scalar::Integer(integer),
            Value::Real(real) => Scalar::Real(real),
            Value::Text(text) => Scalar::Text(text.into()),
            Value::Null | Value::Blob(_) => Scalar::Null,
        };
        let rows = statement
            .query_map((), |row| (0..width).map(|column| row.get(column).map(scalar)).collect());
        rows.unwrap().collect::<Result<_, _>>().unwrap()
    }

    /// A statement that ends with `-- in order` must also give its rows in SQLite's order.
    fn compare(&self, sql: &str, memory: &Arc<Memory>) {
        let ours = self.ours(sql, memory).unwrap_or_else(|error| panic!("{sql}: {error}"));
        let [ours, theirs] = [ours, self.theirs(sql)].map(|rows| {
            let mut lines: Vec<_> = rows.into_iter().map(line_of).collect();
            if !sql.ends_with("-- in order") {
                lines.sort();
            }
            lines
        });
        let difference = ours.iter().zip(&theirs).find(|(own, other)| own != other);
        assert!(
            ours == theirs,
            "{sql}: {} rows for {}, first {difference:?}",
            ours.len(),
            theirs.len()
        );
        assert_eq!(memory.used_bytes.load(Relaxed), 0, "{sql}");
    }
}

fn line_of(row: Vec<Scalar>) -> String {
    let shown = |value: Scalar| match value.into_plain() {
        Scalar::Real(real) => format!("{real:.6}"),
        other => Expr::Literal(other).to_string(),
    };
    Vec::from_iter(row.into_iter().map(shown)).join(", ")
}

fn memory(budget_bytes: usize) -> Arc<Memory> {
    Arc::new(Memory { budget_bytes, ..Memory::default() })
}

fn answer(sql: &str) -> Result<String, String> {
    let rows = Tables::new(10).ours(sql, &memory(AMPLE)).map_err(|error| error.to_string())?;
    Ok(Vec::from_iter(rows.into_iter().map(line_of)).join("; "))
}

#[test]
fn each_form_of_query_gives_sqlites_rows() {
    for rows in [1, 40] {
        let tables = Tables::new(rows);
        for sql in QUERIES.lines().filter(|line| !line.is_empty() && !line.starts_with("--")) {
            tables.compare(sql, &memory(AMPLE));
        }
    }
}

#[test]
fn every_frame_gives_sqlites_values() {
    let tables = Tables::new(30);
    let starts =
        ["UNBOUNDED PRECEDING", "3 PRECEDING", "1 PRECEDING", "CURRENT ROW", "2 FOLLOWING"];
    let ends = ["2 PRECEDING", "CURRENT ROW", "1 FOLLOWING", "4 FOLLOWING", "UNBOUNDED FOLLOWING"];
    for (unit, order) in [
        ("ROWS", "n, id"),
        ("GROUPS", "n"),
        ("RANGE", "n"),
        ("RANGE", "n DESC"),
        ("RANGE", "n NULLS LAST"),
        ("RANGE", "s"),
    ] {
        for (start, end) in starts.into_iter().flat_map(|start| ends.map(|end| (start, end))) {
            let is_backward = end.contains("PRECEDING") && !start.contains("PRECEDING");
            // SQLite's frames of text, with both edges on one side, are not the peers that its manual promises.
            let is_one_sided = order == "s" && (end == "2 PRECEDING" || start == "2 FOLLOWING");
            if is_backward || is_one_sided || (start, end) == ("2 FOLLOWING", "CURRENT ROW") {
                continue;
            }
            let sql = format!(
                "SELECT id, sum(id) OVER w, count(*) OVER w, min(s) OVER w, avg(g) OVER w, last_value(n) OVER w FROM a
                 WINDOW w AS (PARTITION BY id % 2 ORDER BY {order} {unit} BETWEEN {start} AND {end})"
            );
            tables.compare(&sql, &memory(AMPLE));
        }
    }
}

#[test]
fn what_outgrows_the_budget_goes_through_files_and_gives_the_same_rows() {
    let tables = Tables::new(40_000);
    for sql in [
        "SELECT id, s, printf('%40d', n) FROM a ORDER BY s DESC, n, id -- in order",
        "SELECT id % 9000, count(*), count(DISTINCT s), max(n) FROM a GROUP BY 1",
        "SELECT DISTINCT n, s FROM a",
        "SELECT a.id, b.s FROM a FULL JOIN b ON b.id = a.id + a.g",
        "SELECT n, s FROM a UNION SELECT id, s FROM b EXCEPT SELECT n, s FROM c",
        "SELECT id FROM a WHERE n NOT IN (SELECT id * 2 FROM b)",
        "SELECT id, rank() OVER (PARTITION BY id % 500 ORDER BY n) FROM a",
    ] {
        let memory = memory(100 << 10);
        tables.compare(sql, &memory);
        assert!(memory.files.load(Relaxed) > 0, "{sql}");
    }
}

#[test]
fn what_sqlite_lacks_follows_duckdb() {
    for (expressions, wanted) in [
        (
            "median(x), quantile_cont(x, 0.9), quantile_disc(x, 0.5), percentile(x, 25)",
            "3.000000, 7.500000, 2, 1.750000",
        ),
        ("percentile_cont(0.5) WITHIN GROUP (ORDER BY x), median('t' || x)", "3.000000, 't2'"),
        (
            "stddev(x), var_pop(x), stddev(x + 1e9), stddev(x) FILTER (WHERE x = 1)",
            "3.559026, 9.500000, 3.559026, NULL",
        ),
        (
            "DATE '2024-01-31' + INTERVAL '1' MONTH, DATE '2024-03-01' - 1, DATE '2024-03-01' - '2024-02-01'",
            "'2024-02-29', '2024-02-29', 29",
        ),
        (
            "'2024-01-01' + INTERVAL '36 hours', INTERVAL 1 YEAR + '2024-02-29T10:00Z', 60 - INTERVAL 1 MINUTE",
            "'2024-01-02 12:00:00', '2025-02-28 10:00:00', 0",
        ),
        (
            "CAST('2024-05-06 23:30-02:00' AS DATE), '2024-02-30'::DATE, CAST(86400 AS TIMESTAMP)",
            "'2024-05-07', NULL, '1970-01-02 00:00:00'",
        ),
        (
            "extract(quarter FROM '2024-05-06'), extract(dow FROM 0), hour('2024-05-06T23:30'), week('2021-01-03')",
            "2, 4, 23, 53",
        ),
        (
            "date_trunc('week', '2024-05-05'), date_trunc('hour', 3700), date_diff('month', '2024-01-31', '2024-02-01')",
            "'2024-04-29', '1970-01-01 01:00:00', 1",
        ),
        (
            "now(), current_date, '1970-01-01T22:00:00Z' > now() - INTERVAL 1 HOUR",
            "'1970-01-02 00:00:00', '1970-01-02', 0",
        ),
        (
            "substring('abcd' FROM 2 FOR 2), left('abc', -1), right('abc', 2), split_part('a/b/c', '/', -1)",
            "'bc', 'ab', 'bc', 'c'",
        ),
    ] {
        let sql = format!(
            "SELECT {expressions} FROM (VALUES (1), (2), (NULL), (4), (9)) AS t (x) LIMIT 1"
        );
        assert_eq!(answer(&sql).as_deref(), Ok(wanted), "{expressions}");
    }
}

#[test]
fn a_date_stays_one_through_aggregates_windows_and_subqueries() {
    let days = "WITH t(s) AS (VALUES ('2024-01-01'), ('2024-03-01')), days AS (SELECT DISTINCT s::DATE AS d FROM t)";
    for (sql, wanted) in [
        ("SELECT max(s::DATE) - min(s::DATE), strftime(min(s), '%Y-%m') FROM t", "60, '2024-01'"),
        (
            "SELECT d + 7, d - lag(d) OVER (ORDER BY d) FROM days ORDER BY d",
            "'2024-01-08', NULL; '2024-03-08', 60",
        ),
        ("SELECT last - 1 FROM (SELECT max(d) AS last FROM days)", "'2024-02-29'"),
        ("SELECT '2024-01-10T01:00Z' > (SELECT TIMESTAMP '2024-01-10 23:00:00')", "0"),
    ] {
        assert_eq!(answer(&format!("{days} {sql}")).as_deref(), Ok(wanted), "{sql}");
    }
}

#[test]
fn mistakes_are_named() {
    let chain: Vec<_> =
        (1..200).map(|number| format!("t{number} AS (SELECT * FROM t{})", number - 1)).collect();
    let tall = format!(
        "SELECT {}1{}",
        "(SELECT ".repeat(60),
        format!("{})", " NOTNULL".repeat(120)).repeat(60)
    );
    let chain = format!("WITH t0 AS (SELECT 1), {} SELECT * FROM t199", chain.join(", "));
    for (sql, cause) in [
        ("SELECT (SELECT id, n FROM a)", "one column, and has 2"),
        ("SELECT id FROM a UNION SELECT id, n FROM b", "have 1 and 2"),
        ("SELECT id FROM a UNION SELECT id FROM b ORDER BY n", "none of the answer's columns"),
        ("SELECT id FROM a WHERE rank() OVER () = 1", "cannot be used in WHERE"),
        ("SELECT rank() FROM a", "expected OVER"),
        ("SELECT rank() OVER w FROM a", "no window `w`"),
        ("SELECT (SELECT max(a.n) FROM b) FROM a", "an outer query's rows"),
        ("SELECT totl FROM (SELECT sum(n) AS total FROM a)", "did you mean \"total\""),
        (
            "WITH r(x) AS (SELECT 1 UNION ALL SELECT x FROM r) SELECT count(*) FROM r",
            "a LIMIT that ends it",
        ),
        ("SELECT quantile_cont(n, 2) FROM a", "from 0 to 1"),
        ("SELECT DATE '2024-13-01'", "is no date"),
        ("SELECT INTERVAL 1 DAY", "only be added"),
        ("SELECT date_trunc('moth', s) FROM a", "takes a unit"),
        ("SELECT id,\n  FROM a", "(line 2, column 3)"),
        ("SELECT 1; SELECT 2", "one statement"),
        (&chain, "nests too deep"),
        (&tall, "deep"),
        ("SELECT s[1] FROM a", "`tags ->> 0`"),
        ("SELECT extract(epoch FROM now() - s) FROM a", "date_diff"),
        ("WITH x AS (SELECT * FROM b), b AS (SELECT 1) SELECT * FROM x", "must stand before"),
        ("WITH A AS (SELECT 1) DELETE FROM a", "the table that is changed"),
    ] {
        let error = answer(sql).unwrap_err();
        assert!(error.contains(cause), "{sql}: {error}");
    }
}

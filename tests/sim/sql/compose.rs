//! Random statements that nest queries, and random changes, from the expressions of `generate.rs`.

use super::generate::Generator;
use crate::world::World;

/// Expressions over `t0` alone, and over `t0` and `t1`.
pub(super) struct Composer<'a> {
    world: &'a World,
    one: Generator<'a>,
    two: Generator<'a>,
}

impl<'a> Composer<'a> {
    pub fn new(world: &'a World) -> Self {
        Self { world, one: Generator::over(world, 1), two: Generator::over(world, 2) }
    }

    pub fn query(&self) -> String {
        match self.world.random(0..10) {
            0 | 1 => format!("SELECT t0.id, {} FROM {} t0 WHERE {}", self.scalar(), self.table(), self.one.condition(0)),
            2 | 3 => format!("SELECT t0.id FROM {} t0 WHERE {}", self.table(), self.test()),
            4 => {
                let operator = || self.pick(&["UNION", "UNION ALL", "INTERSECT", "EXCEPT"]);
                format!("{} {} {} {} VALUES (1, 'a'), (NULL, NULL)", self.pairs(), operator(), self.pairs(), operator())
            }
            5 => format!(
                "WITH g AS (SELECT n, count(*) AS rows, max(s) FILTER (WHERE {}) AS last FROM {} t0 GROUP BY n)
                 SELECT t0.id, g.rows, g.last FROM {} t0 {} g ON g.n = t0.n WHERE g.rows IS NOT (SELECT min(rows) FROM g)",
                self.one.condition(0),
                self.table(),
                self.table(),
                self.join(),
            ),
            6 => format!(
                "SELECT t0.id, t1.id FROM {} t0 {} {} t1 ON {} WHERE {}",
                self.table(),
                self.join(),
                self.pick(&["b", "c"]),
                self.tie(),
                self.two.condition(0)
            ),
            7 | 8 => format!("SELECT t0.id, {} FROM {} t0 WHERE {} ORDER BY t0._key", self.window(), self.table(), self.one.condition(0)),
            _ => format!(
                "WITH RECURSIVE r(id) AS (SELECT t0.id FROM c t0 WHERE {} UNION SELECT t1.n FROM r JOIN {} t1 ON t1.id = r.id)
                 SELECT id, date(id * 86400 * 11, 'unixepoch'), json_array(id) ->> 0 FROM r",
                self.one.condition(0),
                self.table()
            ),
        }
    }

    /// A statement that changes the table `b`.
    pub fn change(&self) -> String {
        let key = || format!("'k{:05}'", self.world.random(0..50));
        let condition = match self.world.random(0..4) {
            0 => format!("_key IN ({}, {})", key(), key()),
            1 => format!("_key = {} AND {}", key(), self.one.condition(0)),
            // SQLite's subqueries can see the rows that the statement has changed so far.
            2 => self.test().replace(" b t1", " c t1"),
            _ => self.one.condition(1),
        };
        let conflict = self.pick(&[
            "DO NOTHING",
            "DO UPDATE SET n = n + excluded.id",
            "DO UPDATE SET s = excluded.s WHERE n > 0",
        ]);
        let insert = "INSERT INTO b (_key, id, n, x, s, m, ref)";
        match self.world.random(0..7) {
            0..3 => format!(
                "UPDATE b AS t0 SET m = {}, s = substr({}, 1, 9) WHERE {condition} RETURNING id, m",
                self.one.number(1),
                self.one.text(1)
            ),
            3 => format!(
                "DELETE FROM b AS t0 WHERE ({condition}) AND id % 3 = {} RETURNING _key, s",
                self.world.random(0..3)
            ),
            4 => format!(
                "{insert} VALUES ({}, 1, 2, 0.5, 'a', NULL, NULL), ({}, 3, 4, 1.5, 'b', 5, NULL) ON CONFLICT (_key) {conflict} RETURNING _key, n",
                key(),
                key()
            ),
            _ => format!(
                "{insert} SELECT _key, id, n, x, s, m, ref FROM a t0 WHERE id < 50 AND {condition} ON CONFLICT (_key) {conflict} RETURNING _key, n"
            ),
        }
    }

    fn scalar(&self) -> String {
        let aggregate = self.pick(&[
            "count(*)",
            "max(t1.s)",
            "sum(t1.n)",
            "total(t1.x) + count(DISTINCT t1.s)",
        ]);
        match self.world.random(0..4) {
            0 => format!("(SELECT {aggregate} FROM {} t1)", self.table()),
            _ => format!("(SELECT {aggregate} FROM {})", self.correlated()),
        }
    }

    fn test(&self) -> String {
        let not = self.pick(&["", "NOT "]);
        match self.world.random(0..4) {
            0 => format!("{not}EXISTS (SELECT * FROM {})", self.correlated()),
            1 => format!("t0.n {not}IN (SELECT t1.id FROM {})", self.correlated()),
            2 => format!(
                "t0.m {not}IN (SELECT t1.{} FROM {} t1 WHERE t1.id < 9)",
                self.pick(&["m", "n", "s", "id"]),
                self.table()
            ),
            _ => format!("t0.n < {}", self.scalar()),
        }
    }

    fn correlated(&self) -> String {
        format!("{} t1 WHERE {}", self.table(), self.tie())
    }

    fn tie(&self) -> String {
        let equality = self.pick(&[
            "t1.n = t0.n",
            "t1.id = t0.n",
            "t1._key = t0.ref",
            "t1.m = t0.m",
            "t1.x = t0.n + 1",
        ]);
        match self.world.random(0..4) {
            0 => self.two.condition(0),
            1 => {
                format!("{equality} {} {}", self.pick(&["AND", "AND", "OR"]), self.two.condition(0))
            }
            _ => equality.to_owned(),
        }
    }

    fn pairs(&self) -> String {
        format!(
            "SELECT t0.n, {} FROM {} t0 WHERE {}",
            self.one.text(1),
            self.table(),
            self.one.condition(0)
        )
    }

    fn window(&self) -> String {
        let partition = self.pick(&["", "PARTITION BY t0.s", "PARTITION BY t0.id % 3"]);
        let order =
            format!("t0.{}{}", self.pick(&["n", "x"]), self.pick(&["", " DESC", " NULLS LAST"]));
        if self.world.random(0..2) == 0 {
            let call = self.pick(&[
                "row_number()",
                "lag(t0.s)",
                "lead(t0.m, 2, 0)",
                "ntile(3)",
                "nth_value(t0.id, 2)",
            ]);
            return format!("{call} OVER ({partition} ORDER BY {order}, t0._key)");
        }
        let call = self.pick(&[
            "rank()",
            "dense_rank()",
            "cume_dist()",
            "sum(t0.x)",
            "min(t0.s)",
            "count(*) FILTER (WHERE t0.n > 0)",
        ]);
        let frame =
            self.pick(&["", "RANGE 2 PRECEDING", "GROUPS BETWEEN 1 PRECEDING AND 1 FOLLOWING"]);
        format!("{call} OVER ({partition} ORDER BY {order} {frame})")
    }

    fn join(&self) -> &'static str {
        self.pick(&["JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"])
    }

    fn table(&self) -> &'static str {
        self.pick(&["a", "b", "b", "c"])
    }

    fn pick(&self, words: &[&'static str]) -> &'static str {
        self.world.pick(words)
    }
}

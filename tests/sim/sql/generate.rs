//! Random statements over the twins' tables `a`, `b` and `c`, each with only one right answer.
//! For a few that is an error.

use crate::world::World;

pub(super) struct Generator<'a> {
    world: &'a World,
    /// The tables in `FROM` so far, as `t0`, `t1` and so on.
    tables: u64,
}

impl<'a> Generator<'a> {
    pub fn over(world: &'a World, tables: u64) -> Self {
        Self { world, tables }
    }

    pub fn statement(world: &'a World) -> String {
        let mut it = Self::over(world, 1);
        let (from, mut conditions) = it.tables();
        conditions.extend((0..it.below(3)).map(|_| it.condition(2)));
        let is_grouped = it.below(3) == 0;
        let groups = it.some(if is_grouped { 0..3 } else { 0..1 }, || it.term());
        let output = || match it.below(3) {
            _ if !is_grouped => it.value(3),
            0 if !groups.is_empty() => world.pick(&groups),
            _ => it.aggregate(),
        };
        let mut outputs = it.some(1..4, output);
        outputs.extend(is_grouped.then(|| it.aggregate()));
        let is_distinct = it.below(5) == 0;
        let mut aliases: Vec<_> = (0..outputs.len()).map(|at| format!("o{at}")).collect();
        // An alias that is also a column stands for one or the other, by where and how it is used.
        let is_plain = !is_grouped && !is_distinct;
        if is_plain && it.tables == 1 && it.below(2) == 0 {
            aliases[0] = "id".to_owned();
        }
        let named =
            outputs.iter().zip(&aliases).map(|(output, alias)| format!("{output} AS {alias}"));
        let mut sql = format!(
            "SELECT {}{} FROM {from}",
            if is_distinct { "DISTINCT " } else { "" },
            named.collect::<Vec<_>>().join(", ")
        );
        sql += &clause("WHERE", &conditions, " AND ");
        sql += &clause("GROUP BY", &groups, ", ");
        if is_grouped && it.below(3) == 0 {
            sql += &format!(" HAVING {} {} {}", it.aggregate(), it.comparison(), it.below(6));
        } else if it.below(30) == 0 {
            // Without groups, this is an error.
            sql += &format!(" HAVING +{}", aliases[0]);
        }
        if it.below(3) > 0 {
            sql += &it.order(&aliases, is_plain);
        }
        sql
    }

    /// `FROM`, and the conditions that its comma joins need.
    fn tables(&mut self) -> (String, Vec<String>) {
        let (mut from, mut conditions) =
            (format!("{} t0", self.pick(&["a", "a", "b", "c"])), Vec::new());
        for table in 1..=self.pick(&[0, 0, 1, 1, 1, 2]) {
            let earlier = self.below(table);
            let (left, right) = self.pick(&[
                ("n", "id"),
                ("id", "n"),
                ("n", "x"),
                ("m", "m"),
                ("s", "m"),
                ("ref", "_key"),
                ("_key", "ref"),
                ("id % 7", "id"),
                ("n IS NULL", "id"),
            ]);
            self.tables += 1;
            let mut on = format!("t{table}.{right} = (t{earlier}.{left})");
            if self.below(3) == 0 {
                on = format!("{on} AND {}", self.condition(1));
            }
            let name = self.pick(if table == 1 { &["a", "b", "c"][..] } else { &["b", "c"] });
            match self.pick(&["JOIN", "LEFT JOIN", "LEFT JOIN", ","]) {
                "," => {
                    from += &format!(", {name} t{table}");
                    conditions.push(on);
                }
                join => from += &format!(" {join} {name} t{table} ON {on}"),
            }
        }
        (from, conditions)
    }

    /// The order ends with all the outputs, so that rows which tie are the same.
    fn order(&self, aliases: &[String], may_use_columns: bool) -> String {
        let direction =
            || self.pick(&["", " ASC", " DESC", " DESC", " NULLS LAST", " DESC NULLS FIRST"]);
        if may_use_columns && self.tables == 1 && self.below(5) == 0 {
            return format!(" ORDER BY _key{}{}", direction(), self.limit());
        }
        let mut terms = self.some(0..if may_use_columns { 3 } else { 1 }, || self.term());
        if self.below(3) == 0 {
            terms.insert(0, format!("+{}", aliases[0]));
        }
        for (number, alias) in (1..).zip(aliases) {
            let output = self.pick(&[alias.clone(), number.to_string()]);
            terms.push(match self.below(6) {
                0 => format!("({output})"),
                1 => format!("+{number}"),
                _ => output,
            });
        }
        let terms: Vec<_> = terms.into_iter().map(|term| term + direction()).collect();
        clause("ORDER BY", &terms, ", ") + &self.limit()
    }

    fn limit(&self) -> String {
        match self.below(4) {
            0 => format!(" LIMIT {}", self.below(12)),
            1 => format!(" LIMIT {} OFFSET {}", self.pick(&[-1, 1, 40]), self.below(30)),
            _ => String::new(),
        }
    }

    fn aggregate(&self) -> String {
        let distinct = self.pick(&["", "", "DISTINCT "]);
        match self.below(7) {
            0 => "count(*)".to_owned(),
            1 => format!("count({distinct}{})", self.value(1)),
            2 => format!("{}({})", self.pick(&["min", "max"]), self.value(2)),
            3 => format!("({} + {})", self.aggregate(), self.pick(&["0", "0.5", "2.0"])),
            4 => format!("{}({})", self.pick(&["sum", "avg"]), self.column(&["m"])),
            _ => format!("{}({distinct}{})", self.pick(&["sum", "avg", "total"]), self.number(2)),
        }
    }

    /// Never a bare integer, which `GROUP BY` and `ORDER BY` would take for a column's number.
    fn term(&self) -> String {
        match self.below(6) {
            0 => format!("{} + {}", self.column(&["n", "x"]), self.number(1)),
            1 => format!("lower({})", self.text(1)),
            2 => self
                .pick(&["TRUE", "TRUE", "(FALSE)", "NULL", "2.0", "'n'", "4294967297"])
                .to_owned(),
            _ => self.pick(&["", "", "+"]).to_owned() + &self.column(&["n", "x", "s", "m", "ref"]),
        }
    }

    fn value(&self, depth: u64) -> String {
        let inner = || self.value(depth - 1);
        match self.below(if depth == 0 { 3 } else { 10 }) {
            0 => self.column(&["m", "m", "id", "_key"]),
            1 => self.number(depth),
            2 => self.text(depth),
            3 => format!("({})", self.condition(depth - 1)),
            4 => format!(
                "{}({}, {})",
                self.pick(&["coalesce", "nullif", "min", "max"]),
                inner(),
                inner()
            ),
            5 => format!(
                "CASE WHEN {} THEN {} ELSE {} END",
                self.condition(depth - 1),
                inner(),
                inner()
            ),
            6 => format!("CASE {} WHEN {} THEN {} END", inner(), inner(), inner()),
            // The plus keeps SQLite from converting what the result is compared with.
            7 => format!(
                "+CAST({} AS {})",
                inner(),
                self.pick(&["INTEGER", "REAL", "NUMERIC", "TEXT"])
            ),
            8 => format!("typeof({})", inner()),
            _ => format!("iif({}, {}, NULL)", self.condition(depth - 1), inner()),
        }
    }

    /// All its values are infinite or small multiples of a power of two, so no sum depends on its
    /// order.
    pub fn number(&self, depth: u64) -> String {
        let inner = || self.number(depth - 1);
        match self.below(if depth == 0 { 3 } else { 10 }) {
            0 if self.below(4) == 0 => {
                self.pick(&["TRUE", "(FALSE)", "+TRUE", "-1e999", "('1e999' + 0)"]).to_owned()
            }
            0 => self.pick(&["0", "1", "2", "-3", "7", "0.5", "2.0", "NULL"]).to_owned(),
            1 | 2 => self.column(&["n", "n", "x", "id"]),
            3 | 4 => format!("{} {} {}", inner(), self.pick(&["+", "-", "*", "%"]), inner()),
            5 => format!("({} + {})", self.column(&["m", "s"]), inner()),
            6 => format!("({}) / {}", inner(), self.pick(&["2.0", "0", "-2.0"])),
            7 => format!("{}({})", self.pick(&["abs", "- ", "+", "round", "sign"]), inner()),
            8 => format!(
                "{}({})",
                self.pick(&["length", "unicode", "octet_length"]),
                self.text(depth - 1)
            ),
            _ => format!("instr({}, {})", self.text(depth - 1), self.text(0)),
        }
    }

    pub fn text(&self, depth: u64) -> String {
        let inner = || self.text(depth - 1);
        let small = || self.below(7) as i64 - 3;
        match self.below(if depth == 0 { 3 } else { 9 }) {
            0 => self.pick(&["'a'", "'B'", "''", "'b '", "'k00012'", "'á'", "'it''s'"]).to_owned(),
            1 | 2 => self.column(&["s", "s", "ref"]),
            3 => format!("{} || {}", inner(), self.column(&["s", "n", "x", "m"])),
            4 => format!("{}({})", self.pick(&["upper", "lower", "trim", "rtrim", "hex"]), inner()),
            5 => format!("substr({}, {}, {})", inner(), small(), small()),
            6 => format!("substr({}, {})", inner(), small()),
            7 => {
                format!("replace({}, {}, {})", inner(), self.pick(&["'a'", "'00'", "' '"]), inner())
            }
            _ => format!("{}({}, {})", self.pick(&["ltrim", "trim", "concat"]), inner(), inner()),
        }
    }

    pub fn condition(&self, depth: u64) -> String {
        let (not, value) = (self.pick(&["", "", "NOT "]), || self.value(depth.min(1)));
        let inner = || self.condition(depth - 1);
        match self.below(if depth == 0 { 9 } else { 13 }) {
            0 | 1 => format!("{} {} {}", self.number(depth), self.comparison(), self.number(depth)),
            2 => format!("{} {} {}", value(), self.comparison(), value()),
            3 => {
                let other = self.pick(&["NULL", "NULL", "TRUE", "FALSE", "(TRUE)", "+TRUE"]);
                format!("{} IS {not}{other}", value())
            }
            4 => format!("{} {not}BETWEEN {} AND {}", value(), self.number(0), value()),
            5 => format!("{} {not}IN ({})", value(), self.some(1..5, || self.value(0)).join(", ")),
            6 => {
                let pattern =
                    self.pick(&["'a%'", "'%B%'", "'_'", "'%b!%' ESCAPE '!'", "'K%1_'", "'%á_a'"]);
                format!("{} {not}LIKE {pattern}", self.text(depth))
            }
            7 => format!(
                "{} {not}GLOB {}",
                self.text(depth),
                self.pick(&["'[a-b]*'", "'*[^0-9]'", "'?b*'"])
            ),
            8 => {
                let test =
                    self.pick(&["= 'k00007'", "> 'k00007'", "<= 'k0002'", "GLOB 'k0001*'", "> 3"]);
                format!("{} {test}", self.column(&["_key"]))
            }
            9 => format!("NOT {}", inner()),
            10 => format!("({} AND {} OR {})", inner(), inner(), inner()),
            11 => format!("{} = {} < {}", self.number(0), self.number(1), self.number(1)),
            _ => format!("({} OR {})", inner(), inner()),
        }
    }

    fn comparison(&self) -> &'static str {
        self.pick(&["=", "<>", "<", "<=", ">", ">=", ">=", "IS", "IS NOT"])
    }

    fn column(&self, names: &[&str]) -> String {
        match (self.tables, self.pick(names)) {
            (1, name) if self.below(2) == 0 => name.to_uppercase(),
            (tables, name) => format!("t{}.{name}", self.below(tables)),
        }
    }

    fn some(&self, count: std::ops::Range<u64>, one: impl Fn() -> String) -> Vec<String> {
        (0..self.world.random(count)).map(|_| one()).collect()
    }

    fn below(&self, end: u64) -> u64 {
        self.world.random(0..end)
    }

    fn pick<T: Clone>(&self, items: &[T]) -> T {
        self.world.pick(items)
    }
}

fn clause(words: &str, parts: &[String], separator: &str) -> String {
    if parts.is_empty() { String::new() } else { format!(" {words} {}", parts.join(separator)) }
}

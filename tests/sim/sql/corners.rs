//! Every operator and function on every pair of awkward values, and odd spellings of clauses.

use kruh_proto::Scalar;

use super::{Twins, select};
use crate::world::{Settings, simulate};

const VALUES: [&str; 30] = [
    "NULL",
    "TRUE",
    "(FALSE)",
    "+TRUE",
    "0",
    "1",
    "-2",
    "5",
    "1.0",
    "0.5",
    "-2.5",
    "1e999",
    "-1e999",
    "''",
    "' '",
    "'a'",
    "'žaA'",
    "'%a_'",
    "'1'",
    "' 2 '",
    "'1.'",
    "'.5'",
    "'3x'",
    "'1.0x'",
    "'1e'",
    "'1e2'",
    "'-'",
    "'0x10'",
    "'1e999'",
    "'-1e999x'",
];

/// `$` stands for each value. `+ 0.0` keeps clear of the documented difference in division.
const OF_ONE: &[&str] = &[
    "- $",
    "+ $",
    "NOT $",
    "$ ISNULL",
    "$ NOT NULL",
    "$ IN ()",
    "$ IS TRUE + 0",
    "$ IS NOT ((TRUE))",
    "$ IS DISTINCT FROM (FALSE)",
    "CAST($ AS INTEGER)",
    "CAST($ AS REAL)",
    "CAST($ AS NUMERIC)",
    "CAST($ AS TEXT)",
    "CASE WHEN $ THEN 1 END",
    "abs($)",
    "char(70, $ % 7 + 70)",
    "hex($)",
    "length($)",
    "lower($)",
    "octet_length($)",
    "round($)",
    "sign($)",
    "trim($)",
    "typeof($)",
    "unicode($)",
    "upper($)",
    "sum($)",
    "avg($)",
    "total($)",
    "max($)",
    "count($)",
    "group_concat($)",
];

/// `$` and `#` stand for each pair of values.
const OF_TWO: &[&str] = &[
    "$ + #",
    "$ - #",
    "$ * #",
    "($ + 0.0) / #",
    "$ % #",
    "$ || #",
    "$ = #",
    "$ < #",
    "$ AND #",
    "$ OR #",
    "$ IS #",
    "$ IS NOT #",
    "$ IN (#, 5)",
    "$ NOT BETWEEN # AND 5",
    "$ LIKE #",
    "$ GLOB #",
    "CASE $ WHEN # THEN 1 ELSE 0 END",
    "coalesce($, #)",
    "concat($, #)",
    "concat_ws($, #, 'z', #)",
    "instr($, #)",
    "ltrim($, #)",
    "max($, #)",
    "min($, #)",
    "nullif($, #)",
    "replace($, #, 'z')",
    "replace('a1', $, #)",
    "round($, #)",
    "substr($, #)",
    "substr('abcdefg', $, #)",
];

#[test]
fn operators_and_functions_give_the_values_and_types_of_sqlite() {
    let mut expressions = Vec::new();
    for first in VALUES {
        expressions.extend(OF_ONE.iter().map(|form| form.replace('$', first)));
        for second in VALUES {
            expressions
                .extend(OF_TWO.iter().map(|form| form.replace('$', first).replace('#', second)));
        }
    }
    simulate(1, 1, Settings::default(), async |world| {
        let twins = Twins::new(world, &[]).await;
        let mut differences = Vec::new();
        for expressions in expressions.chunks(500) {
            let sql = format!("SELECT {}", expressions.join(", "));
            let found = world.sql(0, select(&sql)).await.unwrap().rows.remove(0);
            let wanted = twins.wanted(&sql).remove(0);
            for (at, expression) in expressions.iter().enumerate() {
                let (found, wanted): (&Scalar, &Scalar) = (&found[at], &wanted[at]);
                if found != wanted
                    || std::mem::discriminant(found) != std::mem::discriminant(wanted)
                {
                    differences.push(format!("{expression} is {found:?}, not {wanted:?}"));
                }
            }
        }
        assert!(differences.is_empty(), "{}", differences.join("\n"));
    });
}

#[test]
fn terms_of_clauses_mean_what_they_do_in_sqlite() {
    let terms = [
        "TRUE",
        "FALSE",
        "(TRUE)",
        "+TRUE",
        "NULL",
        "'id'",
        "1",
        "(1)",
        "+1",
        "- -1",
        "-1",
        "-(1)",
        "0",
        "3",
        "1.0",
        "1 + 0",
        "2147483647",
        "2147483648",
        "-2147483648",
        "18446744073709551615",
        "id",
        "(id)",
        "+id",
        "- -id",
        "c.id",
        "\"id\"",
        "other",
        "+other",
    ];
    simulate(2, 1, Settings::default(), async |world| {
        let twins = Twins::new(world, &[("c", 12)]).await;
        let mut statements = Vec::new();
        for term in terms {
            statements.extend([
                format!("SELECT -id AS id, id % 2 AS other FROM c ORDER BY {term}, _key"),
                format!("SELECT id % 3 AS id, max(id) FROM c GROUP BY {term}"),
                format!("SELECT 7 AS other, count(*) FROM c WHERE id < 0 GROUP BY {term}"),
            ]);
        }
        let others = [
            "SELECT id FROM c HAVING id > 3",
            "SELECT id FROM c HAVING count(*) > 3",
            "SELECT 1 HAVING 1",
            "SELECT 1 LIMIT 0, 1 OFFSET 1",
            "SELECT 'a' GLOB '[]-b]', '-' GLOB '[]-b]', (char(11) || '12') + 0",
            "SELECT count(*) FROM c HAVING 0",
            "SELECT id % 2 FROM c GROUP BY 1 HAVING id % 2",
            "SELECT id FROM c ORDER BY count(*)",
            "SELECT count(*) FROM c ORDER BY max(id)",
            "SELECT id, TRUE AS yes FROM c WHERE id IS yes",
            "SELECT id FROM c WHERE id IS (TRUE) ORDER BY id LIMIT TRUE OFFSET '2'",
            "SELECT sum(iif(id = 3, 1e999, id)), avg(iif(id < 2, (id - 0.5) * 1e999, 1)) FROM c",
            "SELECT 1e308 * 10 > 5, 1e308 + 1e308, -1e308 * 10",
        ];
        statements.extend(others.map(str::to_owned));
        for sql in statements {
            let answered = world.sql(0, select(&sql)).await;
            if !twins.both_refuse(&sql, &answered) {
                twins.check(&sql, &answered.unwrap_or_else(|cause| panic!("{sql}: {cause}")));
            }
        }
    });
}

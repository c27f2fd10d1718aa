use bytes::Bytes;
use kruh_types::Scalar::{self, Integer, Null, Real, Text};

use crate::{Fields, expr::Expr};

const ROW: &str = r#"{"n": 7, "x": 2.5, "name": "Žluťoučký \"Kůň\"", "none": null, "yes": true,
    "big": 9007199254740993, "Body Mass (g)": 3750, "list": [1, 2], "_key": "field"}"#;

fn value_of(text: &str) -> Scalar {
    let expression = Expr::parse(text).unwrap_or_else(|error| panic!("{text}: {error}"));
    expression.evaluate(&Fields::new(&Bytes::from("the key"), &Bytes::from(ROW)))
}

fn error_of(text: &str) -> String {
    Expr::parse(text).expect_err("it is refused").to_string()
}

#[test]
fn expressions_have_the_values_that_sql_gives_them() {
    let cases = [
        ("n + 2 * x", Real(12.0)),
        ("N - -1", Integer(8)),
        ("n / 2", Real(3.5)),
        ("n / 0", Null),
        ("-n % 4", Integer(-3)),
        ("n % 0", Null),
        ("big + 1", Integer(9_007_199_254_740_994)),
        ("5 IS (TRUE) AND 5 IS NOT +TRUE", Integer(1)),
        ("log(2, '4x')", Real(2.0)),
        ("'1e999' + 0", Real(f64::INFINITY)),
        ("-1e999 || exp(1000)", Text("-InfInf".into())),
        ("coalesce(1e999 - 1e999, ln(0), log(1, 2), 1e999 / 0)", Null),
        ("\"Body Mass (g)\" / 1000", Real(3.75)),
        ("'12e1 monkeys' + 'none'", Real(120.0)),
        ("'3-4' + 0", Integer(3)),
        ("none + 1", Null),
        ("absent = absent", Null),
        ("absent IS NULL AND n IS NOT NULL", Integer(1)),
        ("none AND 0", Integer(0)),
        ("none OR 0", Null),
        ("NOT none", Null),
        ("n < '1'", Integer(1)),
        ("n BETWEEN 7 AND 8.5", Integer(1)),
        ("n NOT BETWEEN none AND 3", Integer(1)),
        ("n IN (1, 7.0)", Integer(1)),
        ("n NOT IN (1, NULL)", Null),
        ("name LIKE '_LUťou%k_ %'", Integer(1)),
        ("name LIKE 'ž%'", Integer(0)),
        ("'aab' LIKE '%ab' AND '' LIKE '%' AND 'ab' NOT LIKE 'a'", Integer(1)),
        ("length(name)", Integer(15)),
        ("upper(_key) || n || x", Text("THE KEY72.5".into())),
        ("2 * 3 || 4 || 0 + (2 * 3) || 4", Integer(744)),
        ("coalesce(date, position, user, n)", Integer(7)),
        ("list", Text("[1, 2]".into())),
        ("yes + TRUE", Integer(2)),
        ("coalesce(none, abs(-n))", Integer(7)),
        ("max(n, x) + min(n, x)", Real(9.5)),
        ("max(n, none)", Null),
        ("round(x) + round(-1.26, 1)", Real(1.7)),
        ("sqrt(-1)", Null),
        ("coalesce(sqrt('4x'), sqrt('9'))", Real(3.0)),
        ("CASE WHEN none THEN 1 WHEN n > 5 THEN 2 ELSE 3 END", Integer(2)),
        ("CASE n WHEN none THEN 1 WHEN 7.0 THEN 2 END", Integer(2)),
        ("n IS TRUE AND none IS NOT FALSE AND none IS NOT DISTINCT FROM absent", Integer(1)),
        ("0 = 1 < 0", Integer(1)),
        ("(1 OR 0) + 1", Integer(2)),
        ("n IN (9, x, 7, 'a') AND n NOT IN ()", Integer(1)),
        ("'5%' LIKE '_!%' ESCAPE '!' AND '55' NOT LIKE '_!%' ESCAPE '!'", Integer(1)),
        ("name GLOB '[Y-Ž]l?[^a]*' AND name NOT GLOB '?L*'", Integer(1)),
        (
            "CAST('12.9e1x' AS INT) || CAST(n AS REAL) || CAST('2.0' AS NUMERIC)",
            Text("127.02".into()),
        ),
        ("(0.1 + 0.2) || ' ' || 1e15 || ' ' || 1.5e-5", Text("0.3 1.0e+15 1.5e-05".into())),
        ("round(2.675, 2)", Real(2.68)),
        (
            "substr(name, 4, 2) || substr(name, -2, -3) || substr('ab', 0, 2)",
            Text("ťo\"Kůa".into()),
        ),
        (
            "trim(' a ') || ltrim('xya', 'yx') || replace('aXbX', 'X', '--')",
            Text("aaa--b--".into()),
        ),
        ("instr(name, 'ou') + unicode(char(382)) + sign(-x)", Integer(386)),
        ("concat_ws('-', n, none, hex('a'), typeof(x))", Text("7-61-real".into())),
        ("iif(nullif(n, 7), 1, floor(-x) + pow(2, 3) + log(100))", Real(7.0)),
    ];
    for (text, wanted) in cases {
        assert_eq!(format!("{:?}", value_of(text)), format!("{wanted:?}"), "{text}");
        let printed = Expr::parse(text).unwrap().to_string();
        assert_eq!(format!("{:?}", value_of(&printed)), format!("{wanted:?}"), "{printed}");
    }
}

#[test]
fn integers_stay_exact_past_64_bits() {
    for (text, wanted) in [
        ("9223372036854775807 + 2", "9223372036854775809"),
        ("-9223372036854775808 / -1", "9223372036854775808"),
        ("abs(-9223372036854775808) - 1", "9223372036854775807"),
        ("-(18446744073709551615)", "-18446744073709551615"),
        ("18446744073709551615 * 18446744073709551615", "340282366920938463426481119284349108225"),
        ("18446744073709551615 / 5", "3689348814741910323"),
        ("18446744073709551615 / 2", "9.223372036854776e+18"),
        ("-18446744073709551615 % 10", "-5"),
        ("mod(18446744073709551615, 10)", "5.0"),
        ("floor(18446744073709551615)", "18446744073709551615"),
        ("'18446744073709551615 monkeys' - 1", "18446744073709551614"),
        ("CAST(18446744073709551615 || '' AS INTEGER)", "18446744073709551615"),
        ("CAST(1e19 AS INTEGER)", "10000000000000000000"),
        ("18446744073709551615 = 18446744073709551615.0", "0"),
        ("18446744073709551616 = 18446744073709551615.0", "1"),
        ("typeof(18446744073709551615) = 'integer'", "1"),
        ("length(substr('abc', 2, 18446744073709551615))", "2"),
    ] {
        assert_eq!(value_of(text).number_text().unwrap(), wanted, "{text}");
    }
    let longest = "9".repeat(308);
    assert_eq!(value_of(&format!("{longest} - ({longest} - 1)")), Integer(1));
    assert!(matches!(value_of(&format!("{longest} + 1")), Real(1e308)));
    assert!(error_of(&format!("{longest}9")).contains("more than 308 digits"));
}

#[test]
fn a_date_without_quotes_is_refused_and_arithmetic_is_not() {
    for date in [
        "2024-01-01",
        "2024-12-31",
        "2024-1-5",
        "1066-10-14",
        "9999-12-31",
        "0000-00-00",
        "2024/01/01",
        "2024/1/5",
        "01/02/2024",
        "12/31/2024",
        "31-12-2024",
        "31.12.2024",
        "2024.01.01",
        "12/31/24",
        "2024-01",
        "2024-12",
        "12/2024",
        "2024-01-01 10:30",
        "2024-01-01T10:30:00.5+02:00",
        "2024-01-01T10:30:00Z",
    ] {
        for form in
            ["n > $", "n>$ AND x", "n BETWEEN $ AND 'z'", "n BETWEEN 'a' AND $", "n IN ($, 1)"]
        {
            let error = error_of(&form.replace('$', date));
            assert!(error.contains(&format!("write '{date}'")), "{form} with {date}: {error}");
        }
    }
    for elsewhere in
        ["2024-12-31 < n", "n IN ('a', 2024-12-31)", "max(n, 01/02/24)", "n -2024-01-01"]
    {
        assert!(error_of(elsewhere).contains("looks like a date"), "{elsewhere}");
    }
    for (arithmetic, wanted) in [
        ("2024 - 1 - 1", 2022.0),
        ("2024 - 01 - 01", 2022.0),
        ("2024-1", 2023.0),
        ("2024-18", 2006.0),
        ("2024-1-1.5", 2021.5),
        ("2024-50-50", 1924.0),
        ("2024-1+1", 2024.0),
        ("10-5-2", 3.0),
        ("100-10-10", 80.0),
        ("3600/60/60", 1.0),
        ("1024/8/8", 16.0),
        ("1000/10", 100.0),
        ("2024.01", 2024.01),
    ] {
        assert_eq!(value_of(&format!("{wanted} = {arithmetic}")), Integer(1), "{arithmetic}");
    }
    assert_eq!(value_of("2024-12 + 30-10-10"), Integer(2022));
}

#[test]
fn a_value_that_is_no_object_has_no_columns() {
    for (value, wanted) in [
        ("-5", Integer(-5)),
        ("\u{feff}5\r\n", Integer(5)),
        ("n/a", Text("n/a".into())),
        ("12e4567", Text("12e4567".into())),
        ("[", Text("[".into())),
    ] {
        let (key, value) = (Bytes::from("k"), Bytes::from(value));
        let row = Fields::new(&key, &value);
        assert_eq!(Expr::named("_value").evaluate(&row), wanted);
        assert_eq!(Expr::named("n").evaluate(&row), Null);
    }
}

#[test]
fn errors_name_what_is_wrong() {
    assert!(error_of("n +").contains("cannot parse `n +`"));
    assert!(error_of("n x").contains("an operator or the end"));
    assert!(error_of("kurtosis(n)").contains("no function `kurtosis`"));
    assert!(error_of("abs(n, 1)").contains("arguments to abs()"));
    assert!(error_of("lenght(n)").contains("did you mean `length`?"));
    assert!(error_of("max(n)").contains("`max(n)` works only in a SELECT"));
    assert!(error_of("n & 1").contains("`&` is not supported"));
    assert!(error_of("n REGEXP 'a'").contains("`REGEXP` is not supported"));
}

#[test]
fn input_up_to_each_limit_works_and_past_it_is_refused() {
    let nested = |depth| format!("{}1{}", "(1 + ".repeat(depth), ")".repeat(depth));
    assert_eq!(value_of(&nested(64)), Integer(65));
    assert!(error_of(&nested(65)).contains("64 deep"));
    assert!(error_of(&format!("{}n", "NOT ".repeat(900))).contains("64 deep"));
    assert!(error_of(&format!("n{}", " IS NULL".repeat(400))).contains("64 deep"));

    let chain = |operators| format!("1{}", "+1".repeat(operators));
    assert_eq!(value_of(&chain(30_000)), Integer(30_001));
    assert!(error_of(&chain(100_000)).contains("64 KiB"));
    assert_eq!(value_of(&format!("n IN ({}7)", "1,".repeat(30_000))), Integer(1));
}

/// Each would take years if the parser tried every reading of every level.
#[test]
fn nesting_that_invites_backtracking_is_refused() {
    for level in ["a.ceil(", "ceil(", "position(", "NOT (", "n IN (", "CASE WHEN ", "cast(", "-("] {
        error_of(&format!("{}1 +{}", level.repeat(60), ")".repeat(60)));
    }
    let names: Vec<_> = (0..257).map(|n| format!("c{n}")).collect();
    assert!(error_of(&format!("max({})", names.join(","))).contains("256 columns"));
}

#[test]
fn the_work_for_one_row_is_bounded() {
    let (key, value) = (Bytes::from("k"), Bytes::from("a".repeat(1 << 20)));
    let work = |pattern: String| {
        let row = Fields::new(&key, &value);
        let holds = Expr::parse(&format!("_value LIKE '{pattern}'")).unwrap().holds(&row);
        row.work().map(|_| holds).map_err(|error| error.to_string())
    };
    assert_eq!(work("a".repeat(50_000) + "%"), Ok(true));
    assert!(work(format!("%{}b", "a".repeat(50_000))).unwrap_err().contains("256 MiB"));
}

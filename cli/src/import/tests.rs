use std::io::Write;

use super::{Plan, Source};
use crate::import::Import;

fn plan(name: &str, text: impl AsRef<[u8]>, key: Option<&str>) -> Result<Plan, String> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(text.as_ref()).unwrap();
    let import =
        Import { file: name.into(), key: key.map(str::to_owned), delimiter: None, skip: None };
    Plan::check(Source::new(name.to_owned(), file).unwrap(), &import)
        .map_err(|failure| failure.message)
}

fn import(
    name: &str,
    text: impl AsRef<[u8]>,
    key: Option<&str>,
) -> Result<Vec<(String, String)>, String> {
    let plan = plan(name, text, key)?;
    let mut records = Vec::new();
    let keep = |key, value| {
        records.push((String::from_utf8(key).unwrap(), String::from_utf8(value).unwrap()));
        Ok(())
    };
    plan.for_each_record(keep).unwrap();
    Ok(records)
}

fn values(text: &str) -> Vec<String> {
    import("file", text, None).unwrap().into_iter().map(|(_, value)| value).collect()
}

#[test]
fn types_go_by_column() {
    let text =
        "n,code,country,long\n1.50,007,NA,99999999999999999999\nNA,12,CZ,1\n,,,2\n-.5,1,,3\n";
    let wanted = [
        r#"{"n":1.50,"code":"007","country":"NA","long":"99999999999999999999"}"#,
        r#"{"n":null,"code":"12","country":"CZ","long":"1"}"#,
        r#"{"n":null,"code":null,"country":null,"long":"2"}"#,
        r#"{"n":-0.5,"code":"1","country":null,"long":"3"}"#,
    ];
    assert_eq!(values(text), wanted);
}

#[test]
fn a_file_as_people_save_it_gives_the_records_of_a_clean_one() {
    let clean = import("a.csv", "id,name,km\n1,\"Labe, Elbe\",370.5\n2,Vltava,430\n", None);
    assert_eq!(clean.as_ref().map(Vec::len), Ok(2));
    for saved in [
        "\u{feff}id,name,km\r\n1,\"Labe, Elbe\",370.5\r\n2,Vltava,430",
        "id;name;km\n1;Labe, Elbe;370,5\n2;Vltava;430\n",
        "id\tname\tkm\n1\tLabe, Elbe\t370.5\n\n2\tVltava\t430\n\t\t\n",
        "Rivers\n\nid|name|km\n1|Labe, Elbe|370.5\n2|Vltava|430\n",
        "Rivers of Bohemia,,\n,,\nid, name, km\n1,\"Labe, Elbe\", 370.5\n2,Vltava, 430\n",
        "{\"id\":1,\"name\":\"Labe, Elbe\",\"km\":370.5}\n\n{\"id\":2,\"name\":\"Vltava\",\"km\":430}\r\n",
    ] {
        assert_eq!(import("file", saved, None), clean, "{saved}");
    }
}

#[test]
fn what_looks_like_syntax_can_be_text() {
    assert_eq!(values("a\tb\n\"Heroes\" (live)\t1\n"), [r#"{"a":"\"Heroes\" (live)","b":1}"#]);
    assert_eq!(values("a\tb\n\"open\t1\nx\t2\n").len(), 2);
    assert_eq!(values(",,x,y\na,b,1,2\nc,d,3,4\n").len(), 2);
    assert_eq!(values("note\none;two\nthree\nfour\n")[0], r#"{"note":"one;two"}"#);
    assert_eq!(values("a;b\n1,250;x\n"), [r#"{"a":"1,250","b":"x"}"#]);
    assert_eq!(values(",a,a,a_3\n1,2,3,4\n"), [r#"{"column_1":1,"a":2,"a_3_3":3,"a_3":4}"#]);
}

#[test]
fn a_reading_that_may_surprise_is_remarked_on() {
    let remarks = |text| plan("file", text, None).unwrap().remarks().join("\n");
    assert_eq!(remarks("a,b\nx,1.250\ny,NA\n"), "");
    for (text, wanted) in [
        ("a,b\nx,10\ny,n/a\nz,9\n", "\"b\" is text because of cells such as \"n/a\""),
        ("a;b\nx;1.250\ny;980\n", "may separate thousands"),
        ("a;b\nx;1,250\n", "its commas may be decimal"),
        ("a;b\nx;1,2\n", "with a decimal comma"),
        ("1,2\n3,4\n", "line 1 is taken as the header"),
        ("Title,\na,b\nx,y\n", "line 1 is taken as the header"),
    ] {
        assert!(remarks(text).contains(wanted), "{text}: {}", remarks(text));
    }
}

#[test]
fn keys_come_from_cells_or_keep_the_order_of_the_file() {
    let keys = |text: &str, key| {
        import("file", text, key).unwrap().into_iter().map(|(key, _)| key).collect::<Vec<_>>()
    };
    assert_eq!(keys("a,b\n50%/x,07\n", Some("A")), ["50%/x"]);
    assert_eq!(keys("a,b\n50%/x,07\n", Some("a,b")), ["50%25%2Fx/07"]);
    assert_eq!(keys("{\"a\":\"x\\ty\",\"b\":1.0}\n", Some("a,b")), ["x\ty/1.0"]);

    let file: String = ["n".to_owned()]
        .into_iter()
        .chain((0..12).map(|n| n.to_string()))
        .map(|line| line + "\n")
        .collect();
    let (own, other) = (keys(&file, None), keys(&file.replace('7', "8"), None));
    assert!(own.is_sorted() && own.len() == 12);
    assert!(own.iter().all(|key| !other.contains(key)));
}

#[test]
fn an_error_names_the_line_and_the_cause() {
    let cases: [(&[u8], _, _); 11] = [
        (b"a,b\r\n1,2\r\n\r\n1,3\r\n", Some("a"), "line 4: the key \"1\" is also that of line 2"),
        (b"a,b\n1,2\n3\n4,5\n", None, "line 3: the row has 1 cells"),
        (b"a,b\n1,\"open\n3,4\n", None, "line 2: a quote is opened and never closed"),
        (b"a,b\n1,\"open\n2,x\n3,\"fine\"\n", None, "line 2: a quoted cell goes on after"),
        (b"a,b\n1,\xe8\n", None, "line 2: the text is not UTF-8"),
        (b"a,b\n,2\n", Some("a"), "line 2: --key a: a key has 1 to 1024 bytes"),
        (b"a,b\n1,2\n", Some("c"), "no column \"c\" among a, b"),
        (b"{\"a\":1}\n1\n", None, "line 2: JSON Lines has one JSON object"),
        (b"[ {\"a\":1},{\"a\":2}]", None, "line 1: this is a JSON array"),
        (b"{\"a\":1}\n{\"a\":null}\n", Some("a"), "line 2: the key field \"a\" is neither"),
        (b"\n\n", None, "is empty"),
    ];
    for (text, key, wanted) in cases {
        let error = import("file", text, key).unwrap_err();
        assert!(error.contains(wanted), "{error}");
    }
}

//! Separators, encodings, titles and headers.

use proptest::prelude::*;

use super::{assert_says, import, plan, records_of, round_trip::seeded, values};

#[test]
fn a_file_as_people_save_it_gives_the_records_of_a_clean_one() {
    let clean = import("id,name,km\n1,\"Labe, Elbe\",370.5\n2,Vltava,430\n", "");
    assert_eq!(clean.len(), 2);
    for saved in [
        "\u{feff}id,name,km\r\n1,\"Labe, Elbe\",370.5\r\n2,Vltava,430",
        "Rivers\r\rid,name,km\r1,\"Labe, Elbe\",370.5\r2,Vltava,430\r",
        "id,name,km\r\r\n1,\"Labe, Elbe\",370.5\r\r\n2,Vltava,430\r\r\n",
        "id;name;km\n1;Labe, Elbe;370,5\n2;Vltava;430\n",
        "id,name,km\n1,\"Labe, Elbe\",\"370,5\"\n2,Vltava,430\n",
        "\"id\";\"name\";\"km\"\n\"1\";\"Labe, Elbe\";\"370.5\"\n\"2\";\"Vltava\";\"430\"\n",
        "id\tname\tkm\n1\tLabe, Elbe\t370.5\n\n  \n2\tVltava\t430\n\t\t\n",
        "sep=:\r\nid:name:km\r\n1:Labe, Elbe:370.5\r\n2:Vltava:430\r\n",
        "\"sep=;\"\nRivers\nid;name;km\n1;Labe, Elbe;370.5\n2;Vltava;430\n",
        "Rivers\nof\nold\nBohemia\nid|name|km\n1|Labe, Elbe|370.5\n2|Vltava|430\n",
        "Rivers of Bohemia,,\n,,\nid, name, km\n1, \"Labe, Elbe\" , 370.5\n2, Vltava, 430\n",
        "By,Ann,\nOn,2024-01-31,\n,,\nid,name,km\n1,\"Labe, Elbe\",370.5\n2,Vltava,430\n",
        "By,Ann\nOn,Monday\n\nid,name,km\n1,\"Labe, Elbe\",370.5\n2,Vltava,430\n",
        "# Rivers, brooks, and all, 2024\nid,name,km\n1,\"Labe, Elbe\",370.5\n2,Vltava,430\n",
        "id,name,km,,\n1,\"Labe, Elbe\",370.5,,\n2,Vltava,430,,\n,,,,\n",
        "id,name,km\n1,\"Labe, Elbe\",370.5,\n2,Vltava,430,\n",
        "id,name,km,\n1,\"Labe, Elbe\",370.5\n2,Vltava,430\n",
        "{\"id\":1,\"name\":\"Labe, Elbe\",\"km\":370.5}\r\r{\"id\":2,\"name\":\"Vltava\",\"km\":430}\r\n",
    ] {
        assert_eq!(import(saved, ""), clean, "{saved}");
    }
}

#[test]
fn an_encoding_comes_from_its_mark_or_its_flag() {
    let text = "město\tn\r\nŽďár\t1\r\n";
    let utf16 =
        |text: &str, bytes: fn(u16) -> [u8; 2]| Vec::from_iter(text.encode_utf16().flat_map(bytes));
    let marked = format!("\u{feff}{text}");
    for (file, flags) in [
        (utf16(&marked, u16::to_le_bytes), ""),
        (utf16(&marked, u16::to_be_bytes), "--encoding latin-1"),
        (utf16(text, u16::to_le_bytes), "--encoding UTF-16LE"),
        (encoding_rs::WINDOWS_1250.encode(text).0.into(), "--encoding cp1250"),
    ] {
        assert_eq!(values(file, flags), "{'město':'Žďár','n':1}", "{flags}");
    }
}

#[test]
fn what_looks_like_syntax_can_be_text() {
    for (file, wanted) in [
        ("a\tb\n\"Heroes\" (live)\t1\n", r"{'a':'\'Heroes\' (live)','b':1}"),
        ("a\tb\n\"open\t1\nx\t2\n", r"{'a':'\'open','b':1} {'a':'x','b':2}"),
        ("a,b\n5\" disk, y \n", r"{'a':'5\' disk','b':' y '}"),
        ("a,b\n\"x\r\n\r\n\"\"y\"\"\",\"\"", r"{'a':'x\r\n\r\n\'y\'','b':null}"),
        ("note\none;two\nthree\nfour\n", "{'note':'one;two'} {'note':'three'} {'note':'four'}"),
        ("name;price, net\nx;1,5\n", "{'name':'x','price, net':1.5}"),
        ("a,b\n\"x\ty\nx\ty\nx\ty\",1\n", r"{'a':'x\ty\nx\ty\nx\ty','b':1}"),
        ("{id},n\n{a},1\n", "{'{id}':'{a}','n':1}"),
    ] {
        assert_eq!(values(file, ""), wanted);
    }
    let late_quote = format!("a\tb\n{}\"open\t1\n", "x\t2\n".repeat(400));
    assert_eq!(import(late_quote, "").len(), 401);
}

#[test]
fn each_column_gets_a_name_of_its_own() {
    for (file, wanted) in [
        (",a,a,a_3\n1,2,3,4\n", "{'column_1':1,'a':2,'a_3_3':3,'a_3':4}"),
        ("Name, x ,NAME\na,b,c\n", "{'Name':'a','x':'b','NAME_3':'c'}"),
        (",,x,y\na,b,1,2\n", "{'column_1':'a','column_2':'b','x':1,'y':2}"),
        ("a,,,\n1,2,3,4\n", "{'a':1,'column_2':2,'column_3':3,'column_4':4}"),
        ("a,,b,\nw,x,y,z\n", "{'a':'w','column_2':'x','b':'y','column_4':'z'}"),
        ("a,b\n1,\n", "{'a':1,'b':null}"),
    ] {
        assert_eq!(values(file, ""), wanted);
    }
}

#[test]
fn a_header_is_told_from_data_by_the_columns_below_it() {
    for (file, flags, rows, first) in [
        ("ann,30\nben,41\n", "", 2, "{'column_1':'ann','column_2':30}"),
        ("1,5;2,5\n3,5;4\n", "", 2, "{'column_1':1.5,'column_2':2.5}"),
        ("1,2,3\n4,5,6\n", "", 2, "{'column_1':1,"),
        ("ann,1990\nben,1985\n", "", 2, "{'column_1':'ann',"),
        ("2024-01-30,x\n2024-01-31,y\n", "", 2, "{'column_1':'2024-01-30',"),
        ("1,,,\n2,a,b,c\n3,d,e,f\n", "", 3, "{'column_1':1,'column_2':null,"),
        ("Scores\n\nann,30\nben,41\n", "", 2, "{'column_1':'ann',"),
        ("ann,red\nben,blue\n", "--no-header", 2, "{'column_1':'ann',"),
        ("x\ny\nann,30\n", "--skip 2 --no-header", 1, "{'column_1':'ann',"),
        ("land,2015,2016\nCZ,10,11\n", "", 1, "{'land':'CZ','2015':10,"),
        ("land,1/22/20\nCZ,10\n", "", 1, "{'land':'CZ','1/22/20':10}"),
        ("0,1,2\n5,7,9\n", "", 1, "{'0':5,"),
        ("size,10,20\nS,5,7\n", "--skip 0", 1, "{'size':'S',"),
        ("size,10,20\nS,5,7\n", "--key size", 1, "{'size':'S',"),
        ("Title,\nname,n\nx,1\n", "", 1, "{'name':'x','n':1}"),
        ("a,,c\n\nx,y,z\nu,v,w\n", "", 2, "{'a':'x','column_2':'y',"),
        ("Title\n\na,b,\nx,1\ny,2\n", "", 2, "{'a':'x','b':1}"),
        ("Title\n\na,b\nx,y\n", "", 1, "{'a':'x','b':'y'}"),
        ("a,b,\nx,y,\nu,v,\n\np,q,r\n", "", 3, "{'a':'x',"),
        ("\"Big\" title\r\n\r\na,b\r\nx,y\r\n", "--skip 1", 1, "{'a':'x','b':'y'}"),
    ] {
        assert_eq!(import(file, flags).len(), rows, "{file}");
        assert!(values(file, flags).starts_with(first), "{file}: {}", values(file, flags));
    }
    assert_eq!(import("a,b\n", ""), []);
    assert_says("ann,30\nben,41\n", "", "line 1 looks like data; --skip 0 makes it the header");
    assert_says("land,2015\nCZ,10\n", "", "if that is data, give --no-header");
    assert_says("a,b\nx,1\nTotal,1\n", "", "line 3 looks like a total");
}

#[test]
fn any_table_comes_through_any_way_of_saving_it() {
    let row = ("[a-c][a-cž,;|\t\"\r\n ]{0,6}", -999..999_i32, proptest::option::of(0..99_u8));
    let ways = (0..4_usize, 0..3_usize, 0..3_usize, any::<bool>(), any::<bool>());
    let tables = (proptest::collection::vec(row, 1..6), ways);
    seeded(200, tables, |(rows, (delimiter, ending, title, quotes_all, has_blanks))| {
        let delimiter = b",;\t|"[delimiter];
        let ending = ["\n", "\r\n", "\r"][ending];
        let line = |cells: [&str; 3]| {
            let style = if quotes_all { csv::QuoteStyle::Always } else { Default::default() };
            let mut builder = csv::WriterBuilder::new();
            let mut writer = builder.delimiter(delimiter).quote_style(style).from_writer(vec![]);
            writer.write_record(cells).unwrap();
            let mut line = String::from_utf8(writer.into_inner().unwrap()).unwrap();
            line.pop();
            line + &ending.repeat(1 + usize::from(has_blanks))
        };
        let titles = [String::new(), format!("Report{ending}"), line(["Report", "", ""])];
        let mut file = titles[title].clone() + &line(["name", "n", "part"]);
        let mut wanted = vec![];
        for (name, n, part) in rows {
            let part = part.map(|part| format!("{part}.5"));
            let mark = if delimiter == b';' { "," } else { "." };
            file += &line([
                &name,
                &n.to_string(),
                &part.clone().unwrap_or_default().replace('.', mark),
            ]);
            let name = serde_json::json!(name);
            let part = part.unwrap_or("null".to_owned());
            wanted.push(format!(r#"{{"name":{name},"n":{n},"part":{part}}}"#));
        }
        let got: Vec<_> = import(&file, "").into_iter().map(|(_, value)| value).collect();
        assert_eq!(got, wanted, "{file:?}");
    });
}

#[test]
fn any_text_is_either_refused_or_gives_rows() {
    let files = "(_key,|sep=|\\{\"_key\":)?([a1é,;.\t\"\n\r '\\-{}:]|_value|_json|\n\n|,1){0,24}";
    seeded(600, files, |file| match plan(&file, "") {
        Err(error) => assert!(error.starts_with("file"), "{file:?}: {error}"),
        Ok(plan) => {
            let records = records_of(&plan).unwrap();
            assert_eq!(records.len() as u64, plan.rows);
            for (_, value) in records.iter().filter(|_| !file.contains("_value")) {
                let row = crate::export::form::fields(str::from_utf8(value).unwrap());
                assert!(row.is_ok(), "{file:?}: {}", value.escape_ascii());
            }
        }
    });
}

//! What people write around a table, and the real rows that resemble it.

use proptest::{collection::vec, prelude::*, sample::select};

use super::{assert_says, import, lines_left_out, plan, round_trip::seeded, values};

const CLEAN: &str = "item,kg,note\nhex nut,4,zinc\npin,30,\nrod,7.5,\n";

#[test]
fn lines_that_are_no_rows_are_left_out_and_named() {
    let cases: &[(_, &[u64])] = &[
        ("item,kg,note\nhex nut,4,zinc\npin,30\nrod,7.5\n", &[]),
        ("item,kg,note\nhex nut,4,zinc\npin,30\nrod,7.5", &[]),
        ("item,kg,note\nhex nut,4,zinc,\npin,30\nrod,7.5,,\n", &[]),
        ("Stock\nitem,kg,note\nhex nut,4,zinc\npin,30\nrod,7.5\n", &[1]),
        ("Stock,,\n,,\nitem,kg,note\nhex nut,4,zinc\npin,30\nrod,7.5\n", &[1]),
        ("By,Ann\n\nitem,kg,note\nhex nut,4,zinc\npin,30\nrod,7.5\n", &[1]),
        ("item;kg;note\nhex nut;4;zinc\npin;30\nrod;7,5\n", &[]),
        ("item,kg,note\nhex nut,4,zinc\npin,30,\nrod,7.5,\nCounted on Monday", &[5]),
        ("item,kg,note\nhex nut,4,zinc\npin,30,\nrod,7.5,\n,,\nEND,,\n2024,,\n", &[6, 7]),
        ("item|kg|note\nhex nut|4|zinc\npin|30|\nrod|7.5|\nBy Ann, Ben|\n", &[5]),
        ("item,kg,note\nhex nut,4,zinc\npin,30,\nrod,7.5,\nConfidential\n", &[5]),
        ("item,kg,note\n,-,\nhex nut,4,zinc\nITEM,KG,NOTE\npin,30,\nrod,7.5,\n", &[2, 4]),
        ("item,kg,note\n----,--,----\nhex nut,4,zinc\npin,30,\nrod,7.5,\n", &[2]),
        ("item,kg,note\n,kg,\nhex nut,4,zinc\npin,30,\nrod,7.5,\n", &[2]),
        ("Stock\nitem,kg,note\n-,[kg],(text)\nhex nut,4,zinc\npin,30\nrod,7.5\n", &[1, 3]),
        ("item,kg,note\nhex nut,4,zinc\nitem,kg,note\npin,30,\nrod,7.5,\n", &[3]),
        ("item,kg,note\nhex nut,4,zinc\n\u{feff}\"item\",kg,note\npin,30,\nrod,7.5,\n", &[3]),
        ("item,kg,note\n,kg\nhex nut,4,zinc\nitem,kg,note\n,kg\npin,30\nrod,7.5\n", &[2, 4, 5]),
        (
            "# a\n#\nitem,kg,note\n#b\nhex nut,4,zinc\n# c,,\npin,30,\nrod,7.5,\n# d",
            &[1, 2, 4, 6, 9],
        ),
        (
            "# by Ann, Ben, Cy\nitem,kg,note\nhex nut,4,zinc\n# a, b, c\npin,30,\nrod,7.5,\n",
            &[1, 4],
        ),
        ("item,kg,note\nhex nut,4,zinc\n# a,b,c,d\n#see a, b\npin,30,\nrod,7.5,\n", &[3, 4]),
    ];
    for &(file, lines) in cases {
        assert_eq!(import(file, ""), import(CLEAN, ""), "{file}");
        assert_eq!(lines_left_out(file, ""), lines, "{file}");
        match (plan(file, "--strict").err(), lines.first()) {
            (None, None) => {}
            (Some(error), Some(line)) => assert!(error.contains(&format!("line {line}: "))),
            (error, _) => panic!("{file}: --strict gives {error:?}"),
        }
    }
    let long_preamble = "# one, two\n".repeat(400) + CLEAN;
    assert_eq!(import(&long_preamble, ""), import(CLEAN, ""));
    assert_eq!(lines_left_out(&long_preamble, "").len(), 400);
    assert!(plan(format!("Stock\n{CLEAN}"), "--skip 1 --strict").is_ok());
    assert_says("a,b\nx,1\nBy Ann,\n", "", "line 3 is left out as a footer: \"By Ann\"");
    assert_says("a,b,c\nx,1\ny,2,3\n", "", "left off at the end of 1 row, such as line 2");
    assert_says("a,b,c\nx,y\nz,w\nu,v,t\n", "", "left off at the end of 2 rows, such as line 2");
    assert_says("a,b,c\n1,x\n2,y,4\n3,Vlt", "", "line 4 lacks cells and a line break");
}

#[test]
fn units_and_comments_do_not_hide_the_header() {
    for (file, wanted) in [
        ("Log,\nat,t\nhh:mm,°C\n10:00,9.5\n", "{'at':'10:00','t':9.5}"),
        ("n\n[kg]\n1\n# more\nn\n2\n", "{'n':1} {'n':2}"),
        ("# made today\n# x,y\n1,2\n3,4\n", "{'# x':1,'y':2} {'# x':3,'y':4}"),
        ("# by Ann, Ben\nname,town\nann,Brno\n", "{'name':'ann','town':'Brno'}"),
        ("name,kg,note\npin,30\nrod,7\n", "{'name':'pin','kg':30,'note':null} {'name':'rod',"),
    ] {
        assert!(values(file, "").starts_with(wanted), "{file}: {}", values(file, ""));
    }
}

#[test]
fn a_real_row_that_resembles_such_a_line_is_kept() {
    for file in [
        "id,name\n#1,ann\n#2,ben\n",
        "id,name,n\n#1,ann,1\n#2,ben\n#3\n#4,,\n#5,cy,5\n",
        "colour,n\nred,1\n#ff0000,2\n",
        "metric,n\nvisits,9\n# of users,2\n",
        "#,name\n1,ann\n#,ben\n",
        "a,b\nx,1\n\"# quoted\",\ny,2\n",
        "tag\n#rust\n# heading\ntag\nlast one\n",
        "n\nunknown\n1\n2\n",
        "id,name\n1,ann\n2,ben\n3,\n",
        "id,name\n1,ann\n2,ben\n3\n4\n",
        "day,n\n2024-01-30,1\n2024-01-31,\n",
        "name,n\nann,1\nben,\n",
        "name,n\nAnn Lee,1\nBen Ng,\nCy Ott,\n",
        "month,n\nJan 2024,1\nFeb 2024,\n",
        "name,n\nAnn Lee,1\nBen\n",
        "id,n\n#a1,1\n#22\n",
        "name,n\nAnn Lee,1\nBen Ng,\nCy Ott,3\nDi Poe,\n",
        "name,note\nAnn Lee,\nBen Ng,\n",
        "name,n\nann,n/a\nben,2\ncy,3\n",
        "name,n\nann,unknown\nben,2\ncy,3\n",
        "x,y\nn/a,N/A\n1,2\n3,4\n",
        "x,y\n-,?\n1,2\n3,4\n",
        "x,y\n<0.5,(12)\n1,2\n3,4\n",
        "x,y\n,low\n1,2\n3,low\n",
        "at,n\n10:00,off\n11:00,2\n",
        "x,y\ninf,-inf\n1,2\n3,4\n",
        "a,b\nx,y\na,c\n",
        "_key,a\n\"# k\",\n\"_key\",\"a\"\n\"x\",1\n\"last one\",\n",
    ] {
        assert_eq!(import(file, "--strict").len(), file.lines().count() - 1, "{file}");
    }
    assert_says("name,n\nann,1\nben,\n", "", "line 3 fills only its first cell, and is imported");
    assert_says("id,n\n1,1\n#2,2\n", "", "line 3 starts with # but has the cells of a row");
}

#[test]
fn keep_all_makes_data_of_every_line_below_the_header() {
    let file = "town,n\n,many\nPrague,1\n# 2,\ntown,n\nBrno,3\nNew York,\n";
    assert_eq!(lines_left_out(file, ""), [2, 4, 5, 7]);
    assert_eq!(import(file, "--keep-all --strict").len(), 6);
    assert_eq!(values("a,b\n1,2\n3", "--keep-all"), "{'a':1,'b':2} {'a':3,'b':null}");
}

#[test]
fn each_line_is_the_header_a_row_or_named() {
    let cells = &["a", "b c", "1", "2.5", "", "", "#1", "# x", "[kg]", "n/a", " y", "true"];
    let line = vec(select(cells), 1..4).prop_map(|cells| cells.join(","));
    let accepted = std::cell::Cell::new(0);
    seeded(600, vec(line, 1..7), |lines| {
        let file = lines.join("\n") + "\n";
        let Ok(plan) = plan(&file, "") else { return };
        accepted.set(accepted.get() + 1);
        let header = u64::from(!plan.summary().concat().contains("header: none"));
        let filled = lines.iter().filter(|line| line.contains(|letter| letter != ',')).count();
        let named = lines_left_out(&file, "").len() as u64;
        assert_eq!(header + plan.rows + named, filled as u64, "{file}");
    });
    assert!(accepted.get() > 200, "too few files reach the check: {}", accepted.get());
}

//! The messages of watches, and of deletes by prefix.

use kruh_proto::watch::{Cursor, Entry, Listing, News, Poll, State, Topic, Update};

use super::*;

fn cursor() -> Cursor {
    let (known, listing) = (Some(VERSION), Some(Listing { began: VERSION, next: 3 }));
    Cursor { part: prefix(), known, listing, wants_values: true, is_behind: false }
}

fn poll() -> Poll {
    Poll { watch: 5, topic: Topic::new(table(), b"p").unwrap(), cursors: vec![cursor()] }
}

fn updates() -> Vec<Update> {
    let states =
        [State::Deleted, State::Known, State::Value { value: "v".into(), expires_ms: Some(8) }];
    let entries = states.map(|state| Entry { key: key(), version: VERSION, state }).into();
    vec![Update { next: cursor(), listed: Some((1, 2)), entries }]
}

#[test]
fn client_messages_keep_their_bytes() {
    let delete = Operation::DeletePrefix {
        table: table(),
        prefix: "p".into(),
        cursor: Some("c".into()),
        even_if_changed: true,
    };
    assert_pinned("watch operations", &[Operation::Watch(poll()), delete, Operation::Ring]);
}

#[test]
fn answers_keep_their_bytes() {
    let news = News { updates: updates(), obstacle: Some(Error::unavailable("e")) };
    let deleted = Answer::Deleted { keys: 2, cursor: Some("c".into()) };
    assert_pinned("watch answers", &[Answer::News(news), deleted]);
}

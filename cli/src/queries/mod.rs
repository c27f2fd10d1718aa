//! `range` and `topk`.

pub mod args;

use std::ffi::OsString;

use kruh_client::{Algorithm, Explain, Range, Rows, Table, TopK};

use self::args::QueryFlags;
use crate::{
    args::KeyFormat,
    failure::Failure,
    output::{Format, Output, RecordList, SortedBy, note},
};

pub async fn range(
    table: &Table,
    keys: KeyFormat,
    args: args::Range,
    output: &mut Output,
) -> Result<(), Failure> {
    refuse_unused_flags(&args, keys)?;
    let decode = |argument: Option<OsString>| argument.map(|text| keys.decode(&text)).transpose();
    let range = Range::all()
        .with(decode(args.from)?, Range::start)
        .with(decode(args.to)?, Range::end)
        .with(decode(args.prefix)?, Range::prefix)
        .with(decode(args.after)?, Range::after)
        .with(args.cursor, Range::cursor)
        .with(args.by.as_ref(), Range::by)
        .with(args.limit, Range::limit)
        .with(args.query.filter.as_ref(), Range::filter)
        .when(args.text, Range::text)
        .when(args.reverse, Range::reverse)
        .when(args.query.allow_partial, Range::allow_partial)
        .when(args.query.no_snapshot, Range::no_snapshot);
    let hint = match (&args.by, args.text) {
        (None, _) => "",
        (_, false) => "; a number never equals text, and --text makes bounds text",
        (_, true) => "; a number never equals text, and with --text the bounds are text",
    };
    print(table.range(range), args.by.map(SortedBy::Column), hint, &args.query, output).await
}

/// Fails if the range's order, by key or by a column, has no use for a flag that was given.
fn refuse_unused_flags(args: &args::Range, keys: KeyFormat) -> Result<(), Failure> {
    let has_bounds = args.from.is_some() || args.prefix.is_some();
    let cause = match args.by {
        None if args.cursor.is_some() => {
            "--cursor needs --by; a range of keys goes on with --after"
        }
        Some(_) if args.after.is_some() => {
            "--after cannot be used with --by, since that key's row may have changed; give \
             --cursor the \"cursor\" that the last record has with -o json"
        }
        Some(_) if keys.base64 => "--key-base64 cannot be used with --by, whose bounds are no keys",
        Some(_) if args.text && !has_bounds => "--text is about the bounds, and none is given",
        _ => return Ok(()),
    };
    Err(Failure::input(cause))
}

pub async fn top_k(table: &Table, args: args::TopK, output: &mut Output) -> Result<(), Failure> {
    let algorithm = match args.algorithm {
        args::Algorithm::Auto => Algorithm::Auto,
        args::Algorithm::Fd => Algorithm::Fd,
        args::Algorithm::Ta => Algorithm::Ta,
        args::Algorithm::Bpa => Algorithm::Bpa,
        args::Algorithm::Tput => Algorithm::Tput,
    };
    let top_k = TopK::new(args.k)
        .by(args.by)
        .algorithm(algorithm)
        .with(args.query.filter.as_ref(), TopK::filter)
        .when(args.asc, TopK::ascending)
        .when(args.query.allow_partial, TopK::allow_partial)
        .when(args.query.no_snapshot, TopK::no_snapshot);
    let hint = "; only numbers are scores, so text is left out. --by chooses the score";
    print(table.top_k(top_k), Some(SortedBy::Score), hint, &args.query, output).await
}

/// `hint` is for an answer that is empty though there are records.
async fn print(
    mut rows: Rows,
    by: Option<SortedBy>,
    hint: &str,
    flags: &QueryFlags,
    output: &mut Output,
) -> Result<(), Failure> {
    let is_for_people = output.format == Format::Table;
    let mut is_empty = true;
    let mut list = RecordList::new(output, by);
    while let Some(record) = rows.next().await? {
        if let Err(failure) = list.push(&record) {
            // The node may hold the rest of the answer, as when the output goes to `head`.
            rows.close().await;
            return Err(failure);
        }
        is_empty = false;
    }
    list.finish()?;
    output.flush()?;
    if is_empty && is_for_people && !flags.explain {
        match rows.explain().rows_read {
            0 => note("no records"),
            read => note(format_args!("no records among the {read} that were examined{hint}")),
        }
    }
    note_explain(rows.explain(), flags.explain);
    Failure::if_incomplete(rows.missing())
}

/// Tells on stderr how a query ran: all of it with `--explain`, and otherwise only the warnings.
pub fn note_explain(explain: &Explain, in_full: bool) {
    if in_full {
        note(serde_json::json!(explain));
    } else {
        for warning in &explain.warnings {
            note(format_args!("warning: {warning}"));
        }
    }
}

pub async fn has_records(table: &Table) -> Result<bool, Failure> {
    Ok(table.range(Range::all().limit(1)).next().await?.is_some())
}

/// Applies a builder's setting only if its flag was given.
trait Optional: Sized {
    fn with<T>(self, value: Option<T>, set: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => set(self, value),
            None => self,
        }
    }

    fn when(self, is_given: bool, set: impl FnOnce(Self) -> Self) -> Self {
        if is_given { set(self) } else { self }
    }
}

impl Optional for Range {}
impl Optional for TopK {}

//! `shell`: SQL at a prompt.

use std::{
    collections::BTreeSet,
    io::{self, IsTerminal},
    path::PathBuf,
    time::{Duration, Instant},
};

use kruh_client::{Client, Select};
use kruh_types::limits::check_sql_length;
use rustyline::{
    CompletionType, Config, Context, Editor, Helper, Highlighter, Hinter,
    completion::Completer,
    error::ReadlineError,
    history::FileHistory,
    validate::{ValidationContext, ValidationResult, Validator},
};
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    cluster,
    failure::{Exit, Failure},
    output::{Output, count, note},
    queries::note_explain,
    select::print_rows,
};

const PROMPT: &str = "kruh> ";
const HELP: &str = "\
A statement ends with `;`. Tab completes tables and columns, and Ctrl-C cancels.
.tables    list the tables
.explain   turn on or off how each statement ran
.quit      leave, as Ctrl-D does";
const QUITS: [&str; 5] = [".quit", ".exit", "quit", "exit", "\\q"];
const HISTORY_ENTRIES: usize = 1000;
/// The columns of so many tables are completed, as so many rows of each have them.
const COMPLETED_TABLES: usize = 100;
const SAMPLED_ROWS: usize = 20;
/// The prompt does not wait longer than this for names to complete.
const NAMES_WAIT: Duration = Duration::from_secs(2);

/// The names that Tab completes, as SQL spells them.
#[derive(Helper, Highlighter, Hinter, Default)]
struct Names(BTreeSet<String>);

/// At a terminal, an error ends only its statement. In a script, it ends the shell with its exit code.
pub async fn run(client: &Client, output: &mut Output) -> Result<(), Failure> {
    let is_interactive = io::stdin().is_terminal();
    let config =
        Config::builder().completion_type(CompletionType::List).max_history_size(HISTORY_ENTRIES);
    let mut editor =
        Editor::<Names, FileHistory>::with_config(config.map_err(Failure::input)?.build())
            .map_err(Failure::input)?;
    let history = history_path().filter(|_| is_interactive);
    let mut names = Names::default();
    if is_interactive {
        note("Type SQL that ends with `;`, or `.help`.");
        // There is no history at first.
        let _ = history.as_ref().map(|path| editor.load_history(path));
        let _ = tokio::time::timeout(NAMES_WAIT, names.learn(client)).await;
    }
    editor.set_helper(Some(names));
    let mut explains = false;
    let mut unfinished = String::new();
    loop {
        let mut is_at_end = false;
        let input = match editor.readline(if is_interactive { PROMPT } else { "" }) {
            Ok(input) => input,
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => {
                is_at_end = true;
                ";".to_owned()
            }
            Err(error) => return Err(Failure::input(format!("cannot read the input: {error}"))),
        };
        if let Some(path) = history.as_ref().filter(|_| !is_at_end)
            && let Err(error) =
                editor.add_history_entry(&input).and_then(|_| editor.append_history(path))
        {
            note(format_args!("cannot save the history in {}: {error}", path.display()));
        }
        let outcome = match input.trim() {
            command if unfinished.is_empty() && QUITS.contains(&command) => return Ok(()),
            command if !unfinished.trim().is_empty() || !command.starts_with('.') => {
                unfinished += &format!("{input}\n");
                let (statements, rest) = split(&unfinished);
                let outcome = run_all(client, &statements, explains, is_interactive, output).await;
                check_sql_length(rest.as_bytes())?;
                unfinished = rest.to_owned();
                outcome
            }
            ".tables" => cluster::tables(client, output).await,
            ".explain" => {
                explains = !explains;
                Ok(())
            }
            ".help" => HELP.lines().try_for_each(|line| output.line(line)),
            _ => Err(Failure::input("there is no such command; `.help` lists them")),
        };
        output.flush()?;
        match outcome {
            Err(failure) if is_interactive && failure.exit != Exit::Unread => {
                note(format_args!("error: {}", failure.message))
            }
            outcome => outcome?,
        }
        if is_at_end {
            return if unfinished.is_empty() {
                Ok(())
            } else {
                Err(Failure::input("the input ends within quotes or a comment"))
            };
        }
    }
}

fn history_path() -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(".kruh_history"))
}

async fn run_all(
    client: &Client,
    statements: &[&str],
    explains: bool,
    is_timed: bool,
    output: &mut Output,
) -> Result<(), Failure> {
    let mut interrupts = signal(SignalKind::interrupt()).map_err(Failure::input)?;
    for sql in statements {
        let began = Instant::now();
        let mut selection = client.query(sql.trim());
        let printed = tokio::select! {
            printed = print_rows(&mut selection, output) => printed,
            _ = interrupts.recv() => {
                Err(Failure::new(Exit::Interrupted, "cancelled; a statement that changes rows may still take effect"))
            }
        };
        let explain = selection.explain().clone();
        selection.close().await;
        output.flush()?;
        let rows = printed?;
        note_explain(&explain, explains);
        if is_timed {
            note(format_args!(
                "{} in {:.1} ms",
                count(rows, "row", "rows"),
                began.elapsed().as_secs_f64() * 1000.0
            ));
        }
    }
    Ok(())
}

/// The statements that end with `;`, and what follows them unless that is only space and comments.
fn split(text: &str) -> (Vec<&str>, &str) {
    const ENCLOSING: [(&str, &str); 6] =
        [("--", "\n"), ("/*", "*/"), ("'", "'"), ("\"", "\""), ("`", "`"), ("[", "]")];
    let mut statements = Vec::new();
    let mut start = None;
    let mut rest = text;
    while let Some(next) = rest.chars().next() {
        let place = text.len() - rest.len();
        let enclosing = ENCLOSING.iter().find(|(open, _)| rest.starts_with(open));
        let is_comment = enclosing.is_some_and(|(open, _)| open.len() == 2);
        if next == ';' {
            statements.extend(start.take().map(|start| &text[start..place]));
        } else if !is_comment && !next.is_whitespace() {
            start.get_or_insert(place);
        }
        rest = match enclosing {
            None => &rest[next.len_utf8()..],
            Some((open, close)) => match rest[open.len()..].split_once(close) {
                Some((_, after)) => after,
                None if *close == "\n" => "",
                None => return (statements, &text[start.unwrap_or(place)..]),
            },
        };
    }
    (statements, start.map_or("", |start| &text[start..]))
}

impl Names {
    async fn learn(&mut self, client: &Client) -> Result<(), kruh_client::Error> {
        let tables = client.tables().await?;
        self.0.extend(tables.iter().map(|table| spelt(&table.table)));
        for table in tables.iter().take(COMPLETED_TABLES) {
            let sample =
                Select::new(format!("SELECT * FROM \"{}\" LIMIT {SAMPLED_ROWS}", table.table));
            let mut selection = client.query(sample);
            let columns = selection.columns().await?.iter();
            self.0.extend(
                columns.filter(|name| !name.contains(char::is_control)).map(|name| spelt(name)),
            );
        }
        Ok(())
    }
}

fn is_in_word(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

fn spelt(name: &str) -> String {
    let is_word = name.chars().all(is_in_word) && !name.starts_with(char::is_numeric);
    if is_word { name.to_owned() } else { format!("\"{}\"", name.replace('"', "\"\"")) }
}

impl Completer for Names {
    type Candidate = String;

    fn complete(
        &self,
        line: &str,
        end: usize,
        _: &Context,
    ) -> rustyline::Result<(usize, Vec<String>)> {
        let before = line[..end].trim_end_matches(is_in_word);
        let typed = line[before.len()..end].to_lowercase();
        let matches = self
            .0
            .iter()
            .filter(|name| name.trim_start_matches('"').to_lowercase().starts_with(&typed));
        Ok((before.trim_end_matches('"').len(), matches.cloned().collect()))
    }
}

impl Validator for Names {
    fn validate(&self, context: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        let input = context.input();
        let is_piped = !io::stdin().is_terminal();
        let is_whole = is_piped
            || QUITS.contains(&input.trim())
            || input.trim_start().starts_with('.')
            || split(input).1.is_empty();
        Ok(if is_whole { ValidationResult::Valid(None) } else { ValidationResult::Incomplete })
    }
}

#[test]
fn only_a_semicolon_outside_quotes_and_comments_ends_a_statement() {
    assert_eq!(
        split("a ';''' /* ; */ \"ž;\";; b -- ;\n; -- c"),
        (vec!["a ';''' /* ; */ \"ž;\"", "b -- ;\n"], "")
    );
    assert_eq!(split("a; b 'c;"), (vec!["a"], "b 'c;"));
    assert_eq!(split(" /* a;"), (vec![], "/* a;"));
}

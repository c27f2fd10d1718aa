//! Which flags apply to which command. A typed flag that would be ignored is an error, since
//! whoever typed it expects it to have an effect.

use std::ffi::OsString;

use clap::{Arg, ArgMatches, parser::ValueSource};

use crate::{
    args::{Args, Command, Delete},
    backup::Backup,
    failure::Failure,
    index::Index,
    output::Format,
};

/// The global flags, by what they are for.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Group {
    Connection,
    Table,
    Output,
    Keys,
}

impl Group {
    fn of(flag: &Arg) -> Option<Self> {
        match flag.get_long()? {
            "node" | "timeout" | "secret-file" | "token-file" => Some(Self::Connection),
            "table" => Some(Self::Table),
            "output" => Some(Self::Output),
            "key-base64" => Some(Self::Keys),
            _ => None,
        }
    }
}

/// The global flags that a command uses. A test sees to it that every command is listed.
fn groups_used_by(command: &str) -> Option<&'static [Group]> {
    use Group::{Connection, Keys, Output, Table};
    match command {
        "put" | "get" | "delete" | "expire" | "add" | "watch" | "range" | "locate" => {
            Some(&[Connection, Table, Output, Keys])
        }
        "txn" | "topk" | "import" | "export" | "drop" | "index create" | "index drop"
        | "index list" => Some(&[Connection, Table, Output]),
        "query" | "shell" | "tables" | "backup" | "restore" | "status" | "bench" | "recover"
        | "scrub" | "token create" | "token list" | "token revoke" => Some(&[Connection, Output]),
        "wait" | "leave" => Some(&[Connection]),
        "secret create" | "completions" | "man-pages" => Some(&[]),
        _ => None,
    }
}

fn uses(command: &str, flag: &Arg) -> bool {
    let groups = groups_used_by(command).unwrap_or_default();
    Group::of(flag).is_some_and(|group| groups.contains(&group))
}

fn why_unused(command: &str, group: Option<Group>) -> &'static str {
    match (group, command) {
        (Some(Group::Table), "token create") => "--tables holds a token to some tables",
        (Some(Group::Table), "token list" | "token revoke") => "tokens belong to the cluster",
        (Some(Group::Table), "query" | "shell") => "a statement names its tables behind FROM",
        (Some(Group::Table), "backup" | "restore") => {
            "a backup has every table; `export` and `import` move one"
        }
        (Some(Group::Table), "bench") => "it makes a table of its own",
        (Some(Group::Table), _) => "it does not work on one table",
        (Some(Group::Connection), _) => "it needs no cluster",
        (Some(Group::Output), _) => "it prints no result that has a format",
        (Some(Group::Keys), _) => "none of its arguments is a key",
        (None, _) => "it has no effect there",
    }
}

/// The error for a flag that `command` would ignore.
pub fn ignored(flag: &str, command: &str, reason: &str) -> Failure {
    Failure::input(format!("{flag} does not apply to `{command}`: {reason}"))
}

/// Takes the global flags out of the help of the commands that refuse them.
pub fn hide_unused(root: clap::Command) -> clap::Command {
    let globals: Vec<Arg> = root.get_arguments().cloned().collect();
    root.mut_subcommands(|command| hide_unused_in(command, "", &globals))
}

fn hide_unused_in(command: clap::Command, parent: &str, globals: &[Arg]) -> clap::Command {
    let name = format!("{parent}{}", command.get_name());
    if command.has_subcommands() {
        let parent = format!("{name} ");
        return command.mut_subcommands(|command| hide_unused_in(command, &parent, globals));
    }
    let unused = globals.iter().filter(|flag| !uses(&name, flag));
    command.args(unused.map(|flag| flag.clone().hide(true)))
}

/// Fails if a flag was typed that the command would ignore. `root` has parsed `matches`.
pub fn check(root: &clap::Command, matches: &ArgMatches, args: &Args) -> Result<(), Failure> {
    let command = command_name(matches);
    for flag in root.get_arguments().filter(|flag| flag.is_global_set()) {
        if is_typed(matches, flag.get_id().as_str()) && !uses(&command, flag) {
            let reason = why_unused(&command, Group::of(flag));
            return Err(ignored(&spelling(flag), &command, reason));
        }
    }
    check_mode(args, matches)
}

/// Some flags apply to a command only in some of its forms. Those that depend on a file's content
/// are checked where it is read.
fn check_mode(args: &Args, matches: &ArgMatches) -> Result<(), Failure> {
    let names_table = is_typed(matches, "table");
    let names_format = is_typed(matches, "output");
    let refusal = match &args.command {
        Command::Delete(Delete { key: Some(_), yes: true, .. }) => {
            ignored("--yes", "delete KEY", "only `delete --prefix` asks first")
        }
        Command::Txn(_) if args.output == Format::Csv => {
            ignored("-o csv", "txn", "its answer is JSON")
        }
        Command::Watch { prefix: None } if args.key_base64 => {
            ignored("--key-base64", "watch", "without --prefix, none of its arguments is a key")
        }
        Command::Range(range) if args.key_base64 && range.by.is_none() => {
            if range.from.is_some() || range.prefix.is_some() || range.after.is_some() {
                return Ok(());
            }
            ignored("--key-base64", "range", "no key is given")
        }
        Command::Index(Index::List { all: true }) if names_table => {
            ignored("-t/--table", "index list --all", "it lists the indexes of every table")
        }
        Command::Drop { name: Some(name), .. }
            if names_table && !name.eq_ignore_ascii_case(&args.table) =>
        {
            let reason = format!("two tables are named, {name} and {}", args.table);
            ignored("-t/--table", "drop TABLE", &reason)
        }
        // `kruh drop $TABLE --yes` ends up here when the variable is unset.
        Command::Drop { name: None, .. } if !names_table => {
            Failure::input("`drop` needs the table's name, as in `kruh drop default`")
        }
        Command::Export(export)
            if export.path().is_none() && names_format && args.output == Format::Table =>
        {
            ignored("-o/--output table", "export", "it writes JSON Lines, or CSV with `-o csv`")
        }
        Command::Backup(Backup { file, .. }) if file == "-" && names_format => {
            ignored("-o/--output", "backup -", "stdout carries the backup")
        }
        Command::Backup(Backup { file, overwrite: true, .. }) if file == "-" => {
            ignored("--overwrite", "backup -", "it replaces no file")
        }
        _ => return Ok(()),
    };
    Err(refusal)
}

/// Of a flag that stands both before and behind the command, clap keeps only the last. That suits
/// an alias with a `--timeout`, but two tables are a mistake.
pub fn check_one_table(root: clap::Command, words: &[OsString]) -> Result<(), Failure> {
    fn add_to_subcommands(command: clap::Command, flag: &Arg) -> clap::Command {
        command.mut_subcommands(|command| add_to_subcommands(command.arg(flag), flag))
    }
    // With a flag of its own at each level, every value is kept.
    let root = root.mut_arg("table", |flag| flag.global(false));
    let flag = root.get_arguments().find(|flag| flag.get_id() == "table").cloned();
    let root = add_to_subcommands(root, &flag.expect("it is a global flag"));
    let matches = root.try_get_matches_from(words).map_err(Failure::input)?;

    let mut tables = Vec::<&String>::new();
    for level in levels(&matches).filter(|level| is_typed(level, "table")) {
        tables.extend(level.get_one::<String>("table"));
    }
    tables.dedup_by(|left, right| left.eq_ignore_ascii_case(right));
    match tables[..] {
        [first, second, ..] => Err(Failure::input(format!(
            "`{}` works on one table, and -t/--table names both {first} and {second}",
            command_name(&matches)
        ))),
        _ => Ok(()),
    }
}

/// A value from the environment or a default is not typed.
pub fn is_typed(matches: &ArgMatches, id: &str) -> bool {
    matches.value_source(id) == Some(ValueSource::CommandLine)
}

/// The matches of `kruh` itself, and of each subcommand below it.
fn levels(matches: &ArgMatches) -> impl Iterator<Item = &ArgMatches> {
    std::iter::successors(Some(matches), |level| level.subcommand().map(|(_, below)| below))
}

/// The command's whole name, such as `token create`.
fn command_name(matches: &ArgMatches) -> String {
    let names: Vec<_> = levels(matches).filter_map(ArgMatches::subcommand_name).collect();
    names.join(" ")
}

fn spelling(flag: &Arg) -> String {
    let long = flag.get_long().unwrap_or_default();
    match flag.get_short() {
        Some(short) => format!("-{short}/--{long}"),
        None => format!("--{long}"),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    const GLOBALS: [(&str, &str); 7] = [
        ("--node", "--node a:1"),
        ("--timeout", "--timeout 10s"),
        ("--secret-file", "--secret-file secret"),
        ("--token-file", "--token-file token"),
        ("--table", "-t default"),
        ("--output", "-o json"),
        ("--key-base64", "--key-base64"),
    ];
    const ALL: &[&str] = &[
        "--node",
        "--timeout",
        "--secret-file",
        "--token-file",
        "--table",
        "--output",
        "--key-base64",
    ];
    /// Each command with its arguments, and the global flags that it refuses.
    const COMMANDS: &[(&str, &str, &[&str])] = &[
        ("put", "k v", &[]),
        ("get", "k", &[]),
        ("expire", "k never", &[]),
        ("delete", "k", &[]),
        ("add", "k 1", &[]),
        ("txn", "file", &["--key-base64"]),
        ("watch", "--prefix k", &[]),
        ("range", "a b", &[]),
        ("topk", "3", &["--key-base64"]),
        ("query", "-", &["--table", "--key-base64"]),
        ("import", "file", &["--key-base64"]),
        ("export", "", &["--key-base64"]),
        ("index create", "c", &["--key-base64"]),
        ("index drop", "c", &["--key-base64"]),
        ("index list", "", &["--key-base64"]),
        ("shell", "", &["--table", "--key-base64"]),
        ("tables", "", &["--table", "--key-base64"]),
        ("drop", "default", &["--key-base64"]),
        ("backup", "file", &["--table", "--key-base64"]),
        ("restore", "file", &["--table", "--key-base64"]),
        ("status", "", &["--table", "--key-base64"]),
        ("wait", "--nodes 1", &["--table", "--output", "--key-base64"]),
        ("locate", "k", &[]),
        ("leave", "", &["--table", "--output", "--key-base64"]),
        ("bench", "", &["--table", "--key-base64"]),
        ("recover", "", &["--table", "--key-base64"]),
        ("scrub", "", &["--table", "--key-base64"]),
        ("secret create", "", ALL),
        ("token create", "--role read", &["--table", "--key-base64"]),
        ("token list", "", &["--table", "--key-base64"]),
        ("token revoke", "id", &["--table", "--key-base64"]),
        ("completions", "bash", ALL),
        ("man-pages", "folder", ALL),
    ];

    /// The message with which the line is refused.
    fn refusal(line: &str) -> Option<String> {
        let words = ["kruh"].into_iter().chain(line.split_whitespace());
        Args::read(words.map(Into::into).collect()).err().map(|failure| failure.message)
    }

    /// The commands that can be run, by their whole names.
    fn leaves(command: &clap::Command) -> Vec<(String, &clap::Command)> {
        let mut found = Vec::new();
        for below in command.get_subcommands() {
            if !below.has_subcommands() {
                found.push((below.get_name().to_owned(), below));
            }
            for (name, leaf) in leaves(below) {
                found.push((format!("{} {name}", below.get_name()), leaf));
            }
        }
        found
    }

    #[test]
    fn every_command_uses_or_refuses_every_global_flag() {
        let root = hide_unused(Args::command());
        let globals: Vec<_> = root.get_arguments().filter_map(Arg::get_long).collect();
        assert_eq!(globals.len(), GLOBALS.len(), "a new global flag needs a case: {globals:?}");
        assert_eq!(leaves(&root).len(), COMMANDS.len(), "each command needs a case");

        for (name, command) in leaves(&root) {
            assert!(groups_used_by(&name).is_some(), "`{name}` does not list its global flags");
            let (_, arguments, refused) = COMMANDS.iter().find(|case| case.0 == name).unwrap();
            assert_eq!(refusal(&format!("{name} {arguments}")), None);
            for (flag, typed) in GLOBALS {
                let is_refused = refused.contains(&flag);
                let before = format!("{typed} {name} {arguments}");
                let behind = format!("{name} {arguments} {typed}");
                for line in [before, behind] {
                    let message = refusal(&line);
                    assert_eq!(message.is_some(), is_refused, "{line}: {message:?}");
                    let wanted = format!("{flag} does not apply to `{name}`");
                    assert!(message.is_none_or(|message| message.contains(&wanted)), "{line}");
                }
                let hides = |own: &Arg| own.is_hide_set() && own.get_long() == Some(&flag[2..]);
                assert_eq!(command.get_arguments().any(hides), is_refused, "{name}: {flag}");
            }
        }
    }

    #[test]
    fn a_flag_is_refused_in_the_forms_of_a_command_that_ignore_it() {
        for (line, wanted) in [
            ("token create --role read -t orders", "--tables holds a token"),
            ("token -t orders create --role read", "--tables holds a token"),
            ("delete k --yes", "--yes does not apply to `delete KEY`"),
            ("watch --key-base64", "--key-base64 does not apply to `watch`"),
            ("range --key-base64", "--key-base64 does not apply to `range`"),
            ("index list --all -t t", "--table does not apply to `index list --all`"),
            ("drop t -t default --yes", "two tables are named, t and default"),
            ("drop --yes", "needs the table's name"),
            ("-t a put k v -t b", "`put` works on one table, and -t/--table names both a and b"),
            ("index -t a list -t b", "names both a and b"),
            ("export -o table", "--output table does not apply to `export`"),
            ("backup - -o json", "--output does not apply to `backup -`"),
            ("backup - --overwrite", "--overwrite does not apply to `backup -`"),
            ("put k -", "kruh put KEY -- -"),
        ] {
            let message = refusal(line).unwrap_or_default();
            assert!(message.contains(wanted), "{line}: {message}");
        }
        for line in [
            "delete --prefix p --yes",
            "range --after YQ== --key-base64",
            "drop T -t t",
            "drop -t default",
            "-t a put k v -t A",
            "--timeout 9 get k --timeout 1",
            "export file -o table",
            "put k -- -",
        ] {
            assert_eq!(refusal(line), None, "{line}");
        }
    }
}

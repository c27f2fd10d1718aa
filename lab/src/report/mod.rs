//! Results, as a table, JSON or CSV.

mod plot;

use std::io::{self, Write};

use clap::ValueEnum;
use serde_json::{Map, Value};

pub use self::plot::plot;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Table,
    Json,
    Csv,
}

/// What one run came to.
#[derive(Default, PartialEq, Debug)]
pub struct Measures {
    pub figures: Vec<(&'static str, f64)>,
    pub trace: Vec<String>,
}

impl Measures {
    pub fn add(&mut self, name: &'static str, value: f64) {
        self.figures.push((name, (value * 1e4).round() / 1e4));
    }

    pub fn add_first(&mut self, name: &'static str, value: f64) {
        self.figures.insert(0, (name, value));
    }

    pub fn keep_only(&mut self, names: &[&str]) {
        self.figures.retain(|(name, _)| names.contains(name));
    }

    pub fn get(&self, name: &str) -> Option<f64> {
        self.figures.iter().find(|(held, _)| *held == name).map(|&(_, value)| value)
    }
}

pub struct Line {
    pub system: &'static str,
    pub nodes: usize,
    pub measures: Measures,
}

/// What all lines of a comparison were measured under. Saved results need it to be told apart.
pub struct Conditions {
    pub seed: u64,
    pub fail: f64,
    pub churn: f64,
}

impl Conditions {
    fn fields(&self) -> [(&'static str, Value); 3] {
        [("seed", self.seed.into()), ("fail", self.fail.into()), ("churn", self.churn.into())]
    }
}

pub fn print(
    lines: &[Line],
    conditions: &Conditions,
    format: Format,
    out: &mut dyn Write,
) -> io::Result<()> {
    match format {
        _ if lines.is_empty() => Ok(()),
        Format::Json => {
            lines.iter().try_for_each(|line| writeln!(out, "{}", to_json(line, conditions)))
        }
        Format::Table => write_traces(lines, out).and_then(|()| write_table(lines, out)),
        Format::Csv => {
            write_traces(lines, &mut io::stderr())?;
            let mut rows = cells(lines, |value| value.to_string());
            for (name, value) in conditions.fields() {
                rows[0].push(name.to_owned());
                rows[1..].iter_mut().for_each(|row| row.push(value.to_string()));
            }
            // No cell has a comma or a quote.
            rows.iter().try_for_each(|row| writeln!(out, "{}", row.join(",")))
        }
    }
}

fn to_json(Line { system, nodes, measures }: &Line, conditions: &Conditions) -> Value {
    let mut object =
        Map::from_iter([("system".into(), (*system).into()), ("nodes".into(), (*nodes).into())]);
    object.extend(measures.figures.iter().map(|&(name, value)| (name.into(), value.into())));
    object.extend(conditions.fields().map(|(name, value)| (name.into(), value)));
    if !measures.trace.is_empty() {
        object.insert("trace".into(), measures.trace.clone().into());
    }
    object.into()
}

fn write_traces(lines: &[Line], out: &mut dyn Write) -> io::Result<()> {
    let mut traced = lines.iter().filter(|line| !line.measures.trace.is_empty());
    traced.try_for_each(|line| {
        writeln!(
            out,
            "{} with {} nodes: {}\n",
            line.system,
            line.nodes,
            line.measures.trace.join("\n")
        )
    })
}

fn write_table(lines: &[Line], out: &mut dyn Write) -> io::Result<()> {
    let rows = cells(lines, short);
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    for row in &rows {
        let figures =
            row.iter().zip(&widths).skip(1).map(|(cell, &width)| format!("  {cell:>width$}"));
        writeln!(
            out,
            "{:width$}{}",
            row[0],
            figures.collect::<String>().trim_end(),
            width = widths[0]
        )?;
    }
    Ok(())
}

/// About three digits.
fn short(value: f64) -> String {
    let decimals = match value {
        _ if value.fract() == 0.0 => 0,
        ..1.0 => 3,
        ..10.0 => 2,
        ..100.0 => 1,
        _ => 0,
    };
    format!("{value:.decimals$}")
}

/// With a header. A measure that a system lacks is empty.
fn cells(lines: &[Line], spell: fn(f64) -> String) -> Vec<Vec<String>> {
    let mut names = Vec::new();
    for (name, _) in lines.iter().flat_map(|line| &line.measures.figures) {
        names.extend((!names.contains(name)).then_some(*name));
    }
    let header = ["system", "nodes"].iter().chain(&names).map(ToString::to_string).collect();
    let row = |line: &Line| {
        let figures =
            names.iter().map(|name| line.measures.get(name).map(spell).unwrap_or_default());
        [line.system.to_owned(), line.nodes.to_string()].into_iter().chain(figures).collect()
    };
    [header].into_iter().chain(lines.iter().map(row)).collect()
}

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

/// The results of one run.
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

/// What all lines of a comparison were measured under. Saved results carry these, so that they can
/// be told apart.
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
    if lines.is_empty() {
        return Ok(());
    }
    match format {
        Format::Json => write_json(lines, conditions, out),
        Format::Table => {
            write_traces(lines, out)?;
            write_table(lines, out)
        }
        Format::Csv => {
            write_traces(lines, &mut io::stderr())?;
            write_csv(lines, conditions, out)
        }
    }
}

fn write_json(lines: &[Line], conditions: &Conditions, out: &mut dyn Write) -> io::Result<()> {
    for Line { system, nodes, measures } in lines {
        let mut object = Map::new();
        object.insert("system".into(), (*system).into());
        object.insert("nodes".into(), (*nodes).into());
        object.extend(measures.figures.iter().map(|&(name, value)| (name.into(), value.into())));
        object.extend(conditions.fields().map(|(name, value)| (name.into(), value)));
        if !measures.trace.is_empty() {
            object.insert("trace".into(), measures.trace.clone().into());
        }
        writeln!(out, "{}", Value::Object(object))?;
    }
    Ok(())
}

fn write_csv(lines: &[Line], conditions: &Conditions, out: &mut dyn Write) -> io::Result<()> {
    let mut rows = cells(lines, |value| value.to_string());
    for (name, value) in conditions.fields() {
        rows[0].push(name.to_owned());
        for row in &mut rows[1..] {
            row.push(value.to_string());
        }
    }
    // No cell has a comma or a quote, so none needs quoting.
    for row in rows {
        writeln!(out, "{}", row.join(","))?;
    }
    Ok(())
}

fn write_traces(lines: &[Line], out: &mut dyn Write) -> io::Result<()> {
    for Line { system, nodes, measures } in lines {
        if !measures.trace.is_empty() {
            writeln!(out, "{system} with {nodes} nodes: {}\n", measures.trace.join("\n"))?;
        }
    }
    Ok(())
}

fn write_table(lines: &[Line], out: &mut dyn Write) -> io::Result<()> {
    let rows = cells(lines, short);
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    for row in &rows {
        let mut figures = String::new();
        for (cell, &width) in row.iter().zip(&widths).skip(1) {
            figures += &format!("  {cell:>width$}");
        }
        writeln!(out, "{:width$}{}", row[0], figures.trim_end(), width = widths[0])?;
    }
    Ok(())
}

/// Formats a value with about three significant digits.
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

/// A header, and a row for each line. The cell of a measure that a system lacks is empty.
fn cells(lines: &[Line], format_value: fn(f64) -> String) -> Vec<Vec<String>> {
    let mut names = Vec::new();
    for (name, _) in lines.iter().flat_map(|line| &line.measures.figures) {
        if !names.contains(name) {
            names.push(*name);
        }
    }
    let header = ["system", "nodes"].iter().chain(&names).map(ToString::to_string).collect();
    let mut rows = vec![header];
    for line in lines {
        let mut row = vec![line.system.to_owned(), line.nodes.to_string()];
        for name in &names {
            row.push(line.measures.get(name).map(format_value).unwrap_or_default());
        }
        rows.push(row);
    }
    rows
}

//! What `--explain` shows: the steps that a query took, and the rows that came out of each.

use std::collections::{BTreeMap, BTreeSet};

use kruh_proto::{Id, codec, report::Explain};
use kruh_sql::{Expr, plan::PhysicalPlan, run::Operator};
use serde::Serialize;

use crate::router::Traffic;

/// A long condition is shown up to here.
const SHOWN_CHARS: usize = 200;

/// Stages sort in the order in which they are shown.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Step(usize, Part),
    Group,
    Sort,
    /// An operator of a stage that this node computes.
    Computed(usize),
    Answer,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Part {
    Read,
    Join,
}

#[derive(Default)]
pub(crate) struct Report {
    /// The name of the method of a range or top-k query, which is shown in place of stages.
    pub method: Option<&'static str>,
    /// The number of the statement's stage that is running.
    number: usize,
    /// Each stage with its method in a word, what it works on, and its rows.
    stages: BTreeMap<(usize, Stage), (&'static str, String, u64)>,
    pub nodes: BTreeSet<Id>,
    pub totals: Explain,
}

impl Report {
    /// Forgets the stages, but not the work that went into them.
    pub fn restart(&mut self) {
        self.stages.clear();
    }

    pub fn begin(&mut self, stage: Stage, method: &'static str, subject: String) {
        self.stages.insert((self.number, stage), (method, subject, 0));
    }

    pub fn begin_program_stage(&mut self, number: usize) {
        self.number = number;
    }

    /// Begins the last line of a statement's stage.
    pub fn begin_result(&mut self, is_answer: bool, how: &str) {
        if is_answer {
            self.begin(Stage::Answer, "answer", how.to_owned());
        } else {
            self.begin(
                Stage::Answer,
                "stage",
                format!("{} {how}", self.number + 1).trim_end().to_owned(),
            );
        }
    }

    pub fn computed(&mut self, operators: Vec<Operator>, rows: u64, is_answer: bool) {
        for (place, Operator { method, subject, rows }) in operators.into_iter().enumerate() {
            self.stages
                .insert((self.number, Stage::Computed(place)), (method, shorten(subject), rows));
        }
        self.begin_result(is_answer, "");
        self.set(Stage::Answer, rows);
    }

    pub fn begin_read(
        &mut self,
        physical: &PhysicalPlan,
        step: usize,
        method: &'static str,
        how: &str,
    ) {
        let source = physical.source(step);
        let mut alias = String::new();
        if !source.label.eq_ignore_ascii_case(&source.table.to_string()) {
            alias = format!(" as {}", shorten(&source.label));
        }
        let filter = source.filter.as_ref().map(|filter| format!(" where {}", shorten(filter)));
        let subject =
            format!("{}{alias}{}{}", source.table, shorten(how), filter.unwrap_or_default());
        self.begin(Stage::Step(step, Part::Read), method, subject);
    }

    pub fn begin_join(&mut self, physical: &PhysicalPlan, number: usize, method: &'static str) {
        let step = &physical.steps[number];
        let source = physical.source(number);
        let keys = step.earlier_keys.iter().zip(&step.own_keys);
        let keys = keys.map(|(earlier, own)| Expr::equality(earlier.clone(), own.clone()));
        let clause = |word: &str, conditions: Vec<Expr>| {
            let condition = Expr::all(conditions).map(|all| shorten(physical.plan.show(&all)));
            condition.map(|condition| format!(" {word} {condition}")).unwrap_or_default()
        };
        let subject = format!(
            "{}join {}{}{}",
            if source.is_optional { "left " } else { "" },
            shorten(&source.label),
            clause("on", keys.chain(step.on.iter().cloned()).collect()),
            clause("where", step.conditions.clone())
        );
        self.begin(Stage::Step(number, Part::Join), method, subject);
    }

    pub fn count(&mut self, stage: Stage, rows: u64) {
        if let Some((_, _, total)) = self.stages.get_mut(&(self.number, stage)) {
            *total = total.saturating_add(rows);
        }
    }

    pub fn set(&mut self, stage: Stage, rows: u64) {
        self.stages.entry((self.number, stage)).and_modify(|(_, _, total)| *total = rows);
    }

    /// Counts requests that went on side by side.
    pub fn spent(&mut self, traffic: impl IntoIterator<Item = Traffic>) {
        let mut max_rounds = 0;
        for Traffic { nodes, rounds, bytes, rows } in traffic {
            self.nodes.extend(nodes);
            max_rounds = max_rounds.max(rounds);
            self.totals.bytes += bytes;
            self.totals.rows_read = self.totals.rows_read.saturating_add(rows);
        }
        self.totals.rounds += max_rounds;
    }

    /// Counts one node's answer.
    pub fn received(&mut self, from: Id, answer: &impl Serialize, rows_read: u64) {
        self.nodes.insert(from);
        self.totals.bytes += codec::encoded_len(answer) as u64;
        self.totals.rows_read = self.totals.rows_read.saturating_add(rows_read);
    }

    pub fn explain(&self) -> Explain {
        let mut explain = self.totals.clone();
        explain.nodes = self.nodes.len() as u64;
        if let Some(method) = self.method {
            explain.plan = method.to_owned();
            return explain;
        }
        let planned = self.stages.iter().filter(|((_, stage), _)| *stage != Stage::Answer);
        explain.plan = planned.map(|(_, (method, ..))| *method).collect::<Vec<_>>().join(", ");

        let line = |(method, subject, rows): &(&str, String, u64)| {
            let space = if subject.is_empty() { "" } else { " " };
            format!("{method}{space}{subject}: {rows} row{}", if *rows == 1 { "" } else { "s" })
        };
        explain.steps = self.stages.values().map(line).collect();
        explain
    }
}

pub(crate) fn shorten(text: impl ToString) -> String {
    let mut text = text.to_string();
    if let Some((end, _)) = text.char_indices().nth(SHOWN_CHARS) {
        text.replace_range(end.., "…");
    }
    text
}

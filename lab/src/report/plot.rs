//! Draws a panel for each of some measures: lines for a sweep, and otherwise bars.

use std::path::Path;

use anyhow::Result;
use plotters::{
    coord::{
        Shift,
        ranged1d::{DefaultFormatting, KeyPointHint},
        types::RangedCoordf64,
    },
    element::DashedPathElement,
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use super::{Conditions, Line, short};

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

const PANELS: usize = 4;
const WIDTH: u32 = 960;
const FONT: (&str, u32) = ("sans-serif", 15);
const TITLE: (&str, u32) = ("sans-serif", 19);
const ROW_HEIGHT: u32 = 20;
const LEGEND_COLUMNS: usize = 4;
/// Okabe and Ito's palette, which the colour-blind can tell apart. Further systems take the same
/// colours again, dashed.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

struct Series<'a> {
    name: String,
    lines: Vec<&'a Line>,
}

/// Turns values into lengths: by their logarithms if they span a wide range.
struct Scale {
    is_log: bool,
    /// The axis's ends, which are logarithms if `is_log`.
    start: f64,
    end: f64,
}

impl Scale {
    fn of(values: impl Iterator<Item = f64> + Clone) -> Self {
        let min = values.clone().fold(f64::MAX, f64::min);
        let max = values.fold(0.0, f64::max);
        if min > 0.0 && max > (30.0 * min).max(1.0) {
            Self { is_log: true, start: (0.9 * min).log10().floor(), end: max.log10() + 0.05 }
        } else {
            Self { is_log: false, start: 0.0, end: if max > 0.0 { 1.05 * max } else { 1.0 } }
        }
    }

    fn place(&self, value: f64) -> f64 {
        if self.is_log { value.log10() } else { value }
    }

    fn label(&self, place: f64) -> String {
        let value = if self.is_log { 10_f64.powf(place) } else { place };
        ((value * 1e4).round() / 1e4).to_string()
    }

    fn title(&self, measure: &str) -> String {
        if self.is_log { format!("{measure}, log scale") } else { measure.to_owned() }
    }
}

/// Draws as many of `measures` as there are panels, and prefers those in which the lines differ.
pub fn plot(lines: &[Line], conditions: &Conditions, measures: &[&str], path: &Path) -> Result<()> {
    let mut measures = measures.to_vec();
    measures.sort_by_key(|name| {
        lines.iter().all(|line| line.measures.get(name) == lines[0].measures.get(name))
    });
    measures.truncate(PANELS);
    let first_c = lines[0].measures.get("c");
    let is_by_c = lines
        .iter()
        .any(|line| line.system == lines[0].system && line.measures.get("c") != first_c);
    let mut all: Vec<Series> = Vec::new();
    for line in lines.iter().filter(|line| !is_by_c || line.measures.get("c").is_some()) {
        let name = if is_by_c {
            format!("{}, {} nodes", line.system, line.nodes)
        } else {
            line.system.to_owned()
        };
        match all.last_mut().filter(|series| series.name == name) {
            Some(series) => series.lines.push(line),
            None => all.push(Series { name, lines: vec![line] }),
        }
    }
    let is_sweep = is_by_c || lines.iter().any(|line| line.nodes != lines[0].nodes);
    let panel_height = if is_sweep { 300 } else { ROW_HEIGHT * (3 + all.len() as u32) };
    let legend_rows = if is_sweep { all.len().div_ceil(LEGEND_COLUMNS) as u32 } else { 0 };
    let head_height = ROW_HEIGHT * (2 + legend_rows);
    let rows = measures.len().div_ceil(2);
    let page = SVGBackend::new(path, (WIDTH, head_height + rows as u32 * panel_height))
        .into_drawing_area();
    page.fill(&WHITE)?;
    let (head, body) = page.split_vertically(head_height);
    head.draw(&Text::new(heading(lines, conditions, is_by_c), (16, 10), FONT))?;
    if is_sweep {
        draw_legend(&head, &all)?;
    }
    for (panel, measure) in body.split_evenly((rows, 2)).iter().zip(measures) {
        let scale = Scale::of(
            all.iter()
                .flat_map(|series| &series.lines)
                .filter_map(|line| line.measures.get(measure)),
        );
        if is_sweep {
            draw_lines(panel, &all, measure, &scale, is_by_c)?;
        } else {
            draw_bars(panel, &all, measure, &scale)?;
        }
    }
    Ok(page.present()?)
}

fn heading(lines: &[Line], conditions: &Conditions, is_by_c: bool) -> String {
    let Conditions { seed, fail, churn } = *conditions;
    let nodes = lines[0].nodes;
    let mut parts = Vec::new();
    if lines.iter().all(|line| line.nodes == nodes) {
        parts.push(format!("{nodes} nodes"));
    }
    parts.push(format!("seed {seed}"));
    if churn > 0.0 {
        parts.push(format!("{}% replaced", short(100.0 * churn)));
    }
    if fail > 0.0 {
        parts.push(format!("{}% crashed", short(100.0 * fail)));
    }
    if is_by_c && let Some(line) = lines.iter().find(|line| line.measures.get("c").is_none()) {
        parts.push(format!("without {}, which has no c", line.system));
    }
    parts.join(", ")
}

/// The style of a series, and the gap between its dashes, which is 0 for a solid line.
fn stroke(number: usize) -> (ShapeStyle, u32) {
    let style = COLOURS[number % COLOURS.len()].stroke_width(2);
    let gap = if number < COLOURS.len() { 0 } else { 5 };
    (style, gap)
}

fn draw_legend(head: &Area, all: &[Series]) -> Result<()> {
    for (number, series) in all.iter().enumerate() {
        let x = 40 + (number % LEGEND_COLUMNS * WIDTH as usize / LEGEND_COLUMNS) as i32;
        let y = (2 + number / LEGEND_COLUMNS) as i32 * ROW_HEIGHT as i32;
        match stroke(number) {
            (style, 0) => head.draw(&PathElement::new([(x, y), (x + 28, y)], style))?,
            (style, gap) => {
                head.draw(&DashedPathElement::new([(x, y), (x + 28, y)], gap, gap, style))?
            }
        }
        head.draw(&Text::new(series.name.as_str(), (x + 36, y), beside()))?;
    }
    Ok(())
}

fn beside() -> TextStyle<'static> {
    TextStyle::from(FONT).pos(Pos::new(HPos::Left, VPos::Center))
}

fn draw_lines(
    panel: &Area,
    all: &[Series],
    measure: &str,
    scale: &Scale,
    is_by_c: bool,
) -> Result<()> {
    let x_of = |line: &Line| match line.measures.get("c") {
        Some(c) if is_by_c => c,
        _ => (line.nodes as f64).log10(),
    };
    let mut xs: Vec<_> =
        all.iter().flat_map(|series| &series.lines).map(|line| x_of(line)).collect();
    xs.sort_by(f64::total_cmp);
    xs.dedup();
    let first = xs[0];
    let last = xs[xs.len() - 1];
    let across = first - 0.03 * (last - first)..last + 0.05 * (last - first);
    let ticks = if scale.is_log {
        (scale.start as i32..=scale.end as i32).map(f64::from).collect()
    } else {
        RangedCoordf64::from(scale.start..scale.end).key_points(6)
    };
    let x_axis = Axis { range: across.into(), ticks: xs };
    let y_axis = Axis { range: (scale.start..scale.end).into(), ticks };
    let x_label = |&x: &f64| if is_by_c { x.to_string() } else { format!("{:.0}", 10_f64.powf(x)) };
    let mut chart = ChartBuilder::on(panel)
        .caption(scale.title(measure), TITLE)
        .margin(12)
        .x_label_area_size(40)
        .y_label_area_size(56)
        .build_cartesian_2d(x_axis, y_axis)?;
    chart
        .configure_mesh()
        .label_style(FONT)
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.1))
        .x_desc(if is_by_c { "c" } else { "nodes, log scale" })
        .x_label_formatter(&x_label)
        .y_label_formatter(&|&y| scale.label(y))
        .draw()?;
    for (number, series) in all.iter().enumerate() {
        let point = |line: &&Line| Some((x_of(line), scale.place(line.measures.get(measure)?)));
        let mut points: Vec<_> = series.lines.iter().filter_map(point).collect();
        points.sort_by(|one, other| one.0.total_cmp(&other.0));
        let (style, gap) = stroke(number);
        // Rings of different sizes show lines that lie on one another.
        let ring = |&point| Circle::new(point, 2 + 2 * (number % 3) as u32, style.stroke_width(1));
        chart.draw_series(points.iter().map(ring))?;
        match gap {
            0 => chart.draw_series([PathElement::new(points, style)])?,
            _ => chart.draw_series([DashedPathElement::new(points, gap, gap, style)])?,
        };
    }
    Ok(())
}

fn draw_bars(panel: &Area, all: &[Series], measure: &str, scale: &Scale) -> Result<()> {
    const NAMES: i32 = 170;
    const LONGEST: f64 = 250.0;
    panel.draw(&Text::new(scale.title(measure), (NAMES, 10), TITLE))?;
    for (row, series) in (2..).zip(all) {
        let y = row * ROW_HEIGHT as i32;
        let name_style = beside().pos(Pos::new(HPos::Right, VPos::Center));
        panel.draw(&Text::new(series.name.as_str(), (NAMES - 8, y), name_style))?;
        let Some(value) = series.lines[0].measures.get(measure) else { continue };
        let length = LONGEST * (scale.place(value) - scale.start) / (scale.end - scale.start);
        let end = NAMES + length as i32;
        panel.draw(&Rectangle::new(
            [(NAMES, y - 7), (end.max(NAMES + 1), y + 7)],
            COLOURS[0].filled(),
        ))?;
        panel.draw(&Text::new(short(value), (end + 6, y), beside()))?;
    }
    Ok(())
}

/// An axis with ticks of our choice.
struct Axis {
    range: RangedCoordf64,
    ticks: Vec<f64>,
}

impl Ranged for Axis {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, limit: (i32, i32)) -> i32 {
        self.range.map(value, limit)
    }

    fn key_points<Hint: KeyPointHint>(&self, _: Hint) -> Vec<f64> {
        self.ticks.clone()
    }

    fn range(&self) -> std::ops::Range<f64> {
        self.range.range()
    }
}

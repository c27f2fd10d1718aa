//! Draws the ratios to etcd as bars.

use std::path::Path;

use anyhow::{Result, ensure};
use plotters::{
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use crate::compare::{Peer, Row};

const BAR: RGBColor = RGBColor(0x2b, 0x6c, 0xb0);
const FONT: (&str, u32) = ("sans-serif", 16);

pub fn draw(rows: &[Row], path: &Path) -> Result<()> {
    let rows: Vec<_> = rows.iter().filter(|row| row.peer == Peer::Etcd).rev().collect();
    ensure!(!rows.is_empty(), "the chart needs etcd among --peers");
    let longest = rows.iter().map(|row| row.ratio).fold(1.0, f64::max);
    let area = SVGBackend::new(path, (720, 380)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .margin(12)
        .x_label_area_size(44)
        .y_label_area_size(110)
        .build_cartesian_2d(0.0..1.1 * longest, (0..rows.len() - 1).into_segmented())?;
    let workload = |at: &SegmentValue<usize>| match at {
        SegmentValue::CenterOf(at) => rows[*at].workload.to_owned(),
        _ => String::new(),
    };
    (chart.configure_mesh().disable_mesh().label_style(FONT))
        .y_label_formatter(&workload)
        .x_label_formatter(&|ratio| format!("{ratio}"))
        .x_desc("Kruh's ratio to etcd; right of the line, Kruh is better")
        .draw()?;
    for (at, row) in rows.iter().enumerate() {
        let corners = [(0.0, SegmentValue::Exact(at)), (row.ratio, SegmentValue::Exact(at + 1))];
        let mut bar = Rectangle::new(corners, BAR.filled());
        bar.set_margin(6, 6, 0, 0);
        chart.plotting_area().draw(&bar)?;
        let style = TextStyle::from(FONT).pos(Pos::new(HPos::Left, VPos::Center));
        let end = (row.ratio + longest / 100.0, SegmentValue::CenterOf(at));
        chart.plotting_area().draw(&Text::new(format!("{:.1}", row.ratio), end, style))?;
    }
    let parity = [SegmentValue::Exact(0), SegmentValue::Last].map(|end| (1.0, end));
    chart.plotting_area().draw(&PathElement::new(parity, BLACK))?;
    Ok(area.present()?)
}

//! `export`.

use kruh_client::Table;

use crate::{failure::Failure, output::Output};

#[derive(Debug, clap::Args)]
pub struct Export {}

pub async fn run(_: &Table, _: Export, _: &mut Output) -> Result<(), Failure> {
    Err(Failure::input("export is not built"))
}

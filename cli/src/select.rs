//! `query`.

use kruh_client::Client;

use crate::{failure::Failure, output::Output};

#[derive(Debug, clap::Args)]
pub struct Select {}

pub async fn run(_: &Client, _: Select, _: &mut Output) -> Result<(), Failure> {
    Err(Failure::input("SQL is not built"))
}

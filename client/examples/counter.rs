//! A counter that any number of programs can raise at once.

use kruh_client::{Add, Client, Error};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let node = std::env::args().nth(1).unwrap_or("127.0.0.1:7400".into());
    let counters = Client::connect(&node).await?.table("counters")?;
    for _ in 0..10 {
        // No two callers get the same number.
        println!("{}", counters.add("tickets", Add::new(1)).await?.number);
    }
    Ok(())
}

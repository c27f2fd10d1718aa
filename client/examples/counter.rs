//! A counter that any number of programs can raise at once.

use kruh_client::{Client, Condition, ErrorKind, Table};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// No two callers get the same number. After an unknown outcome, one may be skipped.
async fn increment(table: &Table, key: &str) -> Result<u64> {
    loop {
        let (count, unchanged) = match table.get(key).await? {
            Some(record) => {
                (str::from_utf8(&record.value)?.parse()?, Condition::Version(record.version))
            }
            None => (0_u64, Condition::Absent),
        };
        match table.put_if(key, (count + 1).to_string(), unchanged).await {
            Ok(_) => return Ok(count + 1),
            Err(error) if error.kind() == ErrorKind::ConditionFailed => {}
            Err(error) => return Err(error.into()),
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let node = std::env::args().nth(1).unwrap_or("127.0.0.1:7400".into());
    let counters = Client::connect(&node).await?.table("counters")?;
    for _ in 0..10 {
        println!("{}", increment(&counters, "tickets").await?);
    }
    Ok(())
}

use kruh_client::{Client, Condition, Error, ErrorKind, Range, TopK};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let node = std::env::args().nth(1).unwrap_or("127.0.0.1:7400".into());
    let client = Client::connect(&node).await?;
    let peaks = client.table("peaks")?;

    peaks.put("rysy", r#"{"metres": 2501}"#).await?;
    peaks.put("snezka", r#"{"metres": 1603}"#).await?;
    let first = peaks.put("gerlach", r#"{"metres": 2663}"#).await?;

    // A conditional write goes ahead only if nobody has written the key since.
    let unchanged = Condition::Version(first);
    peaks.put_if("gerlach", r#"{"metres": 2655}"#, unchanged).await?;
    let late = peaks.put_if("gerlach", "{}", unchanged).await;
    assert!(late.is_err_and(|error| error.kind() == ErrorKind::ConditionFailed));

    if let Some(record) = peaks.get("gerlach").await? {
        println!("get: {}", String::from_utf8_lossy(&record.value));
    }

    let mut rows = peaks.range(Range::all().start("r").end("t"));
    while let Some(record) = rows.next().await? {
        println!("range: {}", String::from_utf8_lossy(&record.key));
    }

    for record in peaks.top_k(TopK::new(2).by("metres")).collect().await? {
        println!("top: {}", String::from_utf8_lossy(&record.key));
    }
    Ok(())
}

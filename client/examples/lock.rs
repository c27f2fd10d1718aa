//! A lock that frees itself if its holder dies. Run several of these at once.

use std::time::Duration;

use kruh_client::{Client, Condition, Error, ErrorKind, Table, Version};

/// A holder that needs longer renews the lock: it puts the key again, if it is still at its
/// version.
const LEASE: Duration = Duration::from_secs(30);

/// A holder that stalls past its lease does not know that it has lost the lock. So hand the version
/// to whatever the lock guards, and have that refuse one lower than it has seen.
async fn lock(locks: &Table, name: &str) -> Result<Version, Error> {
    let leased = locks.with_ttl(LEASE)?;
    let mut changes = locks.watch(name)?;
    loop {
        match leased.put_if(name, "taken", Condition::Absent).await {
            Err(error) if error.kind() == ErrorKind::ConditionFailed => changes.next().await?,
            outcome => return outcome,
        };
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let node = std::env::args().nth(1).unwrap_or("127.0.0.1:7400".into());
    let locks = Client::connect(&node).await?.table("locks")?;

    let version = lock(&locks, "report").await?;
    println!("locked at {version}");
    tokio::time::sleep(Duration::from_millis(100)).await;
    println!("unlocking {version}");
    // The condition keeps this from releasing another holder's lock.
    locks.delete_if("report", Condition::Version(version)).await
}

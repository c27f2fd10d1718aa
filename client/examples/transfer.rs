//! Moves money between accounts. Every query finds the same total, and no balance below zero.

use kruh_client::{Add, Client, Condition, ErrorKind, Table, Transaction};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Tells whether the payer had enough. The id lets anyone repeat the transfer without paying twice.
async fn transfer(
    client: &Client,
    accounts: &Table,
    id: &str,
    [payer, payee]: [&str; 2],
    amount: i64,
) -> Result<bool> {
    let transfer = Transaction::new()
        .add(accounts, payer, Add::new(-amount).field("balance").min(0))
        .add(accounts, payee, Add::new(amount).field("balance"))
        .id(id);
    match client.commit(transfer).await {
        Ok(_) => Ok(true),
        Err(error) if error.kind() == ErrorKind::ConditionFailed => Ok(false),
        Err(error) => Err(error.into()),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let node = std::env::args().nth(1).unwrap_or("127.0.0.1:7400".into());
    let client = Client::connect(&node).await?;
    let accounts = client.table("accounts")?;
    let open = |transaction: Transaction, name| {
        transaction.put_if(&accounts, name, r#"{"balance": 100}"#, Condition::Absent)
    };
    client
        .commit(["shop", "supplier"].into_iter().fold(Transaction::new(), open).id("opening"))
        .await?;

    for (id, amount) in [("invoice-1", 70), ("invoice-1", 70), ("invoice-2", 50)] {
        let is_paid = transfer(&client, &accounts, id, ["shop", "supplier"], amount).await?;
        println!("{id}: {}", if is_paid { "paid" } else { "too little money" });
    }
    let mut rows = client.query("SELECT min(balance), sum(balance) FROM accounts");
    while let Some(row) = rows.next().await? {
        println!("lowest {:?}, total {:?}", row.values()[0], row.values()[1]);
    }
    Ok(())
}

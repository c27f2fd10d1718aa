//! Creates, drops and lists indexes.

use std::time::Duration;

use kruh_proto::{Error, client::IndexOperation, report::IndexStatus};

use crate::{engine::Engine, index::IndexCatalog};

/// Except after a drop, the answer tells how far each index has been built.
pub(crate) async fn run(
    catalog: &IndexCatalog,
    engine: &Engine,
    operation: IndexOperation,
    deadline: Duration,
) -> Result<Vec<IndexStatus>, Error> {
    match operation {
        IndexOperation::List => catalog.advance(deadline).await,
        IndexOperation::Create { table, column, force } => {
            if !force && catalog.find(&table, &column, deadline).await?.is_none() {
                let advice =
                    "; an index is on one column, by its name. --force creates it for rows to come";
                engine.check_column(&table, &column, advice, deadline).await?;
            }
            catalog.create(&table, &column, deadline).await?;
            catalog.advance(deadline).await
        }
        IndexOperation::Drop { table, column } => {
            let Some(index) = catalog.find(&table, &column, deadline).await? else {
                return Err(Error::invalid(format!(
                    "table \"{table}\" has no index on {column:?}"
                )));
            };
            catalog.remove(index, deadline).await?;
            Ok(Vec::new())
        }
    }
}

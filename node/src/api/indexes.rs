//! Creates, drops and lists indexes.

use std::time::Duration;

use kruh_proto::{Error, index::IndexOperation, report::IndexStatus};

use super::Api;
use crate::{
    query::{Work, columns},
    sql::Expression,
};

impl Api {
    /// Unless it is a drop, it tells how far every index is.
    pub(super) async fn index(
        &self,
        operation: IndexOperation,
        deadline: Duration,
    ) -> Result<Vec<IndexStatus>, Error> {
        match operation {
            IndexOperation::List => self.indexes.advance(deadline).await,
            IndexOperation::Create { table, column, force } => {
                if !force && self.indexes.find(&table, &column, deadline).await?.is_none() {
                    let names = Expression::column(&column).columns();
                    let examined =
                        self.queries.describe(&table, &names, &mut Work::new(deadline)).await?;
                    columns::check_names(
                        &names,
                        &examined,
                        "; an index is on one column, by its name. --force creates it for rows to come",
                    )?;
                }
                self.indexes.create(&table, &column, deadline).await?;
                self.indexes.advance(deadline).await
            }
            IndexOperation::Drop { table, column } => {
                let index = self.indexes.find(&table, &column, deadline).await?;
                let unknown =
                    || Error::invalid(format!("table \"{table}\" has no index on {column:?}"));
                self.indexes.remove(index.ok_or_else(unknown)?, deadline).await?;
                Ok(Vec::new())
            }
        }
    }
}

//! Registers the catalog with the shards that this node keeps, and has them act on it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use kruh_proto::{Prefix, index::Catalog, peer::Response};

use super::{Indexes, catalog::check_size, ward::Ward};
use crate::seam::Failure;

const CHORE_INTERVAL: Duration = Duration::from_secs(1);

impl Indexes {
    pub(super) async fn register(
        &self,
        within: &[Prefix],
        catalog: &Catalog,
    ) -> Result<Response, Failure> {
        check_size(catalog)?;
        let mut wards = Vec::new();
        for (keeper, part) in self.replication.keepers_within(within) {
            let Ok(ward) = self.ward(&keeper) else { continue };
            let Ok(is_news) = ward.register(catalog) else { continue };
            *self.registrations.lock() += u64::from(is_news);
            wards.push((ward.registration(), keeper, part));
        }
        self.registered.notify();
        let confirms: Vec<_> = wards.iter().map(|(_, keeper, _)| keeper.confirm()).collect();
        let (mut covered, mut unbuilt) = (Vec::new(), BTreeMap::new());
        for ((registration, _, part), confirmed) in wards.iter().zip(join_all(confirms).await) {
            if confirmed.is_ok() {
                covered.push(*part);
                for &index in registration.unbuilt.keys() {
                    *unbuilt.entry(index).or_default() +=
                        part.share() * (1.0 - self.share_added(index, *part));
                }
            }
        }
        Ok(Response::Registered { covered, unbuilt: unbuilt.into_iter().collect() })
    }

    pub(super) async fn keep_building(self: Arc<Self>) {
        loop {
            let registrations = *self.registrations.lock();
            self.build_all().await;
            tokio::select! {
                biased;
                () = self.registered.until(|| *self.registrations.lock() != registrations) => {}
                () = self.env.tick(CHORE_INTERVAL) => {}
            }
        }
    }

    pub(super) async fn keep_clearing(self: Arc<Self>) {
        loop {
            self.env.tick(CHORE_INTERVAL).await;
            self.wards.lock().retain(|_, ward| !ward.keeper.is_over());
            if let Err(failure) = self.clear().await {
                tracing::debug!("nodes of a dropped index stay for now: {failure}");
            }
        }
    }

    pub(super) fn all_wards(&self) -> Vec<Arc<Ward>> {
        let keepers = self.replication.keepers_within(&[Prefix::RING]);
        keepers.iter().filter_map(|(keeper, _)| self.ward(keeper).ok()).collect()
    }
}

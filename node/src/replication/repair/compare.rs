//! Finds where two copies of a prefix differ, at a cost that follows the differences: first the
//! digests of the buckets, then the stamps in those that disagree. That is a hash tree of two
//! levels (Merkle, "A digital signature based on a conventional encryption function", 1987).

use std::{cmp::Ordering, collections::VecDeque};

use kruh_messages::{
    Digest, List, Stamp,
    replication::{CopyId, GetBuckets, ListStamps, StampPage},
};
use kruh_proto::{Peer, RecordKey};

use super::Listing;
use crate::{
    peers::Peers,
    platform::{Env, Failure},
    replication::leader::Term,
};

pub(crate) struct Difference {
    pub key: RecordKey,
    pub ours: Option<Stamp>,
    pub theirs: Option<Stamp>,
}

/// Walks the stamps of two copies side by side, so it holds a page of each however much they differ.
pub(crate) struct Comparison<'a> {
    env: &'a Env,
    buckets: Vec<u8>,
    ours: Side<'a>,
    theirs: Side<'a>,
}

impl<'a> Comparison<'a> {
    pub async fn new(
        env: &'a Env,
        ours: &'a Listing,
        theirs: OtherCopy<'a>,
    ) -> Result<Self, Failure> {
        let their_digests = theirs.buckets().await?;
        let mut buckets = Vec::new();
        for (bucket, sums) in ours.digests.buckets() {
            if their_digests.get(usize::from(bucket)) != Some(&sums.digest) {
                buckets.push(bucket);
            }
        }
        let side = |copy| Side {
            copy,
            stamps: VecDeque::new(),
            last_read: None,
            is_all_read: buckets.is_empty(),
        };
        Ok(Self { env, ours: side(OtherCopy::Local(ours)), theirs: side(theirs), buckets })
    }

    /// The differences in the next pages, which may be none. Is `None` once all are compared.
    pub async fn next(&mut self) -> Result<Option<Vec<Difference>>, Failure> {
        self.theirs.fill(self.env, &self.buckets).await?;
        self.ours.fill(self.env, &self.buckets).await?;
        if self.ours.stamps.is_empty() && self.theirs.stamps.is_empty() {
            return Ok(None);
        }
        let mut differences = Vec::new();
        while !self.ours.needs_page()
            && !self.theirs.needs_page()
            && let Some(next) = self.take_next_key()
        {
            if next.ours != next.theirs {
                differences.push(next);
            }
        }
        Ok(Some(differences))
    }

    fn take_next_key(&mut self) -> Option<Difference> {
        let order = match (self.ours.stamps.front(), self.theirs.stamps.front()) {
            (Some((ours, _)), Some((theirs, _))) => listing_order(ours, theirs),
            (Some(_), None) => Ordering::Less,
            (None, _) => Ordering::Greater,
        };
        let ours = self.ours.stamps.pop_front_if(|_| order.is_le());
        let theirs = self.theirs.stamps.pop_front_if(|_| order.is_ge());
        let key = ours.as_ref().or(theirs.as_ref())?.0.clone();
        Some(Difference {
            key,
            ours: ours.map(|(_, stamp)| stamp),
            theirs: theirs.map(|(_, stamp)| stamp),
        })
    }
}

/// Stamps are listed by position and key.
fn listing_order(one: &RecordKey, other: &RecordKey) -> Ordering {
    // Most keys are in both copies, and those need no hash.
    if one == other {
        return Ordering::Equal;
    }
    (one.position().top(), one).cmp(&(other.position().top(), other))
}

struct Side<'a> {
    copy: OtherCopy<'a>,
    /// Those that are read and not yet compared.
    stamps: VecDeque<(RecordKey, Stamp)>,
    last_read: Option<RecordKey>,
    is_all_read: bool,
}

impl Side<'_> {
    fn needs_page(&self) -> bool {
        self.stamps.is_empty() && !self.is_all_read
    }

    async fn fill(&mut self, env: &Env, buckets: &[u8]) -> Result<(), Failure> {
        if !self.needs_page() {
            return Ok(());
        }
        let StampPage { stamps, is_last } =
            self.copy.page(env, buckets.to_vec(), self.last_read.clone()).await?;
        let last = stamps.last().map(|(key, _)| key.clone());
        let has_advanced = match (&self.last_read, &last) {
            (Some(before), Some(last)) => listing_order(before, last).is_lt(),
            (_, last) => last.is_some(),
        };
        if !is_last && !has_advanced {
            return Err(Failure::misfit());
        }
        self.stamps = stamps.into();
        self.last_read = last;
        self.is_all_read = is_last;
        Ok(())
    }
}

/// The side that a listing is compared with.
pub(crate) enum OtherCopy<'a> {
    Local(&'a Listing),
    /// A member's replica.
    Member(&'a Term, &'a Peer),
    /// What the receiver of a transfer held when it was opened.
    Receiver(&'a Peers, &'a Peer, CopyId),
}

impl OtherCopy<'_> {
    async fn buckets(&self) -> Result<Vec<Digest>, Failure> {
        let List(digests) = match *self {
            Self::Local(listing) => List(listing.buckets()),
            Self::Member(term, member) => {
                term.ask(member, GetBuckets(CopyId::Replica(term.id()))).await?
            }
            Self::Receiver(peers, receiver, copy) => peers.call(receiver, GetBuckets(copy)).await?,
        };
        Ok(digests)
    }

    async fn page(
        &self,
        env: &Env,
        buckets: Vec<u8>,
        after: Option<RecordKey>,
    ) -> Result<StampPage, Failure> {
        match *self {
            Self::Local(listing) => Ok(listing.page(env, buckets, after).await?),
            Self::Member(term, member) => {
                let copy = CopyId::Replica(term.id());
                term.ask(member, ListStamps { copy, buckets, after }).await
            }
            Self::Receiver(peers, receiver, copy) => {
                peers.call(receiver, ListStamps { copy, buckets, after }).await
            }
        }
    }
}

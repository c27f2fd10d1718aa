//! `--expect`: empty nodes with the same flags elect one of them to found the cluster.
//!
//! A node becomes a candidate once it has met enough empty nodes, and founds if all that answer vote
//! for it. A voter keeps its vote until it has heard from the candidate that the attempt is over, or
//! finds its cluster. So two founders never share a voter, and no timeout is trusted.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use kruh_proto::{
    Address, Id,
    link::{Candidacy, DialError, Rejection, Welcome},
};

use crate::{Config, overlay::JoinError, peers::CALL_WAIT, platform::Env};

/// The pause between two polls is random within this, so that candidates fall out of step.
const MAX_PAUSE_MS: u64 = 250;

pub(super) enum Outcome {
    Join(Welcome),
    Found,
}

/// What the listed nodes said when each was greeted once.
#[derive(Default)]
struct Poll {
    /// The answer of a node that has a cluster.
    welcome: Option<Welcome>,
    /// Each empty node's id and vote, by the address at which it answered.
    votes: BTreeMap<Address, (Id, Option<Candidacy>)>,
    /// The nodes that run and may know a cluster, but cannot tell yet.
    undecided: BTreeSet<Address>,
    absent: BTreeSet<Address>,
}

impl Poll {
    async fn take(
        env: &Env,
        addresses: &BTreeSet<Address>,
        candidacy: Option<&Candidacy>,
    ) -> Result<Self, JoinError> {
        let mut greetings = FuturesUnordered::new();
        for address in addresses {
            let greeting = env.network.greet(address, candidacy.cloned());
            greetings.push(async move { (address.clone(), greeting.await) });
        }
        let mut poll = Self::default();
        while let Some((address, answer)) = greetings.next().await {
            match answer {
                Ok(welcome) => {
                    poll.welcome = Some(welcome);
                    break;
                }
                Err(DialError::Rejected(Rejection::Expecting { node, vote })) => {
                    poll.votes.insert(address, (node, vote));
                }
                Err(DialError::Rejected(rejection)) if rejection.is_passing() => {
                    poll.undecided.insert(address);
                }
                Err(DialError::Rejected(rejection)) => {
                    return Err(JoinError::Rejected(address, rejection));
                }
                Err(_) => {
                    poll.absent.insert(address);
                }
            }
        }
        Ok(poll)
    }

    /// Counts by id, since the list may name a node twice, or leave this one out.
    fn empty_nodes(&self, me: Id) -> usize {
        let others = self.votes.values().map(|(node, _)| *node);
        others.chain([me]).collect::<BTreeSet<_>>().len()
    }

    fn is_unanimous_for(&self, candidacy: &Candidacy) -> bool {
        self.votes.values().all(|(_, vote)| vote.as_ref() == Some(candidacy))
    }

    /// Whether the candidate no longer votes for itself. Its address or its id identifies it, since
    /// it may have been wiped, or have restarted at another address.
    fn shows_withdrawn(&self, candidacy: &Candidacy) -> bool {
        self.votes.iter().any(|(address, (node, vote))| {
            let is_candidate = *address == candidacy.address || *node == candidacy.node;
            is_candidate && vote.as_ref() != Some(candidacy)
        })
    }

    fn describe(&self, me: Id, expected: usize) -> String {
        let mut text = format!("{} of {expected} empty nodes have met", self.empty_nodes(me));
        for address in &self.absent {
            text += &format!("; {address} does not answer");
        }
        for address in &self.undecided {
            text += &format!("; {address} is starting, or waits to join without --expect");
        }
        text
    }
}

/// Returns when a listed node has a cluster, or this node is elected to found one.
pub(super) async fn run(env: &Env, config: &Config, expected: usize) -> Result<Outcome, JoinError> {
    let Config { lobby, me, .. } = config;
    let earliest_founding = env.after(CALL_WAIT);
    let mut own_candidacy: Option<Candidacy> = None;
    let mut last_logged = String::new();
    loop {
        let vote = lobby.vote();
        let mut addresses: BTreeSet<_> = config.join.iter().cloned().collect();
        if own_candidacy.is_none()
            && let Some(candidacy) = &vote
        {
            addresses.insert(candidacy.address.clone());
        }
        let mut poll = Poll::take(env, &addresses, own_candidacy.as_ref()).await?;
        if let Some(welcome) = poll.welcome.take() {
            return Ok(Outcome::Join(welcome));
        }
        let have_met = poll.empty_nodes(me.id) >= expected && poll.undecided.is_empty();

        if let Some(candidacy) = own_candidacy.take() {
            if have_met && poll.is_unanimous_for(&candidacy) {
                return Ok(Outcome::Found);
            }
            lobby.release_vote();
        } else if vote.is_some_and(|candidacy| poll.shows_withdrawn(&candidacy)) {
            lobby.release_vote();
        } else if env.now() >= earliest_founding {
            let candidacy =
                Candidacy { node: me.id, address: me.address.clone(), attempt: env.random() };
            if have_met && lobby.stand(&candidacy) {
                own_candidacy = Some(candidacy);
                continue;
            }
            let state = poll.describe(me.id, expected);
            if state != last_logged {
                tracing::info!("waiting for a cluster: {state}");
                last_logged = state;
            }
        }
        env.sleep(Duration::from_millis(1 + env.random() % MAX_PAUSE_MS)).await;
    }
}

//! Elections with a pre-vote (Ongaro, "Consensus: bridging theory and practice", 2014, section
//! 9.6).
//!
//! A member first asks the others whom they follow, which changes nothing. The member follows
//! whoever leads, so a node that returns disturbs nobody. A follower sends nothing until a
//! heartbeat says that its leader is down or has given up a shard.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use kruh_messages::{
    Refusal, Shard,
    replication::{PreVote, Role, Standing},
};
use kruh_proto::Id;

use super::{
    leader_loop::Leader,
    replicas::Replicas,
    role::{ReplicaRole, ReplicaState},
};
use crate::{
    peers::Peers,
    platform::{Env, Failure},
    replication::{Recovery, acceptor::Acceptor, directory::Directory, leader::Term},
    sync::Backoff,
};

/// The head start of each member over the next in order of preference. The head start spreads the
/// keepers over the nodes, and keeps candidates from duelling.
const TURN: Duration = Duration::from_millis(150);
/// A turn is longer by two round trips, as the pre-vote measures them, up to this.
const MAX_ROUND_TRIP: Duration = Duration::from_millis(500);
/// When a later generation exists, its installs are most likely under way already.
const TURNS_IF_SUPERSEDED: u32 = 4;
/// A node whose disk is full or damaged leads only if the fitter members have not for this long.
const UNFIT_TURNS: u32 = 12;
const PRE_VOTE_RETRY: Backoff = Backoff::millis(10, 2000);
/// After this many pre-votes without a leader, this node checks whether it has been replaced.
const PRE_VOTES_BEFORE_SEARCH: u32 = 3;
const CAMPAIGN_RETRY: Backoff = Backoff::millis(10, 1000);
/// After a term this long, earlier failures no longer slow the next campaign down.
const STEADY_TERM: Duration = Duration::from_secs(2);

/// What one member said in a pre-vote.
#[derive(Debug, Clone, Copy)]
enum Reply {
    Silent,
    NotInstalled,
    Superseded,
    Member(Standing),
}

#[derive(Debug, PartialEq)]
enum Verdict {
    Follow(Id),
    /// Take over in `round`, after waiting for `turns` turns.
    Campaign {
        round: u64,
        turns: u32,
    },
    NoMajority,
}

/// `replies` are in the order of the members, and include this node's own.
fn judge(me: Id, majority: usize, replies: &[(Id, Reply)]) -> Verdict {
    let standings = || {
        replies.iter().filter_map(|&(id, reply)| match reply {
            Reply::Member(standing) => Some((id, standing)),
            _ => None,
        })
    };
    if let Some((leader, _)) =
        standings().find(|&(id, standing)| id != me && standing.role == Role::Leads)
    {
        return Verdict::Follow(leader);
    }
    // A member that follows a leader which only this node cannot hear does not count towards a
    // majority. So one broken link deposes no keeper.
    let is_silent =
        |node| replies.iter().any(|&(id, reply)| id == node && matches!(reply, Reply::Silent));
    let follows_unheard_leader = |&(id, standing): &(Id, Standing)| {
        id != me && matches!(standing.role, Role::Follows(leader) if is_silent(leader))
    };
    if standings().filter(|standing| !follows_unheard_leader(standing)).count() < majority {
        return Verdict::NoMajority;
    }
    let could_lead = |reply: &Reply| match reply {
        Reply::Member(standing) => standing.role != Role::Unwilling,
        Reply::NotInstalled => true,
        Reply::Silent | Reply::Superseded => false,
    };
    let mut in_turn = replies.to_vec();
    in_turn.sort_by_key(|&(id, _)| !standings().any(|(_, other)| other.role == Role::YieldsTo(id)));
    let ahead =
        in_turn.iter().take_while(|(id, _)| *id != me).filter(|(_, reply)| could_lead(reply));
    let is_superseded = replies.iter().any(|(_, reply)| matches!(reply, Reply::Superseded));
    let highest = standings().map(|(_, standing)| standing.promised_round).max().unwrap_or(0);
    let mut turns = ahead.count() as u32;
    if is_superseded {
        turns += TURNS_IF_SUPERSEDED;
    }
    Verdict::Campaign { round: highest.saturating_add(1), turns }
}

pub(crate) struct Election {
    pub env: Env,
    pub peers: Arc<Peers>,
    pub acceptor: Arc<Acceptor>,
    pub replicas: Arc<Replicas>,
    pub directory: Arc<Directory>,
    pub recovery: Arc<Recovery>,
    pub leader: Leader,
}

impl Election {
    /// Follows the shard's keeper, or campaigns when there is none, for as long as this node holds
    /// the shard.
    pub async fn run(&self, state: &ReplicaState) {
        let shard = &state.shard;
        let job = self.leader.background.job("taking over", Some(shard.id.prefix));
        let mut pre_votes = PRE_VOTE_RETRY;
        let mut campaigns = CAMPAIGN_RETRY;
        let mut leaderless_since = None;
        // After a term in which this node never served, the others get the first try.
        let mut lost_turns = 0;
        loop {
            // These are read before the pre-vote, so that nothing which happens during it is slept
            // through.
            let nudges = state.nudges();
            let membership = self.peers.membership();
            let resignations: Vec<_> = shard
                .members
                .iter()
                .map(|member| (member.id, self.peers.resignations(member.id)))
                .collect();

            let asked_at = self.env.now();
            let replies = self.pre_vote(shard).await;
            let turn = TURN + 2 * (self.env.now() - asked_at).min(MAX_ROUND_TRIP);
            let is_superseded = replies.iter().any(|(_, reply)| matches!(reply, Reply::Superseded));
            *state.is_superseded.lock() = is_superseded;
            let verdict = judge(self.peers.me.id, shard.members.majority(), &replies);
            if let Verdict::Follow(leader) = verdict {
                *state.role.lock() = ReplicaRole::Follower { leader };
                state.set_heir(None);
                pre_votes.reset();
                leaderless_since = None;
                lost_turns = 0;
                job.succeed();
                let may_have_ended = || {
                    self.peers.is_down(leader)
                        || !resignations.contains(&(leader, self.peers.resignations(leader)))
                };
                tokio::select! {
                    biased;
                    () = self.peers.changed.until(may_have_ended) => {}
                    () = state.until_nudged_since(nudges) => {}
                }
                continue;
            }

            *state.role.lock() = ReplicaRole::Leaderless;
            if is_superseded || pre_votes.tries() > PRE_VOTES_BEFORE_SEARCH || lost_turns > 0 {
                self.retire_if_replaced(shard).await;
            }
            let now = self.env.now();
            let mut retry_at = now + pre_votes.next(&self.env);
            match verdict {
                Verdict::Campaign { round, turns } if self.replicas.is_willing() => {
                    let mut turns = turns + lost_turns;
                    if self.peers.has_fitter(&shard.members) {
                        turns += UNFIT_TURNS;
                    }
                    let since = *leaderless_since.get_or_insert(now);
                    let my_turn = since + turn * turns;
                    // Only a pre-vote that began after the others' turns shows that they let them
                    // pass.
                    if turns == 0 || asked_at >= my_turn {
                        let has_served =
                            self.leader.lead(state, self.term(shard, round), &job).await;
                        lost_turns = if has_served { 0 } else { shard.members.len() as u32 };
                        if has_served && self.env.now() > now + STEADY_TERM {
                            campaigns.reset();
                        }
                        campaigns.pause(&self.env).await;
                        pre_votes.reset();
                        leaderless_since = None;
                        continue;
                    }
                    retry_at = my_turn;
                }
                _ => leaderless_since = None,
            }
            tokio::select! {
                biased;
                () = state.until_nudged_since(nudges) => {}
                () = self.peers.changed.until(|| self.peers.membership() != membership) => pre_votes.reset(),
                () = self.env.scheduler.sleep_until(retry_at) => {}
            }
        }
    }

    fn term(&self, shard: &Shard, round: u64) -> Term {
        Term::new(self.env.clone(), self.peers.clone(), self.acceptor.clone(), shard.clone(), round)
    }

    async fn pre_vote(&self, shard: &Shard) -> Vec<(Id, Reply)> {
        let mut answers = FuturesUnordered::new();
        for (place, member) in shard.members.iter().enumerate() {
            let call = self.peers.call(member, PreVote(shard.id));
            answers.push(async move { (place, call.await) });
        }
        let mut replies: Vec<_> =
            shard.members.iter().map(|member| (member.id, Reply::Silent)).collect();
        while let Some((place, answer)) = answers.next().await {
            let reply = match answer {
                Ok(standing) => Reply::Member(standing),
                Err(Failure::Refused(Refusal::Mark(mark))) if mark < shard.id.generation => {
                    Reply::NotInstalled
                }
                Err(Failure::Refused(Refusal::Mark(_))) => Reply::Superseded,
                Err(_) => Reply::Silent,
            };
            replies[place].1 = reply;
            if matches!(reply, Reply::Member(Standing { role: Role::Leads, .. })) {
                break;
            }
        }
        replies
    }

    /// Deletes this node's replica if a later generation serves without it. That is how a node that
    /// was away learns that it has been replaced.
    async fn retire_if_replaced(&self, shard: &Shard) {
        let position = shard.id.prefix.start();
        let successor = || {
            let pointer = self.directory.find(position)?;
            let is_serving =
                pointer.shard.id.generation > shard.id.generation && pointer.keeper.is_some();
            is_serving.then_some(pointer.shard)
        };
        if successor().is_none_or(|successor| successor.members.includes(self.peers.me.id)) {
            self.directory.search(position, true).await;
        }
        if let Some(successor) =
            successor().filter(|successor| !successor.members.includes(self.peers.me.id))
        {
            let _ = self.recovery.retire(successor.id).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(me: usize, replies: [Reply; 3]) -> Verdict {
        let replies: Vec<_> = (0..).map(node).zip(replies).collect();
        judge(node(me), 2, &replies)
    }

    fn node(index: usize) -> Id {
        Id::from_top(index as u64)
    }

    fn member(promised_round: u64, role: Role) -> Reply {
        Reply::Member(Standing { promised_round, role })
    }

    #[test]
    fn the_preferred_member_goes_first_with_a_round_above_all() {
        let replies = [Reply::Silent, member(4, Role::Free), member(7, Role::Free)];
        assert_eq!(verdict(1, replies), Verdict::Campaign { round: 8, turns: 0 });
        assert_eq!(verdict(2, replies), Verdict::Campaign { round: 8, turns: 1 });
    }

    #[test]
    fn an_heir_goes_first_if_it_answers() {
        let (free, yielding) = (member(4, Role::Free), member(4, Role::YieldsTo(node(2))));
        let turns = |turns| Verdict::Campaign { round: 5, turns };
        assert_eq!([0, 1, 2].map(|me| verdict(me, [free, yielding, free])), [1, 2, 0].map(turns));
        assert_eq!(verdict(0, [free, yielding, Reply::Silent]), turns(0));
    }

    #[test]
    fn a_returning_member_follows_even_if_it_is_preferred() {
        let replies = [member(1, Role::Free), member(2, Role::Leads), Reply::Silent];
        assert_eq!(verdict(0, replies), Verdict::Follow(node(1)));
    }

    #[test]
    fn a_member_cut_off_from_the_keeper_alone_does_not_campaign() {
        let replies = [member(2, Role::Free), Reply::Silent, member(2, Role::Follows(node(1)))];
        assert_eq!(verdict(0, replies), Verdict::NoMajority);
    }

    #[test]
    fn followers_of_a_restarted_keeper_do_not_block_it() {
        let follower = member(2, Role::Follows(node(0)));
        let replies = [member(2, Role::Free), follower, follower];
        assert_eq!(verdict(0, replies), Verdict::Campaign { round: 3, turns: 0 });
    }
}

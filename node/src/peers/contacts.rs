//! What a node believes about each peer that it deals with. This is plain state, which the
//! failure detector drives.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use kruh_messages::overlay::{Mode, NodeState};
use kruh_proto::{
    Address, Id, Peer,
    link::{CallError, DialError, Rejection},
};

use super::tables::Tables;
use crate::platform::Failure;

/// The pace of heartbeats between nodes that share a shard.
pub(crate) const TICK: Duration = Duration::from_millis(250);
/// A peer is down once a heartbeat has gone unanswered for this many ticks. Counting ticks, not
/// time, keeps a node that was itself paused from blaming everyone else.
const SILENT_TICKS: u32 = 4;
/// The silent ticks allowed to a first contact, which has a connection to set up.
const FIRST_SILENT_TICKS: u32 = 12;
const LEAF_INTERVAL: Duration = Duration::from_secs(1);
/// Fingers and rows need few heartbeats, since they are mostly checked by being used.
const FAR_INTERVAL: Duration = Duration::from_secs(30);
/// The longest time for which the address of a close peer that is down goes without a call.
pub(crate) const MAX_SILENCE: Duration = Duration::from_secs(1);
/// A node that has listened for this long has been called by each peer that misses it. The margin
/// is for the handshake, and for a caller that is busy.
pub(crate) const CALL_WAIT: Duration = MAX_SILENCE.saturating_add(Duration::from_millis(500));
/// A retry waits for the next tick, so it is due one tick before [`MAX_SILENCE`] ends.
const MAX_RETRY_INTERVAL: Duration = MAX_SILENCE.saturating_sub(TICK);
/// A peer in no table is forgotten after this long without use.
const UNUSED_LIFETIME: Duration = Duration::from_secs(60);
/// Bounds the calls in progress to one peer. More would only pile up in memory.
const MAX_CALLS: u32 = 8192;
/// How many lost neighbours are tried for ever, so that the sides of a partition find each other.
const MAX_LOST: usize = 32;

#[derive(Debug, Clone, PartialEq)]
enum Health {
    Untried,
    Up,
    Down { since: Duration, cause: Box<Failure> },
}

struct Contact {
    peer: Peer,
    health: Health,
    state: Option<NodeState>,
    round_trip: Duration,
    /// Ticks without any answer since the heartbeat that is on its way was sent.
    silent_ticks: Option<u32>,
    probed_at: Duration,
    reached_at: Duration,
    /// When the peer last came up, or started anew.
    up_at: Duration,
    used_at: Duration,
    calls: u32,
    /// Something suggests that `health` is out of date.
    needs_check: bool,
    /// Another heartbeat is due, since this node's state may have changed after the one in flight
    /// left.
    is_probe_due: bool,
    /// The peer was a neighbour, and may be on the other side of a partition.
    is_lost: bool,
    /// Another address that the peer was said to have while it was down.
    other_address: Option<Address>,
    /// Another node says that it has taken this one's place.
    has_successor: bool,
}

impl Contact {
    fn new(peer: Peer, now: Duration) -> Box<Self> {
        Box::new(Self {
            peer,
            health: Health::Untried,
            state: None,
            round_trip: Duration::MAX,
            silent_ticks: None,
            probed_at: now,
            reached_at: Duration::ZERO,
            up_at: now,
            used_at: now,
            calls: 0,
            needs_check: true,
            is_probe_due: false,
            is_lost: false,
            other_address: None,
            has_successor: false,
        })
    }
}

/// What a tick leaves to be done.
#[derive(Default)]
pub(super) struct Due {
    pub probes: Vec<Peer>,
    pub other_addresses: Vec<Peer>,
    pub forgotten: Vec<Id>,
}

pub(super) struct Contacts {
    own: NodeState,
    /// Whether this node tells peers about itself yet.
    pub announced: bool,
    /// The contacts are boxed, since a B-tree's nodes are often half empty.
    contacts: BTreeMap<Id, Box<Contact>>,
    fellows: BTreeSet<Id>,
    fellow_interval: Duration,
    tables: Arc<Tables>,
    membership: u64,
    has_news: bool,
}

impl Contacts {
    pub fn new(me: Peer, incarnation: u64, remembered: Vec<Peer>, now: Duration) -> Self {
        let mut contacts = BTreeMap::new();
        for peer in remembered.into_iter().filter(|peer| peer.id != me.id) {
            let mut contact = Contact::new(peer, now);
            contact.is_lost = true;
            contacts.insert(contact.peer.id, contact);
        }
        Self {
            contacts,
            tables: Arc::new(Tables::new(me.id)),
            // Counters start at random, so that a restart changes them too.
            own: NodeState {
                peer: me,
                incarnation,
                mode: Mode::Serving,
                leaves: incarnation,
                resignations: incarnation,
                keeps: 0,
                has_room: true,
                is_damaged: false,
                former: None,
                recovery: 0,
                commits: 0,
                unix_ms: 0,
            },
            announced: false,
            fellows: BTreeSet::new(),
            fellow_interval: Duration::ZERO,
            membership: 0,
            has_news: false,
        }
    }

    /// The state lacks the commits and the time, which are read as it is sent.
    pub fn own_state(&self) -> &NodeState {
        &self.own
    }

    /// The last state of a node, which may be this one.
    pub fn state(&self, node: Id) -> Option<&NodeState> {
        if node == self.own.peer.id {
            return Some(&self.own);
        }
        self.contacts.get(&node)?.state.as_ref()
    }

    pub fn tables(&self) -> Arc<Tables> {
        self.tables.clone()
    }

    pub fn membership(&self) -> u64 {
        self.membership
    }

    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    pub fn knows(&self, node: Id) -> bool {
        self.contacts.contains_key(&node)
    }

    pub fn up(&self, node: Id) -> Option<&Peer> {
        self.contacts.get(&node).filter(|contact| contact.health == Health::Up).map(|up| &up.peer)
    }

    /// Since when the node has been up without a break, if it is up.
    pub fn up_since(&self, node: Id) -> Option<Duration> {
        self.contacts.get(&node).filter(|contact| contact.health == Health::Up).map(|up| up.up_at)
    }

    /// Since when the node is down, and why.
    pub fn down(&self, node: Id) -> Option<(Duration, &Failure)> {
        match &self.contacts.get(&node)?.health {
            Health::Down { since, cause } => Some((*since, cause)),
            _ => None,
        }
    }

    pub fn has_untried(&self) -> bool {
        self.contacts.values().any(|contact| contact.health == Health::Untried)
    }

    /// Whether some peer runs, but has not opened its data directory yet.
    pub fn has_starting(&self) -> bool {
        let starting = Failure::Dial(Rejection::Starting.into());
        self.contacts.keys().any(|&id| self.down(id).is_some_and(|(_, cause)| *cause == starting))
    }

    /// Whether this node, or a peer that is up, listens at `address`.
    pub fn knows_who_is_at(&self, address: &Address) -> bool {
        let mut up = self.contacts.values().filter(|contact| contact.health == Health::Up);
        self.own.peer.address == *address || up.any(|contact| contact.peer.address == *address)
    }

    pub fn has_fellows(&self) -> bool {
        !self.fellows.is_empty()
    }

    pub fn leaves_and_fellows(&self) -> impl Iterator<Item = Id> {
        let leaves = self.tables.leaves().map(|leaf| leaf.id);
        leaves.filter(|leaf| !self.fellows.contains(leaf)).chain(self.fellows.iter().copied())
    }

    /// The leaves, the fellows and the lost: those worth finding again after a restart.
    pub fn close_peers(&self) -> Vec<Peer> {
        let close =
            self.contacts.iter().filter(|&(&id, contact)| contact.is_lost || self.is_close(id));
        close.map(|(_, contact)| contact.peer.clone()).collect()
    }

    pub fn fellows_down(&self) -> Vec<Id> {
        self.fellows.iter().copied().filter(|&id| self.down(id).is_some()).collect()
    }

    pub fn set_mode(&mut self, mode: Mode) {
        self.own.mode = mode;
        self.membership += 1;
        self.has_news = true;
    }

    /// Changes what a node, which may be this one, is known to have said. Tells whether that was news.
    pub fn amend(&mut self, node: Id, change: impl FnOnce(&mut NodeState) -> bool) -> bool {
        let state = if node == self.own.peer.id {
            Some(&mut self.own)
        } else {
            self.contacts.get_mut(&node).and_then(|contact| contact.state.as_mut())
        };
        let is_news = state.is_some_and(change);
        self.has_news |= is_news;
        is_news
    }

    pub fn has_successor(&self, node: Id) -> bool {
        let is_named = self.own.former == Some(node)
            || self.contacts.get(&node).is_some_and(|contact| contact.has_successor);
        is_named && self.down(node).is_some()
    }

    /// This node's heartbeats pass the recovery on.
    pub fn hear_of_recovery(&mut self, recovery: u64) {
        if recovery > self.own.recovery {
            self.own.recovery = recovery;
            self.has_news = true;
        }
    }

    pub fn count_resignation(&mut self) {
        self.own.resignations = self.own.resignations.wrapping_add(1);
    }

    pub fn add_keepers(&mut self, change: i32) {
        self.own.keeps = self.own.keeps.saturating_add_signed(change);
    }

    pub fn set_fellows(
        &mut self,
        fellows: impl IntoIterator<Item = Peer>,
        pause: Duration,
        now: Duration,
    ) {
        self.fellow_interval = pause;
        self.fellows.clear();
        for peer in fellows.into_iter().filter(|peer| peer.id != self.own.peer.id) {
            self.fellows.insert(peer.id);
            self.contacts.entry(peer.id).or_insert_with(|| Contact::new(peer, now));
        }
    }

    /// The address to call `peer` at, unless it is down.
    pub fn begin_call(&mut self, peer: &Peer, now: Duration) -> Result<Peer, CallError> {
        let contact =
            self.contacts.entry(peer.id).or_insert_with(|| Contact::new(peer.clone(), now));
        contact.used_at = now;
        if let Health::Down { .. } = contact.health {
            contact.needs_check = true;
            if peer.address != contact.peer.address {
                contact.other_address = Some(peer.address.clone());
            }
            return Err(CallError::Unreachable("it is down".to_owned()));
        }
        if contact.calls >= MAX_CALLS {
            return Err(CallError::Busy);
        }
        contact.calls += 1;
        Ok(contact.peer.clone())
    }

    pub fn end_call(&mut self, node: Id) {
        if let Some(contact) = self.contacts.get_mut(&node) {
            contact.calls -= 1;
        }
    }

    /// Has the next tick send a heartbeat to `node`.
    pub fn schedule_check(&mut self, node: Id) {
        if let Some(contact) = self.contacts.get_mut(&node) {
            contact.needs_check = true;
        }
    }

    /// Updates a peer's health with the outcome of a call.
    pub fn called(&mut self, peer: &Peer, failure: Option<&Failure>, now: Duration) {
        let Some(contact) = self.contacts.get_mut(&peer.id) else { return };
        match failure {
            Some(failure @ Failure::Dial(_)) => self.failed(peer, failure, now),
            Some(Failure::Call(CallError::Lost(_) | CallError::Unreachable(_))) => {
                contact.needs_check = true;
            }
            // The full queue may be this node's own, which says nothing of the peer.
            Some(Failure::Call(CallError::Busy)) => {}
            _ => {
                if let Some(ticks) = &mut contact.silent_ticks {
                    *ticks = 0;
                }
            }
        }
    }

    /// The peer to send a heartbeat to, unless one is on its way.
    pub fn begin_probe(&mut self, node: Id, now: Duration) -> Option<Peer> {
        let contact = self.contacts.get_mut(&node)?;
        contact.is_probe_due = contact.silent_ticks.is_some();
        if contact.is_probe_due {
            return None;
        }
        contact.needs_check = false;
        contact.silent_ticks = Some(0);
        contact.probed_at = now;
        Some(contact.peer.clone())
    }

    /// Notes that a heartbeat sent at `sent_at` has failed. The failure is ignored if the peer has
    /// answered since.
    pub fn missed(&mut self, peer: &Peer, failure: &Failure, sent_at: Duration, now: Duration) {
        let Some(contact) = self.contacts.get_mut(&peer.id) else { return };
        if contact.reached_at > sent_at || contact.peer.address != peer.address {
            return;
        }
        contact.silent_ticks = None;
        if *failure != CallError::Busy.into() {
            self.failed(peer, failure, now);
        }
    }

    /// A peer has answered at the address in its state.
    pub fn reached(&mut self, state: NodeState, round_trip: Duration, now: Duration) {
        let peer = state.peer.clone();
        let is_close = self.is_close(peer.id);
        let contact =
            self.contacts.entry(peer.id).or_insert_with(|| Contact::new(peer.clone(), now));
        if matches!(contact.health, Health::Down { .. }) && (is_close || contact.is_lost) {
            tracing::info!("node {} is up", peer.address);
        }
        let was_up = contact.health == Health::Up;
        if !was_up {
            contact.up_at = now;
        }
        let has_moved = contact.peer != peer;
        if has_moved {
            contact.peer = peer.clone();
        }
        contact.health = Health::Up;
        contact.is_lost = false;
        contact.has_successor = false;
        contact.needs_check = false;
        contact.silent_ticks = None;
        contact.reached_at = now;
        contact.round_trip = contact.round_trip.min(round_trip);
        let round_trip = contact.round_trip;
        if !was_up {
            Arc::make_mut(&mut self.tables).insert(&peer, round_trip);
            self.note_change(peer.id, false);
        } else if has_moved {
            self.rebuild_tables();
            self.note_change(peer.id, false);
        }
        self.heard(state, now);
    }

    /// Takes the state in a peer's own heartbeat. That heartbeat postpones this node's next one,
    /// except to a fellow that is probed at every tick.
    pub fn greeted(&mut self, state: NodeState, now: Duration) {
        if let Some(contact) = self.contacts.get_mut(&state.peer.id) {
            contact.probed_at = now;
        }
        self.heard(state, now);
    }

    /// Takes the news in the state of a peer that is up.
    fn heard(&mut self, state: NodeState, now: Duration) {
        self.hear_of_recovery(state.recovery);
        if let Some(former) = state.former.and_then(|former| self.contacts.get_mut(&former))
            && !former.has_successor
        {
            former.has_successor = true;
            self.membership += 1;
            self.has_news = true;
        }
        let Some(contact) = self.contacts.get_mut(&state.peer.id) else { return };
        if contact.state.as_ref().is_some_and(|last| !state.has_news_since(last)) {
            return;
        }
        if contact.state.as_ref().is_some_and(|last| last.incarnation != state.incarnation) {
            contact.up_at = now;
        }
        let last_mode = contact.state.as_ref().map_or(Mode::Serving, |last| last.mode);
        if last_mode != state.mode {
            self.membership += 1;
        }
        self.has_news = true;
        contact.state = Some(NodeState { peer: contact.peer.clone(), ..state });
    }

    /// `peer` could not be reached at that address.
    fn failed(&mut self, peer: &Peer, cause: &Failure, now: Duration) {
        let is_close = self.is_close(peer.id);
        let was_leaf = self.tables.is_leaf(peer.id);
        let is_gone = match cause {
            Failure::Dial(DialError::Stranger) => true,
            // The contact stays until the node that has taken its address is known, since the
            // address is the way to that node.
            Failure::Dial(DialError::OtherNode) => self.knows_who_is_at(&peer.address),
            _ => false,
        };
        let Some(contact) = self.contacts.get_mut(&peer.id) else { return };
        if contact.peer.address != peer.address {
            return;
        }
        let is_news =
            !matches!(&contact.health, Health::Down { cause: known, .. } if **known == *cause);
        if is_gone && is_news && (is_close || contact.is_lost) {
            tracing::warn!("node {:.8} is no longer at {}: {cause}", peer.id, peer.address);
        }
        if is_gone {
            contact.is_lost = false;
        }
        if let Health::Down { cause: known, .. } = &mut contact.health {
            self.has_news |= is_news;
            **known = cause.clone();
            return;
        }
        let mode = contact.state.as_ref().map(|state| state.mode);
        match mode {
            _ if !is_close => tracing::debug!("node {} is down: {cause}", peer.address),
            None => tracing::info!("node {} is not up yet: {cause}", peer.address),
            Some(Mode::Serving) => tracing::warn!("node {} is down: {cause}", peer.address),
            Some(Mode::Leaving) => tracing::info!("node {} has left", peer.address),
            Some(Mode::Stopping) => tracing::info!("node {} has stopped", peer.address),
        }
        contact.health = Health::Down { since: now, cause: cause.clone().into() };
        if is_close && !is_gone && mode != Some(Mode::Leaving) {
            contact.is_lost = true;
        }
        self.forget_longest_lost();
        if self.tables.contains(peer.id) {
            self.rebuild_tables();
        }
        self.note_change(peer.id, was_leaf);
    }

    /// Counts silences, and decides which peers get a heartbeat and which are forgotten.
    pub fn tick(&mut self, now: Duration) -> Due {
        let tables = self.tables();
        let mut due = Due::default();
        let mut silent = Vec::new();
        let mut to_probe = Vec::new();
        for (id, contact) in &mut self.contacts {
            if let Some(address) = contact.other_address.take() {
                due.other_addresses.push(Peer { address, ..contact.peer.clone() });
            }
            if let Some(ticks) = &mut contact.silent_ticks {
                *ticks += 1;
                let is_first = contact.health == Health::Untried;
                let max_ticks = if is_first { FIRST_SILENT_TICKS } else { SILENT_TICKS };
                if *ticks >= max_ticks {
                    silent.push(contact.peer.clone());
                }
                continue;
            }
            let is_fellow = self.fellows.contains(id);
            let quiet = now.saturating_sub(contact.probed_at);
            let interval = match contact.health {
                _ if contact.needs_check || contact.is_probe_due || contact.calls > 0 => {
                    Duration::ZERO
                }
                Health::Down { since, .. } if is_fellow || contact.is_lost => {
                    (now.saturating_sub(since) / 4).min(MAX_RETRY_INTERVAL)
                }
                _ if is_fellow => self.fellow_interval,
                _ if quiet < LEAF_INTERVAL => continue,
                _ if tables.is_leaf(*id) => LEAF_INTERVAL,
                _ if quiet < FAR_INTERVAL => continue,
                _ if tables.contains(*id) => FAR_INTERVAL,
                _ if now.saturating_sub(contact.used_at) < UNUSED_LIFETIME => continue,
                _ => {
                    due.forgotten.push(*id);
                    continue;
                }
            };
            if quiet >= interval {
                to_probe.push(*id);
            }
        }
        for id in &due.forgotten {
            self.contacts.remove(id);
        }
        for peer in silent {
            self.failed(&peer, &Failure::no_answer(), now);
        }
        for id in to_probe {
            if let Some(peer) = self.begin_probe(id, now) {
                due.probes.push(peer);
            }
        }
        due
    }

    pub fn is_close(&self, node: Id) -> bool {
        self.fellows.contains(&node) || self.tables.is_leaf(node)
    }

    fn forget_longest_lost(&mut self) {
        let mut lost: Vec<_> =
            self.contacts.values_mut().filter(|contact| contact.is_lost).collect();
        lost.sort_by_key(|contact| match contact.health {
            Health::Down { since, .. } => std::cmp::Reverse(since),
            _ => std::cmp::Reverse(Duration::MAX),
        });
        for contact in lost.into_iter().skip(MAX_LOST) {
            contact.is_lost = false;
        }
    }

    fn rebuild_tables(&mut self) {
        let mut tables = Tables::new(self.own.peer.id);
        for contact in self.contacts.values().filter(|contact| contact.health == Health::Up) {
            tables.insert(&contact.peer, contact.round_trip);
        }
        self.tables = Arc::new(tables);
    }

    /// Notes that a node has come, gone or moved. A node that is not close matters only to the
    /// calls that wait for it.
    fn note_change(&mut self, node: Id, was_leaf: bool) {
        if was_leaf || self.tables.is_leaf(node) {
            self.own.leaves = self.own.leaves.wrapping_add(1);
        }
        if was_leaf || self.is_close(node) {
            self.membership += 1;
        }
        self.has_news = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn contacts_of(number: u8) -> Contacts {
        let address = format!("node{number}:1").parse().unwrap();
        let me = Peer { id: Id::hash(&[number]), address, zone: None };
        Contacts::new(me, 0, Vec::new(), Duration::ZERO)
    }

    #[test]
    fn news_that_comes_while_a_heartbeat_is_on_its_way_goes_out_at_the_next_tick() {
        let mut contacts = contacts_of(1);
        let state = contacts_of(2).own_state().clone();
        let peer = state.peer.clone();
        let now = Duration::ZERO;
        contacts.reached(state.clone(), now, now);
        assert!(contacts.begin_probe(peer.id, now).is_some());
        assert!(contacts.begin_probe(peer.id, now).is_none());
        contacts.reached(state.clone(), now, now);
        assert_eq!(contacts.tick(TICK).probes, [peer]);
        contacts.reached(state, now, TICK);
        assert_eq!(contacts.tick(2 * TICK).probes, []);
    }
}

//! Each rule against plain state, where a story would have to get the timing just right.

use kruh_messages::Rank;
use kruh_proto::{Content, Epoch, Id, Key, Peer, Version};

use super::*;
use crate::platform::{Changes, MemoryDisk};

const RING: Prefix = Prefix::RING;

fn shard(prefix: Prefix, generation: u64) -> Shard {
    let me = Peer { id: Id::ZERO, address: "a:1".parse().unwrap(), zone: None };
    Shard { id: ShardId { prefix, generation }, members: vec![me].try_into().unwrap() }
}

fn key(name: &str) -> RecordKey {
    RecordKey::new(&"t".parse().unwrap(), &Key::new(name.as_bytes()).unwrap())
}

fn record(round: u64, counter: u64, content: Content) -> Record {
    let epoch = Epoch { generation: 1, round };
    Record {
        rank: Rank { accepted: epoch, version: Version::new(epoch, counter) },
        content,
        expires_ms: None,
    }
}

fn value(round: u64, counter: u64) -> Record {
    record(round, counter, Content::Value("v".into()))
}

/// A member with an empty replica of the whole ring, in generation 1.
struct Member(MemoryDisk);

const FIRST: ShardId = ShardId { prefix: RING, generation: 1 };

impl Member {
    fn new() -> Self {
        let member = Self(MemoryDisk::default());
        member.install(RING, 1).unwrap();
        member
    }

    /// Each decision starts from the disk, as after a restart.
    fn state(&self) -> Snapshot {
        Snapshot::load(&self.0).unwrap()
    }

    fn decide(&self, rule: impl FnOnce(&mut Transaction) -> Decision) -> Result<(), Refusal> {
        let mut transaction = Transaction::new(self.state());
        let decision = rule(&mut transaction);
        transaction.commit(&self.0, Changes::new()).unwrap();
        decision.map_err(|denial| match denial {
            Denial::Refused(refusal) => refusal,
            Denial::Disk(error) => panic!("{error}"),
        })
    }

    fn accept(&self, round: u64, name: &str, record: Record) -> Result<(), Refusal> {
        self.decide(|transaction| accept(transaction, FIRST, round, &[(key(name), record)]))
    }

    fn holds(&self, name: &str) -> Option<Record> {
        self.state().record(&key(name)).unwrap()
    }

    /// An install that leaves the records in `prefix` as they are.
    fn staged(&self, prefix: Prefix, generation: u64) -> Install {
        let state = self.state();
        let part =
            InstallPart::new(shard(prefix, generation), state.digests(prefix).unwrap(), &state);
        Install { parts: vec![part], changes: BTreeMap::new() }
    }

    fn install(&self, prefix: Prefix, generation: u64) -> Result<(), Refusal> {
        let staged = self.staged(prefix, generation);
        self.decide(|transaction| install(transaction, staged))
    }
}

#[test]
fn a_round_is_promised_once_and_fences_all_earlier_ones() {
    let member = Member::new();
    let promised = |round| Err(Refusal::Promised(Epoch { generation: 1, round }));
    assert_eq!(member.decide(|transaction| promise(transaction, FIRST, 2)), Ok(()));
    assert_eq!(member.decide(|transaction| promise(transaction, FIRST, 2)), promised(2));
    assert_eq!(member.accept(1, "k", value(1, 1)), promised(2));
    assert_eq!(member.holds("k"), None);
    assert_eq!(member.accept(3, "k", value(3, 1)), Ok(()));
    assert_eq!(member.decide(|transaction| fence(transaction, FIRST, 2)), promised(3));
}

#[test]
fn only_the_very_generation_answers() {
    let member = Member::new();
    assert_eq!(
        member.decide(|transaction| fence(transaction, shard(RING, 2).id, 1)),
        Err(Refusal::Mark(1))
    );
    member.install(RING, 2).unwrap();
    assert_eq!(member.decide(|transaction| fence(transaction, FIRST, 9)), Err(Refusal::Mark(2)));
    assert_eq!(promised_to(&member.state(), FIRST, 0).err(), Some(Refusal::Mark(2)));
}

#[test]
fn the_higher_rank_stays_whatever_the_order_of_arrival() {
    let member = Member::new();
    let other = Member::new();
    let accepted_again = value(1, 1).accepted_in(Epoch { generation: 1, round: 3 });
    let records = [value(1, 1), value(2, 5), accepted_again.clone()];
    for record in &records {
        member.accept(3, "k", record.clone()).unwrap();
    }
    for record in records.iter().rev() {
        other.accept(3, "k", record.clone()).unwrap();
    }
    assert_eq!(
        [member.holds("k"), other.holds("k")],
        [Some(accepted_again.clone()), Some(accepted_again)]
    );

    let digests = member.state().digests(RING).unwrap();
    let plain = Member::new();
    assert_eq!(digests, other.state().digests(RING).unwrap());
    plain.accept(1, "k", value(1, 1)).unwrap();
    assert_ne!(digests.total().digest, plain.state().digests(RING).unwrap().total().digest);
}

#[test]
fn a_proposal_that_comes_again_writes_nothing() {
    let member = Member::new();
    member.accept(2, "k", value(2, 1)).unwrap();
    let mut transaction = Transaction::new(member.state());
    assert!(accept(&mut transaction, FIRST, 2, &[(key("k"), value(2, 1))]).is_ok());
    assert!(transaction.is_empty());
}

#[test]
fn only_that_very_tombstone_of_an_earlier_epoch_is_purged() {
    let member = Member::new();
    let tombstone = record(1, 2, Content::Tombstone);
    let purge_in = |round, stamp| {
        member.decide(|transaction| purge(transaction, FIRST, round, &[(key("k"), stamp)])).unwrap()
    };
    member.accept(1, "k", tombstone.clone()).unwrap();
    purge_in(1, tombstone.stamp());
    purge_in(2, record(1, 1, Content::Tombstone).stamp());
    assert_eq!(member.holds("k").as_ref(), Some(&tombstone));
    purge_in(2, tombstone.stamp());
    assert_eq!(member.holds("k"), None);
    assert_eq!(member.state().digests(RING).unwrap(), Digests::new(RING));
}

#[test]
fn installing_one_half_takes_the_whole_parent_away() {
    let member = Member::new();
    let names: Vec<_> = (0..20).map(|number| number.to_string()).collect();
    for name in &names {
        member.accept(4, name, value(4, 1)).unwrap();
    }
    let [low, high] = RING.children().unwrap();
    member.install(low, 2).unwrap();
    assert!(
        names.iter().all(|name| member.holds(name).is_some() == low.contains(key(name).position()))
    );
    assert_eq!(
        member.state().replicas().map(|replica| replica.promised_round).collect::<Vec<_>>(),
        [0]
    );
    assert!(member.install(RING, 2).is_err());
    assert_eq!(member.install(high, 2), Ok(()));
}

#[test]
fn an_install_is_refused_if_its_base_has_changed() {
    let member = Member::new();
    let staged = member.staged(RING, 2);
    member.accept(1, "k", value(1, 1)).unwrap();
    assert!(member.decide(|transaction| install(transaction, staged)).is_err());
    assert!(member.state().replica(FIRST).is_some());
}

#[test]
fn a_notice_deletes_only_an_older_replica_and_never_its_mark() {
    let member = Member::new();
    member.accept(1, "k", value(1, 1)).unwrap();
    member.install(RING, 3).unwrap();
    member.decide(|transaction| retire(transaction, shard(RING, 3).id)).unwrap();
    assert!(member.holds("k").is_some());
    member.decide(|transaction| retire(transaction, shard(RING, 4).id)).unwrap();
    assert_eq!((member.holds("k"), member.state().replicas().count()), (None, 0));
    assert!(member.install(RING, 3).is_err());
}

#[test]
fn data_format_1_keeps_its_bytes() {
    let member = Member::new();
    member.accept(300, "k", value(300, 7)).unwrap();
    let view = crate::platform::Disk::view(&member.0);
    let entries = view.range(vec![0]..vec![u8::MAX]).map(Result::unwrap);
    let hex = |bytes| format!("{:x}", bytes::Bytes::from_owner(bytes));
    let stored: Vec<_> = entries.map(|(key, value)| [key, value].map(hex).join(" ")).collect();
    assert_eq!(
        stored,
        [
            "6d000000000000000000 01",
            "70c5e4e62049a78f7074006b 01fb2c0101fb2c0107010100",
            "7274006b c5e4e62049a78f7001fb2c0101fb2c010701017600",
            "73000000000000000000 00000101000000000000000000000000000000000000000003613a3100fb2c01",
            "750000000000000000 0001000001c5fef91c2731809c4223a68e9e2cc633550001004400"
        ]
    );
}

#[test]
fn digests_outlast_restarts_while_their_log_wraps_around_and_the_replica_is_replaced() {
    let member = Member::new();
    let mut state = member.state();
    let mut shard = FIRST;
    for commit in 1..=3000_u64 {
        // A few keys change all the time, some once, and now and then more than fit a step.
        let more = if commit % 1400 == 0 { 1000..3000 } else { 0..0 };
        let names = [commit % 7, 10 + commit / 20].into_iter().chain(more);
        let records: Vec<_> =
            names.map(|name| (key(&name.to_string()), value(1, commit))).collect();
        let mut transaction = Transaction::new(state);
        assert!(accept(&mut transaction, shard, 1, &records).is_ok());
        state = transaction.commit(&member.0, Changes::new()).unwrap();
        if commit % 100 == 0 {
            assert_eq!(
                member.state().digests(RING).unwrap(),
                state.digests(RING).unwrap(),
                "{commit}"
            );
        }
        if commit == 1500 {
            shard.generation = 3;
            member
                .decide(|transaction| retire(transaction, ShardId { prefix: RING, generation: 2 }))
                .unwrap();
            member.install(RING, 3).unwrap();
            state = member.state();
        }
    }
}

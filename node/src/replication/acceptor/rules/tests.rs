//! Each rule against plain state, where a story would have to get the timing just right.

use kruh_messages::{Rank, Stamp};
use kruh_proto::{Content, Epoch, Id, Key, Peer, Version};

use super::*;
use crate::{
    platform::{Disk, MemoryDisk},
    storage::Changes,
};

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

fn accept(transaction: &mut Transaction, proposal: &Proposal) -> Decision {
    super::accept(transaction, &Placed::new(proposal.clone().into()))
}

fn proposal(round: u64, name: &str, record: Record) -> Proposal {
    Proposal {
        term: TermId { shard: FIRST, round },
        purges: 0,
        is_needed: false,
        is_for_takeover: false,
        records: vec![(key(name), record)],
    }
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
        Snapshot::load(self.0.view()).unwrap()
    }

    fn decide(&self, rule: impl FnOnce(&mut Transaction) -> Decision) -> Result<(), Refusal> {
        let mut transaction = Transaction::new(self.state());
        let decision = rule(&mut transaction);
        transaction.commit(&self.0, Changes::default()).unwrap();
        decision
    }

    fn accept(&self, round: u64, name: &str, record: Record) -> Result<(), Refusal> {
        self.decide(|transaction| accept(transaction, &proposal(round, name, record)))
    }

    fn purge(&self, round: u64, number: u64, tombstone: Stamp) {
        let request = Purge {
            term: TermId { shard: FIRST, round },
            number,
            tombstones: vec![(key("k"), tombstone)],
        };
        self.decide(|transaction| purge(transaction, &request)).unwrap();
    }

    fn retire(&self, generation: u64) {
        if let Some(staged) =
            stage_retirement(self.state(), shard(RING, generation).id, self.0.store()).unwrap()
        {
            self.decide(|transaction| reshape(transaction, staged)).unwrap();
        }
    }

    fn holds(&self, name: &str) -> Option<Record> {
        self.state().record(&key(name)).unwrap()
    }

    /// An install that leaves the records in `prefix` as they are.
    fn staged(&self, prefix: Prefix, generation: u64) -> Result<Reshaping, Refusal> {
        let state = self.state();
        let part =
            InstallPart::new(shard(prefix, generation), state.digests(prefix).unwrap(), &state);
        stage_install(
            state,
            Install { parts: vec![part], changes: BTreeMap::new() },
            self.0.store(),
        )
    }

    fn install(&self, prefix: Prefix, generation: u64) -> Result<(), Refusal> {
        let staged = self.staged(prefix, generation)?;
        self.decide(|transaction| reshape(transaction, staged))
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
    assert!(accept(&mut transaction, &proposal(2, "k", value(2, 1))).is_ok());
    assert!(transaction.is_empty());
}

#[test]
fn only_that_very_tombstone_is_purged() {
    let member = Member::new();
    let tombstone = record(1, 2, Content::Tombstone);
    member.accept(1, "k", value(1, 1)).unwrap();
    member.purge(1, 0, value(1, 1).stamp());
    assert_eq!(member.holds("k"), Some(value(1, 1)));
    member.accept(1, "k", tombstone.clone()).unwrap();
    member.purge(1, 1, record(1, 1, Content::Tombstone).stamp());
    assert_eq!(member.holds("k").as_ref(), Some(&tombstone));
    member.purge(1, 2, tombstone.stamp());
    assert_eq!(member.holds("k"), None);
    assert_eq!(member.state().digests(RING).unwrap(), Digests::new(RING));
}

#[test]
fn a_purge_shuts_out_the_proposals_of_its_round_that_came_before_it() {
    let member = Member::new();
    let tombstone = record(1, 2, Content::Tombstone);
    let accept_after = |purges| {
        let late = Proposal { purges, ..proposal(1, "k", value(1, 1)) };
        member.decide(|transaction| accept(transaction, &late))
    };
    member.accept(1, "k", tombstone.clone()).unwrap();
    member.purge(1, 2, tombstone.stamp());
    member.purge(1, 1, tombstone.stamp());
    assert!(accept_after(1).is_err());
    assert_eq!(member.holds("k"), None);
    assert_eq!(accept_after(2), Ok(()));
    assert_eq!(member.accept(2, "k", value(2, 1)), Ok(()));
}

#[test]
fn a_deletion_is_refused_if_the_replica_has_changed_since_it_was_staged() {
    let member = Member::new();
    let staged =
        stage_retirement(member.state(), shard(RING, 2).id, member.0.store()).unwrap().unwrap();
    member.accept(1, "k", value(1, 1)).unwrap();
    assert!(member.decide(|transaction| reshape(transaction, staged)).is_err());
    assert!(member.state().replica(FIRST).is_some());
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
    let staged = member.staged(RING, 2).unwrap();
    member.accept(1, "k", value(1, 1)).unwrap();
    assert!(member.decide(|transaction| reshape(transaction, staged)).is_err());
    assert!(member.state().replica(FIRST).is_some());
}

#[test]
fn a_notice_deletes_only_an_older_replica_and_never_its_mark() {
    let member = Member::new();
    member.accept(1, "k", value(1, 1)).unwrap();
    member.install(RING, 3).unwrap();
    member.retire(3);
    assert!(member.holds("k").is_some());
    member.retire(4);
    assert_eq!((member.holds("k"), member.state().replicas().count()), (None, 0));
    assert!(member.install(RING, 3).is_err());
}

#[test]
fn data_format_2_keeps_its_bytes() {
    let member = Member::new();
    member.accept(300, "k", value(300, 7)).unwrap();
    member.accept(300, "d", record(300, 8, Content::Tombstone)).unwrap();
    // Replacing the replica takes a checkpoint, which writes the buckets.
    member.install(RING, 2).unwrap();
    let large = record(300, 9, Content::Value(vec![0; 20_000].into()));
    let term = TermId { shard: ShardId { generation: 2, ..FIRST }, round: 300 };
    member
        .decide(|transaction| accept(transaction, &Proposal { term, ..proposal(300, "l", large) }))
        .unwrap();

    let hex = |bytes: &[u8]| {
        format!("{:x}", bytes::Bytes::copy_from_slice(&bytes[..bytes.len().min(48)]))
    };
    let mut stored = Vec::new();
    for space in 0..kruh_store::SPACES {
        let entries = member.0.view().range(space, Vec::new()..vec![u8::MAX; 9], false);
        stored.extend(
            entries
                .parsed(|key, value| Ok(format!("{space} {} {}", hex(key), hex(value))))
                .map(Result::unwrap),
        );
    }
    assert_eq!(
        stored,
        [
            "0 6d000000000000000000 02",
            "0 73000000000000000000 00000201000000000000000000000000000000000000000003613a3100fb2c0100",
            "0 74000000000000000000c5 fef91c2731809c4223a68e9e2cc633550001004400",
            "0 74000000000000000000d9 feed34dc27c43c06fe504c32f655b9655800014300",
            "0 750000000000000000 fda93200efdd742a21feff6dc865af5badb74014b798766700000100fb634e00",
            "1 212a74ddef0032a974006c 01fb2c0101fb2c010901fb204e00",
            "1 c5e4e62049a78f7074006b 01fb2c0101fb2c0107010100",
            "1 d9cf17350df8f947740064 01fb2c0101fb2c01080000",
            "2 74006b c5e4e62049a78f7001fb2c0101fb2c0107000076",
            "2 74006c 212a74ddef0032a901fb2c0101fb2c010900010000",
            "2 ff740064 ",
            "3 00000000000000000000000000000000 000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000"
        ]
    );
}

#[test]
fn each_kind_of_record_replaces_each_other_and_leaves_nothing_behind() {
    let contents = [
        Content::Tombstone,
        Content::Value("small".into()),
        Content::Value(vec![7; 20_000].into()),
    ];
    let member = Member::new();
    // Large values are numbered from the start on, so this snapshot is carried from commit to commit.
    let mut state = member.state();
    let mut counter = 0;
    for before in &contents {
        for after in &contents {
            for is_one_commit in [false, true] {
                let mut transaction = Transaction::new(state);
                accept(&mut transaction, &proposal(1, "k", record(1, counter + 1, before.clone())))
                    .unwrap();
                if !is_one_commit {
                    transaction = Transaction::new(
                        transaction.commit(&member.0, Changes::default()).unwrap(),
                    );
                }
                counter += 2;
                let latest = record(1, counter, after.clone());
                accept(&mut transaction, &proposal(1, "k", latest.clone())).unwrap();
                state = transaction.commit(&member.0, Changes::default()).unwrap();
                assert_eq!(member.holds("k"), Some(latest));
                assert_eq!(crate::stored_keys(member.0.view()).unwrap(), [key("k")]);
                assert_eq!(member.state().digests(RING).unwrap(), state.digests(RING).unwrap());
                let rows = state.live_keys(Vec::new()..vec![u8::MAX]).count();
                assert_eq!(rows, usize::from(*after != Content::Tombstone));
            }
        }
    }
    member.retire(2);
    assert_eq!(crate::stored_keys(member.0.view()).unwrap(), []);
}

#[test]
fn digests_outlast_restarts_on_both_sides_of_a_checkpoint() {
    let member = Member::new();
    let mut state = member.state();
    // Many small commits end one trail, and a few large ones the next.
    let sizes = std::iter::repeat_n(1, 4200).chain([20_000; 5]);
    let mut counters = 1..;
    for (commit, size) in sizes.enumerate() {
        let records = counters
            .by_ref()
            .take(size)
            .map(|counter| (key(&(counter % 3000).to_string()), value(1, counter)));
        let proposal = Proposal { records: records.collect(), ..proposal(1, "k", value(1, 0)) };
        let mut transaction = Transaction::new(state);
        accept(&mut transaction, &proposal).unwrap();
        state = transaction.commit(&member.0, Changes::default()).unwrap();
        if commit % 1024 == 0 || size > 1 {
            let mut counted = Digests::new(RING);
            for entry in state.stamps(RING.span(), None) {
                let (position, key, stamp) = entry.unwrap();
                counted.replace(position, &key, None, Some(stamp));
            }
            assert_eq!(state.digests(RING).unwrap(), counted);
            state = member.state();
            assert_eq!(state.digests(RING).unwrap(), counted);
        }
    }
}

//! The stored forms of the values that nodes also send to each other.
//!
//! A message may change with any release, and a stored byte may not. So nothing is stored in the
//! encoding of a message type: each has a form here, made of plain tuples, that data format 2
//! fixes.

use std::io;

use bytes::Bytes;
use kruh_messages::{Members, Rank, Shard, ShardId, ShardPlan, Stamp};
use kruh_proto::{Address, Cluster, Epoch, Id, Peer, Prefix, Progress, Version, Zone, codec};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    layout::damaged,
    profile::{Membership, Rejoin},
};

pub(crate) trait Stored: Sized {
    type Form: Serialize + DeserializeOwned;

    fn to_form(&self) -> Self::Form;

    fn from_form(form: Self::Form) -> io::Result<Self>;

    fn to_stored(&self) -> Bytes {
        codec::encode(&self.to_form())
    }

    fn from_stored(bytes: &[u8]) -> io::Result<Self> {
        Self::from_form(codec::decode(bytes).map_err(damaged)?)
    }
}

pub(crate) type Form<T> = <T as Stored>::Form;

impl Stored for u64 {
    type Form = Self;

    fn to_form(&self) -> Self {
        *self
    }

    fn from_form(form: Self) -> io::Result<Self> {
        Ok(form)
    }
}

impl<T: Stored> Stored for Vec<T> {
    type Form = Vec<T::Form>;

    fn to_form(&self) -> Self::Form {
        self.iter().map(T::to_form).collect()
    }

    fn from_form(form: Self::Form) -> io::Result<Self> {
        form.into_iter().map(T::from_form).collect()
    }
}

impl<A: Stored, B: Stored> Stored for (A, B) {
    type Form = (A::Form, B::Form);

    fn to_form(&self) -> Self::Form {
        (self.0.to_form(), self.1.to_form())
    }

    fn from_form((first, second): Self::Form) -> io::Result<Self> {
        Ok((A::from_form(first)?, B::from_form(second)?))
    }
}

impl Stored for Id {
    type Form = [u8; 20];

    fn to_form(&self) -> Self::Form {
        self.0
    }

    fn from_form(bytes: Self::Form) -> io::Result<Self> {
        Ok(Self(bytes))
    }
}

impl Stored for Address {
    type Form = String;

    fn to_form(&self) -> Self::Form {
        self.to_string()
    }

    fn from_form(text: Self::Form) -> io::Result<Self> {
        text.try_into().map_err(damaged)
    }
}

impl Stored for Peer {
    type Form = (Form<Id>, Form<Address>, Option<String>);

    fn to_form(&self) -> Self::Form {
        (self.id.to_form(), self.address.to_form(), self.zone.as_ref().map(Zone::to_string))
    }

    fn from_form((id, address, zone): Self::Form) -> io::Result<Self> {
        let zone = zone.map(Zone::try_from).transpose().map_err(damaged)?;
        Ok(Self { id: Id::from_form(id)?, address: Address::from_form(address)?, zone })
    }
}

impl Stored for Cluster {
    type Form = (u64, u8);

    fn to_form(&self) -> Self::Form {
        (self.id, self.replicas)
    }

    fn from_form((id, replicas): Self::Form) -> io::Result<Self> {
        Ok(Self { id, replicas })
    }
}

impl Stored for Progress {
    type Form = (u64, u64);

    fn to_form(&self) -> Self::Form {
        (self.incarnation, self.commits)
    }

    fn from_form((incarnation, commits): Self::Form) -> io::Result<Self> {
        Ok(Self { incarnation, commits })
    }
}

impl Stored for Version {
    type Form = (u64, u64, u64);

    fn to_form(&self) -> Self::Form {
        let (epoch, counter) = self.parts();
        (epoch.generation, epoch.round, counter)
    }

    fn from_form((generation, round, counter): Self::Form) -> io::Result<Self> {
        Ok(Self::new(Epoch { generation, round }, counter))
    }
}

impl Stored for Rank {
    type Form = (u64, u64, Form<Version>);

    fn to_form(&self) -> Self::Form {
        (self.accepted.generation, self.accepted.round, self.version.to_form())
    }

    fn from_form((generation, round, version): Self::Form) -> io::Result<Self> {
        Ok(Self { accepted: Epoch { generation, round }, version: Version::from_form(version)? })
    }
}

impl Stored for Stamp {
    type Form = (Form<Rank>, Option<u32>, Option<u64>);

    fn to_form(&self) -> Self::Form {
        (self.rank.to_form(), self.value_bytes, self.expires_ms)
    }

    fn from_form((rank, value_bytes, expires_ms): Self::Form) -> io::Result<Self> {
        Ok(Self { rank: Rank::from_form(rank)?, value_bytes, expires_ms })
    }
}

impl Stored for ShardId {
    type Form = (u64, u8, u64);

    fn to_form(&self) -> Self::Form {
        (*self.prefix.span().start(), self.prefix.depth(), self.generation)
    }

    fn from_form((start, depth, generation): Self::Form) -> io::Result<Self> {
        Ok(Self { prefix: Prefix::try_from((start, depth)).map_err(damaged)?, generation })
    }
}

impl Stored for Members {
    type Form = Vec<Form<Peer>>;

    fn to_form(&self) -> Self::Form {
        self.iter().map(Peer::to_form).collect()
    }

    fn from_form(peers: Self::Form) -> io::Result<Self> {
        Vec::<Peer>::from_form(peers)?.try_into().map_err(damaged)
    }
}

impl Stored for Shard {
    type Form = (Form<ShardId>, Form<Members>);

    fn to_form(&self) -> Self::Form {
        (self.id.to_form(), self.members.to_form())
    }

    fn from_form((id, members): Self::Form) -> io::Result<Self> {
        Ok(Self { id: ShardId::from_form(id)?, members: Members::from_form(members)? })
    }
}

impl Stored for ShardPlan {
    type Form = ShardPlanForm;

    fn to_form(&self) -> Self::Form {
        match self {
            Self::Move(members) => ShardPlanForm::Move(members.to_form()),
            Self::Split => ShardPlanForm::Split,
        }
    }

    fn from_form(form: Self::Form) -> io::Result<Self> {
        match form {
            ShardPlanForm::Move(members) => Members::from_form(members).map(Self::Move),
            ShardPlanForm::Split => Ok(Self::Split),
        }
    }
}

impl Stored for Membership {
    type Form = MembershipForm;

    fn to_form(&self) -> Self::Form {
        match self {
            Self::Joining(addresses) => MembershipForm::Joining(addresses.to_form()),
            Self::Of(cluster) => MembershipForm::Of(cluster.to_form()),
            Self::Rejoining(Rejoin { cluster, through }) => {
                MembershipForm::Rejoining(cluster.to_form(), through.to_form())
            }
        }
    }

    fn from_form(form: Self::Form) -> io::Result<Self> {
        Ok(match form {
            MembershipForm::Joining(addresses) => Self::Joining(Vec::from_form(addresses)?),
            MembershipForm::Of(cluster) => Self::Of(Cluster::from_form(cluster)?),
            MembershipForm::Rejoining(cluster, through) => Self::Rejoining(Rejoin {
                cluster: Cluster::from_form(cluster)?,
                through: Vec::from_form(through)?,
            }),
        })
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ShardPlanForm {
    Move(Form<Members>),
    Split,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum MembershipForm {
    Joining(Vec<Form<Address>>),
    Of(Form<Cluster>),
    Rejoining(Form<Cluster>, Vec<Form<Address>>),
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_stored<T: Stored + PartialEq + std::fmt::Debug>(value: T, hex: &str) {
        assert_eq!(format!("{:x}", value.to_stored()), hex);
        assert_eq!(T::from_stored(&value.to_stored()).unwrap(), value);
    }

    #[test]
    fn forms_keep_their_bytes() {
        let peer = Peer {
            id: Id([0xa4; 20]),
            address: "a:1".parse().unwrap(),
            zone: Some("z".parse().unwrap()),
        };
        let plan = ShardPlan::Move(vec![peer].try_into().unwrap());
        assert_stored(plan, "0001a4a4a4a4a4a4a4a4a4a4a4a4a4a4a4a4a4a4a4a403613a3101017a");
        assert_stored(ShardPlan::Split, "01");
        let epoch = Epoch { generation: 2, round: 3 };
        let rank = Rank { accepted: epoch, version: Version::new(Epoch { round: 1, ..epoch }, 7) };
        assert_stored(
            Stamp { rank, value_bytes: Some(1), expires_ms: Some(8) },
            "020302010701010108",
        );

        let rejoin = Rejoin {
            cluster: Cluster { id: 9, replicas: 3 },
            through: vec!["a:1".parse().unwrap()],
        };
        assert_stored(Membership::Rejoining(rejoin), "0209030103613a31");
    }
}

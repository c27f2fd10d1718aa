//! How nodes and clusters are named and found.

use std::{fmt, net::IpAddr, str::FromStr, sync::Arc};

use kruh_types::is_name_byte;
use serde::{Deserialize, Serialize};

use crate::{Error, Id, limits};

/// `HOST:PORT`, where the host is an IP address or a name that is resolved on every dial.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Address(Arc<str>);

impl Address {
    const HOST_CHARS: usize = 253;

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The host, without the brackets of an IPv6 address.
    pub fn host(&self) -> &str {
        self.0.rsplit_once(':').map_or("", |(host, _)| host.trim_matches(['[', ']']))
    }

    pub fn is_wildcard(&self) -> bool {
        self.host().parse().is_ok_and(|ip: IpAddr| ip.is_unspecified())
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let is_host = |host: &str| {
            (1..=Self::HOST_CHARS).contains(&host.len())
                && host.bytes().all(|byte| is_name_byte(byte) || byte == b'.')
        };
        let named = text
            .rsplit_once(':')
            .is_some_and(|(host, port)| is_host(host) && port.parse::<u16>().is_ok());
        if named || text.parse::<std::net::SocketAddr>().is_ok() {
            return Ok(Self(text.into()));
        }
        Err(Error::invalid("an address is HOST:PORT, such as 127.0.0.1:7400"))
    }
}

impl TryFrom<String> for Address {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A group of nodes that tend to fail together.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Zone(Arc<str>);

impl FromStr for Zone {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let length = name.chars().count();
        if (1..=limits::NAME_CHARS).contains(&length) && !name.contains(char::is_control) {
            return Ok(Self(name.into()));
        }
        let max = limits::NAME_CHARS;
        Err(Error::invalid(format!("a zone's name is 1 to {max} printable characters")))
    }
}

impl TryFrom<String> for Zone {
    type Error = Error;

    fn try_from(name: String) -> Result<Self, Error> {
        name.parse()
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A node, whose id never changes. The address and zone are the last ones heard of.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub id: Id,
    pub address: Address,
    pub zone: Option<Zone>,
}

/// What the founding node fixed for good.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cluster {
    pub id: u64,
    pub replicas: u8,
}

impl fmt::Display for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:016x}", self.id)
    }
}

/// How far a node's data directory has got. Peers remember it, to tell when one is rolled back.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// The start of the process that made the last commit.
    pub incarnation: u64,
    /// Counted over all starts.
    pub commits: u64,
}

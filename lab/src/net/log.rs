//! What one operation (a query, a join or a leave) has cost, and the answers that it has brought.

use super::{Address, Item, clock::Millis};

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Upkeep,
    Query,
    TracedQuery,
}

#[derive(Default, Clone)]
pub struct OperationLog {
    pub messages: u64,
    /// The longest chain of hops, each of which waited for the one before.
    pub hops: u32,
    pub answers: Vec<Answer>,
    pub trace: Vec<Step>,
}

#[derive(Clone)]
pub struct Answer {
    pub items: Vec<Item>,
    pub hops: u32,
    pub arrived: Millis,
}

/// One message of a trace.
#[derive(Clone)]
pub struct Step {
    pub sent: Millis,
    pub from: Address,
    pub to: Address,
    /// The hop's number. `None` for a reply or another message that is not part of the route.
    pub hop: Option<u32>,
    pub is_lost: bool,
}

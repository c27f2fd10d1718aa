//! Ways for tasks to wait for each other that replay exactly in the simulation.

mod backoff;
mod claims;
mod race;
mod signal;

pub(crate) use self::{backoff::Backoff, claims::Claims, race::unless, signal::Signal};

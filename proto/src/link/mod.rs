//! The authenticated connection: TCP with libp2p's Noise and Yamux, then Kruh's handshake.
//!
//! Requests flow one way, from the side that dialled. A link has two long-lived streams of
//! length-prefixed frames, so that a large frame never delays a heartbeat. Frames carry a request
//! id and may overtake each other. Nothing is ever resent, so a request arrives at most once.

mod budget;
mod caller;
mod credentials;
mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod greeting;
mod handshake;
mod lanes;
mod server;
mod transport;

pub use budget::{Budget, Share};
pub use caller::{CallError, Connection};
pub use credentials::{Identity, Pass, Secret, Token};
pub use greeting::{Caller, Candidacy, Introduction, Rejection, Welcome};
pub use handshake::{DialError, accept, dial};
pub use server::{Incoming, Served};

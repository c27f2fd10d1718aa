//! The authenticated connection: TCP with TLS, then Kruh's handshake.
//!
//! Requests flow one way, from the side that dialled. A large frame goes in pieces, between which
//! small ones pass, so that it never delays a heartbeat. Frames carry a request
//! id and may overtake each other. Nothing is ever resent, so a request arrives at most once.

mod budget;
mod caller;
mod credentials;
#[cfg(feature = "first-release")]
mod first_release;
mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod greeting;
mod handshake;
mod identity;
mod lanes;
mod server;
mod tls;
mod transport;
mod wire;

pub use budget::{Budget, Share};
pub use caller::{CallError, Connection};
pub use credentials::{Pass, Secret, Token};
pub use greeting::{Caller, Candidacy, Introduction, Rejection, Welcome};
pub use handshake::{DialError, accept, dial};
pub use identity::Identity;
pub use server::{Incoming, Served};
pub use transport::limit_unsent_bytes;

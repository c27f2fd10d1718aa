//! The authenticated connection: libp2p's TCP, Noise and Yamux, then Kruh's handshake.
//!
//! Requests flow one way, from the side that dialled. A link has two long-lived streams of
//! length-prefixed frames, so that a large frame never delays a heartbeat. Frames carry a request
//! id and may overtake each other. Nothing is ever resent, so a request arrives at most once.

mod caller;
mod credentials;
mod frame;
mod handshake;
mod lanes;
mod server;
mod transport;

pub use caller::{CallError, Connection};
pub use credentials::{Identity, Secret};
pub use handshake::{Caller, DialError, Rejection, Welcome, accept, dial};
pub use server::Incoming;

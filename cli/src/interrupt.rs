//! SIGINT and SIGTERM, for the commands that clean up before they exit.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Interrupt {
    sigint: Signal,
    sigterm: Signal,
}

impl Interrupt {
    /// From this call on, neither signal ends the process by itself.
    pub fn listen() -> io::Result<Self> {
        let sigint = signal(SignalKind::interrupt())?;
        let sigterm = signal(SignalKind::terminate())?;
        Ok(Self { sigint, sigterm })
    }

    pub async fn wait(mut self) {
        tokio::select! {
            _ = self.sigint.recv() => {}
            _ = self.sigterm.recv() => {}
        }
    }
}

//! Accepts TCP connections, and sets their options.

use std::{io, net::SocketAddr, time::Duration};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;

/// Accepting can fail for a while, as when the process is out of file descriptors.
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);
/// The system closes a socket whose other end has vanished or reads nothing for about this long.
const DEAD_AFTER: Duration = Duration::from_secs(60);

/// Returns once `closing` is cancelled and every connection has been served.
pub async fn accept_all<F: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    closing: &CancellationToken,
    serve: impl Fn(TcpStream, SocketAddr) -> F,
) {
    let mut connections = JoinSet::new();
    while let Some(accepted) = closing.run_until_cancelled(listener.accept()).await {
        while connections.try_join_next().is_some() {}
        match accepted {
            Ok((socket, from)) => {
                if configure(&socket).is_ok() {
                    connections.spawn(serve(socket, from));
                }
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            }
        }
        // Lets evicted connections close before more are taken on.
        tokio::task::yield_now().await;
    }
    drop(listener);
    connections.join_all().await;
}

fn configure(socket: &TcpStream) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    SockRef::from(socket).set_tcp_user_timeout(Some(DEAD_AFTER))?;
    SockRef::from(socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(DEAD_AFTER))?;
    socket.set_nodelay(true)
}

/// The usual soft limit is only 1,024.
pub fn raise_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

//! Accepts connections, and keeps idle ones from using up what the others need.

use std::{collections::BTreeMap, io, net::SocketAddr, time::Duration};

use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;

/// As when the process is out of file descriptors.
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
            Ok((socket, from)) if configure(&socket).is_ok() => {
                connections.spawn(serve(socket, from));
            }
            Ok(_) => {}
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

/// A bounded number of connections. The one that has been idle longest makes room for a new one.
pub struct Crowd {
    most: usize,
    /// The last turn given out, and each connection by the turn at which it was last active.
    places: Mutex<(u64, BTreeMap<u64, CancellationToken>)>,
}

pub struct Place<'a> {
    crowd: &'a Crowd,
    turn: Mutex<u64>,
    evicted: CancellationToken,
}

impl Crowd {
    /// It takes at most a fifth of the file descriptors, which leaves some for peers and the store.
    pub fn new(most: usize) -> Self {
        let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self { most: (most as u64).min(files / 5) as usize, places: Mutex::default() }
    }

    pub fn enter(&self) -> Place<'_> {
        let (turn, places) = &mut *self.places.lock();
        if places.len() >= self.most {
            places.pop_first().inspect(|(_, idlest)| idlest.cancel());
        }
        let evicted = CancellationToken::new();
        *turn += 1;
        places.insert(*turn, evicted.clone());
        Place { crowd: self, turn: Mutex::new(*turn), evicted }
    }
}

impl Place<'_> {
    pub fn mark_active(&self) {
        let ((turn, places), mut own) = (&mut *self.crowd.places.lock(), self.turn.lock());
        if let Some(evicted) = places.remove(&own) {
            *turn += 1;
            *own = *turn;
            places.insert(*own, evicted);
        }
    }

    pub async fn unless_evicted<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.evicted.run_until_cancelled(work).await
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.crowd.places.lock().1.remove(self.turn.get_mut());
    }
}

#[test]
fn the_connection_that_has_been_idle_longest_makes_room() {
    let crowd = Crowd::new(2);
    let (first, second) = (crowd.enter(), crowd.enter());
    first.mark_active();
    let third = crowd.enter();
    assert_eq!(
        [&first, &second, &third].map(|place| place.evicted.is_cancelled()),
        [false, true, false]
    );
    drop(third);
    let _fourth = crowd.enter();
    assert!(!first.evicted.is_cancelled());
}

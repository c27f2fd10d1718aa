//! A connection's state: who its client is, its table, and its transaction.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use bytes::{Bytes, BytesMut};
use kruh_proto::{ErrorKind, TableName, access::Role, limits, link::Budget};

use crate::{
    Backend, Server, batch,
    commands::{self, Call, integer, is},
    draft::Access,
    flush::flush,
    introspection::{self, Identity},
    keyspace,
    reply::{Fault, Outcome, Protocol, Reply},
    request::{Request, footprint},
    watched::Watched,
};

/// The commands of a pipeline share a draft until they have this much, so that a batch is far from any limit.
const BATCH_COMMANDS: usize = 1024;
const BATCH_BYTES: usize = 256 << 10;
/// A batch that reads or answers more is tried again smaller, since a client that is slow to read holds a whole batch's replies.
const BATCH_VALUE_BYTES: usize = 2 << 20;
/// Fewer commands than this, unless they [are alike](are_alike), cost less one after another than as a transaction.
const MIN_MIXED_BATCH: usize = 8;
/// So do any number while so many pipelines are being served, since their writes then share the disks' syncs.
const MANY_PIPELINES: usize = 64;
const MAX_QUEUED_BYTES: usize = 2 * limits::TXN_BYTES;

/// The commands that are no part of a transaction.
const OWN_COMMANDS: [&str; 13] = [
    "auth", "client", "command", "config", "flushall", "flushdb", "dbsize", "hello", "info",
    "role", "scan", "script", "cluster",
];

pub(crate) struct Session {
    server: Arc<Server>,
    backend: Arc<dyn Backend>,
    protocol: Protocol,
    identity: Identity,
    table: TableName,
    watched: Watched,
    multi: Option<Multi>,
    /// So many of the next commands are to run one at a time.
    unbatched: usize,
    /// How many commands the next batch may have.
    batch_commands: usize,
    has_quit: bool,
}

/// What has been queued since `MULTI`.
struct Multi {
    /// The commands, or why none will run.
    calls: Result<Vec<Call>, Fault>,
    bytes: usize,
    /// The table that the queued commands have selected.
    table: TableName,
}

/// Counts among the server's pipelines for as long as it lives.
struct Pipeline(Arc<Server>);

impl Pipeline {
    fn begin(server: Arc<Server>) -> Self {
        server.pipelines.fetch_add(1, Relaxed);
        Self(server)
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        self.0.pipelines.fetch_sub(1, Relaxed);
    }
}

impl Session {
    pub fn new(server: Arc<Server>) -> Self {
        Self {
            backend: server.stranger.clone(),
            server,
            protocol: Protocol::Resp2,
            identity: Identity::new(),
            table: keyspace::table_of_database(0),
            watched: Watched::new(),
            multi: None,
            unbatched: 0,
            batch_commands: BATCH_COMMANDS,
            has_quit: false,
        }
    }

    pub fn server(&self) -> &Server {
        &self.server
    }

    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    pub fn budget(&self) -> &Budget {
        self.backend.budget()
    }

    pub fn needs_token(&self) -> bool {
        self.backend.needs_token()
    }

    pub fn has_quit(&self) -> bool {
        self.has_quit
    }

    pub fn held_bytes(&self) -> usize {
        self.multi.as_ref().map_or(0, |multi| multi.bytes) + self.watched.held_bytes()
    }

    /// Serves at least the first of the commands that wait.
    pub async fn serve_some(
        &mut self,
        waiting: &mut VecDeque<Result<Request, Fault>>,
        output: &mut BytesMut,
    ) {
        let _pipeline = (waiting.len() > 1).then(|| Pipeline::begin(self.server.clone()));
        let start = output.len();
        if let Some(replies) = self.serve_batch(waiting).await {
            waiting.drain(..replies.len());
            replies.iter().for_each(|reply| reply.encode(self.protocol, output));
        } else if let Some(request) = waiting.pop_front() {
            self.unbatched = self.unbatched.saturating_sub(1);
            let outcome = match request {
                Ok(request) => self.serve(request).await,
                Err(refusal) => {
                    self.give_up_multi(&aborted());
                    Err(refusal)
                }
            };
            Reply::from(outcome).encode(self.protocol, output);
        }
        if self.batch_commands < BATCH_COMMANDS && output.len() - start < BATCH_VALUE_BYTES / 4 {
            self.batch_commands += self.batch_commands.div_ceil(2);
        }
    }

    /// Drops what a `MULTI` has queued, if one has begun. Its `EXEC` then fails for this reason.
    pub fn give_up_multi(&mut self, reason: &Fault) {
        if let Some(multi) = self.multi.as_mut().filter(|multi| multi.calls.is_ok()) {
            multi.calls = Err(reason.clone());
            multi.bytes = 0;
        }
    }

    /// Runs the first commands of a pipeline as one transaction, which keeps their order and saves their round trips.
    /// `None` if that does not pay, or has failed in a way that need not concern them all.
    async fn serve_batch(
        &mut self,
        waiting: &VecDeque<Result<Request, Fault>>,
    ) -> Option<Vec<Reply>> {
        if waiting.len() < 2 || self.unbatched > 0 || self.multi.is_some() || self.needs_token() {
            return None;
        }
        let mut calls = Vec::new();
        let mut bytes = 0;
        let may_mix = waiting.len() >= MIN_MIXED_BATCH
            && self.server.pipelines.load(Relaxed) < MANY_PIPELINES;
        for request in
            waiting.iter().take(self.batch_commands).map_while(|request| request.as_ref().ok())
        {
            bytes += footprint(request);
            let Ok(call) = Call::new(&self.table, request.clone()) else { break };
            let fits = may_mix || calls.first().is_none_or(|first| are_alike(first, &call));
            if !fits || bytes > BATCH_BYTES || !call.may_share_draft() {
                break;
            }
            calls.push(call);
        }
        if calls.len() < MIN_MIXED_BATCH {
            let alike = calls.iter().take_while(|call| are_alike(&calls[0], call)).count();
            calls.truncate(alike);
        }
        let count = calls.len();
        if count < 2 {
            return None;
        }
        let access = Access { max_bytes: BATCH_VALUE_BYTES, ..self.access() };
        match batch::run(access, calls, &Watched::new()).await {
            Ok(replies) => replies,
            Err(error) if error.kind() == ErrorKind::TooLarge => {
                self.batch_commands = count.div_ceil(8);
                None
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::OutcomeUnknown) =>
            {
                Some(vec![Reply::Error(error.into()); count])
            }
            Err(_) => {
                self.unbatched = count;
                None
            }
        }
    }

    async fn serve(&mut self, request: Request) -> Outcome {
        let name = commands::name_of(&request);
        let arguments = &request[1..];
        if self.needs_token() && !matches!(&*name, "auth" | "hello" | "quit" | "reset") {
            return Err(Fault::no_token());
        }
        match (&*name, arguments) {
            ("quit", _) => {
                self.has_quit = true;
                Ok(Reply::OK)
            }
            ("reset", []) => {
                *self = Self::new(self.server.clone());
                Ok(Reply::status("RESET"))
            }
            ("multi", []) => self.begin(),
            ("exec", []) => self.exec().await,
            ("discard", []) => {
                self.multi.take().ok_or_else(|| Fault::new("DISCARD without MULTI"))?;
                self.watched = Watched::new();
                Ok(Reply::OK)
            }
            ("watch", [_, ..]) => self.watch(arguments).await,
            _ if self.multi.is_some() => self.enqueue(&name, request),
            ("unwatch", []) => {
                self.watched = Watched::new();
                Ok(Reply::OK)
            }
            ("select", [database]) => {
                self.table = keyspace::table_named(database)?;
                Ok(Reply::OK)
            }
            ("auth", [token] | [_, token]) => self.log_in(token).await.map(|()| Reply::OK),
            ("hello", _) => self.hello(arguments).await,
            ("client", [subcommand, rest @ ..]) => self.identity.client(subcommand, rest),
            ("command", _) => introspection::command(arguments),
            ("config", [subcommand, rest @ ..]) => introspection::config(subcommand, rest),
            ("info", _) => Ok(introspection::info(arguments)),
            ("role", []) => Ok(introspection::role()),
            ("cluster", _) => Err(Fault::new("This instance has cluster support disabled")),
            ("script", [subcommand, rest @ ..]) => {
                let role = if is(subcommand, "flush") { Role::Write } else { Role::Read };
                self.backend.check_role(role, self.server.timeout).await?;
                self.server.scripts.command(subcommand, rest, self.server.timeout).await
            }
            ("scan", [cursor, options @ ..]) => {
                keyspace::scan(&self.access(), &self.table, cursor, options).await
            }
            ("keys", [pattern]) => keyspace::keys(&self.access(), &self.table, pattern).await,
            ("dbsize", []) => keyspace::size(&self.access(), &self.table).await,
            ("flushdb", _) => flush(&self.access(), Some(&self.table), arguments).await,
            ("flushall", _) => flush(&self.access(), None, arguments).await,
            _ if is_sessions_own(&name) => Err(Fault::arity(&name)),
            _ => batch::run_one(self.access(), Call::new(&self.table, request)?).await,
        }
    }

    fn access(&self) -> Access {
        Access::new(self.server.clone(), self.backend.clone())
    }

    async fn log_in(&mut self, token: &[u8]) -> Result<(), Fault> {
        let token = String::from_utf8_lossy(token);
        match self.server.stranger.log_in(&token, self.server.timeout).await {
            Ok(backend) => self.backend = backend,
            Err(error) if error.kind() == ErrorKind::Denied => {
                return Err(Fault(format!("WRONGPASS {error}")));
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    async fn hello(&mut self, arguments: &[Bytes]) -> Outcome {
        let mut protocol = self.protocol;
        if let Some(version) = arguments.first() {
            protocol = match integer(version) {
                Ok(2) => Protocol::Resp2,
                Ok(3) => Protocol::Resp3,
                _ => return Err(Fault("NOPROTO unsupported protocol version".to_owned())),
            };
        }
        let mut options = arguments.get(1..).unwrap_or_default();
        let mut name = None;
        loop {
            options = match options {
                [] => break,
                [option, _user, token, rest @ ..] if is(option, "auth") => {
                    self.log_in(token).await?;
                    rest
                }
                [option, given, rest @ ..] if is(option, "setname") => {
                    name = Some(given);
                    rest
                }
                _ => return Err(Fault::syntax()),
            };
        }
        if self.needs_token() {
            return Err(Fault("NOAUTH HELLO needs AUTH, with a token as the password".to_owned()));
        }
        if let Some(name) = name {
            self.identity.set_name(name)?;
        }
        self.protocol = protocol;
        Ok(self.identity.hello(protocol))
    }

    async fn watch(&mut self, keys: &[Bytes]) -> Outcome {
        if self.multi.is_some() {
            return Err(Fault::new("WATCH inside MULTI is not allowed"));
        }
        self.watched.add(self.access(), &self.table, keys).await?;
        Ok(Reply::OK)
    }

    fn begin(&mut self) -> Outcome {
        if self.multi.is_some() {
            return Err(Fault::new("MULTI calls can not be nested"));
        }
        let table = self.table.clone();
        self.multi = Some(Multi { calls: Ok(Vec::new()), bytes: 0, table });
        Ok(Reply::OK)
    }

    fn enqueue(&mut self, name: &str, request: Request) -> Outcome {
        let multi = self.multi.as_mut().expect("the caller has found one");
        let queued = multi.enqueue(name, request);
        if queued.is_err() {
            self.give_up_multi(&aborted());
        }
        queued.map(|()| Reply::status("QUEUED"))
    }

    async fn exec(&mut self) -> Outcome {
        let multi = self.multi.take().ok_or_else(|| Fault::new("EXEC without MULTI"))?;
        let watched = std::mem::replace(&mut self.watched, Watched::new());
        let Some(replies) = batch::run(self.access(), multi.calls?, &watched).await? else {
            return Ok(Reply::NullArray);
        };
        self.table = multi.table;
        Ok(Reply::Array(replies))
    }
}

impl Multi {
    fn enqueue(&mut self, name: &str, request: Request) -> Result<(), Fault> {
        let bytes = self.bytes + size_of::<Call>() + footprint(&request);
        if bytes > MAX_QUEUED_BYTES {
            let most = MAX_QUEUED_BYTES >> 20;
            return Err(Fault::new(format_args!("a MULTI queues at most {most} MiB")));
        }
        let call = match (name, &request[1..]) {
            ("select", [database]) => {
                self.table = keyspace::table_named(database)?;
                Call::acknowledgement(&self.table)
            }
            ("unwatch", []) => Call::acknowledgement(&self.table),
            _ if OWN_COMMANDS.contains(&name) => {
                return Err(Fault::new(format_args!("'{name}' cannot be part of a transaction")));
            }
            _ if is_sessions_own(name) => return Err(Fault::arity(name)),
            _ => Call::new(&self.table, request)?,
        };
        if let Ok(calls) = &mut self.calls {
            self.bytes = bytes;
            calls.push(call);
        }
        Ok(())
    }
}

/// Reads share a snapshot, and blind writes share a transaction even with those of other connections.
fn are_alike(first: &Call, next: &Call) -> bool {
    let only_read = !first.command.writes && !next.command.writes;
    only_read || (first.is_blind_write() && next.is_blind_write())
}

fn aborted() -> Fault {
    Fault("EXECABORT Transaction discarded because of previous errors.".to_owned())
}

/// Whether a session serves this command itself, and not through a draft.
pub(crate) fn is_sessions_own(name: &str) -> bool {
    OWN_COMMANDS.contains(&name)
        || matches!(
            name,
            "discard" | "exec" | "multi" | "quit" | "reset" | "select" | "unwatch" | "watch"
        )
}

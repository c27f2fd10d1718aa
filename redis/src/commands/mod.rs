//! The commands that can be part of a transaction. Each is a function over a draft, and one that fails has written nothing.

mod counters;
mod expiry;
mod hashes;
mod keys;
mod strings;
mod unsupported;

use bytes::Bytes;
use kruh_proto::{Error, Key, TableName};

pub(crate) use self::{counters::as_add, keys::type_name};
use crate::{
    draft::{Draft, Name, Needs},
    reply::{Fault, Outcome, Reply, quoted},
    request::{Request, footprint},
    script,
};

pub(crate) struct Command {
    pub name: &'static str,
    /// As in Redis: the number of words with the name, or the least number negated.
    pub arity: i64,
    pub keys: Keys,
    reads: Reads,
    pub writes: bool,
    run: Run,
}

/// Which of a command's arguments are keys.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Keys {
    None,
    First,
    /// A source and a target.
    FirstTwo,
    All,
    /// Each key is followed by its value.
    Pairs,
    /// The second argument tells how many follow.
    Counted,
    /// All that match a pattern.
    Matching,
}

/// What a command needs to know of its keys.
#[derive(Clone, Copy, PartialEq)]
enum Reads {
    Nothing,
    /// Whether each exists, and when it expires.
    Presence,
    Values,
    /// Their values, if the command has more than a key, a value and an expiry.
    ValuesForOptions,
}

#[derive(Clone, Copy)]
enum Run {
    Plain(fn(&mut Draft, &Call) -> Outcome),
    Script,
}

/// A command with as many arguments as it takes, in the table that was selected for it.
pub(crate) struct Call {
    pub command: &'static Command,
    pub table: TableName,
    pub arguments: Vec<Bytes>,
}

const fn read(
    name: &'static str,
    arity: i64,
    keys: Keys,
    reads: Reads,
    run: fn(&mut Draft, &Call) -> Outcome,
) -> Command {
    Command { name, arity, keys, reads, writes: false, run: Run::Plain(run) }
}

const fn write(
    name: &'static str,
    arity: i64,
    keys: Keys,
    reads: Reads,
    run: fn(&mut Draft, &Call) -> Outcome,
) -> Command {
    Command { writes: true, ..read(name, arity, keys, reads, run) }
}

const fn script(name: &'static str, writes: bool) -> Command {
    Command { name, arity: -3, keys: Keys::Counted, reads: Reads::Values, writes, run: Run::Script }
}

/// The most frequent come first.
pub(crate) static ALL: &[Command] = {
    use Keys::{All, First, FirstTwo, Matching, Pairs};
    use Reads::{Nothing, Presence, Values, ValuesForOptions};
    &[
        read("get", 2, First, Values, strings::get),
        write("set", -3, First, ValuesForOptions, strings::set),
        write("setnx", 3, First, Presence, strings::msetnx),
        write("setex", 4, First, Nothing, strings::setex),
        write("psetex", 4, First, Nothing, strings::setex),
        write("getset", 3, First, Values, strings::getset),
        write("getdel", 2, First, Values, strings::getdel),
        write("getex", -2, First, Values, strings::getex),
        read("mget", -2, All, Values, strings::mget),
        write("mset", -3, Pairs, Nothing, strings::mset),
        write("msetnx", -3, Pairs, Presence, strings::msetnx),
        write("append", 3, First, Values, strings::append),
        read("strlen", 2, First, Values, strings::strlen),
        read("getrange", 4, First, Values, strings::getrange),
        read("substr", 4, First, Values, strings::getrange),
        write("setrange", 4, First, Values, strings::setrange),
        write("incr", 2, First, Values, counters::incr),
        write("incrby", 3, First, Values, counters::incr),
        write("decr", 2, First, Values, counters::incr),
        write("decrby", 3, First, Values, counters::incr),
        write("incrbyfloat", 3, First, Values, counters::incrbyfloat),
        write("del", -2, All, Presence, keys::del),
        write("unlink", -2, All, Presence, keys::del),
        read("exists", -2, All, Presence, keys::exists),
        read("touch", -2, All, Presence, keys::exists),
        read("type", 2, First, Values, keys::type_of),
        write("rename", 3, FirstTwo, Values, keys::rename),
        write("renamenx", 3, FirstTwo, Values, keys::renamenx),
        write("copy", -3, FirstTwo, Values, keys::copy),
        read("keys", 2, Matching, Values, keys::keys),
        write("expire", -3, First, Values, expiry::expire),
        write("pexpire", -3, First, Values, expiry::expire),
        write("expireat", -3, First, Values, expiry::expire),
        write("pexpireat", -3, First, Values, expiry::expire),
        write("persist", 2, First, Values, expiry::persist),
        read("ttl", 2, First, Presence, expiry::ttl),
        read("pttl", 2, First, Presence, expiry::ttl),
        read("expiretime", 2, First, Presence, expiry::ttl),
        read("pexpiretime", 2, First, Presence, expiry::ttl),
        write("hset", -4, First, Values, hashes::hset),
        write("hmset", -4, First, Values, hashes::hmset),
        write("hsetnx", 4, First, Values, hashes::hsetnx),
        write("hdel", -3, First, Values, hashes::hdel),
        write("hincrby", 4, First, Values, counters::hincrby),
        write("hincrbyfloat", 4, First, Values, counters::hincrbyfloat),
        read("hget", 3, First, Values, hashes::hget),
        read("hmget", -3, First, Values, hashes::hmget),
        read("hgetall", 2, First, Values, hashes::hgetall),
        read("hexists", 3, First, Values, hashes::hexists),
        read("hlen", 2, First, Values, hashes::hlen),
        read("hkeys", 2, First, Values, hashes::hkeys),
        read("hvals", 2, First, Values, hashes::hvals),
        read("hstrlen", 3, First, Values, hashes::hstrlen),
        read("hscan", -3, First, Values, hashes::hscan),
        script("eval", true),
        script("evalsha", true),
        script("eval_ro", false),
        script("evalsha_ro", false),
        read("ping", -1, Keys::None, Nothing, ping),
        read("echo", 2, Keys::None, Nothing, ping),
        read("time", 1, Keys::None, Nothing, expiry::time),
    ]
};

static ACKNOWLEDGEMENT: Command = read("", 1, Keys::None, Reads::Nothing, |_, _| Ok(Reply::OK));

/// No command has a longer name.
const NAME_BYTES: usize = 32;

impl Keys {
    /// How `COMMAND` tells where they are.
    pub fn first_last_and_step(self) -> [i64; 3] {
        match self {
            Self::None | Self::Counted | Self::Matching => [0, 0, 0],
            Self::First => [1, 1, 1],
            Self::FirstTwo => [1, 2, 1],
            Self::All => [1, -1, 1],
            Self::Pairs => [1, -1, 2],
        }
    }
}

impl Call {
    pub fn new(table: &TableName, mut request: Request) -> Result<Self, Fault> {
        let Some(command) = find(&request[0]) else {
            let unknown = || Fault::new(format_args!("unknown command '{}'", quoted(&request[0])));
            return Err(unsupported::refusal(&name_of(&request)).unwrap_or_else(unknown));
        };
        let words = request.len() as i64;
        if words != command.arity && (command.arity > 0 || words < -command.arity) {
            return Err(Fault::arity(command.name));
        }
        request.remove(0);
        Ok(Self { command, table: table.clone(), arguments: request })
    }

    /// Stands in a `MULTI` for a command that the session has carried out.
    pub fn acknowledgement(table: &TableName) -> Self {
        Self { command: &ACKNOWLEDGEMENT, table: table.clone(), arguments: Vec::new() }
    }

    pub fn is_script(&self) -> bool {
        matches!(self.command.run, Run::Script)
    }

    /// Whether a pipeline may run it in one draft with others. What takes long would use up their time.
    pub fn may_share_draft(&self) -> bool {
        !self.is_script() && self.command.keys != Keys::Matching
    }

    /// Whether it writes, and reads nothing.
    pub fn is_blind_write(&self) -> bool {
        self.command.writes && self.needs_value().is_none()
    }

    /// The most that the call may look at, in a draft that has read `read_bytes`.
    pub fn work_bytes(&self, read_bytes: usize) -> usize {
        match self.command.name {
            _ if !self.may_share_draft() => usize::MAX,
            // A pattern costs more than its length, and an offset makes a value of any size.
            "hscan" | "setrange" => usize::MAX,
            "get" | "mget" => footprint(&self.arguments),
            _ => footprint(&self.arguments) + read_bytes,
        }
    }

    /// The key in the argument at this place.
    pub fn key(&self, place: usize) -> Result<Name, Fault> {
        Ok((self.table.clone(), Key::try_from(self.arguments[place].clone())?))
    }

    pub fn keys(&self) -> Result<Vec<Name>, Fault> {
        let count = self.arguments.len();
        let places = match self.command.keys {
            Keys::None | Keys::Matching => (0..0).step_by(1),
            Keys::First => (0..1).step_by(1),
            Keys::FirstTwo => return Ok(vec![self.key(0)?, keys::target(self)?.0]),
            Keys::All => (0..count).step_by(1),
            Keys::Pairs => (0..count).step_by(2),
            Keys::Counted => (2..2 + script::key_count(self)?).step_by(1),
        };
        places.map(|place| self.key(place)).collect()
    }

    /// A call whose keys are malformed needs nothing, since it fails before it reads any.
    pub fn add_needs(&self, needs: &mut Needs) {
        let Some(needs_value) = self.needs_value() else { return };
        if self.command.keys == Keys::Matching {
            needs.prefixes.extend(keys::prefix(self).ok());
        }
        for name in self.keys().unwrap_or_default() {
            needs.add(name, needs_value);
        }
    }

    /// Whether the keys' values are needed, or only their versions and expiries. `None` if nothing is.
    fn needs_value(&self) -> Option<bool> {
        match self.command.reads {
            Reads::Nothing => None,
            Reads::ValuesForOptions if strings::is_blind_set(self) => None,
            Reads::Presence => Some(false),
            Reads::Values | Reads::ValuesForOptions => Some(true),
        }
    }

    /// The draft must have what the call needs. An error ends the whole draft.
    pub fn run(&self, draft: &mut Draft) -> Result<Reply, Error> {
        match self.command.run {
            Run::Plain(run) => Ok(run(draft, self).into()),
            Run::Script => draft.access.server.scripts.clone().eval(draft, self),
        }
    }
}

pub(crate) fn find(name: &[u8]) -> Option<&'static Command> {
    ALL.iter().find(|command| is(name, command.name))
}

/// The command's name in lower case, or the start of a name that no command has.
pub(crate) fn name_of(request: &[Bytes]) -> String {
    let name = &request[0];
    String::from_utf8_lossy(&name[..name.len().min(NAME_BYTES)]).to_ascii_lowercase()
}

pub(crate) fn is(argument: &[u8], word: &str) -> bool {
    argument.eq_ignore_ascii_case(word.as_bytes())
}

pub(crate) fn integer(argument: &[u8]) -> Result<i64, Fault> {
    kruh_sql::plain_integer(argument)
        .ok_or_else(|| Fault::new("value is not an integer or out of range"))
}

fn ping(_: &mut Draft, call: &Call) -> Outcome {
    match &call.arguments[..] {
        [] => Ok(Reply::status("PONG")),
        [text] => Ok(Reply::Bulk(text.clone())),
        _ => Err(Fault::arity(call.command.name)),
    }
}

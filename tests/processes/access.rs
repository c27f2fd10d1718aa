//! Secrets, tokens and TLS.

use std::{
    fs::{self, Permissions},
    io::{Read, Write},
    net::TcpStream,
    os::unix::fs::{MetadataExt, PermissionsExt},
    sync::Arc,
};

use rustix::process::Signal;
use tempfile::TempDir;
use tokio_rustls::rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned, crypto::ring,
};

use crate::{
    cluster::{Cluster, Daemon},
    support::{Ran, binary, column, eventually, run},
    watch::Events,
};

const KEY: &str = "/v1/tables/default/keys/k";

fn create_secret(path: &str) -> Ran {
    run(binary("kruh").args(["secret", "create", path]).env("KRUH_SECRET_FILE", path), b"")
}

/// The folder holds its secret.
pub fn secured(size: usize, flags: &[&str]) -> (Cluster, TempDir) {
    let folder = TempDir::new().unwrap();
    let path = format!("{}/secret", folder.path().display());
    create_secret(&path).expect(0);
    (Cluster::start(size, &[&[&*format!("--secret-file={path}")], flags].concat()), folder)
}

pub struct Holder<'a> {
    node: &'a Daemon,
    file: String,
    pub token: String,
}

impl<'a> Holder<'a> {
    /// The token is made at the first node, and used at the last.
    pub fn new(cluster: &'a Cluster, role: &str, flags: &[&str]) -> Self {
        let file = cluster.path(role);
        cluster.nodes[0]
            .kruh(&[&["token", "create", "--role", role, &file], flags].concat())
            .expect(0);
        let token = fs::read_to_string(&file).unwrap().trim().to_owned();
        Self { node: cluster.nodes.last().unwrap(), file, token }
    }

    pub fn kruh(&self, args: &[&str]) -> Ran {
        self.node.kruh_with_input(&[&["--token-file", &self.file], args].concat(), "id\n1\n")
    }

    pub fn http(&self, method: &str, path: &str) -> u16 {
        self.node
            .http(method, path, &[("Authorization", &format!("bearer {}", self.token))], b"")
            .status
    }
}

#[test]
fn each_role_may_do_its_own_and_no_more() {
    let (cluster, _secret) = secured(2, &[]);
    let holders = ["read", "write", "admin"].map(|role| Holder::new(&cluster, role, &[]));
    holders[2].kruh(&["put", "k", "1"]).expect(0);
    let commands = [
        (0, "get k"),
        (0, "range"),
        (0, "topk 1"),
        (0, "status"),
        (0, "index list"),
        (0, "backup /dev/null"),
        (0, "query SELECT(1)"),
        (1, "query REPLACE/**/INTO/**/t(_key)VALUES(1)"),
        (1, "put k 2"),
        (1, "import - -t other"),
        (1, "delete gone"),
        (1, "index create _key"),
        (1, "delete --prefix gone --yes"),
        (1, "drop other --yes"),
        (2, "token list"),
        (2, "token create --role read"),
    ];
    for (least, command) in commands {
        for (role, holder) in holders.iter().enumerate() {
            let ran = holder.kruh(&command.split(' ').collect::<Vec<_>>());
            if role < least {
                ran.refused(6, "needs the role")
            } else {
                ran.expect(0)
            };
        }
    }
    holders[1].kruh(&["leave"]).refused(6, "needs the role admin");
    assert_eq!(holders.each_ref().map(|holder| holder.http("GET", KEY)), [200; 3]);
    assert_eq!(holders.each_ref().map(|holder| holder.http("DELETE", KEY)), [403, 200, 200]);

    let admin = format!("--secret-file={}", holders[2].file);
    let join = format!("--join={}", cluster.nodes[0].address);
    cluster.daemon("intruder", &[&admin]).refuses(&[&join], 2, "this is a token");
}

#[test]
fn a_token_ends_when_it_is_revoked_or_expires() {
    let (cluster, _secret) = secured(2, &[]);
    let (node, reader) = (&cluster.nodes[0], Holder::new(&cluster, "read", &["--name", "reports"]));
    let bearer = format!("Bearer {}", reader.token);
    let mut events = Events::open(reader.node, "/v1/tables/t/watch", &[("Authorization", &bearer)]);
    events.expect("caught_up");
    let listed = node.json(&["token", "list"]);
    assert_eq!(column(&listed, "name"), ["reports"]);

    let revoke = ["token", "revoke", listed[0]["id"].as_str().unwrap()];
    node.kruh(&revoke).expect(0);
    node.kruh(&["put", "k", "not for the reader", "-t", "t"]).expect(0);
    reader.kruh(&["range"]).refused(6, "revoked");
    assert_eq!(reader.http("GET", "/metrics"), 401);
    assert_eq!(events.expect("error")["error"]["code"], "not_allowed");
    node.kruh(&revoke).refused(2, "there is no token");

    let brief = Holder::new(&cluster, "write", &["--ttl", "200ms"]);
    eventually("it expires", || (brief.http("GET", KEY) == 401).then_some(()));
    brief.kruh(&["range"]).refused(6, "expired at");
    assert!(node.json(&["token", "list"]).is_empty());
}

#[test]
fn only_a_token_of_this_cluster_gets_in_and_none_is_logged() {
    let ((cluster, folder), (other, _secret)) = (secured(1, &["--log=debug"]), secured(1, &[]));
    let (own, node) = (Holder::new(&cluster, "admin", &[]), &cluster.nodes[0]);
    let foreign = Holder { node, ..Holder::new(&other, "admin", &[]) };
    foreign.kruh(&["range"]).refused(6, "not made with its secret");
    let secret = fs::read_to_string(folder.path().join("secret")).unwrap().trim().to_owned();
    let as_token =
        Holder { node, file: format!("{}/secret", folder.path().display()), token: secret.clone() };
    as_token.kruh(&["range"]).refused(6, "not a token");
    assert_eq!([&own, &foreign, &as_token].map(|it| it.http("GET", "/v1/status")), [200, 401, 401]);
    for path in ["/", "/metrics", "/openapi.json", "/v1/ring", "/nothing"] {
        assert_eq!(node.http("GET", path, &[], b"").error(), (401, "not_allowed".to_owned()));
    }

    let in_place_of_file = node.kruh(&["--token-file", &own.token, "range"]).expect(2).stderr;
    let printed = node.log() + &in_place_of_file + &own.kruh(&["token", "list"]).text();
    assert!(!printed.contains(&secret) && !printed.contains(own.token.rsplit('_').next().unwrap()));
}

#[test]
fn key_files_are_private() {
    let (mut cluster, folder) = secured(1, &[]);
    let secret = format!("{}/secret", folder.path().display());
    for path in [&secret, &Holder::new(&cluster, "read", &[]).file] {
        assert_eq!(fs::metadata(path).unwrap().mode() & 0o777, 0o600);
    }
    create_secret(&secret).refused(2, "exists");
    cluster.nodes[0].kruh(&["token", "create", "--role", "read", &secret]).refused(2, "exists");
    assert_eq!(cluster.nodes[0].json(&["token", "list"]).len(), 1);
    for variable in [cluster.path("read"), String::new()] {
        run(cluster.nodes[0].cli(&["put", "k", "v"]).env("KRUH_TOKEN_FILE", variable), b"")
            .expect(0);
    }

    let node = &mut cluster.nodes[0];
    assert!(!node.log().contains("chmod"));
    node.terminate();
    fs::set_permissions(&secret, Permissions::from_mode(0o644)).unwrap();
    node.start(&[]);
    assert!(node.log().contains("chmod o-r"));
    node.kruh(&["status"]).expect(0);
}

#[test]
fn a_cluster_without_a_secret_has_no_tokens() {
    Cluster::start(1, &[]).nodes[0]
        .kruh(&["token", "create", "--role", "read"])
        .refused(2, "--secret-file");
}

#[test]
#[allow(deprecated, reason = "the daemon has no other provider than `ring`")]
fn http_can_use_tls_and_a_renewed_certificate() {
    let cluster = Cluster::start(0, &[]);
    let [own, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["localhost".into()]).unwrap());
    let flag = |flag: &str, name: &str, pem: String| {
        fs::write(cluster.path(name), pem).unwrap();
        format!("--tls-{flag}={}", cluster.path(name))
    };
    let (cert, key) =
        (flag("cert", "cert", own.cert.pem()), flag("key", "key", own.signing_key.serialize_pem()));
    let mut node = cluster.daemon("node", &[]);
    node.refuses(&[&cert], 2, "--tls-key");
    node.refuses(
        &[&cert, &flag("key", "other", other.signing_key.serialize_pem())],
        2,
        "cannot be used with",
    );
    node.refuses(&[&flag("cert", "empty", String::new()), &key], 2, "no certificate");
    node.start(&[&cert, &key]);

    fn get(mut socket: impl Read + Write) -> String {
        let mut reply = Vec::new();
        let _ = socket
            .write_all(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
            .and_then(|()| socket.read_to_end(&mut reply));
        String::from_utf8_lossy(&reply).into_owned()
    }
    let mut roots = RootCertStore::empty();
    roots.add(own.cert.der().clone()).unwrap();
    let config = ClientConfig::builder_with_provider(ring::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let config = Arc::new(config);
    let connect = || TcpStream::connect(&node.http).unwrap();
    // One that never begins its handshake holds up no other.
    let _silent = connect();
    assert!(!get(connect()).contains("HTTP"));
    let is_trusted = || {
        let tls = ClientConnection::new(config.clone(), "localhost".try_into().unwrap()).unwrap();
        get(StreamOwned::new(tls, connect())).starts_with("HTTP/1.1 200")
    };
    assert!(is_trusted());

    // Half of a renewal changes nothing, and the whole takes effect.
    flag("cert", "cert", other.cert.pem());
    node.signal(Signal::HUP);
    node.until_logged("the earlier certificate stays in use");
    assert!(is_trusted());
    flag("key", "key", other.signing_key.serialize_pem());
    node.signal(Signal::HUP);
    node.until_logged("loaded the certificate");
    assert!(!is_trusted());
}

#[test]
fn the_list_has_no_token_that_a_new_secret_has_ended() {
    let (mut cluster, folder) = secured(1, &[]);
    Holder::new(&cluster, "read", &["--name", "old"]);
    cluster.nodes[0].terminate();
    fs::write(folder.path().join("secret"), "another secret that is long enough").unwrap();
    cluster.nodes[0].start(&[]);
    assert_eq!(cluster.nodes[0].json(&["token", "list"]).len(), 0);
    Holder::new(&cluster, "write", &["--name", "new"]).kruh(&["put", "k", "v"]).expect(0);
    assert_eq!(column(&cluster.nodes[0].json(&["token", "list"]), "name"), ["new"]);
}

use super::*;

const CLUSTER: Cluster = Cluster { id: 1, replicas: 3 };

fn secret(letter: &str) -> Secret {
    Secret::new(letter.repeat(16)).unwrap()
}

fn token(letter: &str) -> Pass {
    secret(letter).token(TokenId(7)).into()
}

/// The dialer's ends and the listener's.
fn ends() -> (Ends, Ends) {
    let [a, b] = [1, 2].map(|seed| Identity::from_seed([seed; 32]).peer_id());
    (Ends { local: a, remote: b }, Ends { local: b, remote: a })
}

/// By a node whose secret is `secret("a")`.
fn judge(hello: impl Serialize) -> Result<Admission, Rejection> {
    let node = Peer { id: Id::ZERO, address: "a:1".parse().unwrap(), zone: None };
    let welcome = Ok(Welcome { node, cluster: CLUSTER, recovery: 0 });
    ends().1.judge(&codec::encode(&hello), Some(&secret("a")), welcome).unwrap()
}

fn hello(pass: &Pass, caller: Caller) -> Hello {
    Hello { versions: VERSIONS, caller, credential: ends().0.credential(Some(pass), DIALER) }
}

#[test]
fn a_token_lets_in_a_client_of_its_own_cluster_and_never_a_peer() {
    assert_eq!(judge(hello(&token("a"), Caller::Client)).unwrap().1, Some(TokenId(7)));
    assert_eq!(judge(hello(&token("b"), Caller::Client)).err(), Some(Rejection::WrongToken));
    let peer = Caller::Peer(CLUSTER);
    assert_eq!(judge(hello(&token("a"), peer)).err(), Some(Rejection::TokenOfPeer));
    let as_secret = Pass { token: None, ..token("a") };
    assert_eq!(judge(hello(&as_secret, peer)).err(), Some(Rejection::WrongSecret));
    let as_other = Pass { token: Some(TokenId(8)), ..token("a") };
    assert_eq!(judge(hello(&as_other, Caller::Client)).err(), Some(Rejection::WrongToken));
}

#[test]
fn a_tokens_holder_cannot_pose_as_a_node() {
    let (dialer, listener) = ends();
    let posed = listener.credential(Some(&token("a")), LISTENER);
    assert!(dialer.check(Some(&token("a")), LISTENER, &posed).is_ok());
    for pass in [secret("a").into(), secret("a").token(TokenId(8)).into()] {
        assert!(dialer.check(Some(&pass), LISTENER, &posed).is_err());
    }
}

#[test]
fn a_later_release_is_met_at_the_newest_common_version() {
    let later = |versions| {
        let hello = hello(&secret("a").into(), Caller::Peer(CLUSTER));
        judge((Hello { versions, ..hello }, "a field that this release does not know"))
    };
    assert!(matches!(later((1, 3)), Ok((_, None, Verdict::Welcome { version: 1, .. }))));
    assert_eq!(later((2, 3)).err(), Some(Rejection::Version(1, 1)));
}

/// Tokens that have been handed out must keep working.
#[test]
fn the_text_of_a_token_is_pinned() {
    let text = secret("a").token(TokenId(7)).reveal();
    assert_eq!(
        text,
        "kruh_0000000000000007_e03192a3e670cec987123ca8f4c5de06d81fdbd1d73bfae7a978c7d4d3418e19"
    );
    assert!(secret("a").has_made(&format!(" {text}\r\n").parse().unwrap()));
    assert!(!secret("b").has_made(&text.parse().unwrap()));
    assert!(text[..text.len() - 2].parse::<crate::link::Token>().is_err());
    assert!(Secret::new(&text).is_err());
}

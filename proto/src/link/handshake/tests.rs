use super::*;
use crate::{Cluster, Peer, link::Introduction};

const CLUSTER: Cluster = Cluster { id: 1, replicas: 3 };

fn secret(letter: &str) -> Secret {
    Secret::new(letter.repeat(16)).unwrap()
}

fn token(letter: &str) -> Pass {
    secret(letter).token(TokenId(7)).into()
}

/// The dialer's ends and the listener's.
fn ends() -> (Ends, Ends) {
    let [a, b] = [1, 2].map(|seed| Identity::from_seed([seed; 32]).public_key);
    (Ends { local: a, remote: b }, Ends { local: b, remote: a })
}

/// By a node whose secret is `secret("a")`.
fn judge(hello: impl Serialize) -> Result<Admission, Rejection> {
    let node = Peer { id: Id::ZERO, address: "a:1".parse().unwrap(), zone: None };
    let welcome = |_, _: &Caller| Ok(Welcome::new(node, CLUSTER));
    ends().1.judge(&codec::encode(&hello), Some(&secret("a")), welcome).unwrap()
}

fn peer() -> Caller {
    let address = "b:1".parse().unwrap();
    Caller::Peer(Introduction {
        cluster: CLUSTER,
        address,
        callee: Id::ZERO,
        remembered: None,
        recovery: 0,
    })
}

fn hello(pass: &Pass, caller: Caller) -> Hello {
    Hello { versions: VERSIONS, caller, credential: ends().0.credential(Some(pass), DIALER) }
}

#[test]
fn a_token_lets_in_a_client_of_its_own_cluster_and_never_a_peer() {
    assert_eq!(judge(hello(&token("a"), Caller::Client)).unwrap().1, Some(TokenId(7)));
    assert_eq!(judge(hello(&token("b"), Caller::Client)).err(), Some(Rejection::WrongToken));
    let newcomer = Caller::Newcomer(None);
    assert_eq!(judge(hello(&token("a"), newcomer)).err(), Some(Rejection::TokenOfPeer));
    assert_eq!(judge(hello(&token("a"), peer())).err(), Some(Rejection::TokenOfPeer));
    let as_secret = Pass { token: None, ..token("a") };
    assert_eq!(judge(hello(&as_secret, peer())).err(), Some(Rejection::WrongSecret));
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
        let hello = hello(&secret("a").into(), peer());
        judge((Hello { versions, ..hello }, "a field that this release does not know"))
    };
    assert!(matches!(later((1, 10)), Ok((_, None, Verdict::Welcome { version: 9, .. }))));
    assert_eq!(later((10, 11)).err(), Some(Rejection::Version(9, 9)));
}

#[test]
fn an_earlier_release_is_refused_in_words_that_it_can_read() {
    let rejection = judge(((1_u16, 1_u16), "the rest of its hello")).err().unwrap();
    assert_eq!(codec::encode(&Verdict::Rejected(rejection))[..], [0, 0, 9, 9]);
}

#[test]
fn a_caller_without_the_secret_is_never_shown_to_the_node() {
    let hello = codec::encode(&hello(&secret("b").into(), peer()));
    let verdict = ends().1.judge(&hello, Some(&secret("a")), |_, _| panic!("it was shown"));
    assert_eq!(verdict.unwrap().err(), Some(Rejection::WrongSecret));
}

#[test]
fn the_longest_welcome_fits_its_frame() {
    let address: Address = format!("{}:65535", "h".repeat(253)).parse().unwrap();
    let zone = Some("🌍".repeat(crate::limits::NAME_CHARS).parse().unwrap());
    let mut welcome = Welcome::new(Peer { id: Id::ZERO, address: address.clone(), zone }, CLUSTER);
    welcome.neighbours = vec![address; Welcome::MAX_NEIGHBOURS];
    let credential = Credential::Token(TokenId(u64::MAX), [0; 32]);
    let verdict = Verdict::Welcome { version: VERSIONS.1, welcome, credential };
    assert!(codec::encoded_len(&verdict) < HANDSHAKE_FRAME_BYTES);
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

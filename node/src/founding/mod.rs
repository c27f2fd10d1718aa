//! How a node with an empty data directory gets a cluster: it joins one, or founds one.
//!
//! A second cluster in place of the first would say that keys do not exist. So a node founds one
//! only after it has waited for calls from nodes that knew its address, and has had none.

mod election;
mod lobby;

use std::{collections::BTreeSet, io};

use futures::{StreamExt, stream::FuturesUnordered};
use kruh_proto::{Address, Cluster, link::Welcome};

use self::election::Outcome;
pub use self::lobby::Lobby;
use crate::{
    Config, Fatal,
    overlay::find_cluster,
    peers::CALL_WAIT,
    platform::Env,
    replication,
    storage::{Membership, Profile, Rejoin, Snapshot, Transaction},
};

/// The node's cluster. If the node has only just joined it, `profile` gains its first peer and its sponsors.
pub(crate) async fn find_or_found(
    env: &Env,
    config: &Config,
    profile: &mut Profile,
) -> Result<Cluster, Fatal> {
    let outcome = match profile.membership.take() {
        Some(Membership::Of(cluster)) => return Ok(cluster),
        Some(Membership::Rejoining(rejoin)) => {
            Outcome::Join(find_again(env, config, rejoin, profile).await?)
        }
        Some(Membership::Joining(earlier)) if config.join.is_empty() => {
            tracing::info!(
                "this data directory was started with --join, so it goes on joining; \
                 only an empty one founds a cluster"
            );
            profile.sponsors = earlier;
            Outcome::Join(find_cluster(env, &profile.sponsors, None).await?)
        }
        Some(Membership::Joining(_)) | None => follow_flags(env, config, profile).await?,
    };
    Ok(match outcome {
        Outcome::Join(welcome) => join(env, welcome, profile).await?,
        Outcome::Found => found(env, config).await?,
    })
}

/// Acts on `--join` and `--expect`, unless a cluster first calls for a node at this address.
async fn follow_flags(env: &Env, config: &Config, profile: &mut Profile) -> Result<Outcome, Fatal> {
    let lobby = &config.lobby;
    let call = if config.join.is_empty() {
        match env.before(env.after(CALL_WAIT), lobby.next_call()).await {
            Some(call) => call,
            None => return Ok(Outcome::Found),
        }
    } else {
        env.store(Profile::membership_change(&Membership::Joining(config.join.clone()))).await?;
        profile.sponsors = config.join.clone();
        let Some(expected) = config.expect else {
            return Ok(Outcome::Join(find_cluster(env, &config.join, None).await?));
        };
        lobby.set_voter(Some(config.me.id));
        tokio::select! {
            biased;
            call = lobby.next_call() => call,
            outcome = election::run(env, config, expected) => return Ok(outcome?),
        }
    };
    lobby.set_voter(None);
    // A machine may have been taken from one cluster for another, and the flags say which is meant.
    if let Some(listed) = first_welcome(env, &config.join, |_| true).await {
        return Ok(Outcome::Join(listed));
    }
    tracing::info!("cluster {} has called for a node at this address", call.cluster);
    env.store(Profile::membership_change(&Membership::Rejoining(call.clone()))).await?;
    Ok(Outcome::Join(find_again(env, config, call, profile).await?))
}

/// Greets each address once, and gives the first answer from a cluster that `is_wanted`.
pub(crate) async fn first_welcome(
    env: &Env,
    addresses: &[Address],
    is_wanted: impl Fn(Cluster) -> bool,
) -> Option<Welcome> {
    let mut greetings: FuturesUnordered<_> =
        addresses.iter().map(|address| env.network.greet(address, None)).collect();
    while let Some(answer) = greetings.next().await {
        if let Ok(welcome) = answer
            && is_wanted(welcome.cluster)
        {
            return Some(welcome);
        }
    }
    None
}

async fn find_again(
    env: &Env,
    config: &Config,
    rejoin: Rejoin,
    profile: &mut Profile,
) -> Result<Welcome, Fatal> {
    let Rejoin { cluster, through } = rejoin;
    let mut through = BTreeSet::from_iter(through.into_iter().chain(config.join.iter().cloned()));
    tracing::info!("this node is empty, and joins cluster {cluster} as a new node");
    loop {
        profile.sponsors = through.iter().cloned().collect();
        // All of those may be gone, and other nodes of the cluster go on calling.
        let new_caller = async {
            loop {
                let call = config.lobby.next_call().await;
                if call.cluster == cluster
                    && call.through.iter().any(|address| !through.contains(address))
                {
                    return call.through;
                }
            }
        };
        let callers = tokio::select! {
            biased;
            found = find_cluster(env, &profile.sponsors, Some(cluster)), if !through.is_empty() => return Ok(found?),
            callers = new_caller => callers,
        };
        through.extend(callers);
    }
}

async fn join(env: &Env, welcome: Welcome, profile: &mut Profile) -> io::Result<Cluster> {
    let Welcome { node, cluster, recovery, .. } = welcome;
    tracing::info!("joining cluster {cluster} through {}", node.address);
    profile.peers.push(node);
    profile.attended.insert(recovery);
    let mut changes = Profile::membership_change(&Membership::Of(cluster));
    changes.extend(Profile::peers_change(&profile.peers));
    changes.extend(Profile::attended_change(&profile.attended));
    changes.extend(Profile::sponsors_change(&profile.sponsors));
    env.store(changes).await?;
    Ok(cluster)
}

async fn found(env: &Env, config: &Config) -> io::Result<Cluster> {
    let cluster = Cluster { id: env.random(), replicas: config.replicas };
    let disk = env.disk.clone();
    let founder = config.me.clone();
    let tuning = config.tuning.clone();
    let found = move || {
        let mut transaction = Transaction::new(Snapshot::load(disk.view())?);
        replication::found(&mut transaction, &founder, &tuning);
        transaction.commit(&*disk, Profile::membership_change(&Membership::Of(cluster)))
    };
    env.blocking(found).await?;
    tracing::info!("founded cluster {cluster}");
    Ok(cluster)
}

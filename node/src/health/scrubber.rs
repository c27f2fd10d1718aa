//! A scrub reads all the store's files, so that damage is found while the other copies are still whole.
//! One runs slowly in the background, and `kruh scrub` asks for one at full speed.

use std::{collections::VecDeque, io, sync::Arc, time::Duration};

use kruh_messages::census::Scrubbed;
use kruh_store::Scrub;
use parking_lot::Mutex;

use crate::{
    background::Job,
    platform::{Env, Failure},
    sync::Signal,
};

/// The first scrub leaves a start alone. A damaged node scrubs this often, in case its disk has recovered.
const FIRST_REST: Duration = Duration::from_secs(30);
const SLOW_BYTES_A_SECOND: f64 = (4 << 20) as f64;
/// The rest after a scrub is this many times as long as a slow one takes, within the bounds below.
const REST_FACTOR: u32 = 20;
const MIN_REST: Duration = Duration::from_secs(300);
const MAX_REST: Duration = Duration::from_secs(24 * 3600);
const SLICE_BYTES: u64 = 1 << 20;
/// So many requests are remembered. Each client repeats its own until it is done.
const MAX_REQUESTS: usize = 64;

pub(crate) struct Scrubber {
    env: Env,
    scrubs: Mutex<Scrubs>,
    requested: Signal,
}

/// Scrubs are numbered from 1.
#[derive(Default)]
struct Scrubs {
    begun: u64,
    ended: u64,
    /// What the last one that was begun has checked.
    bytes: u64,
    /// Each request, with the first scrub that begins after it.
    requests: VecDeque<(u64, u64)>,
}

impl Scrubs {
    fn is_requested(&self) -> bool {
        self.first_awaited().is_some()
    }

    /// Whether the scrub under way began before all the requests that wait, and so answers none.
    fn is_overtaken(&self) -> bool {
        self.first_awaited() > Some(self.begun)
    }

    fn first_awaited(&self) -> Option<u64> {
        self.requests.iter().map(|&(_, scrub)| scrub).find(|&scrub| scrub > self.ended)
    }
}

impl Scrubber {
    pub fn new(env: Env) -> Self {
        Self { env, scrubs: Mutex::default(), requested: Signal::default() }
    }

    /// Asks for a scrub at full speed, unless `request` has done so already.
    pub fn request(&self, request: u64) -> Scrubbed {
        let mut scrubs = self.scrubs.lock();
        let known = scrubs.requests.iter().find(|(known, _)| *known == request);
        let scrub = known.map_or(scrubs.begun + 1, |&(_, scrub)| scrub);
        if known.is_none() {
            if scrubs.requests.len() == MAX_REQUESTS {
                scrubs.requests.pop_front();
            }
            scrubs.requests.push_back((request, scrub));
            self.requested.notify();
        }
        Scrubbed { bytes: scrubs.bytes, is_done: scrubs.ended >= scrub }
    }

    pub async fn run(self: Arc<Self>, job: Job) {
        let mut rest = FIRST_REST;
        loop {
            self.rest_between_scrubs(rest).await;
            let outcome = self.scrub().await;
            match outcome {
                // Damage is reported by itself, and one such find is enough.
                Err(error) if !kruh_store::is_damage(&error) => {
                    job.record::<()>(&Err(Failure::from(error)));
                    self.env.sleep(FIRST_REST).await;
                    rest = Duration::ZERO;
                }
                _ => {
                    job.succeed();
                    let mut scrubs = self.scrubs.lock();
                    scrubs.ended = scrubs.begun;
                    rest = (REST_FACTOR * slow_time(scrubs.bytes)).clamp(MIN_REST, MAX_REST);
                }
            }
        }
    }

    async fn scrub(&self) -> io::Result<()> {
        let mut scrub = self.begin_scrub().await?;
        loop {
            let checked;
            (checked, scrub) = self.env.blocking(move || (check_slice(&mut scrub), scrub)).await;
            let Some(bytes) = checked? else { return Ok(()) };
            self.env.metrics.scrubbed_bytes.inc_by(bytes);
            self.scrubs.lock().bytes += bytes;
            self.rest(slow_time(bytes)).await;
            if self.scrubs.lock().is_overtaken() {
                scrub = self.begin_scrub().await?;
            }
        }
    }

    async fn begin_scrub(&self) -> io::Result<Scrub> {
        {
            let mut scrubs = self.scrubs.lock();
            scrubs.begun += 1;
            scrubs.bytes = 0;
        }
        let disk = self.env.disk.clone();
        self.env.blocking(move || disk.store().scrub()).await
    }

    async fn rest_between_scrubs(&self, mut time: Duration) {
        while !time.is_zero() {
            let was_damaged = self.env.disk.store().damage().is_some();
            self.rest(time.min(FIRST_REST)).await;
            if was_damaged {
                return;
            }
            time = time.saturating_sub(FIRST_REST);
        }
    }

    async fn rest(&self, time: Duration) {
        self.env
            .before(
                self.env.after(time),
                self.requested.until(|| self.scrubs.lock().is_requested()),
            )
            .await;
    }
}

fn slow_time(bytes: u64) -> Duration {
    Duration::from_secs_f64(bytes as f64 / SLOW_BYTES_A_SECOND)
}

/// The bytes that were checked, or `None` if none were left.
fn check_slice(scrub: &mut Scrub) -> io::Result<Option<u64>> {
    let mut bytes = 0;
    while bytes < SLICE_BYTES
        && let Some(checked) = scrub.step()?
    {
        bytes += checked;
    }
    Ok((bytes > 0).then_some(bytes))
}

//! Simulated time, tasks and randomness. Each thread has its own, so runs can go side by side.
//!
//! Time moves only when no task can run, and then straight to the next timer.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
};

use futures::{
    FutureExt, StreamExt,
    channel::mpsc,
    future::{BoxFuture, Either, LocalBoxFuture, select},
};
use rand::{SeedableRng, rngs::Xoshiro256PlusPlus, seq::SliceRandom};

pub type Millis = u64;
pub type Prng = Xoshiro256PlusPlus;

struct Clock {
    now: Millis,
    timers: BTreeMap<Millis, Vec<Waker>>,
    spawner: mpsc::UnboundedSender<BoxFuture<'static, ()>>,
    rng: Prng,
}

thread_local! {
    static CLOCK: RefCell<Option<Clock>> = const { RefCell::new(None) };
}

fn with<T>(action: impl FnOnce(&mut Clock) -> T) -> T {
    CLOCK.with_borrow_mut(|clock| action(clock.as_mut().expect("a simulation is running")))
}

/// Runs `main_task` from time zero. Tasks that outlive it are dropped.
pub fn simulate<T>(seed: u64, main_task: LocalBoxFuture<T>) -> T {
    let (spawner, tasks) = mpsc::unbounded();
    CLOCK.set(Some(Clock {
        now: 0,
        timers: BTreeMap::new(),
        spawner,
        rng: Prng::seed_from_u64(seed),
    }));
    let mut all_tasks = select(main_task, tasks.for_each_concurrent(None, |task| task));
    let is_woken = Arc::new(Flag::default());
    let waker = Waker::from(is_woken.clone());
    loop {
        let polled = all_tasks.poll_unpin(&mut Context::from_waker(&waker));
        if let Poll::Ready(Either::Left((outcome, _))) = polled {
            return outcome;
        }
        while !is_woken.0.swap(false, Ordering::Relaxed) {
            let (time, due) =
                with(|clock| clock.timers.pop_first()).expect("some task waits for a timer");
            with(|clock| clock.now = time);
            for sleeper in due {
                sleeper.wake();
            }
        }
    }
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

pub fn now() -> Millis {
    with(|clock| clock.now)
}

pub fn sleep(duration: Millis) -> impl Future<Output = ()> + Send {
    sleep_until(now() + duration)
}

pub fn sleep_until(time: Millis) -> impl Future<Output = ()> + Send {
    let mut waiting: Option<Waker> = None;
    poll_fn(move |context| {
        with(|clock| {
            if clock.now >= time {
                return Poll::Ready(());
            }
            if !waiting.as_ref().is_some_and(|waker| waker.will_wake(context.waker())) {
                clock.timers.entry(time).or_default().push(context.waker().clone());
                waiting = Some(context.waker().clone());
            }
            Poll::Pending
        })
    })
}

pub fn spawn(task: BoxFuture<'static, ()>) {
    // Sending fails only once the main task has ended.
    let _ = with(|clock| clock.spawner.unbounded_send(task));
}

/// Draws from the nodes' generator. The workload has its own, so that every system gets the same
/// queries.
pub fn random<T>(draw: impl FnOnce(&mut Prng) -> T) -> T {
    with(|clock| draw(&mut clock.rng))
}

pub fn shuffled<T>(mut items: Vec<T>) -> Vec<T> {
    random(|rng| items.shuffle(rng));
    items
}

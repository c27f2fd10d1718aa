//! Simulated time, tasks and dice. Each thread has its own, so runs can go side by side.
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
pub type Dice = Xoshiro256PlusPlus;

struct Clock {
    now: Millis,
    timers: BTreeMap<Millis, Vec<Waker>>,
    spawner: mpsc::UnboundedSender<BoxFuture<'static, ()>>,
    dice: Dice,
}

thread_local! {
    static CLOCK: RefCell<Option<Clock>> = const { RefCell::new(None) };
}

fn with<T>(action: impl FnOnce(&mut Clock) -> T) -> T {
    CLOCK.with_borrow_mut(|clock| action(clock.as_mut().expect("a simulation is running")))
}

/// Runs `story` from time zero. Tasks that outlive it are dropped.
pub fn simulate<T>(seed: u64, story: LocalBoxFuture<T>) -> T {
    let (spawner, tasks) = mpsc::unbounded();
    CLOCK.set(Some(Clock {
        now: 0,
        timers: BTreeMap::new(),
        spawner,
        dice: Dice::seed_from_u64(seed),
    }));
    let mut all = select(story, tasks.for_each_concurrent(None, |task| task));
    let is_woken = Arc::new(Flag::default());
    let waker = Waker::from(is_woken.clone());
    loop {
        if let Poll::Ready(Either::Left((outcome, _))) =
            all.poll_unpin(&mut Context::from_waker(&waker))
        {
            return outcome;
        }
        while !is_woken.0.swap(false, Ordering::Relaxed) {
            let (time, due) =
                with(|clock| clock.timers.pop_first()).expect("some task waits for a timer");
            with(|clock| clock.now = time);
            due.into_iter().for_each(Waker::wake);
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
    // This fails only once the story is over.
    let _ = with(|clock| clock.spawner.unbounded_send(task));
}

/// The nodes' dice. The workload has others, so that every system is asked the same.
pub fn random<T>(throw: impl FnOnce(&mut Dice) -> T) -> T {
    with(|clock| throw(&mut clock.dice))
}

pub fn shuffled<T>(mut items: Vec<T>) -> Vec<T> {
    random(|dice| items.shuffle(dice));
    items
}

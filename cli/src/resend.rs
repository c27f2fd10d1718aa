//! Writing the same values twice does no harm, so a change of keeper need not end a long import or restore.

use std::time::{Duration, Instant};

use kruh_client::{Error, ErrorKind};

const PAUSE: Duration = Duration::from_millis(100);

/// Runs `write` again after each unknown outcome, for as long as `timeout`.
pub async fn until_known(
    timeout: Duration,
    write: impl AsyncFn() -> Result<(), Error>,
) -> Result<(), Error> {
    let started = Instant::now();
    // An earlier try's unknown outcome is reported in place of the last try's error.
    let mut unknown_outcome = None;
    loop {
        match write().await {
            Err(error)
                if error.kind() == ErrorKind::OutcomeUnknown && started.elapsed() < timeout =>
            {
                unknown_outcome = Some(error);
                tokio::time::sleep(PAUSE).await;
            }
            Err(error) => return Err(unknown_outcome.unwrap_or(error)),
            Ok(()) => return Ok(()),
        }
    }
}

#[tokio::test]
async fn only_an_unknown_outcome_is_tried_again_and_no_later_error_hides_it() {
    let unknown = || Err(Error::outcome_unknown("its keeper crashed"));
    let refused = || Err(Error::unavailable("no majority"));
    let long = Duration::from_secs(600);
    for (timeout, tries, expected) in [
        (long, vec![unknown(), Ok(())], Ok(())),
        (long, vec![unknown(), refused()], unknown()),
        (long, vec![refused()], refused()),
        (Duration::ZERO, vec![unknown()], unknown()),
    ] {
        let tries = std::cell::RefCell::new(tries.into_iter());
        let outcome = until_known(timeout, async || tries.borrow_mut().next().unwrap()).await;
        assert_eq!((outcome, tries.borrow().len()), (expected, 0));
    }
}

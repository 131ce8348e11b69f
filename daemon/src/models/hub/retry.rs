//! Retries with exponential backoff.

use std::time::Duration;

use anyhow::anyhow;

const FIRST_DELAY: Duration = Duration::from_millis(250);

/// Why one attempt failed.
pub enum Failure {
    /// Another attempt may work. `retry_after` is the delay that the server asked for, if it did.
    Transient {
        error: anyhow::Error,
        retry_after: Option<Duration>,
    },
    Permanent(anyhow::Error),
}

impl Failure {
    pub fn transient(error: anyhow::Error) -> Self {
        Self::Transient { error, retry_after: None }
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::Permanent(error)
    }
}

/// Counts the retries in a row, and doubles the delay before each.
pub struct Backoff {
    retries: u32,
    max_retries: u32,
}

impl Backoff {
    /// For the first requests of a pull: someone with no network should hear so at once.
    pub const SHORT: Self = Self { retries: 0, max_retries: 3 };
    /// For a download: the delays add up to two minutes, which outlasts a router's restart.
    pub const LONG: Self = Self { retries: 0, max_retries: 9 };

    /// Calls `attempt` until it works, or there is to be no retry.
    pub fn retry<Done>(mut self, attempt: impl Fn() -> Result<Done, Failure>) -> anyhow::Result<Done> {
        loop {
            match attempt() {
                Ok(done) => return Ok(done),
                Err(failure) => self.wait_to_retry(failure, |message| tracing::warn!("{message}"))?,
            }
        }
    }

    /// Tells `warn` of the failure and sleeps until the next retry is due. Returns the error if there is to
    /// be no retry.
    pub fn wait_to_retry(&mut self, failure: Failure, warn: impl FnOnce(&str)) -> anyhow::Result<()> {
        let (error, retry_after) = match failure {
            Failure::Transient { error, retry_after } => (error, retry_after),
            Failure::Permanent(error) => return Err(error),
        };
        if self.retries == self.max_retries {
            return Err(anyhow!("{error:#}; check the network, HF_ENDPOINT and any proxy, then pull again"));
        }
        let delay = retry_after.unwrap_or(FIRST_DELAY * 2u32.pow(self.retries));
        self.retries += 1;
        warn(&format!("{error:#}; trying again in {delay:?}"));
        std::thread::sleep(delay);
        Ok(())
    }
}

//! Spreads numbered pieces of work over the cores.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// Each thread holds a piece in memory, so this bounds the memory.
const MAX_THREADS: usize = 16;

/// Cuts `range` into pieces of `length`, of which the last may be shorter.
pub fn pieces(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(length).map(move |start| start..range.end.min(start + length))
}

/// Calls `work` for each number below `count`, roughly in order, until one fails. Each thread has a `Scratch` of its
/// own, which it keeps from one call to the next.
pub fn for_each<Scratch: Default, Error: Send>(
    count: usize,
    work: impl Fn(usize, &mut Scratch) -> Result<(), Error> + Sync,
) -> Result<(), Error> {
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    on_threads(threads, count, work)
}

/// As [`for_each`], for work that waits for something other than a core.
pub fn on_threads<Scratch: Default, Error: Send>(
    threads: usize,
    count: usize,
    work: impl Fn(usize, &mut Scratch) -> Result<(), Error> + Sync,
) -> Result<(), Error> {
    let next = AtomicUsize::new(0);
    let take_pieces = || {
        let mut scratch = Scratch::default();
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            if index >= count {
                return Ok(());
            }
            // A failure leaves the other threads no more pieces.
            work(index, &mut scratch).inspect_err(|_| next.store(count, Ordering::Relaxed))?;
        }
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads.min(count)).map(|_| scope.spawn(take_pieces)).collect();
        workers
            .into_iter()
            .try_for_each(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

//! Takes pages from the device for the disk cache: ahead of their eviction, and all at once before an unload.

use std::collections::VecDeque;
use std::sync::mpsc::{RecvTimeoutError, TryRecvError};
use std::time::{Duration, Instant};

use gptoss_kernels::{Attention, DeviceError, PAGE_TOKENS};

use crate::disk_cache::{Label, ModelPages, PendingWrite};
use crate::kv_cache::{KvCache, PagePair};
use crate::runner::Runner;

/// The most pages that wait for the disk, which bounds their memory.
const MAX_IN_TRANSIT: usize = 16;
/// While requests run, one page is copied for each such time that their steps take. A copy takes under a millisecond.
const STEP_TIME_PER_PAGE: Duration = Duration::from_millis(20);

pub struct DiskWriter {
    disk: ModelPages,
    in_transit: VecDeque<(Attention, PendingWrite)>,
    /// The time of steps that has not yet been spent on copies.
    credit: Duration,
    /// The full-attention pages that the disk has taken since `write_all` began, for its line in the log.
    written: usize,
}

impl DiskWriter {
    pub fn new(disk: ModelPages) -> Self {
        Self { disk, in_transit: VecDeque::new(), credit: Duration::ZERO, written: 0 }
    }

    /// Writes pages that may soon be evicted, without waiting for the disk. `step_time` is `None` if no step has work.
    pub fn write_behind(
        &mut self,
        kv_cache: &mut KvCache,
        runner: &mut Runner,
        step_time: Option<Duration>,
    ) -> Result<(), DeviceError> {
        self.in_transit.retain(|(_, write)| write.try_recv() == Err(TryRecvError::Empty));
        let max_credit = STEP_TIME_PER_PAGE * MAX_IN_TRANSIT as u32;
        self.credit = step_time.map_or(max_credit, |time| max_credit.min(self.credit + time));
        while self.credit >= STEP_TIME_PER_PAGE
            && self.in_transit.len() < MAX_IN_TRANSIT
            && kv_cache.must_write_behind()
            && let Some((pages, label)) = kv_cache.take_unsaved()
        {
            let copies = self.write(pages, &label, runner)?;
            self.credit = self.credit.saturating_sub(STEP_TIME_PER_PAGE * copies);
        }
        Ok(())
    }

    /// Writes every page that may go to disk, the latest conversations first, for at most `limit`.
    pub fn write_all(
        &mut self,
        kv_cache: &mut KvCache,
        runner: &mut Runner,
        limit: Duration,
    ) -> Result<(), DeviceError> {
        let started = Instant::now();
        let deadline = started + limit;
        self.written = 0;
        while self.wait_until_fewer_than(MAX_IN_TRANSIT, deadline)
            && let Some((pages, label)) = kv_cache.take_unsaved()
        {
            self.write(pages, &label, runner)?;
        }
        let is_whole = self.wait_until_fewer_than(1, deadline);
        let tokens = self.written * PAGE_TOKENS;
        if !is_whole {
            tracing::info!(
                "wrote {tokens} tokens of the prefix cache to disk, and cache.save_time left no time for more"
            );
        } else if tokens > 0 {
            tracing::info!("wrote {tokens} tokens of the prefix cache to disk in {:.1?}", started.elapsed());
        }
        Ok(())
    }

    /// Returns false once the deadline has passed.
    fn wait_until_fewer_than(&mut self, writes: usize, deadline: Instant) -> bool {
        while self.in_transit.len() >= writes
            && let Some((pool, write)) = self.in_transit.pop_front()
        {
            match write.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Err(RecvTimeoutError::Timeout) => return false,
                outcome => self.written += usize::from(outcome == Ok(true) && pool == Attention::Full),
            }
        }
        Instant::now() < deadline
    }

    /// Sends the disk those of `pages` that it lacks, and returns how many that were.
    fn write(&mut self, pages: PagePair, label: &Label, runner: &mut Runner) -> Result<u32, DeviceError> {
        let window = pages.window.filter(|_| self.disk.has_windows);
        let mut copies = 0;
        for (pool, page) in [(Attention::Full, pages.full), (Attention::Window, window)] {
            let Some(page) = page else { continue };
            if label.source.is_erased() || self.disk.refresh(label, pool) {
                continue;
            }
            let contents = runner.read_page(pool, page)?;
            self.in_transit.push_back((pool, self.disk.write(label, pool, contents)));
            copies += 1;
        }
        Ok(copies)
    }
}

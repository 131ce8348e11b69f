//! Shows how far a download or a conversion is: as a bar on a terminal, and otherwise as a line in the log now and then.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gptoss_engine::units::Size;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;

/// A line is due at each tenth of the download, and also when this long has passed since the last one.
const MAX_TIME_BETWEEN_LINES: Duration = Duration::from_secs(30);
const BAR_TEMPLATE: &str =
    "{msg}\n{wide_bar} {binary_bytes} of {binary_total_bytes}, {binary_bytes_per_sec}, {eta} left";

/// Gets each line of progress, such as `40%: 5.1 GiB of 12.8 GiB`.
pub type ProgressCallback = Arc<dyn Fn(&str) + Send + Sync>;

pub struct Progress {
    bar: ProgressBar,
    total_bytes: u64,
    /// `None` if no lines are wanted.
    last_line: Option<Mutex<LastLine>>,
    callback: Option<ProgressCallback>,
}

struct LastLine {
    tenths_done: u64,
    time: Instant,
}

impl Progress {
    pub fn new(total_bytes: u64, callback: Option<ProgressCallback>) -> Self {
        let style = ProgressStyle::with_template(BAR_TEMPLATE).expect("the template is valid");
        let bar = ProgressBar::new(total_bytes).with_style(style).with_finish(ProgressFinish::AndClear);
        let last_line = Some(Mutex::new(LastLine { tenths_done: 0, time: Instant::now() }));
        Self { bar, total_bytes, last_line, callback }
    }

    /// For files that are too small to be worth showing.
    pub fn silent() -> Self {
        Self { bar: ProgressBar::hidden(), total_bytes: 0, last_line: None, callback: None }
    }

    /// Bytes that were on the disk already say nothing about the speed, so its estimate starts again.
    pub fn start_file(&self, name: &str) {
        self.bar.set_message(name.to_owned());
        self.bar.reset_eta();
    }

    pub fn advance(&self, bytes: u64) {
        self.bar.inc(bytes);
        let Some(last_line) = &self.last_line else { return };
        let mut last_line = last_line.lock();
        let done = self.bar.position();
        let percent = done * 100 / self.total_bytes.max(1);
        if percent / 10 <= last_line.tenths_done && last_line.time.elapsed() <= MAX_TIME_BETWEEN_LINES {
            return;
        }
        *last_line = LastLine { tenths_done: percent / 10, time: Instant::now() };
        let line = format!("{percent}%: {} of {}", Size(done), Size(self.total_bytes));
        if self.bar.is_hidden() {
            tracing::info!("{line}");
        }
        if let Some(callback) = &self.callback {
            callback(&line);
        }
    }

    /// Takes back the bytes of a file that has to be fetched again.
    pub fn go_back(&self, bytes: u64) {
        self.bar.dec(bytes);
    }

    pub fn warn(&self, message: &str) {
        self.bar.suspend(|| tracing::warn!("{message}"));
    }
}

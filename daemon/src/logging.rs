//! Sets up the log. It goes to the journal, with its fields, if standard error leads there. Otherwise it goes
//! to standard error as text.

use std::io::IsTerminal;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use tracing::Level;
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::filter::{LevelFilter, filter_fn};
use tracing_subscriber::fmt::FormatFields;
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, Registry, reload};

use crate::settings::{Environment, Settings};

/// A reload changes the level through this.
static LEVEL: OnceLock<reload::Handle<LevelFilter, Registry>> = OnceLock::new();
static IS_JOURNAL: AtomicBool = AtomicBool::new(false);

type Output = Box<dyn Layer<Registry> + Send + Sync>;

/// Starts the log, and notes in it each setting that is not a default.
pub fn start(settings: &Settings) {
    let journal = journal_output(&settings.environment);
    IS_JOURNAL.store(journal.is_some(), Ordering::Relaxed);
    let output = journal.unwrap_or_else(|| text_output(settings));
    let (level, handle) = reload::Layer::new(LevelFilter::from(settings.log.level));
    LEVEL.get_or_init(|| handle);
    tracing_subscriber::registry().with(output.with_filter(level)).with(filter_fn(is_wanted)).init();

    if let Some(file) = &settings.file {
        tracing::info!("read the settings in {}", file.display());
    }
    for given in &settings.given {
        tracing::info!("setting {given}");
    }
}

/// Starts a log whose lines go to `send`, each with whether it is a warning or worse.
pub fn forward(send: impl Fn(bool, String) + Send + Sync + 'static) {
    tracing_subscriber::registry().with(Forwarding(send).with_filter(LevelFilter::INFO)).init();
}

struct Forwarding<Send>(Send);

impl<Send: Fn(bool, String) + 'static> Layer<Registry> for Forwarding<Send> {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, Registry>) {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = DefaultFields::new().format_fields(Writer::new(&mut text), event);
        self.0(*event.metadata().level() <= Level::WARN, text);
    }
}

fn journal_output(environment: &Environment) -> Option<Output> {
    if !is_journal(environment) {
        return None;
    }
    let priorities =
        PriorityMappings { info: Priority::Informational, debug: Priority::Debug, ..PriorityMappings::new() };
    let journal = tracing_journald::layer().ok()?;
    Some(journal.with_field_prefix(Some("GPTOSS".into())).with_priority_mappings(priorities).boxed())
}

fn text_output(settings: &Settings) -> Output {
    let environment = &settings.environment;
    let text = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .log_internal_errors(false)
        .with_target(settings.log.level > Level::INFO)
        .with_ansi(std::io::stderr().is_terminal() && environment.text("NO_COLOR").is_none());
    // Whatever collects a service's output adds its own times.
    if environment.is_service() { text.without_time().boxed() } else { text.boxed() }
}

/// Whether readers of the log see only an entry's message, as in `journalctl` and `systemctl status`.
pub fn hides_fields() -> bool {
    IS_JOURNAL.load(Ordering::Relaxed)
}

pub fn set_level(settings: &Settings) {
    if let Some(level) = LEVEL.get() {
        // This fails only once the log is gone.
        let _ = level.reload(settings.log.level);
    }
}

/// Child processes inherit `JOURNAL_STREAM`, so it counts only if it names the device and inode of standard error.
fn is_journal(environment: &Environment) -> bool {
    let stream = rustix::fs::fstat(std::io::stderr()).map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
    stream.is_ok_and(|stream| environment.text("JOURNAL_STREAM") == Some(stream))
}

/// Silences rmcp, which logs every session and the text of its messages. Our MCP client logs failures itself.
fn is_wanted(line: &tracing::Metadata) -> bool {
    !line.target().starts_with("rmcp")
}

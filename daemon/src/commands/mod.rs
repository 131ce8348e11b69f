//! The command line: its subcommands, and the exit status for each kind of error.

mod accuracy;
mod bench;
mod chat;
mod client_key;
mod connect;
mod control;
mod disk;
mod doctor;
mod flags;
mod health;
mod key;
mod manual;
mod plan;
mod pull;
mod rank;
mod serve;
mod server_flags;
mod status;
mod team;
mod tune;
mod worker;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use gptoss_engine::Model;

use flags::DaemonFlag;
pub use flags::{ModelFlags, ServeFlags, SettingsFlags};

use crate::models::handing_over;
use crate::settings::{Environment, SettingsError};
use crate::shell::shell_word;
use crate::supervisor::BadCheckpoint;
pub use crate::supervisor::LoadModel;

/// `EX_CONFIG`, by which a service manager can tell that a restart would not help.
const BAD_SETTINGS: u8 = 78;
/// `EX_DATAERR`, which also tells it that a restart would not help.
const BAD_CHECKPOINT: u8 = 65;

/// What a daemon keeps in its state folder, beside the models. Those with a `service.name` use `daemons`.
const STATE_FILES: [&str; 8] = [
    "choices.json",
    "daemons",
    "responses.sqlite",
    "responses.sqlite-journal",
    "speed.json",
    "usage.json",
    "usage.lock",
    "worker.secret",
];

/// Serves gpt-oss with OpenAI's API.
#[derive(Parser)]
#[command(name = "gptoss", version, after_help = "To try it: gptoss serve --model demo")]
#[command(mut_subcommand("bench", bench::keep_modes_apart))]
pub struct CommandLine {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a model over HTTP, pulling it first if it is missing
    #[command(after_long_help = flags::settings_help())]
    Serve(ServeFlags),
    /// Lend this machine's GPUs to a daemon on another, which splits its model over both
    Worker(worker::Flags),
    /// Hold one share of a split model; a daemon or a worker starts this
    #[command(hide = true)]
    Rank { post: String },
    /// Fetch a model from the Hugging Face hub
    Pull(pull::Flags),
    /// Show, add, rotate, cap and revoke API keys
    Key(key::Flags),
    /// Adopt a model from a folder or from your Hugging Face cache
    Import(disk::ImportFlags),
    /// List the models on disk, and the space that they take
    Models(disk::ListFlags),
    /// Remove a model, and what was derived from it
    Rm(disk::RemoveFlags),
    /// Show what the running daemon is doing
    Status(status::Flags),
    /// Exit with status 0 if the running daemon can serve, and otherwise say why not
    Health(health::Flags),
    /// Show what each key has used on each day
    Usage(team::UsageFlags),
    /// List the requests that are open, without their prompts
    Requests(team::RequestsFlags),
    /// End a request, or all requests of a key
    Cancel(team::CancelFlags),
    /// Switch the running daemon to another model, which it keeps after a restart
    Use {
        /// A name from `gptoss models`, a folder, or auto for the model of the settings
        model: String,
        #[command(flatten)]
        daemon: DaemonFlag,
    },
    /// Set the running daemon's default reasoning effort, which it keeps after a restart
    Effort {
        /// auto returns to the effort of the settings
        #[arg(value_parser = ["none", "low", "medium", "high", "auto"], ignore_case = true)]
        level: String,
        #[command(flatten)]
        daemon: DaemonFlag,
    },
    /// Have the running daemon free the model's memory, until load or a restart
    Unload(DaemonFlag),
    /// Have the running daemon load its model again
    Load(DaemonFlag),
    /// Have the running daemon read its settings again; it keeps the old ones if the new are bad
    Reload(DaemonFlag),
    /// Talk to the model in the terminal
    Chat(chat::Flags),
    /// Print the settings that connect a client to this server
    Connect(connect::Flags),
    /// Check the machine, the settings and the model, and give the cure for each failure
    Doctor(doctor::Flags),
    /// Check a model and show the memory that serving it would take, without loading it
    #[command(after_long_help = flags::settings_help())]
    Plan(ServeFlags),
    /// Measure prefill, decode and several streams, or put load on a running server
    Bench(Box<bench::Flags>),
    /// Measure how far each value of model.dense is from bf16, on replies that the model writes
    Accuracy(ModelFlags),
    /// Time the GPU's kernels again on a model, and store the fastest
    Tune(ModelFlags),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    Manual { folder: std::path::PathBuf },
}

pub fn run() -> ExitCode {
    run_with(std::env::args_os(), Model::load)
}

/// The whole program, with `serve` on whatever device `load_model` opens.
pub fn run_with(arguments: impl IntoIterator<Item = OsString>, load_model: LoadModel) -> ExitCode {
    crate::sigbus::explain();
    crate::heap::share_between_threads();
    let command = CommandLine::parse_from(arguments).command;
    let Err(error) = with_the_services_ownership(|| execute(command, load_model)) else {
        return ExitCode::SUCCESS;
    };
    // If standard error is closed, the exit status is all that is left to say it with.
    let _ = writeln!(std::io::stderr(), "error: {error:#}");
    if error.is::<SettingsError>() {
        BAD_SETTINGS.into()
    } else if error.is::<BadCheckpoint>() {
        BAD_CHECKPOINT.into()
    } else {
        ExitCode::FAILURE
    }
}

/// Runs `work`. What root writes into the service's cache and state meanwhile is left for the service to read and
/// replace.
fn with_the_services_ownership<Done>(work: impl FnOnce() -> Done) -> Done {
    let environment = Environment::of_process();
    match environment.service_cache().zip(environment.service_state()) {
        Some((cache, state)) if environment.is_administrator() => {
            rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
            handing_over(&cache, &["packed", "tuning"], || handing_over(&state, &STATE_FILES, work))
        }
        _ => work(),
    }
}

fn execute(command: Command, load_model: LoadModel) -> anyhow::Result<()> {
    match command {
        Command::Serve(flags) => serve::run(&flags, load_model),
        Command::Worker(flags) => worker::run(&flags),
        Command::Rank { post } => rank::run(&post),
        Command::Pull(flags) => pull::run(&flags),
        Command::Key(flags) => key::run(&flags),
        Command::Plan(flags) => plan::run(&flags),
        Command::Bench(flags) => bench::run(&flags),
        Command::Accuracy(flags) => accuracy::run(&flags),
        Command::Tune(flags) => tune::run(&flags),
        Command::Import(flags) => disk::import(&flags),
        Command::Models(flags) => disk::list(&flags),
        Command::Rm(flags) => disk::remove(&flags),
        Command::Status(flags) => status::run(&flags),
        Command::Health(flags) => health::run(&flags),
        Command::Usage(flags) => team::usage(&flags),
        Command::Requests(flags) => team::requests(&flags),
        Command::Cancel(flags) => team::cancel(&flags),
        Command::Use { model, daemon } => control::use_model(&daemon.find()?, &model),
        Command::Effort { level, daemon } => control::effort(&daemon.find()?, &level),
        Command::Unload(daemon) => control::call(&daemon.find()?, "Unload"),
        Command::Load(daemon) => control::call(&daemon.find()?, "Load"),
        Command::Reload(daemon) => control::call(&daemon.find()?, "Reload"),
        Command::Chat(flags) => chat::run(&flags),
        Command::Connect(flags) => connect::run(&flags),
        Command::Doctor(flags) => doctor::run(&flags),
        Command::Completions { shell } => manual::completions(shell),
        Command::Manual { folder } => manual::pages(&folder),
    }
}

/// Writes a line to standard output. Unlike `println!` it survives a reader that has gone, as `head` does.
fn say(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{text}");
}

/// Writes a line to standard error, so that a script can take standard output whole.
fn remark(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

//! `gptoss doctor` checks the machine, the settings and the model, and gives the cure for each failure.

mod checks;
mod machine;
mod with_daemon;
mod without_daemon;

use anyhow::ensure;
use clap::Args;
use serde_json::json;

use checks::{Check, CheckResult, Checks, Verdict};

use super::{DaemonFlag, ServeFlags, say};
use crate::settings::{Environment, Settings};
use crate::status::Status;

#[derive(Args)]
pub struct Flags {
    /// Print one JSON object, for a bug report; it holds no key and no prompt
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    serve: ServeFlags,
    #[command(flatten)]
    daemon: DaemonFlag,
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let environment = Environment::of_process();
    let daemon = flags.daemon.find_if_running(flags.serve.read().ok().as_ref())?;
    let settings = match &daemon {
        Some(daemon) if daemon.is_service() => flags.serve.for_service().read(),
        _ => flags.serve.read(),
    };

    let mut checks = Checks::default();
    let settings = checks.record(Check::Settings, settings, |settings| match &settings.file {
        Some(file) => format!("{} is valid", file.display()),
        None => "there is no file, which is fine".into(),
    });
    checks.excuses_wrong_answers = settings.as_ref().is_some_and(|settings| !settings.model.known_answers);
    machine::check_vllm_variables(&mut checks, &environment);
    machine::check_device_nodes(&mut checks, settings.as_ref());
    let mut status = None;
    if let Some(daemon) = &daemon {
        status = with_daemon::check(&mut checks, daemon, settings.as_ref());
    } else if let Some(settings) = &settings {
        without_daemon::check(&mut checks, settings);
    }

    if flags.json {
        print_json(&checks, settings.as_ref(), status);
    } else {
        print_table(&checks);
    }
    let failures = checks.results.iter().filter(|result| result.verdict == Verdict::Failed);
    let failed_names: Vec<_> = failures.map(|result| result.check.to_string()).collect();
    ensure!(failed_names.is_empty(), "these checks failed: {}", failed_names.join(", "));
    Ok(())
}

fn print_json(checks: &Checks, settings: Option<&Settings>, status: Option<Status>) {
    let given = settings.iter().flat_map(|settings| &settings.given);
    // The values are left out, since some of them may be private.
    let origins: Vec<_> = given.map(|given| format!("{} (from {})", given.name, given.origin)).collect();
    let report = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "machine": machine::describe(),
        "settings": origins,
        "checks": checks.results,
        "daemon": status,
    });
    say(format_args!("{report:#}"));
}

fn print_table(checks: &Checks) {
    const VERDICT_WIDTH: usize = 9;
    const NAME_WIDTH: usize = 15;
    let indented_line_break = format!("\n{}", " ".repeat(VERDICT_WIDTH + NAME_WIDTH));
    for CheckResult { check, verdict, finding } in &checks.results {
        let name = check.to_string();
        let finding = finding.replace('\n', &indented_line_break);
        say(format_args!("{verdict:<VERDICT_WIDTH$}{name:<NAME_WIDTH$}{finding}"));
    }
}

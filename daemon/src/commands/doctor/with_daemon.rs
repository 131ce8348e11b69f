//! Beside a running daemon, the checks ask it. A second model could exhaust the machine.

use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use gptoss_engine::units::Size;

use super::checks::{Check, Checks, MATCHES_DIGESTS, Verdict, describe_device};
use super::machine;
use crate::bus::{Daemon, Denied};
use crate::settings::Settings;
use crate::status::{Speed, State, Status};
use crate::supervisor::Memory;

pub fn check(checks: &mut Checks, daemon: &Daemon, settings: Option<&Settings>) -> Option<Status> {
    let status = match daemon.status() {
        Ok(status) => status,
        Err(error) => {
            checks.add(Check::Daemon, Verdict::Failed, format!("{error:#}"));
            return None;
        }
    };
    let verdict = match status.state {
        State::Ready | State::Idle => Verdict::Ok,
        State::NoModel | State::Waiting | State::WaitingForRank => Verdict::Failed,
        State::Loading | State::Switching | State::Unloaded | State::Stopping => Verdict::Warning,
    };
    checks.add(Check::Daemon, verdict, format!("{}: {}", status.state, status.detail));
    for warning in &status.observed.warnings {
        checks.add(Check::Daemon, Verdict::Warning, warning);
    }

    let url = &status.observed.url;
    checks.record(Check::Port, reach(url), |()| format!("{url} answers"));
    for memory in settings.into_iter().flat_map(Memory::now) {
        check_memory(checks, memory);
    }
    if let Some(folder) = models_folder(daemon, settings) {
        machine::check_disk(checks, &folder, 0);
    }
    check_model(checks, daemon, &status);
    Some(status)
}

fn check_memory(checks: &mut Checks, Memory { scope, available, floor }: Memory) {
    let finding = format!(
        "{} is available in the {scope}, and the model is unloaded below {}",
        Size(available),
        Size(floor)
    );
    if available / 2 < floor {
        checks.add(
            Check::Memory,
            Verdict::Warning,
            format!("{finding}; stop other jobs, or lower cache.tokens"),
        );
    } else {
        checks.add(Check::Memory, Verdict::Ok, finding);
    }
}

/// A folder on the disk that holds the daemon's models. The daemon's list comes first, since its settings may differ.
fn models_folder(daemon: &Daemon, settings: Option<&Settings>) -> Option<PathBuf> {
    let models = daemon.models().unwrap_or_default();
    match models.iter().find(|model| model.is_loaded).or(models.first()) {
        Some(model) => Some(model.folder.parent()?.to_owned()),
        None => settings?.models_folder().ok(),
    }
}

fn reach(url: &str) -> anyhow::Result<()> {
    let address: SocketAddr = url.rsplit('/').next().unwrap_or(url).parse()?;
    let connection = TcpStream::connect_timeout(&address, Duration::from_secs(5));
    connection.map(drop).with_context(|| format!("cannot reach {address}; check the firewall"))
}

fn check_model(checks: &mut Checks, daemon: &Daemon, status: &Status) {
    if !status.has_model_in_memory() {
        for check in [
            Check::Driver,
            Check::Checkpoint,
            Check::Tokenizer,
            Check::Digests,
            Check::SelfTest,
            Check::KnownAnswers,
            Check::Bandwidth,
        ] {
            checks.add(check, Verdict::Skipped, "the daemon has no model loaded");
        }
        return;
    }
    let model = status.model.as_deref().unwrap_or_default();
    checks.add(Check::Driver, Verdict::Ok, describe_device(&status.kernels));
    checks.add(Check::Checkpoint, Verdict::Ok, format!("the daemon has loaded {model}"));
    checks.add(Check::Tokenizer, Verdict::Ok, "the daemon has loaded it");
    checks.add_load_report(&status.kernels);
    check_known_answers(checks, daemon, status);
    check_bandwidth(checks, status.observed.speed);
    // This comes last, since damage makes the daemon unload the model.
    check_digests(checks, daemon);
}

fn check_digests(checks: &mut Checks, daemon: &Daemon) {
    match daemon.call("CheckCopy", &()) {
        Err(error) if error.is::<Denied>() => {
            let finding = "the daemon checks them after each load; `sudo gptoss doctor` checks them afresh";
            checks.add(Check::Digests, Verdict::Skipped, finding);
        }
        outcome => drop(checks.record(Check::Digests, outcome, |_| MATCHES_DIGESTS.into())),
    }
}

fn check_bandwidth(checks: &mut Checks, speed: Speed) {
    if speed.bandwidth == 0.0 {
        return checks.add(Check::Bandwidth, Verdict::Skipped, "the daemon has decoded nothing yet");
    }
    let mut finding = format!("decoding reads {:.1} GB/s", speed.bandwidth / 1e9);
    if speed.record_bandwidth > 0.0 {
        finding += &format!("; the record is {:.1}", speed.record_bandwidth / 1e9);
    }
    let verdict = if speed.is_far_below_record { Verdict::Warning } else { Verdict::Ok };
    checks.add(Check::Bandwidth, verdict, finding);
}

/// A caller who may not give the daemon work gets the verdict from its last check.
fn check_known_answers(checks: &mut Checks, daemon: &Daemon, status: &Status) {
    let outcome = daemon.check_model();
    if !outcome.as_ref().is_err_and(|error| error.is::<Denied>()) {
        return checks.add_examination(outcome);
    }
    let again = "`sudo gptoss doctor` scores them afresh";
    match status.decision(gptoss_kernels::Subject::KnownAnswers) {
        Some(last) => {
            let verdict = if last.is_warning { Verdict::Failed } else { Verdict::Ok };
            checks.add_verdict_on_answers(verdict, format!("{}; {again}", last.reason));
        }
        None => checks.add(Check::KnownAnswers, Verdict::Skipped, again),
    }
}

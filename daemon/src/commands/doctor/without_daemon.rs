//! Without a daemon, the checks take the steps of a start, one by one.

use std::io::Write;
use std::sync::Arc;

use anyhow::Context;
use gptoss_engine::backend::{Backend, Setup};
use gptoss_engine::checkpoint::Checkpoint;
use gptoss_engine::dense_choice::Choice;
use gptoss_engine::fit::Fit;
use gptoss_engine::options::{Options, Share};
use gptoss_engine::packed::{self, Seal};
use gptoss_engine::tokenizer::Tokenizer;
use gptoss_engine::units::Size;
use gptoss_engine::{Engine, Model, known_answers};

use super::checks::{Check, Checks, MATCHES_DIGESTS, Verdict, describe_device};
use super::machine;
use crate::models::{self, Missing, Unservable};
use crate::settings::Settings;
use crate::units;

/// A GB10 that reads fewer bytes a second is not healthy. Others have measured 231 to 251 GB/s on healthy ones.
const MIN_BANDWIDTH_OF_A_GB10: f64 = 180e9;
/// The checks that follow the steps of a start, in their order.
const CHECKS_OF_A_START: [Check; 9] = [
    Check::Driver,
    Check::Checkpoint,
    Check::Tokenizer,
    Check::Digests,
    Check::Disk,
    Check::Memory,
    Check::SelfTest,
    Check::Bandwidth,
    Check::KnownAnswers,
];

pub fn check(checks: &mut Checks, settings: &Settings) {
    // A worker's machine need not hold the whole model, and must not pack it.
    if settings.parallel.workers.0.is_empty() && units::is_active(units::WORKER) {
        if let Ok(options) = settings.engine_options(None) {
            check_driver(checks, &options);
        }
        let finding = "this machine is a worker, whose ranks its leader tests; run `gptoss doctor` there";
        return checks.add(Check::Group, Verdict::Skipped, finding);
    }
    let is_port_free = check_port(checks, settings);
    match models::engine_options(settings) {
        Ok(options) => {
            // Whatever has the port may be a server with a model of its own, and two could exhaust the machine.
            if let Some(loadable) = check_before_loading(checks, settings, &options)
                && is_port_free
            {
                check_by_loading(checks, loadable, options);
            }
        }
        Err(error) => checks.add(Check::Settings, Verdict::Failed, error),
    }
    for check in CHECKS_OF_A_START {
        if !checks.has_run(&check) {
            checks.add(check, Verdict::Skipped, "mend the failures above first");
        }
    }
}

/// Returns whether the port is free.
fn check_port(checks: &mut Checks, settings: &Settings) -> bool {
    let address = settings.server.listen;
    let listener = crate::server::listen(address).with_context(|| {
        format!("cannot listen on {address}; stop the program that has the port, or set server.listen")
    });
    if listener.is_err() && units::is_active(units::SOCKET) {
        checks.add(Check::Port, Verdict::Ok, "gptoss.socket has it, and starts the service at a request");
        checks.add(
            Check::SelfTest,
            Verdict::Skipped,
            "run `sudo systemctl start gptoss`, and then this again",
        );
        for check in [Check::Bandwidth, Check::KnownAnswers] {
            checks.add(check, Verdict::Skipped, "a request could start the service meanwhile");
        }
        return false;
    }
    checks.record(Check::Port, listener, |_| format!("{address} is free")).is_some()
}

/// Returns whether there is a device.
fn check_driver(checks: &mut Checks, options: &Options) -> bool {
    let mut decisions = Vec::new();
    let backend = Backend::choose(options, &mut decisions);
    checks.record(Check::Driver, backend, |_| describe_device(&decisions)).is_some()
}

/// A checkpoint that has a device, and fits in its memory.
struct Loadable {
    checkpoint: Checkpoint,
    /// `None` if it failed its check. The kernels can be tested without it.
    tokenizer: Option<Tokenizer>,
}

/// Stops at the first failure that the later checks depend on.
fn check_before_loading(checks: &mut Checks, settings: &Settings, options: &Options) -> Option<Loadable> {
    let has_device = check_driver(checks, options);
    // Without a name, the model is the largest that fits the device.
    if !has_device && settings.model.name.is_none() {
        return None;
    }

    let installed = models::select(settings, Missing::Refuse);
    if let Err(error) = &installed
        && let Some(Unservable::TooLarge(sums)) = error.downcast_ref()
    {
        checks.add(Check::Memory, Verdict::Failed, sums);
        return None;
    }
    let opened = installed.and_then(|installed| Ok((Checkpoint::open(&installed.folder)?, installed)));
    let (checkpoint, _) = checks.record(Check::Checkpoint, opened, |(_, installed)| installed.to_string())?;
    let tokenizer = open_tokenizer(&checkpoint, settings);
    let tokenizer = checks.record(Check::Tokenizer, tokenizer, |tokenizer| tokenizer.origin().to_owned());

    let dense = Choice::recall(&checkpoint, options).dense;
    let fit = Fit::of(&checkpoint, options);
    let shares: Vec<Share> = match &fit {
        Ok(fit) => fit.local_shares().collect(),
        Err(error) if options.parallel.is_split() => {
            checks.add(Check::Group, Verdict::Failed, error);
            return None;
        }
        Err(_) => vec![Share::WHOLE],
    };
    let folder = &options.cache_folder;
    let seals: Vec<Seal> =
        shares.iter().flat_map(|&share| packed::current(&checkpoint, dense, share, folder)).collect();
    check_digests(checks, &seals);
    let bytes_to_pack =
        shares.iter().map(|&share| packed::bytes_to_pack(&checkpoint, dense, share, folder)).sum();
    machine::check_disk(checks, folder, bytes_to_pack);
    if !has_device {
        return None;
    }
    let fit = fit.and_then(|fit| Ok(fit.check().map(|()| fit)?));
    let place = if options.parallel.is_split() { " on its first rank" } else { "" };
    checks.record(Check::Memory, fit, |fit| {
        format!("the model takes {}{place}, and fits", Size(fit.footprint().total))
    })?;
    Some(Loadable { checkpoint, tokenizer })
}

fn check_digests(checks: &mut Checks, seals: &[Seal]) {
    if seals.is_empty() {
        return checks.add(
            Check::Digests,
            Verdict::Ok,
            "there is no kernel-ready copy yet, and the next load packs one",
        );
    }
    match packed::verify(seals, || true) {
        Ok(()) => checks.add(Check::Digests, Verdict::Ok, MATCHES_DIGESTS),
        Err(damage) => {
            let cure =
                "it has been removed, and the next load packs it again; if this recurs, check the disk";
            checks.add(Check::Digests, Verdict::Failed, format!("{damage}; {cure}"));
        }
    }
}

fn open_tokenizer(checkpoint: &Checkpoint, settings: &Settings) -> anyhow::Result<Tokenizer> {
    Ok(Tokenizer::for_checkpoint(checkpoint.folder(), &settings.tokenizer_sources()?)?)
}

fn check_by_loading(checks: &mut Checks, loadable: Loadable, mut options: Options) {
    let _ = writeln!(std::io::stderr(), "Loading the model to test it, which takes minutes the first time.");
    options.gpu.tuning_limit = std::time::Duration::ZERO;
    let mut model = match Model::load(&loadable.checkpoint, &options) {
        Ok(model) => model,
        Err(error) => {
            return checks.add(Check::SelfTest, Verdict::Failed, format!("the model does not load: {error}"));
        }
    };
    checks.add_load_report(&model.decisions);
    check_bandwidth(checks, &mut model);
    if let Some(tokenizer) = loadable.tokenizer {
        checks.add_examination(examine(model, tokenizer));
    }
}

fn check_bandwidth(checks: &mut Checks, model: &mut Model) {
    let describe = |rate: &f64| format!("the weights are read at {:.1} GB/s", rate / 1e9);
    let is_gb10 = model.setup.as_ref().is_some_and(Setup::is_gb10);
    let bandwidth = model.device.measure_bandwidth();
    if let Ok(rate) = &bandwidth
        && is_gb10
        && *rate < MIN_BANDWIDTH_OF_A_GB10
    {
        let cure = "stop other jobs, or else shut the machine down and unplug it for a minute";
        let finding = format!("{}, and a GB10 should pass 200; {cure}", describe(rate));
        return checks.add(Check::Bandwidth, Verdict::Warning, finding);
    }
    checks.record(Check::Bandwidth, bandwidth, describe);
}

fn examine(model: Model, tokenizer: Tokenizer) -> anyhow::Result<known_answers::Examination> {
    let engine = Engine::start(model, Arc::new(tokenizer))?;
    Ok(known_answers::examine(&engine)?)
}

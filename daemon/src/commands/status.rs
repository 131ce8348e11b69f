//! `gptoss status` prints what a running daemon is doing.

use std::collections::BTreeSet;

use clap::Args;
use gptoss_engine::units::Size;
use gptoss_kernels::Decision;

use super::{DaemonFlag, say};
use crate::bus::Daemons;
use crate::settings::{DaemonName, Environment};
use crate::status::{CacheUse, Footprint, Requests, Speed, Status};

#[derive(Args)]
pub struct Flags {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: DaemonFlag,
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let daemons = Daemons::find(&Environment::of_process())?;
    let names: BTreeSet<_> = daemons.found.iter().map(|daemon| daemon.name.clone()).collect();
    let daemon = daemons.choose(flags.daemon.daemon.as_ref())?;
    let status = daemon.status()?;
    if flags.json {
        say(serde_json::to_string(&status)?);
        return Ok(());
    }
    let mut rows = rows(&status);
    let others: Vec<_> = names.iter().filter(|name| **name != daemon.name).map(DaemonName::as_str).collect();
    if !others.is_empty() {
        rows.insert(0, ("Daemon", format!("{}; --daemon also reaches {}", daemon.name, others.join(", "))));
    }
    for (label, text) in rows {
        say(format_args!("{label:<10}{}", text.replace('\n', "\n          ")));
    }
    Ok(())
}

fn rows(status: &Status) -> Vec<(&'static str, String)> {
    let Requests { running, waiting, held, total } = status.requests;
    let mut rows = vec![
        ("State", format!("{}: {}", status.state, status.detail)),
        ("API", format!("{}/v1", status.observed.url)),
        ("Effort", status.effort.to_string()),
        ("Requests", format!("{running} running, {waiting} waiting, {held} held, {total} since the load")),
    ];
    if status.has_model_in_memory() {
        rows.push(("Speed", speed_row(status.observed.speed)));
        rows.push(("Cache", cache_row(status.cache)));
        rows.push(("Memory", memory_row(status.memory)));
    }
    let (warnings, decisions): (Vec<_>, Vec<_>) =
        status.kernels.iter().partition(|decision| decision.is_warning);
    let (of_group, of_device): (Vec<_>, Vec<_>) =
        decisions.into_iter().partition(|decision| decision.subject.is_about_the_group());
    for (label, decisions) in [("Group", of_group), ("Kernels", of_device)] {
        if !decisions.is_empty() {
            let lines: Vec<_> = decisions.into_iter().map(Decision::to_string).collect();
            rows.push((label, lines.join("\n")));
        }
    }
    if let Some(download) = &status.observed.download {
        rows.push(("Pulling", download.clone()));
    }
    rows.extend(warnings.into_iter().map(|warning| ("Warning", warning.unmarked())));
    rows.extend(status.observed.warnings.iter().map(|warning| ("Warning", warning.clone())));
    rows
}

fn speed_row(speed: Speed) -> String {
    let show =
        |rate: f64| if rate > 0.0 { format!("{rate:.1} tok/s") } else { "not yet measured".to_owned() };
    format!("decode {}, prefill {}", show(speed.decode), show(speed.prefill))
}

fn cache_row(CacheUse { capacity, used, kept, asked, found }: CacheUse) -> String {
    let mut row = format!("{used} tokens in use and {kept} kept, of {capacity}");
    if let Some(hit_percent) = (100 * found).checked_div(asked) {
        row += &format!("; it had {hit_percent}% of the prompts");
    }
    row
}

fn memory_row(footprint: Footprint) -> String {
    format!(
        "{}: weights {}, cache {}, working {}, requests {}",
        Size(footprint.total),
        Size(footprint.weights),
        Size(footprint.cache),
        Size(footprint.working),
        Size(footprint.requests)
    )
}

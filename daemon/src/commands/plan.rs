//! `gptoss plan` shows the memory that serving a model would take, without loading it.

use gptoss_engine::checkpoint::Checkpoint;
use gptoss_engine::fit::Fit;

use super::{ServeFlags, say};
use crate::models::{self, Missing};

pub fn run(flags: &ServeFlags) -> anyhow::Result<()> {
    let settings = flags.start()?;
    let installed = models::select(&settings, Missing::Refuse)?;
    let plan = Fit::of(&Checkpoint::open(&installed.folder)?, &models::engine_options(&settings)?)?;
    say(format_args!("{installed}\n"));
    for decision in plan.decisions() {
        say(decision);
    }
    // A refusal shows the sums itself.
    plan.check()?;
    say(format_args!("\n{plan}\n\nIt fits."));
    Ok(())
}

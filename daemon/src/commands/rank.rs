//! `gptoss rank` is the process of one rank of a split model. Only a daemon or a worker starts it.

use anyhow::Context;
use gptoss_engine::rank::Rank;

use crate::logging;

pub fn run(post: &str) -> anyhow::Result<()> {
    let cure = "a daemon starts its own ranks, so set parallel.gpus or run `gptoss worker`";
    let rank = Rank::at(serde_json::from_str(post).context(cure)?).context(cure)?;
    let leader = rank.leader();
    logging::forward(move |is_warning, text| leader.log(is_warning, text));
    rank.follow()
}

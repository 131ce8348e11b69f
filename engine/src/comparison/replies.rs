//! Has the model write replies in BF16, and scores the same tokens in other dtypes.

use std::ops::Range;
use std::thread;

use gptoss_kernels::cpu::{Distribution, Divergence};
use gptoss_kernels::{
    Attention, Inspect, MAX_LOGIT_ROWS, NonFinite, PAGE_TOKENS, Shape, Span, WeightDtype, noise,
};

use super::{ComparisonError, prompts};
use crate::options::DeviceKind;
use crate::packed::PackError;
use crate::progress::{LoadStage, Progress};
use crate::tokenizer::Tokenizer;

/// The replies are sampled as a chat's are, but always from this seed, so that a comparison can be repeated.
const SEED: u64 = 0;
/// The progress is reported in this many parts.
const REPORTS: usize = 4;

type Result<T> = std::result::Result<T, ComparisonError>;

/// What is to be written.
pub struct Sample {
    prompts: Vec<Vec<u32>>,
    /// How many tokens all prompts start with. They are computed once.
    shared_tokens: usize,
    reply_tokens: usize,
    stop_tokens: std::sync::Arc<[u32]>,
}

impl Sample {
    /// The size is fixed for each kind of device, and not by a time limit, which would let the load decide the verdict.
    pub fn new(device: DeviceKind, tokenizer: &Tokenizer) -> Result<Self> {
        let (replies, reply_tokens) = match device {
            DeviceKind::Cpu => (8, 48),
            DeviceKind::Cuda => (prompts::QUESTIONS.len(), 64),
        };
        let prompts = prompts::rendered(replies, tokenizer)?;
        let in_common =
            |prompt: &Vec<u32>| prompt.iter().zip(&prompts[0]).take_while(|(a, b)| a == b).count();
        let shared_tokens = prompts.iter().map(in_common).min().unwrap_or(0);
        Ok(Self { prompts, shared_tokens, reply_tokens, stop_tokens: tokenizer.stop_tokens() })
    }

    pub fn replies(&self) -> usize {
        self.prompts.len()
    }

    /// The most tokens in a prompt and its reply.
    pub fn context(&self) -> usize {
        self.prompts.iter().map(Vec::len).max().unwrap_or(0) + self.reply_tokens
    }

    /// Each reply has this many pages of its own, in each pool.
    fn pages(&self) -> usize {
        self.context().div_ceil(PAGE_TOKENS)
    }

    pub fn cache_tokens(&self) -> usize {
        self.replies() * self.pages() * PAGE_TOKENS
    }

    /// The most tokens in one batch.
    pub fn chunk(&self) -> usize {
        self.shared_tokens.max(self.replies_in_batch() * (self.context() - self.shared_tokens))
    }

    fn replies_in_batch(&self) -> usize {
        self.replies().div_ceil(REPORTS)
    }

    /// The host's memory for the distributions, and for the logits on their way.
    pub fn bytes(&self, shape: &Shape) -> u64 {
        const COPIES_OF_A_ROW: usize = 8;
        let distributions = self.replies() * self.reply_tokens * Distribution::bytes(shape.vocab_size);
        (distributions + COPIES_OF_A_ROW * MAX_LOGIT_ROWS * shape.vocab_size * size_of::<f32>()) as u64
    }
}

struct Reply {
    /// The prompt, and then what the model wrote.
    tokens: Vec<u32>,
    /// BF16's, for each token that the model wrote.
    distributions: Vec<Distribution>,
    block_table: Vec<u32>,
}

impl Reply {
    fn span(&self, positions: Range<usize>, outputs: usize) -> Span<'_> {
        let table = &self.block_table;
        let position = positions.start;
        Span { position, tokens: &self.tokens[positions], outputs, full_table: table, window_table: table }
    }
}

pub struct Replies<'a> {
    sample: Sample,
    replies: Vec<Reply>,
    vocab_size: usize,
    progress: &'a Progress,
}

impl<'a> Replies<'a> {
    /// `device` must hold the BF16 weights.
    pub fn write(
        device: &mut dyn Inspect,
        shape: &Shape,
        sample: Sample,
        progress: &'a Progress,
    ) -> Result<Self> {
        let pages = sample.pages() as u32;
        let reply = |(index, prompt): (u32, &Vec<u32>)| Reply {
            tokens: prompt.clone(),
            distributions: Vec::new(),
            block_table: (index * pages..(index + 1) * pages).collect(),
        };
        let replies = (0..).zip(&sample.prompts).map(reply).collect();
        let mut this = Self { sample, replies, vocab_size: shape.vocab_size, progress };
        this.prefill_shared_tokens(device)?;

        let mut writing: Vec<usize> = (0..this.replies.len()).collect();
        for batch in writing.chunks(this.sample.replies_in_batch()) {
            this.write_token(device, batch)?;
        }
        let reply_tokens = this.sample.reply_tokens;
        for written in 1..reply_tokens {
            if written.is_multiple_of(reply_tokens / REPORTS) {
                progress.report(LoadStage::Comparing {
                    dense: WeightDtype::Bf16,
                    percent: 100 * written / reply_tokens,
                });
            }
            writing.retain(|&index| !this.has_ended(index));
            this.write_token(device, &writing)?;
        }
        Ok(this)
    }

    fn has_ended(&self, index: usize) -> bool {
        self.replies[index].tokens.last().is_some_and(|token| self.sample.stop_tokens.contains(token))
    }

    /// Adds one token to each of the replies in `batch`.
    fn write_token(&mut self, device: &mut dyn Inspect, batch: &[usize]) -> Result<()> {
        let span = |&index: &usize| {
            let reply = &self.replies[index];
            let end = reply.tokens.len();
            let start = if reply.distributions.is_empty() { self.sample.shared_tokens } else { end - 1 };
            reply.span(start..end, 1)
        };
        let spans: Vec<Span<'_>> = batch.iter().map(span).collect();
        let written = self.run(device, WeightDtype::Bf16, &spans, |output, logits| {
            let index = batch[output];
            let distribution = Distribution::new(logits)?;
            let bits = noise::bits(noise::key(SEED, index as u64), self.replies[index].tokens.len() as u32);
            Ok((distribution.sample(bits), distribution))
        })?;
        for (&index, (token, distribution)) in batch.iter().zip(written) {
            self.replies[index].tokens.push(token);
            self.replies[index].distributions.push(distribution);
        }
        Ok(())
    }

    /// How far `device`, which holds weights of `dense`, is from BF16 at each token that the model wrote.
    pub fn score(&self, device: &mut dyn Inspect, dense: WeightDtype) -> Result<Vec<Divergence>> {
        self.prefill_shared_tokens(device)?;
        let mut divergences = Vec::new();
        for (done, batch) in self.replies.chunks(self.sample.replies_in_batch()).enumerate() {
            if done > 0 {
                self.progress.report(LoadStage::Comparing { dense, percent: 100 * done / REPORTS });
            }
            let spans: Vec<Span<'_>> = batch
                .iter()
                .map(|reply| {
                    reply.span(self.sample.shared_tokens..reply.tokens.len() - 1, reply.distributions.len())
                })
                .collect();
            let expected: Vec<&Distribution> = batch.iter().flat_map(|reply| &reply.distributions).collect();
            divergences.extend(
                self.run(device, dense, &spans, |output, logits| expected[output].divergence_of(logits))?,
            );
        }
        Ok(divergences)
    }

    /// Computes them for the first reply, and copies their pages to the others.
    fn prefill_shared_tokens(&self, device: &mut dyn Inspect) -> Result<()> {
        let (first, others) = self.replies.split_first().expect("there are prompts");
        device.forward(&[first.span(0..self.sample.shared_tokens, 0)])?;
        let shared_pages = &first.block_table[..self.sample.shared_tokens.div_ceil(PAGE_TOKENS)];
        for (&from, &to) in others.iter().flat_map(|other| shared_pages.iter().zip(&other.block_table)) {
            device.copy_page(Attention::Full, from, to)?;
            device.copy_page(Attention::Window, from, to)?;
        }
        Ok(())
    }

    /// Runs one batch, and gives what `read` makes of each output's number and logits.
    fn run<T: Send>(
        &self,
        device: &mut dyn Inspect,
        dense: WeightDtype,
        spans: &[Span<'_>],
        read: impl Fn(usize, &[f32]) -> std::result::Result<T, NonFinite> + Sync,
    ) -> Result<Vec<T>> {
        if self.progress.is_cancelled() {
            return Err(PackError::Cancelled.into());
        }
        device.forward(spans)?;
        let outputs: usize = spans.iter().map(|span| span.outputs).sum();
        let mut results = Vec::new();
        for first in (0..outputs).step_by(MAX_LOGIT_ROWS) {
            let logits = device.logits(first..outputs.min(first + MAX_LOGIT_ROWS))?;
            let rows: Vec<(usize, &[f32])> = (first..).zip(logits.chunks(self.vocab_size)).collect();
            for result in on_every_core(&rows, |&(output, logits)| read(output, logits)) {
                results.push(result.map_err(|NonFinite| ComparisonError::NonFinite(dense))?);
            }
        }
        Ok(results)
    }
}

fn on_every_core<Item: Sync, T: Send>(items: &[Item], work: impl Fn(&Item) -> T + Sync) -> Vec<T> {
    let share = items.len().div_ceil(thread::available_parallelism().map_or(1, usize::from));
    thread::scope(|scope| {
        let workers: Vec<_> = items
            .chunks(share)
            .map(|items| scope.spawn(|| items.iter().map(&work).collect::<Vec<_>>()))
            .collect();
        let results = workers.into_iter().map(|worker| worker.join());
        results.flat_map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    })
}

#[cfg(test)]
mod tests {
    use gptoss_kernels::Device;
    use gptoss_kernels::cpu::{CpuDevice, CpuPath};
    use gptoss_kernels::{Capacity, KvCacheSize, KvDtype};
    use gptoss_tests::stand_in::Tiny;

    use super::*;
    use crate::checkpoint::Checkpoint;
    use crate::packed;
    use crate::tokenizer::Sources;

    #[test]
    fn a_reply_that_copied_the_shared_pages_has_the_distributions_of_its_own_whole_text() {
        let folder = Tiny::Basic.temporary();
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        let tokenizer = Tokenizer::for_checkpoint(folder.path(), &Sources::default()).unwrap();
        let (path, _) = CpuPath::choose(None).unwrap();
        let sample = Sample::new(DeviceKind::Cpu, &tokenizer).unwrap();
        assert!(sample.shared_tokens > PAGE_TOKENS);
        let pages = sample.cache_tokens() / PAGE_TOKENS;
        let cache = KvCacheSize { dtype: KvDtype::Bf16, full_pages: pages, window_pages: pages };
        let capacity = Capacity { tokens: sample.context(), spans: 8, context: sample.context(), cache };
        let progress = Progress::default();
        let packed = packed::open(
            &checkpoint,
            WeightDtype::Bf16,
            gptoss_kernels::Share::WHOLE,
            &folder.path().join("cache"),
            &progress,
        )
        .unwrap();
        let mut device = CpuDevice::new(packed.weights, capacity, path, 1).unwrap();
        let replies = Replies::write(&mut device, checkpoint.shape(), sample, &progress).unwrap();

        let reply = replies.replies.last().unwrap();
        device.forward(&[reply.span(0..reply.tokens.len() - 1, reply.distributions.len())]).unwrap();
        for (output, distribution) in reply.distributions.iter().enumerate() {
            let logits = device.logits(output..output + 1).unwrap();
            assert!(distribution.divergence_of(&logits).unwrap().kl.abs() < 1e-6, "{output}");
        }
    }
}

//! Measures dtypes of the dense weights against BF16, on replies that the model wrote.
//!
//! Only the model's own tokens are scored, and in Harmony, since gpt-oss predicts prompts and raw text so badly that
//! they would overstate any damage. One device holds the experts throughout, and the dense weights take turns on it.
//! They are packed in memory, so no file is left of a dtype that is not used.

mod prompts;
mod replies;
mod report;

use gptoss_kernels::{DeviceError, Inspect, KvDtype, ReplaceDense, WeightDtype};
use replies::{Replies, Sample};
pub use report::Comparison;

use crate::backend::Backend;
use crate::checkpoint::Checkpoint;
use crate::dense_choice::Choice;
use crate::group::{self, GroupDevice};
use crate::harmony::RenderError;
use crate::options::{CpuPath, DeviceKind, GpuOptions, Method, Options, Policy, SpeculationOptions};
use crate::packed::{self, PackError};
use crate::plan::PlanError;
use crate::progress::{LoadStage, Progress};
use crate::source::{Load, LoadError, Local, Purpose, Source};
use crate::tokenizer::{Sources, Tokenizer, TokenizerError};

#[derive(Debug, thiserror::Error)]
pub enum ComparisonError {
    #[error(transparent)]
    MemoryPlan(#[from] PlanError),
    #[error(transparent)]
    Pack(#[from] PackError),
    /// The device would not open for serving either.
    #[error(transparent)]
    Open(DeviceError),
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error(transparent)]
    Tokenizer(#[from] TokenizerError),
    #[error(transparent)]
    Render(#[from] RenderError),
    #[error("the model's context of {context} tokens is less than the {needed} that the comparison needs")]
    Context { context: usize, needed: usize },
    #[error("the model gave a NaN or an infinity in {}", .0.name())]
    NonFinite(WeightDtype),
}

impl From<LoadError> for ComparisonError {
    fn from(error: LoadError) -> Self {
        match error {
            LoadError::MemoryPlan(error) => Self::MemoryPlan(error),
            LoadError::Pack(error) => Self::Pack(error),
            LoadError::Device(error) => Self::Open(error),
        }
    }
}

/// Measures `dtypes`, on the device that `options` choose. It stores no verdict.
pub fn compare(
    checkpoint: &Checkpoint,
    options: &Options,
    dtypes: &[WeightDtype],
) -> Result<Comparison, ComparisonError> {
    let shape = checkpoint.shape();
    let choice = Choice::recall(checkpoint, options);
    let options = options_for_comparing(choice.applied_to(options));
    let is_on_gpu = options.parallel.is_split()
        || matches!(
            Backend::choose(&options, &mut Vec::new()).map_err(ComparisonError::Open)?,
            Backend::Cuda(_)
        );
    let tokenizer = Tokenizer::for_checkpoint(checkpoint.folder(), &Sources::default())?;
    let sample = Sample::new(if is_on_gpu { DeviceKind::Cuda } else { DeviceKind::Cpu }, &tokenizer)?;
    drop(tokenizer);
    if sample.context() > checkpoint.context() {
        return Err(ComparisonError::Context { context: checkpoint.context(), needed: sample.context() });
    }

    let in_turn = [WeightDtype::Bf16].iter().chain(dtypes);
    let packed_bytes: u64 = in_turn.map(|&dense| packed::bytes_beyond(shape, choice.dense, dense)).sum();
    let options = Options {
        context: Some(sample.context()),
        cache_tokens: Some(sample.cache_tokens()),
        policy: Policy { running: sample.replies(), chunk: Some(sample.chunk()), ..Policy::default() },
        request_memory: Some(sample.bytes(shape) + packed_bytes),
        ..options
    };
    let load =
        Load { source: Source::Checkpoint(checkpoint), purpose: Purpose::Comparing, options: &options };
    let mut holder = match options.parallel.is_split() {
        true => Holder::Group(Box::new(group::form(load)?.0)),
        false => Holder::Local(Box::new(load.in_this_process(&choice.decision)?)),
    };

    let device = holder.device_with(WeightDtype::Bf16, checkpoint, &options.progress)?;
    let replies = Replies::write(device, shape, sample, &options.progress)?;
    let mut comparison = Comparison::default();
    for &dense in dtypes {
        comparison
            .add(dense, replies.score(holder.device_with(dense, checkpoint, &options.progress)?, dense)?);
    }
    Ok(comparison)
}

/// What holds the experts.
enum Holder {
    Local(Box<Local<Box<dyn ReplaceDense>>>),
    Group(Box<GroupDevice>),
}

impl Holder {
    /// The device, once its dense weights are in that dtype.
    fn device_with(
        &mut self,
        dense: WeightDtype,
        checkpoint: &Checkpoint,
        progress: &Progress,
    ) -> Result<&mut dyn Inspect, ComparisonError> {
        progress.report(LoadStage::Comparing { dense, percent: 0 });
        match self {
            Self::Local(local) => {
                local.device.replace_dense(local.packed.with_dense(checkpoint, dense, progress)?)?;
                Ok(&mut *local.device)
            }
            Self::Group(device) => {
                device.replace_dense(dense)?;
                Ok(&mut **device)
            }
        }
    }
}

/// Leaves out whatever is not the dense weights' rounding, and whatever would only cost time.
fn options_for_comparing(options: Options) -> Options {
    Options {
        kv_dtype: KvDtype::Bf16,
        // The replies are written token by token and scored in chunks, and this gives both the kernels of decoding.
        gpu: GpuOptions { deterministic: true, tune_again: false, ..options.gpu },
        // The reference kernels would take hours.
        cpu_path: options.cpu_path.filter(|&path| path != CpuPath::Reference),
        speculation: SpeculationOptions { method: Some(Method::Off), ..SpeculationOptions::default() },
        ..options
    }
}

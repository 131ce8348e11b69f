//! A GPU as the engine sees it: its memory for the plan, and the files for its bring-up.

use gptoss_kernels::bring_up::{BringUp, BringUpStage, Host, ReadyDevice, with_room_for_tests};
use gptoss_kernels::cuda::{CudaDevice, Gpu};
use gptoss_kernels::{Capacity, Decision, DeviceError, DraftShape, DraftWeights, Shape, Share};

use super::timing_files::TimingFiles;
use super::{MAX_DEFAULT_RESERVE, Memory, Setup, host_memory};
use crate::claims::Unseen;
use crate::options::{GpuOptions, Options};
use crate::packed::Packed;
use crate::progress::LoadStage;

/// What is left to the display and the driver, on a card with memory of its own.
const DISCRETE_RESERVE: u64 = 512 << 20;

#[derive(Clone, Debug)]
pub struct CudaBackend {
    bring_up: Box<BringUp>,
    /// How many GPUs of this kind a model could be split over.
    pub alike_gpus: usize,
}

impl CudaBackend {
    /// Refuses settings that `gpu` cannot follow, before anything is loaded.
    pub fn new(gpu: Gpu, options: &GpuOptions) -> Result<Self, DeviceError> {
        Ok(Self { bring_up: Box::new(BringUp::new(gpu, options)?), alike_gpus: 1 })
    }

    pub fn gpu(&self) -> &Gpu {
        self.bring_up.gpu()
    }

    pub fn decisions(&self) -> Vec<Decision> {
        self.bring_up.decisions()
    }

    /// An integrated GPU that runs out of memory freezes the whole machine, so it leaves a tenth.
    pub fn default_reserve(&self) -> u64 {
        if self.gpu().integrated {
            (self.gpu().memory / 10).next_multiple_of(1 << 30).min(MAX_DEFAULT_RESERVE)
        } else {
            DISCRETE_RESERVE
        }
    }

    pub fn memory(&self, unseen: Unseen) -> Result<Memory, DeviceError> {
        // The driver's own figure for an integrated GPU counts the page cache as taken.
        let available = if self.gpu().integrated {
            host_memory(unseen).available.min(self.gpu().memory)
        } else {
            self.bring_up.free_memory()?.saturating_sub(unseen.on_machine)
        };
        Ok(Memory { available, default_reserve: self.default_reserve() })
    }

    /// Includes any pages of the KV cache that only the self-test needs.
    pub fn working_bytes(&self, model: &Shape, share: Share, capacity: Capacity) -> u64 {
        let shape = &share.shape(model);
        let opened = with_room_for_tests(capacity);
        let spare_pages = opened.cache.bytes(shape) - capacity.cache.bytes(shape);
        let group = if share == Share::WHOLE { 0 } else { CudaDevice::group_bytes(model, share, &opened) };
        (CudaDevice::working_bytes(self.gpu(), shape, &opened) + spare_pages + group) as u64
    }

    pub fn draft_working_bytes(&self, shape: &DraftShape, capacity: Capacity) -> u64 {
        let opened = with_room_for_tests(capacity);
        let spare_pages = shape.cache_bytes(opened.cache) - shape.cache_bytes(capacity.cache);
        (CudaDevice::draft_working_bytes(self.gpu(), shape, &opened) + spare_pages) as u64
    }

    pub fn open(
        &self,
        packed: &Packed,
        draft: Option<DraftWeights>,
        capacity: Capacity,
        options: &Options,
        decisions: &mut Vec<Decision>,
    ) -> Result<(CudaDevice, Setup), DeviceError> {
        let timings = TimingFiles::new(self.gpu(), packed, options);
        let on_stage = |stage| {
            options.progress.report(match stage {
                BringUpStage::TimingPlacements => LoadStage::TimingPlacements,
                BringUpStage::Tuning { limit } => LoadStage::Tuning { limit },
                BringUpStage::SelfTest => LoadStage::SelfTest,
            });
        };
        let host = Host {
            pages: &packed.pages,
            timings: &timings,
            on_stage: &on_stage,
            obstacle_to_running_ahead: self.obstacle_to_running_ahead(packed, options),
        };
        let ReadyDevice { mut device, placement } =
            self.bring_up.open(&packed.weights, capacity, &host, decisions)?;
        if let Some(draft) = draft {
            device.attach_draft(draft)?;
        }
        let ranks = options.share.ranks;
        let setup = Setup::Gpu { gpu: self.gpu().clone(), config: device.config(), placement, ranks };
        Ok((device, setup))
    }

    fn obstacle_to_running_ahead(&self, packed: &Packed, options: &Options) -> Option<&'static str> {
        if matches!(options.speculation.draft_folder(), Ok(Some(_))) {
            return Some("a draft model needs each step's tokens before the next step");
        }
        // An integrated GPU's plan counts the embeddings. A card's plan is of its own memory alone.
        if self.gpu().integrated {
            return None;
        }
        let host = host_memory(Unseen::default());
        let spare = host.available.saturating_sub(host.default_reserve);
        (spare < packed.weights.embedding.len() as u64)
            .then_some("the host has no room to pin the embeddings")
    }
}

#[cfg(test)]
mod tests {
    use gptoss_kernels::bring_up::SELF_TEST_TEXT;

    use crate::tokenizer::{Sources, Tokenizer};

    #[test]
    fn the_self_tests_text_is_a_conversation_to_gpt_oss() {
        let text = "<|start|>user<|message|>Why is the sky blue?<|end|><|start|>assistant<|channel|>final\
            <|message|>Air spreads blue light far more than red, so blue reaches your eyes from every part of the sky.";
        let tokenizer = Tokenizer::o200k(&Sources::default()).unwrap();
        assert_eq!(tokenizer.encode_with_controls(text).unwrap(), SELF_TEST_TEXT);
    }
}

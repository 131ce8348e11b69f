//! Runs single stages on given values, for tests, the self-test and the tuner.

use super::driver::{Address, Event, Graph, Result};
use super::forward::{ForwardPass, PendingTerms};
use super::network::{Network, Resources};
use super::sample_launches::launch_lm_head;
use super::sample_requests::{GROUP_REQUESTS, rounds};
use super::sampler::Outcome;
use super::step::Step;
use super::workspace::Buffer;
use super::{Config, CudaDevice, Family};
use crate::layout::ROW_MULTIPLE;
use crate::{Batch, DeviceError, HEAD_DIM, KvDtype, PAGE_TOKENS, SampleRequest, Stages, check_batch, number};

/// What passes between stages, with a row for each token of the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value {
    Residual,
    /// BF16: what `Qkv` and `Norm` multiply or leave, and the LM head's input.
    Normed,
    /// BF16, rotated and divided by 8.
    Queries,
    /// BF16: attention's output.
    Attended,
    RouterLogits,
    /// The numbers of each row's experts, best first. Only for reading.
    TopExperts,
    RoutingWeights,
    /// BF16: each row's experts' weighted outputs in turn, best first.
    ExpertOutputs,
    /// For batches of at most 64 tokens.
    Logits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// `Residual` to `Queries` and the cache.
    Qkv,
    /// `Queries` and the cache to `Attended`.
    Attend,
    /// Adds to `Residual` from `Attended`.
    Project,
    /// `Residual` to `RouterLogits`, `TopExperts`, `RoutingWeights` and the experts' input.
    Route,
    /// The same, but takes `RouterLogits` as given.
    RouteAsGiven,
    /// After either of those, to `ExpertOutputs`.
    Experts,
    /// Adds `ExpertOutputs` to `Residual`, and norms that for the LM head into `Normed`.
    Norm,
    /// `Normed` to `Logits`.
    LmHead,
    /// The same with the coarse LM head.
    CoarseLmHead,
}

/// A batch whose stages are run one by one, with the device's present configuration.
pub struct Probe<'a> {
    network: &'a mut Network,
    step: Step,
}

#[derive(Clone, Copy, PartialEq)]
enum Encoding {
    F32,
    U32,
    Bf16,
    Fp8,
}

impl Encoding {
    fn bytes(self) -> usize {
        match self {
            Self::F32 | Self::U32 => 4,
            Self::Bf16 => 2,
            Self::Fp8 => 1,
        }
    }

    fn encode(self, value: f32, bytes: &mut [u8]) {
        match self {
            Self::F32 => bytes.copy_from_slice(&value.to_le_bytes()),
            Self::U32 => bytes.copy_from_slice(&(value as u32).to_le_bytes()),
            Self::Bf16 => bytes.copy_from_slice(&number::to_bf16(value)),
            Self::Fp8 => bytes[0] = number::to_e4m3(value),
        }
    }

    fn decode(self, bytes: &[u8]) -> f32 {
        match self {
            Self::F32 => bytemuck::pod_read_unaligned(bytes),
            Self::U32 => bytemuck::pod_read_unaligned::<u32>(bytes) as f32,
            Self::Bf16 => number::from_bf16([bytes[0], bytes[1]]),
            Self::Fp8 => number::from_e4m3(bytes[0]),
        }
    }
}

impl CudaDevice {
    /// The batch's tokens and outputs do not matter. `Stage::Qkv` and `write_page` overwrite its cache pages.
    pub fn probe(&mut self, batch: &Batch<'_>, family: Family) -> Result<Probe<'_>> {
        self.enter()?;
        Config { decode: family, ..self.config() }.check(self.gpu())?;
        check_batch(batch, &self.weights().shape, &self.capacity())?;
        let network = &mut self.model;
        let step = network.upload_step(|builder, packer| builder.build_as(batch, family, None, packer))?;
        network.last_batch.outputs = 0;
        Ok(Probe { network, step })
    }
}

/// Where a `Value` lies on the GPU.
struct Location {
    address: Address,
    encoding: Encoding,
    /// The values in a row, without and with its padding.
    width: usize,
    stride: usize,
}

impl Probe<'_> {
    fn locate(&self, value: Value) -> Location {
        let Resources { weights, workspace, .. } = &self.network.resources;
        let shape = &weights.shape;
        let experts_per_token = shape.experts_per_token;
        assert!(value != Value::Logits || self.step.rows.max <= GROUP_REQUESTS, "too many rows for logits");
        let (buffer, encoding, width) = match value {
            Value::Residual => (Buffer::Residual, Encoding::F32, shape.hidden),
            Value::Normed => (Buffer::Normed, Encoding::Bf16, shape.hidden),
            Value::Queries => (Buffer::Queries, Encoding::Bf16, shape.query_width()),
            Value::Attended => (Buffer::Attended, Encoding::Bf16, shape.query_width()),
            Value::RouterLogits => (Buffer::RouterLogits, Encoding::F32, shape.experts),
            Value::TopExperts => (Buffer::TopExperts, Encoding::U32, experts_per_token),
            Value::RoutingWeights => (Buffer::RoutingWeights, Encoding::F32, experts_per_token),
            Value::ExpertOutputs => (Buffer::ExpertOutputs, Encoding::Bf16, experts_per_token * shape.hidden),
            Value::Logits => (Buffer::Logits, Encoding::F32, shape.vocab_size),
        };
        let is_padded = matches!(value, Value::RouterLogits | Value::Logits);
        let stride = if is_padded { width.next_multiple_of(ROW_MULTIPLE) } else { width };
        Location { address: workspace.at(buffer), encoding, width, stride }
    }

    pub fn write(&mut self, value: Value, values: &[f32]) -> Result<()> {
        let Location { address, encoding, width, stride } = self.locate(value);
        assert!(values.len() == self.step.rows.max * width && value != Value::TopExperts, "{value:?}");
        let padded =
            values.chunks(width).flat_map(|row| row.iter().copied().chain([0.0; ROW_MULTIPLE]).take(stride));
        self.send(address, encoding, &padded.collect::<Vec<_>>())
    }

    /// Fills a value with zeros, its padding too.
    pub fn clear(&mut self, value: Value) -> Result<()> {
        let Location { address, encoding, stride, .. } = self.locate(value);
        self.network.resources.context.zero(address, self.step.rows.max * stride * encoding.bytes())
    }

    pub fn read(&mut self, value: Value) -> Result<Vec<f32>> {
        let Location { address, encoding, width, stride } = self.locate(value);
        let padded = self.receive(address, encoding, self.step.rows.max * stride)?;
        Ok(padded.chunks(stride).flat_map(|row| &row[..width]).copied().collect())
    }

    /// One layer's part of a page, as a single row.
    fn locate_page(&self, layer: usize, page: u32) -> Location {
        let Resources { weights, workspace, capacity, .. } = &self.network.resources;
        assert!((page as usize) < capacity.cache.pages(weights.shape.layers[layer]), "no page {page}");
        let kv_cache = workspace.kv_cache(&weights.shape, layer);
        let width = weights.shape.kv_heads * 2 * PAGE_TOKENS * HEAD_DIM;
        Location {
            address: kv_cache.start + u64::from(page) * kv_cache.page_bytes,
            encoding: if capacity.cache.dtype == KvDtype::Fp8 { Encoding::Fp8 } else { Encoding::Bf16 },
            width,
            stride: width,
        }
    }

    /// One layer's part of a page, indexed `[KV head][keys, then values][token][dimension]`.
    pub fn write_page(&mut self, layer: usize, page: u32, values: &[f32]) -> Result<()> {
        let Location { address, encoding, width: count, .. } = self.locate_page(layer, page);
        assert_eq!(values.len(), count);
        self.send(address, encoding, values)
    }

    /// Indexed as for `write_page`. Tokens that were never written hold anything.
    pub fn read_page(&mut self, layer: usize, page: u32) -> Result<Vec<f32>> {
        let Location { address, encoding, width: count, .. } = self.locate_page(layer, page);
        self.receive(address, encoding, count)
    }

    pub fn run(&mut self, stage: Stage, layer: usize) -> Result<()> {
        self.queue(&[(stage, layer)])?;
        self.network.resources.context.synchronize()
    }

    /// The GPU's seconds for stages of layers in turn. Naming many layers keeps weights out of L2.
    /// They are replayed from a CUDA graph, as in decoding, so that the host's pace of launching does not count.
    pub fn time(&mut self, stages: &[(Stage, usize)]) -> Result<f64> {
        let context = &self.network.resources.context;
        let graph = Graph::capture(context, || self.queue(stages))?;
        Event::time(context, || graph.launch())
    }

    fn queue(&self, stages: &[(Stage, usize)]) -> Result<()> {
        let gpu_weights = &self.network.resources.gpu_weights;
        let mut pass = ForwardPass::new(&self.network.resources, &self.step);
        let lm_head = |pass: &mut ForwardPass<'_>, matrix| {
            assert!(self.step.rows.max <= GROUP_REQUESTS, "too many rows for logits");
            launch_lm_head(&mut pass.launcher, self.step.family, matrix, self.step.rows, 0)
        };
        for &(stage, layer) in stages {
            pass.pending_terms =
                if stage == Stage::Norm { PendingTerms::ExpertOutputs } else { PendingTerms::None };
            match stage {
                Stage::Qkv => pass.qkv(layer),
                Stage::Attend => pass.attend(layer),
                Stage::Project => pass.project(layer),
                Stage::Route => pass.route(layer),
                Stage::RouteAsGiven => pass.route_unfused(layer, true),
                Stage::Experts => pass.experts(layer),
                Stage::Norm => pass.add_and_norm(gpu_weights.final_norm),
                Stage::LmHead => lm_head(&mut pass, &gpu_weights.lm_head),
                Stage::CoarseLmHead => match &gpu_weights.coarse_lm_head {
                    Some(coarse) => lm_head(&mut pass, coarse),
                    None => Err(DeviceError::Internal("this model has no coarse LM head".into())),
                },
            }?;
        }
        Ok(())
    }

    /// Request `i` takes row `i` of `Logits` as exact, and uses it as working memory.
    pub fn sample(&mut self, requests: &[SampleRequest]) -> Result<Vec<Outcome>> {
        assert!(
            requests.len() <= self.step.rows.max.min(GROUP_REQUESTS),
            "more requests than rows of logits"
        );
        let Network { resources, sampler, .. } = self.network;
        sampler.queue(
            resources,
            None,
            requests.len(),
            &rounds(requests, &resources.weights.shape, &resources.capacity),
        )?;
        sampler.collect()
    }

    /// Both directions pass through the pinned block that held the step, since pinning memory is slow.
    fn send(&mut self, address: Address, encoding: Encoding, values: &[f32]) -> Result<()> {
        let staging = &mut self.network.step_staging;
        let piece_values = staging.len() / encoding.bytes();
        for (index, piece) in values.chunks(piece_values).enumerate() {
            for (bytes, &value) in staging.bytes()?.chunks_exact_mut(encoding.bytes()).zip(piece) {
                encoding.encode(value, bytes);
            }
            let offset = index * piece_values * encoding.bytes();
            staging.upload(piece.len() * encoding.bytes(), address + offset as u64)?;
        }
        Ok(())
    }

    fn receive(&mut self, address: Address, encoding: Encoding, count: usize) -> Result<Vec<f32>> {
        let staging = &mut self.network.step_staging;
        let piece_values = staging.len() / encoding.bytes();
        let mut values = Vec::with_capacity(count);
        while values.len() < count {
            let bytes = piece_values.min(count - values.len()) * encoding.bytes();
            staging.download(address + (values.len() * encoding.bytes()) as u64, bytes)?;
            let received = staging.bytes()?[..bytes].chunks_exact(encoding.bytes());
            values.extend(received.map(|bytes| encoding.decode(bytes)));
        }
        Ok(values)
    }
}

//! Two ways to get the engine's logprobs for a fixed text: as a prompt, and as a reply.

use std::path::Path;
use std::sync::Arc;

use gptoss_engine::checkpoint::Checkpoint;
use gptoss_engine::options::{Method, Options, SpeculationOptions};
use gptoss_engine::request::{Event, Request};
use gptoss_engine::stats::Totals;
use gptoss_engine::tokenizer::{Sources, Tokenizer};
use gptoss_engine::{Engine, Model};
use gptoss_kernels::{Attention, Batch, Device, DeviceError, NonFinite, Sample, SampleMode, SampleRequest};

/// Submits `tokens` as one prompt, and gives the score of each after the first.
pub fn scored(folder: &Path, options: &Options, tokens: &[u32]) -> Vec<f32> {
    let request = Request {
        max_tokens: Some(0),
        logprobs: Some(0),
        prompt_logprobs: true,
        ..Request::new(tokens.into())
    };
    let mut logprobs = Vec::new();
    for event in run(&engine(folder, options), request) {
        if let Event::PromptLogprobs(scores) = event {
            logprobs.extend(scores.iter().map(|scores| scores.logprob));
        }
    }
    assert_eq!(logprobs.len(), tokens.len() - 1);
    logprobs
}

/// Has the engine write all of `tokens` but the first as a reply, one step each, and gives their scores.
pub fn decoded(folder: &Path, options: &Options, tokens: &[u32]) -> Vec<f32> {
    let mut model = load(folder, options);
    model.proposers = Default::default();
    let engine = start(folder, Steered::along(tokens, model));
    let logprobs = reply_along(&engine, tokens);
    assert_eq!(totals_after(&engine, logprobs.len()).drafted_tokens, 0);
    logprobs
}

/// As `decoded`, but with most tokens verified as drafts, several in a step. The engine has written the same reply
/// before, and looks the drafts up in that.
pub fn decoded_with_drafts(folder: &Path, options: &Options, tokens: &[u32]) -> Vec<f32> {
    let speculation = SpeculationOptions { method: Some(Method::Ngram), draft: None, length: Some(3) };
    let model = load(folder, &Options { speculation, ..options.clone() });
    let engine = start(folder, Steered::along(tokens, model));
    reply_along(&engine, tokens);
    let logprobs = reply_along(&engine, tokens);
    let totals = totals_after(&engine, 2 * logprobs.len());
    assert!(2 * totals.accepted_tokens > logprobs.len() as u64, "{totals:?}");
    logprobs
}

/// The engine updates its counters a moment after it sends the last event.
pub fn totals_after(engine: &Engine, completion_tokens: usize) -> Totals {
    while engine.stats().totals.completion_tokens < completion_tokens as u64 {
        std::thread::yield_now();
    }
    engine.stats().totals
}

fn reply_along(engine: &Engine, tokens: &[u32]) -> Vec<f32> {
    let (prompt, reply) = tokens.split_at(1);
    let request = Request {
        max_tokens: Some(reply.len()),
        ignore_eos: true,
        logprobs: Some(0),
        ..Request::new(prompt.into())
    };
    let mut ids = Vec::new();
    let mut logprobs = Vec::new();
    for event in run(engine, request) {
        if let Event::Token(token) = event {
            ids.push(token.id);
            logprobs.push(token.logprobs.expect("the scores that were asked for").logprob);
        }
    }
    assert_eq!(ids, reply);
    logprobs
}

fn load(folder: &Path, options: &Options) -> Model {
    let checkpoint = Checkpoint::open(folder).unwrap_or_else(|error| panic!("{error}"));
    Model::load(&checkpoint, options).unwrap_or_else(|error| panic!("{error}"))
}

fn start(folder: &Path, model: Model) -> Engine {
    let tokenizer = Tokenizer::for_checkpoint(folder, &Sources::default()).expect("a vocabulary");
    Engine::start(model, Arc::new(tokenizer)).expect("an engine")
}

pub fn engine(folder: &Path, options: &Options) -> Engine {
    start(folder, load(folder, options))
}

fn run(engine: &Engine, request: Request) -> Vec<Event> {
    let events: Vec<Event> = engine.events(request).expect("a valid request").iter().collect();
    assert!(matches!(events.last(), Some(Event::Finished(_))), "{:?}", events.last());
    events
}

/// A real device whose samples fall on the tokens of `text`. Sampling would soon leave the fixture's text.
struct Steered {
    device: Box<dyn Device>,
    text: Vec<u32>,
    /// Of the last batch's outputs.
    positions: Vec<usize>,
}

impl Steered {
    fn along(text: &[u32], mut model: Model) -> Model {
        model.device = Box::new(Self { device: model.device, text: text.to_vec(), positions: Vec::new() });
        model
    }
}

impl Device for Steered {
    fn forward(&mut self, batch: &Batch<'_>) -> Result<(), DeviceError> {
        assert!(
            batch.iter().all(|span| span.outputs == span.tokens.len()),
            "a step of decoding prefills nothing"
        );
        self.positions = batch.iter().flat_map(|span| span.position..span.position + span.outputs).collect();
        self.device.forward(batch)
    }

    fn sample(&mut self, requests: &[SampleRequest]) -> Result<(), DeviceError> {
        let mut requests = requests.to_vec();
        for request in &mut requests {
            request.mode = SampleMode::Given(self.text[self.positions[request.output] + 1]);
        }
        self.device.sample(&requests)
    }

    fn collect(&mut self) -> Result<Vec<Result<Sample, NonFinite>>, DeviceError> {
        self.device.collect()
    }

    fn is_async(&self) -> bool {
        self.device.is_async()
    }

    fn copy_page(&mut self, pool: Attention, from: u32, to: u32) -> Result<(), DeviceError> {
        self.device.copy_page(pool, from, to)
    }

    fn bytes_read(&self) -> u64 {
        self.device.bytes_read()
    }

    fn measure_bandwidth(&mut self) -> Result<f64, DeviceError> {
        self.device.measure_bandwidth()
    }
}

//! A real device with a hostile draft model: it knows the right tokens, and puts control tokens among them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use gptoss_engine::Model;
use gptoss_engine::constraint::{CompiledGrammar, ConstraintSpec, Grammar, Language, Offer, ToolChoice};
use gptoss_engine::draft_sources::{DraftModelInfo, Proposers};
use gptoss_engine::harmony::Tool;
use gptoss_engine::output::{Format, Opening};
use gptoss_engine::request::Request;
use gptoss_engine::tokenizer::Tokenizer;
use gptoss_kernels::{
    Attention, Batch, Device, DeviceError, Logprobs, NonFinite, Sample, SampleMode, SampleRequest, States,
    noise,
};
use serde_json::json;

type Outcomes = Result<Vec<Result<Sample, NonFinite>>, DeviceError>;

/// The token that was sampled with each key of noise, which stands for a seed and a position.
#[derive(Clone, Default)]
pub struct Foresight(Arc<Mutex<HashMap<u64, u32>>>);

impl Foresight {
    /// Turns speculation off, and learns what `model` samples.
    pub fn learn(&self, model: Model) -> Model {
        self.wrap(model, Proposers::default(), Vec::new(), false)
    }

    /// Gives `model` the hostile head, beside lookups and forced tokens. With nothing learnt it is never right.
    pub fn attack(&self, model: Model, tokenizer: &Tokenizer, length: Option<usize>) -> Model {
        let controls = tokenizer.controls();
        let header = [controls.start, controls.end, controls.channel, controls.message];
        let proposers = Proposers { ngram: true, draft_model: Some(DraftModelInfo::default()), length };
        self.wrap(model, proposers, [&header[..], &tokenizer.stop_tokens()].concat(), false)
    }

    /// Drafts without a draft model, and has steps overlap as they do on a GPU.
    pub fn overlap(&self, model: Model) -> Model {
        self.wrap(model, Proposers { ngram: true, draft_model: None, length: Some(5) }, vec![0], true)
    }

    fn wrap(&self, model: Model, proposers: Proposers, decoys: Vec<u32>, overlaps: bool) -> Model {
        let device = Hostile {
            device: model.device,
            foresight: self.clone(),
            decoys,
            overlaps,
            keys: Vec::new(),
            drafted: 0,
        };
        Model { device: Box::new(device), proposers, ..model }
    }
}

/// Turns every other request into a chat that must call a tool or fit a schema, and gives some stop strings.
pub fn with_grammars(mut requests: Vec<Request>, tokenizer: &Arc<Tokenizer>) -> Vec<Request> {
    let schema = json!({
        "type": "object",
        "properties": {"colour": {"enum": ["red", "green"]}, "note": {"type": "string", "maxLength": 6}},
        "required": ["colour", "note"],
        "additionalProperties": false,
    });
    let tool =
        Tool { name: "paint".into(), description: Default::default(), parameters: Some(schema.clone()) };
    let call = ConstraintSpec {
        tools: vec![Offer::function(&tool, true, "tools[0]", "parameters")],
        choice: ToolChoice::Required,
        reasoning_budget: Some(5),
        ..ConstraintSpec::default()
    };
    let answer = Some(Grammar::new(Language::JsonSchema(schema), "format"));
    let specs = [call, ConstraintSpec { answer, ..ConstraintSpec::default() }];
    for (index, request) in requests.iter_mut().enumerate() {
        (request.ignore_eos, request.min_tokens) = (false, index % 3 * 2);
        if index % 2 == 0 {
            let specs = &specs[index / 2 % 2];
            let rules = CompiledGrammar::harmony(
                specs,
                Opening::Header,
                tokenizer,
                Default::default(),
                Default::default(),
                &Default::default(),
            );
            request.grammar = Some(Arc::new(rules.expect("rules that compile")));
            request.format = Format::Harmony { opening: Opening::Header, tools: [tool.name.clone()].into() };
        } else if index % 4 == 1 {
            request.stop = ["e", "t", "7"].map(String::from).into();
        }
    }
    requests
}

struct Hostile {
    device: Box<dyn Device>,
    foresight: Foresight,
    decoys: Vec<u32>,
    overlaps: bool,
    keys: Vec<Option<u64>>,
    drafted: u32,
}

fn key_of(request: &SampleRequest) -> Option<u64> {
    if let SampleMode::Sample { noise, .. } = request.mode { Some(noise) } else { None }
}

impl Device for Hostile {
    fn forward(&mut self, batch: &Batch<'_>) -> Result<(), DeviceError> {
        self.device.forward(batch)
    }

    fn sample(&mut self, requests: &[SampleRequest]) -> Result<(), DeviceError> {
        self.keys = requests.iter().map(key_of).collect();
        self.device.sample(requests)
    }

    fn collect(&mut self) -> Outcomes {
        let outcomes = self.device.collect()?;
        let mut known = self.foresight.0.lock().unwrap();
        if self.decoys.is_empty() {
            for (key, sampled) in self.keys.iter().zip(&outcomes) {
                known.extend(key.zip(sampled.as_ref().ok().map(|sampled| sampled.token)));
            }
        }
        Ok(outcomes)
    }

    fn draft(&mut self, _: &Batch<'_>, _: States<'_>) -> Result<(), DeviceError> {
        Ok(())
    }

    /// One draft in five is a decoy, and so is every one past the end of the reply.
    fn sample_drafts(&mut self, requests: &[SampleRequest]) -> Outcomes {
        let known = self.foresight.0.lock().unwrap();
        let propose = |request| {
            self.drafted += 1;
            let roll = noise::bits(0, self.drafted) as usize;
            let misses = roll.is_multiple_of(5);
            let right = if misses { None } else { key_of(request).and_then(|key| known.get(&key)) };
            let token = *right.unwrap_or(&self.decoys[roll / 5 % self.decoys.len()]);
            // It claims to be sure of every token.
            Ok(Sample { token, logprobs: Some(Logprobs { logprob: 0.0, top: vec![(token, 0.0)] }) })
        };
        Ok(requests.iter().map(propose).collect())
    }

    fn is_async(&self) -> bool {
        self.device.is_async() || self.overlaps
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

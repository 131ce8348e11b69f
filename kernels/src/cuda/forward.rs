//! The stages of the forward pass, as launches of kernels.

use super::arguments::{self, Activations, CopyRows, Epilogue, Gather, Gemm, Norm, Route};
use super::driver::{Address, Launch, Result};
use super::functions::{GemmKernel, THREADS, WARP};
use super::gpu_weights::{GpuLayer, GpuMatrix};
use super::launcher::Launcher;
use super::network::Resources;
use super::rank::Rank;
use super::step::{Rows, Step, Tasks};
use super::workspace::{Buffer, max_groups};
use super::{Family, GemmOp};
use crate::layout::{ROW_MULTIPLE, TILE_ROWS};
use crate::profile::Operation;
use crate::{Attention, DeviceError, Shape, Stages, forward_pass};

/// The fused router reads all its weights again for each token, so with more tokens than this a GEMM is cheaper.
const MAX_FUSED_ROUTER_TOKENS: usize = 64;

/// What has yet to be added to the residual stream. The next norm adds it, which saves a launch.
#[derive(Clone, Copy)]
pub enum PendingTerms {
    None,
    Embeddings,
    ExpertOutputs,
    /// What the ranks of a split model have summed, at this address.
    SumOfRanks(Address),
}

pub struct ForwardPass<'a> {
    pub launcher: Launcher<'a>,
    pub pending_terms: PendingTerms,
    resources: &'a Resources,
    shape: &'a Shape,
    step: &'a Step,
    /// These three change in the last layer, when the tokens that are not outputs are dropped.
    rows: Rows,
    residual: Address,
    kept_tasks: Option<Tasks>,
}

impl<'a> ForwardPass<'a> {
    pub fn new(resources: &'a Resources, step: &'a Step) -> Self {
        Self {
            launcher: Launcher::new(resources),
            pending_terms: PendingTerms::None,
            resources,
            shape: &resources.weights.shape,
            step,
            rows: step.rows,
            residual: resources.workspace.at(Buffer::Residual),
            kept_tasks: None,
        }
    }

    /// Leaves the outputs in `Buffer::Normed`, ready for the LM head.
    pub fn run(self) -> Result<()> {
        self.run_with(Self::qkv)
    }

    /// As `run`, with `qkv` in the place of that stage.
    pub fn run_with(mut self, qkv: impl FnMut(&mut Self, usize) -> Result<()>) -> Result<()> {
        let layers = self.shape.layers.len();
        forward_pass(&mut self, layers, qkv)?;
        self.add_and_norm(self.resources.gpu_weights.final_norm)?;
        self.save_aux_states(layers)
    }

    /// Names the next launches for a profile, and says what their GEMMs prefetch.
    fn begin(&mut self, operation: Operation, layer: usize) {
        // With more rows, several blocks read the same weights and must find them in L2.
        let reads_once = self.rows.max <= GemmKernel::Streaming { split: 1 }.group_slots();
        let prefetches = self.resources.config.prefetch && reads_once && !self.resources.timeline.is_on();
        self.launcher.operation = operation;
        self.launcher.prefetching_layer = prefetches.then_some(layer);
    }

    fn at(&self, buffer: Buffer) -> Address {
        self.resources.workspace.at(buffer)
    }

    fn layer(&self, layer: usize) -> &'a GpuLayer {
        &self.resources.gpu_weights.layers[layer]
    }

    pub fn copy_rows(&mut self, copy: CopyRows) -> Result<()> {
        let copy = CopyRows { row_count: self.rows.count, epsilon: self.shape.norm_epsilon, ..copy };
        self.launcher.launch(Launch::simple(&self.resources.functions.copy_rows, [self.rows.max, 1]), &copy)
    }

    /// Copies the residual stream if the draft model reads it after this many layers.
    fn save_aux_states(&mut self, layers_done: usize) -> Result<()> {
        let Some(aux_states) = &self.resources.aux_states else { return Ok(()) };
        let width = self.shape.hidden;
        for (place, &layers) in aux_states.layers.iter().enumerate() {
            if layers != layers_done {
                continue;
            }
            self.copy_rows(CopyRows {
                from: self.residual,
                to_f32: aux_states.memory.address() + (size_of::<f32>() * place * width) as u64,
                width: width as u32,
                from_stride: width as u32,
                to_stride: (width * aux_states.layers.len()) as u32,
                ..CopyRows::default()
            })?;
        }
        Ok(())
    }

    pub fn add_and_norm(&mut self, weights: Address) -> Result<()> {
        self.launcher.operation = Operation::Norm;
        let norm = self.norm_arguments(weights);
        self.launch_norm(norm)
    }

    /// Takes the pending terms, so the caller must launch the norm.
    fn norm_arguments(&mut self, weights: Address) -> Norm {
        let norm = Norm {
            row_count: self.rows.count,
            residual: self.residual,
            weights,
            normed: self.at(Buffer::Normed),
            hidden: self.shape.hidden as u32,
            epsilon: self.shape.norm_epsilon,
            ..Norm::default()
        };
        match std::mem::replace(&mut self.pending_terms, PendingTerms::None) {
            PendingTerms::None => norm,
            PendingTerms::Embeddings => {
                Norm { terms: self.step.embeddings, term_count: 1, starts_from_zero: 1, ..norm }
            }
            PendingTerms::ExpertOutputs => Norm {
                terms: self.at(Buffer::ExpertOutputs),
                term_count: self.shape.experts_per_token as u32,
                ..norm
            },
            PendingTerms::SumOfRanks(terms) => Norm { terms, term_count: 1, ..norm },
        }
    }

    fn launch_norm(&mut self, norm: Norm) -> Result<()> {
        self.launcher
            .launch(Launch::simple(&self.resources.functions.add_and_norm, [self.rows.max, 1]), &norm)
    }

    /// The QKV projection of the BF16 rows at `input`. Its epilogue applies RoPE and writes the KV cache.
    pub fn qkv_gemm(&mut self, layer: usize, input: Address) -> Result<()> {
        let matrix = &self.layer(layer).qkv;
        let gemm = Gemm {
            kv_places: self.step.kv_places[self.shape.layers[layer] as usize],
            rotations: self.step.rotations,
            exchange: self.at(Buffer::Exchange),
            tickets: self.resources.workspace.tickets(),
            kv_cache: self.resources.workspace.kv_cache(self.shape, layer),
            ..matrix.gemm(Activations::at(input), Epilogue::Qkv, Activations::at(self.at(Buffer::Queries)))
        };
        self.begin(Operation::Qkv, layer);
        self.launcher.dense_gemm(self.step.family, GemmOp::Qkv, matrix, self.rows, gemm)
    }

    /// Sums what each rank has left in the group's memory, for the next norm to add.
    fn all_reduce(&mut self, rank: &Rank) -> Result<()> {
        self.pending_terms = PendingTerms::SumOfRanks(rank.sums());
        rank.all_reduce(&mut self.launcher, self.rows.max)
    }

    fn router_kernel(&self) -> GemmKernel {
        // The ranks of a group tune apart. They must choose the same experts, so their routers must add in one order.
        let config = self.resources.config;
        let config = if self.resources.rank.is_some() { config.untuned() } else { config };
        // The router's few rows make so few tiled blocks that most SMs stay idle, unless the tokens are very many.
        let load = self.rows.max / 8;
        GemmKernel::choose(self.step.family, GemmOp::Output, config.tile_config(GemmOp::Output), load)
    }

    /// The experts' activations in MXFP8, if the family quantises them. The router's input always stays BF16.
    fn quantised(&self, values: Buffer, scales: Buffer) -> Option<Activations> {
        (self.step.family == Family::Mxfp4)
            .then(|| Activations { values: self.at(values), scales: self.at(scales) })
    }

    fn route_arguments(&mut self, layer: usize) -> Route {
        let weights = self.layer(layer);
        let quantised = self.quantised(Buffer::Quantised, Buffer::QuantisedScales).unwrap_or_default();
        Route {
            norm: Norm { quantised, ..self.norm_arguments(weights.experts_norm) },
            router: weights.router.address,
            bias: weights.router.bias,
            logits: self.at(Buffer::RouterLogits),
            top_experts: self.at(Buffer::TopExperts),
            routing_weights: self.at(Buffer::RoutingWeights),
            sources: self.at(Buffer::Sources),
            assignments: self.at(Buffer::Assignments),
            groups: self.at(Buffer::Groups),
            group_count: self.at(Buffer::GroupCount),
            experts_read: self.at(Buffer::Results),
            ticket: self.resources.workspace.router_ticket(),
            experts: self.shape.experts as u32,
            logits_stride: self.shape.experts.next_multiple_of(ROW_MULTIPLE) as u32,
            experts_per_token: self.shape.experts_per_token as u32,
            group_slots: self.experts_kernel().group_slots() as u32,
        }
    }

    /// The norm, the router's GEMM and the choice of experts as three launches. With `logits_given`, the GEMM is left out.
    pub fn route_unfused(&mut self, layer: usize, logits_given: bool) -> Result<()> {
        let route = self.route_arguments(layer);
        self.launch_norm(route.norm)?;
        if !logits_given {
            let router = &self.layer(layer).router;
            let input = Activations::at(self.at(Buffer::Normed));
            let gemm = router.gemm(input, Epilogue::Store, Activations::at(route.logits));
            self.launcher.dense_gemm_with(self.router_kernel(), router, self.rows, gemm)?;
        }
        let blocks = self.rows.max.div_ceil(THREADS / WARP);
        self.launcher.launch(Launch::simple(&self.resources.functions.route_from_logits, [blocks, 1]), &route)
    }

    /// The host does not know the routing, so it goes by the tokens of the average expert.
    fn experts_kernel(&self) -> GemmKernel {
        let load = self.rows.max * self.shape.experts_per_token / self.shape.experts;
        let tile_config = self.resources.config.tile_config(GemmOp::Experts);
        GemmKernel::choose(self.step.family, GemmOp::Experts, tile_config, load)
    }

    /// One launch for all experts, over the groups that the router has left on the GPU.
    fn grouped_gemm(&mut self, matrix: &GpuMatrix, gemm: Gemm) -> Result<()> {
        let kernel = self.experts_kernel();
        let gemm = Gemm { groups: self.at(Buffer::Groups), count: self.at(Buffer::GroupCount), ..gemm };
        self.launcher.gemm(kernel, matrix, grouped_grid_rows(self.shape, self.rows.max, kernel), gemm)
    }
}

/// The rows of blocks that share the experts' groups in a step of `tokens`.
fn grouped_grid_rows(shape: &Shape, tokens: usize, kernel: GemmKernel) -> usize {
    /// With this many assignments for the average expert, nearly every expert has some.
    const FULL_LOAD: usize = 32;
    let assignments = tokens * shape.experts_per_token;
    let max = max_groups(shape, assignments, kernel);
    if assignments >= FULL_LOAD * shape.experts {
        return max;
    }
    // Real routing is skewed, so a few tokens choose far fewer experts than they could. This stays below what routing
    // traces show, because a row of blocks with two groups costs nothing, and a row with none holds places on the SMs.
    let min_likely_groups = shape.experts_per_token + tokens / 2;
    min_likely_groups.min(shape.experts.div_ceil(2)).max(shape.experts_per_token).min(max)
}

impl Stages for ForwardPass<'_> {
    type Error = DeviceError;

    fn embed(&mut self) -> Result<()> {
        self.pending_terms = PendingTerms::Embeddings;
        Ok(())
    }

    fn qkv(&mut self, layer: usize) -> Result<()> {
        self.add_and_norm(self.layer(layer).attention_norm)?;
        self.save_aux_states(layer)?;
        self.qkv_gemm(layer, self.at(Buffer::Normed))
    }

    fn keep_outputs(&mut self) -> Result<()> {
        let Some(kept) = self.step.kept else { return Ok(()) };
        let gather = Gather {
            sources: kept.sources,
            from: self.residual,
            to: self.at(Buffer::KeptResidual),
            width: self.shape.hidden as u32,
            padding: 0,
        };
        self.rows = kept.rows;
        self.residual = gather.to;
        self.kept_tasks = Some(kept.tasks);
        self.launcher.operation = Operation::Norm;
        self.launcher
            .launch(Launch::simple(&self.resources.functions.gather_rows, [kept.rows.max, 1]), &gather)
    }

    fn attend(&mut self, layer: usize) -> Result<()> {
        let pool = self.shape.layers[layer];
        let tasks = self.kept_tasks.unwrap_or(self.step.tasks[pool as usize]);
        let attention = arguments::Attention {
            kv_cache: self.resources.workspace.kv_cache(self.shape, layer),
            tasks: tasks.address,
            block_tables: self.step.block_tables,
            queries: self.at(Buffer::Queries),
            sinks: self.layer(layer).sinks,
            output: self.at(Buffer::Attended),
            partials: self.at(Buffer::Partials),
            tickets: self.resources.workspace.tickets(),
            window: if pool == Attention::Window { self.shape.window as u32 } else { u32::MAX },
            tasks_per_head: if self.step.has_prefill { tasks.max as u32 } else { 0 },
        };
        let blocks = tasks.max * self.shape.kv_heads;
        let launch =
            self.resources.functions.attention(self.step.family, blocks, self.step.max_task_tokens());
        self.launcher.operation = Operation::Attention;
        self.launcher.launch(launch, &attention)
    }

    fn project(&mut self, layer: usize) -> Result<()> {
        let matrix = &self.layer(layer).output;
        let input = Activations::at(self.at(Buffer::Attended));
        let rank = self.resources.rank.as_ref();
        let gemm = match rank {
            None => matrix.gemm(input, Epilogue::Accumulate, Activations::at(self.residual)),
            Some(rank) => rank.gemm_into_sums(matrix, input),
        };
        self.begin(Operation::Output, layer);
        self.launcher.dense_gemm(self.step.family, GemmOp::Output, matrix, self.rows, gemm)?;
        rank.map_or(Ok(()), |rank| self.all_reduce(rank))
    }

    fn route(&mut self, layer: usize) -> Result<()> {
        self.launcher.operation = Operation::Router;
        // The two ways sum in different orders, so deterministic kernels keep to the one that serves every size.
        let is_fused = self.step.family != Family::Plain
            && !self.resources.config.deterministic
            && self.rows.max <= MAX_FUSED_ROUTER_TOKENS;
        if !is_fused {
            return self.route_unfused(layer, false);
        }
        if let PendingTerms::SumOfRanks(_) = self.pending_terms {
            // Several blocks of the fused router read each row, so none of them can add to it.
            let norm = self.norm_arguments(self.layer(layer).experts_norm);
            self.launch_norm(norm)?;
        }
        let route = self.route_arguments(layer);
        let grid = [self.layer(layer).router.rows.div_ceil(TILE_ROWS), self.rows.max];
        self.launcher.launch(Launch::simple(&self.resources.functions.route_fused, grid), &route)
    }

    fn experts(&mut self, layer: usize) -> Result<()> {
        let weights = self.layer(layer);
        let bf16 = |buffer| Activations::at(self.at(buffer));
        let input =
            self.quantised(Buffer::Quantised, Buffer::QuantisedScales).unwrap_or(bf16(Buffer::Normed));
        let activated =
            self.quantised(Buffer::Activated, Buffer::ActivatedScales).unwrap_or(bf16(Buffer::Activated));
        let outputs = bf16(Buffer::ExpertOutputs);

        let gate_up = Gemm {
            sources: self.at(Buffer::Sources),
            swiglu_limit: self.shape.swiglu_limit,
            groups_pending: 1,
            ..weights.gate_up.gemm(input, Epilogue::Swiglu, activated)
        };
        self.begin(Operation::GateUp, layer);
        self.grouped_gemm(&weights.gate_up, gate_up)?;

        let down = Gemm {
            assignments: self.at(Buffer::Assignments),
            routing_weights: self.at(Buffer::RoutingWeights),
            ..weights.down.gemm(activated, Epilogue::Weighted, outputs)
        };
        self.begin(Operation::Down, layer);
        self.grouped_gemm(&weights.down, down)?;
        self.pending_terms = PendingTerms::ExpertOutputs;
        let Some(rank) = &self.resources.rank else { return Ok(()) };
        rank.sum_experts(&mut self.launcher, self.rows)?;
        self.all_reduce(rank)
    }
}

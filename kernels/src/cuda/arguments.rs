//! The structs of `device_code/`, field for field. Their comments are there.
//!
//! `device_code/argument_layouts.cuh` lists every size and offset, and both sides fail to compile if they differ from it.

use bytemuck::{Pod, Zeroable};

use super::driver::Address;
use crate::{MAX_TOP_LOGPROBS, WeightDtype};

/// No token, or no count.
pub const NONE: u32 = u32::MAX;

/// Defines structs with C's layout. A field named `padding` fills the gap that C leaves at a struct's end.
macro_rules! mirrored {
    ($($name:ident { $($($field:ident),+: $kind:ty;)+ })+) => {$(
        #[repr(C)]
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        pub struct $name { $($(pub $field: $kind,)+)+ }
    )+};
}

mirrored! {
    Activations {
        values, scales: Address;
    }
    KvCache {
        start: Address;
        page_bytes: u64;
        kv_heads, value_bytes: u32;
    }
    AttentionTask {
        tokens, position, query_row, output_row: u32;
        first_key, end_key, first_page: u32;
        part, parts, first_partial: u32;
    }
    Attention {
        kv_cache: KvCache;
        tasks, block_tables, queries, sinks, output, partials, tickets: Address;
        window, tasks_per_head: u32;
    }
    Sweep {
        start: Address;
        count: u64;
        checksum: Address;
    }
    Norm {
        row_count, residual, terms, weights, normed: Address;
        quantised: Activations;
        hidden, term_count, starts_from_zero: u32;
        epsilon: f32;
    }
    JoinLogits {
        gathered, logits: Address;
        scanned_rows, logits_stride: u32;
    }
    Gather {
        sources, from, to: Address;
        width, padding: u32;
    }
    SampledRow {
        token, embedding: Address;
    }
    EmbedSampled {
        rows, table: Address;
        row_vectors, vocab_size: u32;
    }
    CopyRows {
        row_count, sources, from, mask, norm_weights, to_bf16, to_f32: Address;
        width, from_stride, to_stride, from_bf16: u32;
        epsilon, padding: f32;
    }
    Group {
        expert, first, count, padding: u32;
    }
    Gemm {
        matrix, bias: Address;
        input, output: Activations;
        sources, groups, count, assignments, routing_weights, kv_places, rotations: Address;
        kv_cache: KvCache;
        exchange, tickets: Address;
        rows, bias_rows, columns, dtype, epilogue, split: u32;
        swiglu_limit: f32;
        groups_pending, int8_from, ahead_block_bytes: u32;
        ahead: Address;
        evict_first, padding: u32;
    }
    Route {
        norm: Norm;
        router, bias, logits, top_experts, routing_weights, sources, assignments: Address;
        groups, group_count, experts_read, ticket: Address;
        experts, logits_stride, experts_per_token, group_slots: u32;
    }
    LogitBias {
        token: u32;
        repetition, bias: f32;
    }
    SampleRequest {
        noise: u64;
        logit_biases, allowed: Address;
        logit_bias_count, allowed_words, output, result, given_token, top_logprobs, top_k: u32;
        temperature, top_p, log_min_p: f32;
    }
    Sample {
        token: u32;
        logprob: f32;
        top_tokens: [u32; MAX_TOP_LOGPROBS];
        top_logprobs: [f32; MAX_TOP_LOGPROBS];
    }
    Sampling {
        requests, samples, states, parts, logits, row_sizes, lm_head, normed, tiles_rescored: Address;
        vocab_size, logits_stride, hidden: u32;
        max_error, top_k_error, top_p_error: f32;
        by_probability, digit_shift: u32;
    }
}

macro_rules! SIZE {
    ($name:ident, $bytes:literal) => {
        const _: () = assert!(size_of::<$name>() == $bytes);
    };
}

macro_rules! OFFSET {
    ($name:ident, $field:ident, $bytes:literal) => {
        const _: () = assert!(std::mem::offset_of!($name, $field) == $bytes);
    };
}

// The table of `device_code/argument_layouts.cuh`, as calls of these two macros.
include!(concat!(env!("OUT_DIR"), "/argument_layouts.rs"));

/// In the order of the enum in `gemm.cuh`.
#[derive(Clone, Copy)]
pub enum Epilogue {
    Store,
    Accumulate,
    Qkv,
    Swiglu,
    Weighted,
}

/// The value of the enum in `layout.cuh`.
pub const fn dtype_code(dtype: WeightDtype) -> u32 {
    match dtype {
        WeightDtype::Mxfp4 => 0,
        WeightDtype::Int8 => 1,
        WeightDtype::Bf16 => 2,
        WeightDtype::Int6 => 3,
        WeightDtype::Int2 => 4,
    }
}

impl Activations {
    /// With no scales: BF16 as an input, and whatever the epilogue writes as an output.
    pub fn at(values: Address) -> Self {
        Self { values, scales: 0 }
    }
}

// The size of each struct that the host fills or reads, and the offset of each of its fields, in bytes.
//
// Both compilers are held to this one table: nvcc here, and rustc in arguments.rs, for which build.rs copies the lines
// that start with SIZE or OFFSET. A struct that changes on one side alone therefore fails the build.
#pragma once
#include <cstddef>

#define SIZE(type, bytes) static_assert(sizeof(type) == bytes, "arguments.rs must change too")
#define OFFSET(type, field, bytes) static_assert(offsetof(type, field) == bytes, "arguments.rs must change too")

SIZE(Activations, 16);
OFFSET(Activations, values, 0);
OFFSET(Activations, scales, 8);

SIZE(KvCache, 24);
OFFSET(KvCache, start, 0);
OFFSET(KvCache, page_bytes, 8);
OFFSET(KvCache, kv_heads, 16);
OFFSET(KvCache, value_bytes, 20);

SIZE(AttentionTask, 40);
OFFSET(AttentionTask, tokens, 0);
OFFSET(AttentionTask, position, 4);
OFFSET(AttentionTask, query_row, 8);
OFFSET(AttentionTask, output_row, 12);
OFFSET(AttentionTask, first_key, 16);
OFFSET(AttentionTask, end_key, 20);
OFFSET(AttentionTask, first_page, 24);
OFFSET(AttentionTask, part, 28);
OFFSET(AttentionTask, parts, 32);
OFFSET(AttentionTask, first_partial, 36);

SIZE(Attention, 88);
OFFSET(Attention, kv_cache, 0);
OFFSET(Attention, tasks, 24);
OFFSET(Attention, block_tables, 32);
OFFSET(Attention, queries, 40);
OFFSET(Attention, sinks, 48);
OFFSET(Attention, output, 56);
OFFSET(Attention, partials, 64);
OFFSET(Attention, tickets, 72);
OFFSET(Attention, window, 80);
OFFSET(Attention, tasks_per_head, 84);

SIZE(Sweep, 24);
OFFSET(Sweep, start, 0);
OFFSET(Sweep, count, 8);
OFFSET(Sweep, checksum, 16);

SIZE(Norm, 72);
OFFSET(Norm, row_count, 0);
OFFSET(Norm, residual, 8);
OFFSET(Norm, terms, 16);
OFFSET(Norm, weights, 24);
OFFSET(Norm, normed, 32);
OFFSET(Norm, quantised, 40);
OFFSET(Norm, hidden, 56);
OFFSET(Norm, term_count, 60);
OFFSET(Norm, starts_from_zero, 64);
OFFSET(Norm, epsilon, 68);

SIZE(JoinLogits, 24);
OFFSET(JoinLogits, gathered, 0);
OFFSET(JoinLogits, logits, 8);
OFFSET(JoinLogits, scanned_rows, 16);
OFFSET(JoinLogits, logits_stride, 20);

SIZE(Gather, 32);
OFFSET(Gather, sources, 0);
OFFSET(Gather, from, 8);
OFFSET(Gather, to, 16);
OFFSET(Gather, width, 24);

SIZE(SampledRow, 16);
OFFSET(SampledRow, token, 0);
OFFSET(SampledRow, embedding, 8);

SIZE(EmbedSampled, 24);
OFFSET(EmbedSampled, rows, 0);
OFFSET(EmbedSampled, table, 8);
OFFSET(EmbedSampled, row_vectors, 16);
OFFSET(EmbedSampled, vocab_size, 20);

SIZE(CopyRows, 80);
OFFSET(CopyRows, row_count, 0);
OFFSET(CopyRows, sources, 8);
OFFSET(CopyRows, from, 16);
OFFSET(CopyRows, mask, 24);
OFFSET(CopyRows, norm_weights, 32);
OFFSET(CopyRows, to_bf16, 40);
OFFSET(CopyRows, to_f32, 48);
OFFSET(CopyRows, width, 56);
OFFSET(CopyRows, from_stride, 60);
OFFSET(CopyRows, to_stride, 64);
OFFSET(CopyRows, from_bf16, 68);
OFFSET(CopyRows, epsilon, 72);

SIZE(Group, 16);
OFFSET(Group, expert, 0);
OFFSET(Group, first, 4);
OFFSET(Group, count, 8);
OFFSET(Group, padding, 12);

SIZE(Gemm, 200);
OFFSET(Gemm, matrix, 0);
OFFSET(Gemm, bias, 8);
OFFSET(Gemm, input, 16);
OFFSET(Gemm, output, 32);
OFFSET(Gemm, sources, 48);
OFFSET(Gemm, groups, 56);
OFFSET(Gemm, count, 64);
OFFSET(Gemm, assignments, 72);
OFFSET(Gemm, routing_weights, 80);
OFFSET(Gemm, kv_places, 88);
OFFSET(Gemm, rotations, 96);
OFFSET(Gemm, kv_cache, 104);
OFFSET(Gemm, exchange, 128);
OFFSET(Gemm, tickets, 136);
OFFSET(Gemm, rows, 144);
OFFSET(Gemm, bias_rows, 148);
OFFSET(Gemm, columns, 152);
OFFSET(Gemm, dtype, 156);
OFFSET(Gemm, epilogue, 160);
OFFSET(Gemm, split, 164);
OFFSET(Gemm, swiglu_limit, 168);
OFFSET(Gemm, groups_pending, 172);
OFFSET(Gemm, int8_from, 176);
OFFSET(Gemm, ahead_block_bytes, 180);
OFFSET(Gemm, ahead, 184);
OFFSET(Gemm, evict_first, 192);

SIZE(Route, 176);
OFFSET(Route, norm, 0);
OFFSET(Route, router, 72);
OFFSET(Route, bias, 80);
OFFSET(Route, logits, 88);
OFFSET(Route, top_experts, 96);
OFFSET(Route, routing_weights, 104);
OFFSET(Route, sources, 112);
OFFSET(Route, assignments, 120);
OFFSET(Route, groups, 128);
OFFSET(Route, group_count, 136);
OFFSET(Route, experts_read, 144);
OFFSET(Route, ticket, 152);
OFFSET(Route, experts, 160);
OFFSET(Route, logits_stride, 164);
OFFSET(Route, experts_per_token, 168);
OFFSET(Route, group_slots, 172);

SIZE(LogitBias, 12);
OFFSET(LogitBias, token, 0);
OFFSET(LogitBias, repetition, 4);
OFFSET(LogitBias, bias, 8);

SIZE(SampleRequest, 64);
OFFSET(SampleRequest, noise, 0);
OFFSET(SampleRequest, logit_biases, 8);
OFFSET(SampleRequest, allowed, 16);
OFFSET(SampleRequest, logit_bias_count, 24);
OFFSET(SampleRequest, allowed_words, 28);
OFFSET(SampleRequest, output, 32);
OFFSET(SampleRequest, result, 36);
OFFSET(SampleRequest, given_token, 40);
OFFSET(SampleRequest, top_logprobs, 44);
OFFSET(SampleRequest, top_k, 48);
OFFSET(SampleRequest, temperature, 52);
OFFSET(SampleRequest, top_p, 56);
OFFSET(SampleRequest, log_min_p, 60);

SIZE(Sample, 168);
OFFSET(Sample, token, 0);
OFFSET(Sample, logprob, 4);
OFFSET(Sample, top_tokens, 8);
OFFSET(Sample, top_logprobs, 88);

SIZE(Sampling, 104);
OFFSET(Sampling, requests, 0);
OFFSET(Sampling, samples, 8);
OFFSET(Sampling, states, 16);
OFFSET(Sampling, parts, 24);
OFFSET(Sampling, logits, 32);
OFFSET(Sampling, row_sizes, 40);
OFFSET(Sampling, lm_head, 48);
OFFSET(Sampling, normed, 56);
OFFSET(Sampling, tiles_rescored, 64);
OFFSET(Sampling, vocab_size, 72);
OFFSET(Sampling, logits_stride, 76);
OFFSET(Sampling, hidden, 80);
OFFSET(Sampling, max_error, 84);
OFFSET(Sampling, top_k_error, 88);
OFFSET(Sampling, top_p_error, 92);
OFFSET(Sampling, by_probability, 96);
OFFSET(Sampling, digit_shift, 100);

//! The table of settings. Every setting stands here, and nowhere else.
//!
//! To add a setting, add one row to this table and use its field, such as `settings.model.context`. The row
//! gives the setting its typed field, its parser, its `GPTOSS_SECTION_NAME` variable, its entry in `--help` and
//! its place among the suggestions for a misspelt name. `configs/gptoss.toml` and the table in
//! `docs/settings.md` are generated from the rows. A test fails while either is stale, and this rewrites them:
//!
//! ```text
//! REGENERATE=1 cargo test --workspace --lib settings::generated
//! ```
//!
//! A row is a description in whole sentences, followed by `name: Type = "default", on WHEN;`.
//!
//! - The type implements [`Value`](super::value::Value), which parses it. `Option<Type>` also takes `auto`.
//! - The default is written as `--set` takes it.
//! - `WHEN` is `Reload` if a reload applies a change, and `Restart` if only a new process does.
//! - `, example "..."` may follow, with a value in TOML for the example file.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use gptoss_engine::draft_sources::MAX_DRAFTS;
use gptoss_engine::harmony::Effort;
use gptoss_engine::options::{CpuPath, DeviceKind, Family, KvDtype, Method, Placement, WeightDtype};
use jiff::civil::Date;
use tracing::Level;

use super::daemon_name::DaemonName;
use super::model_name::ModelName;
use super::network::{Bus, Hosts, Origins, Workers};
use super::quantity::{Bytes, LoopTokens, Period, Share, StoreSize, UpTo};
use super::row::settings_table;
use super::secret::Secret;
use super::tool_servers::ToolServers;
use super::upstream_models::UpstreamModels;
use super::value::PathOrNone;

settings_table! {
    model: ModelSettings {
        /// This is the model to serve. `auto` takes the largest installed gpt-oss that fits.
        name: Option<ModelName> = "auto", on Reload;
        /// `gptoss pull` puts models in this folder. `auto` is `~/.local/share/gptoss/models`.
        folder: Option<PathBuf> = "auto", on Reload;
        /// The attention weights are held in this type. `auto` measures `int8` and `int6` once, and takes `int6` if
        /// it costs this model almost no accuracy. `bf16` is exact, and `mxfp4` trades accuracy for speed.
        dense: Option<WeightDtype> = "auto", on Reload;
        /// A prompt and its reply may have this many tokens together.
        context: Option<NonZeroUsize> = "auto", on Reload;
        /// A request that names no reasoning effort gets this one. `auto` is `medium` for gpt-oss and `none`
        /// for the demo.
        effort: Option<Effort> = "auto", on Reload;
        /// Finished turns keep their reasoning in the prompt, so a new turn does not prefill the last tool loop
        /// again. That fills the context sooner, and gpt-oss was trained without old reasoning.
        keep_reasoning: bool = "false", on Reload;
        /// The prompt gives the model this date. `auto` is today. Pin it to repeat an answer on another day.
        date: Option<Date> = "auto", on Reload, example r#""2026-01-02""#;
        /// Requests also reach the model under these names, in which `*` matches any text.
        aliases: Vec<String> = "[]", on Reload, example r#"["gpt-4o", "o3-*"]"#;
        /// The model is unloaded after this long without a request, and the next request loads it again.
        /// 0 keeps it loaded.
        idle_unload: Period = "0", on Reload, example r#""30min""#;
        /// The daemon checks, once for each checkpoint, that the model predicts a few easy answers.
        known_answers: bool = "true", on Reload;
    }
    device: DeviceSettings {
        /// The model runs on this kind of device. `auto` takes a GPU if there is one.
        kind: Option<DeviceKind> = "auto", on Reload;
        /// The model runs on this GPU, counted from 0. `auto` takes the first that is usable.
        index: Option<usize> = "auto", on Reload;
    }
    parallel: ParallelSettings {
        /// The model is split over this many of this machine's GPUs, from `device.index` on. A worker offers its
        /// leader this many.
        gpus: UpTo<8> = "1", on Reload;
        /// The model is also split over these machines, each of which runs `gptoss worker`.
        workers: Workers = "[]", on Reload, example r#"["spark2:8100"]"#;
        /// `gptoss worker` listens for its leader at this address.
        listen: SocketAddr = "[::]:8100", on Restart;
        /// This file holds the secret that a leader and its workers share. `auto` is `worker.secret` in
        /// `state.folder`.
        secret_file: Option<PathBuf> = "auto", on Reload;
        /// A GPU of a split model is taken to be lost after this many seconds of silence, or in one step.
        timeout: UpTo<86_400> = "20", on Reload;
    }
    kernels: KernelSettings {
        /// The CPU uses the kernels for this instruction set. `auto` takes the fastest that it supports.
        cpu: Option<CpuPath> = "auto", on Reload;
        /// The CPU's kernels run on this many threads.
        threads: Option<UpTo<1024>> = "auto", on Reload;
        /// The GPU uses this family of kernels. `auto` takes the fastest that passes the self-test.
        experts: Option<Family> = "auto", on Reload;
        /// A seed gives the same answer on a GPU under any load, at some cost in speed. On the CPU it always does.
        deterministic: bool = "false", on Reload;
        /// Each GPU kernel may start while the one before it ends, on sm_90 and later. Turn this off if the
        /// self-test says so.
        dependent_launch: bool = "true", on Reload;
        /// The GPU may start a step before the last one's tokens are read. Beside a card with memory of its own, this
        /// pins 1.1 GiB of the host's.
        run_ahead: bool = "true", on Reload;
        /// Tuning the GPU's kernels may take this many seconds at the first start. 0 skips tuning.
        tune_seconds: usize = "10", on Reload;
    }
    weights: WeightSettings {
        /// The GPU reads the weights from the mapped file or from its own copy. `auto` measures both where both
        /// work.
        placement: Option<Placement> = "auto", on Reload;
    }
    cache: CacheSettings {
        /// The KV cache holds this many tokens, for all requests together.
        tokens: Option<NonZeroUsize> = "auto", on Reload;
        /// The KV cache is held in this type. `fp8` holds twice as many tokens, less exactly.
        dtype: KvDtype = "bf16", on Reload;
        /// All API keys share cached prefixes, drafts and compiled grammars. That saves time, but lets one key find
        /// out what another has sent. A server without keys always shares them.
        shared: bool = "false", on Reload;
        /// The kernel-ready copy of the weights and the prefix cache's files are kept in this folder. `auto` is
        /// `~/.cache/gptoss`.
        folder: Option<PathBuf> = "auto", on Reload;
        /// The prefix cache may take this much disk, where it outlasts an unload and a restart. 0 turns that off,
        /// and erases what is there.
        disk_size: Bytes = "32GiB", on Reload;
        /// A prefix is erased from the disk once no request has used it for this long.
        disk_age: Period = "7d", on Reload;
        /// At most this much of the prefix cache is written to disk in a day.
        disk_writes: Bytes = "64GiB", on Reload;
        /// Requests with `store: false`, such as all of Codex's, are written to disk too.
        disk_unstored: bool = "false", on Reload;
        /// An unload, a switch or a stop spends at most this long on writing the prefix cache to disk.
        save_time: Period = "10s", on Reload;
    }
    memory: MemorySettings {
        /// The weights, the KV cache, the buffers and the requests may take this much memory together.
        limit: Option<Bytes> = "auto", on Reload, example r#""96GiB""#;
        /// Requests may hold this much memory beside their KV cache, and the caller that holds most is refused
        /// first. `auto` is 512 MiB.
        requests: Option<Bytes> = "auto", on Reload;
        /// This much of the available memory is left to the rest of the system.
        reserve: Option<Bytes> = "auto", on Reload;
        /// The model is unloaded while the machine or the container has less memory available than this, and 0 turns that off.
        /// `auto` is a fiftieth of the memory, but at most 2 GiB and at most half of `memory.reserve`.
        floor: Option<Bytes> = "auto", on Reload;
    }
    scheduler: SchedulerSettings {
        /// One step prefills at most this many prompt tokens. Fewer keep other streams smooth, and more finish
        /// a prefill sooner.
        chunk: Option<UpTo<32_768>> = "auto", on Reload;
        /// At most this many replies are generated at once, and the others wait.
        running: UpTo<2048> = "64", on Reload;
        /// At most this many requests wait, and one more is refused with status 429. Each prompt of a
        /// completion counts as one.
        queue: NonZeroUsize = "2048", on Reload;
        /// Decoding gets this share of the time to itself while prompts are being prefilled.
        decode_share: Share = "0.25", on Reload;
        /// A reply ends once this many of its tokens only repeat one span, eight times or more, and such
        /// reasoning is closed sooner. 0 lets it run, as `ignore_eos` does for one request.
        loop_tokens: LoopTokens = "4096", on Reload;
    }
    speculation: SpeculationSettings {
        /// Draft tokens come from this method, which never changes an answer. `auto` uses `ngram`, and also the
        /// draft model if one is named.
        method: Option<Method> = "auto", on Reload;
        /// This EAGLE-3 or P-EAGLE draft model proposes tokens. `auto` uses none.
        draft: Option<ModelName> = "auto", on Reload;
        /// Each reply gets this many draft tokens in a step. `auto` measures how many pay, which may be none.
        length: Option<UpTo<MAX_DRAFTS>> = "auto", on Reload;
    }
    reply: ReplySettings {
        /// A token mask keeps the model's message headers legal, and lets it call only the tools on offer.
        header_mask: bool = "true", on Reload;
        /// Reasoning ends in time to leave the answer a quarter of the token limit, up to this many tokens.
        /// 0 lets reasoning run on.
        answer_reserve: usize = "2048", on Reload;
    }
    limits: LimitSettings {
        /// One schema or grammar that is to be enforced may be this large.
        grammar_size: Bytes = "256KiB", on Reload;
        /// Compiling the schemas and grammars of one request may take this many seconds.
        grammar_seconds: UpTo<3600> = "10", on Reload;
        /// This many connections may be open at once.
        connections: NonZeroUsize = "4096", on Restart;
        /// A client has this many seconds to send a request's headers, and as many again for its body.
        request_seconds: UpTo<86_400> = "120", on Restart;
        /// The body of a request may be this large.
        body_size: Bytes = "32MiB", on Restart;
        /// All bodies that are arriving or waiting to be parsed may take this much memory. One body always fits.
        upload_size: Bytes = "512MiB", on Restart;
        /// The JSON of a request may have this many levels of nesting.
        json_depth: UpTo<120> = "100", on Restart;
        /// The JSON of a request may have this many values.
        json_values: NonZeroUsize = "2000000", on Restart;
        /// A conversation may have this many messages.
        messages: NonZeroUsize = "50000", on Restart;
        /// A request may offer the model this many tools.
        tools: NonZeroUsize = "2048", on Restart;
        /// A request may ask for this many choices, counted as its prompts times its `n`.
        choices: NonZeroUsize = "1024", on Restart;
        /// A request may have this many stop strings.
        stop_strings: NonZeroUsize = "256", on Restart;
        /// The stop strings of a request may be this large together.
        stop_size: Bytes = "16KiB", on Restart;
        /// `logit_bias` may have this many entries.
        logit_biases: NonZeroUsize = "16384", on Restart;
        /// `cache_salt` may be this large.
        salt_size: Bytes = "1KiB", on Restart;
        /// A reply may send back this many prompt tokens.
        echoed_tokens: NonZeroUsize = "1048576", on Restart;
    }
    server: ServerSettings {
        /// The HTTP API listens at this address. Port 0 takes a free port, which the log names.
        listen: SocketAddr = "127.0.0.1:8000", on Restart;
        /// Reasoning is also sent as `reasoning_content`, for clients that read only that field.
        reasoning_content: bool = "false", on Reload;
        /// `gptoss key` keeps the hashes of the API keys in this file. `auto` is `keys` beside the settings
        /// file, or `~/.config/gptoss/keys` if there is none.
        keys: Option<PathBuf> = "auto", on Restart;
        /// The API key named `default` is this one, of 24 characters or more. Each start adds or rotates it.
        api_key: Secret = "none", on Restart;
        /// This file holds that key instead, as a container's secret does.
        api_key_file: PathOrNone = "none", on Restart;
        /// Requests need an API key. `auto` asks for one beyond loopback, or once there are any keys. `false`
        /// lets in anyone who can reach the port.
        require_key: Option<bool> = "auto", on Restart;
        /// A server without keys answers under these names, besides addresses and this machine's own names.
        hosts: Hosts = "[]", on Reload;
        /// Web pages from these origins may call the API. `*` allows any origin.
        origins: Origins = "[]", on Reload, example r#"["https://chat.example"]"#;
    }
    tls: TlsSettings {
        /// This PEM file holds a certificate and its chain. With one, the port speaks only HTTPS.
        certificate: PathOrNone = "none", on Restart;
        /// This PEM file holds the certificate's private key, without a passphrase.
        key: PathOrNone = "none", on Restart;
    }
    service: ServiceSettings {
        /// A request waits this long for a model that is being loaded. At most `scheduler.queue` requests wait.
        hold: Period = "15min", on Reload;
        /// A stop or an unload waits this long for running requests, and then ends them with an error.
        drain: Period = "30s", on Reload;
        /// A switch of models waits this long for running requests, and then gives up and changes nothing.
        switch_drain: Period = "5min", on Reload;
        /// At its start, a service waits this long for the NVIDIA driver's device nodes.
        driver_wait: Period = "1min", on Restart;
        /// The daemon ends with status 1 when one step of the model takes this long, or a load shows no
        /// progress for this long. 0 turns that off. Under the systemd unit, the watchdog acts sooner. In a
        /// split model's load, only the ranks end, and the watchdog waits for that.
        longest_step: Period = "10min", on Reload;
        /// The daemon takes commands on this D-Bus. `auto` is the session bus if there is one, and otherwise
        /// the system bus for a service.
        bus: Option<Bus> = "auto", on Restart;
        /// The daemon takes commands on a socket in this folder instead of a bus. Commands look for it only
        /// where the variable `GPTOSS_SERVICE_SOCKET_FOLDER` says.
        socket_folder: PathOrNone = "none", on Restart;
        /// Commands reach the daemon under this name, with `--daemon`. Each daemon on a machine needs its own.
        name: DaemonName = "default", on Restart, example r#""20b""#;
    }
    state: StateSettings {
        /// Stored responses and other state are kept in this folder. `auto` is `~/.local/share/gptoss`, or the
        /// service's own folder. For a daemon with a `service.name`, it is `daemons/NAME` in there.
        folder: Option<PathBuf> = "auto", on Restart;
    }
    responses: ResponseSettings {
        /// A stored response is kept for this many days.
        days: UpTo<36_500> = "30", on Reload;
        /// Stored responses may take this much disk space. The key that holds most loses its oldest to make room.
        size: StoreSize = "1GiB", on Reload;
    }
    tools: ToolSettings {
        /// These MCP servers run the built-in tools.
        servers: ToolServers = "[]", on Reload,
            example r#"["browser=http://127.0.0.1:8001/sse", "python=http://127.0.0.1:8002/mcp"]"#;
        /// One response may call these servers this many times.
        max_calls: UpTo<1024> = "32", on Reload;
        /// One call may take this many seconds.
        call_seconds: UpTo<86_400> = "120", on Reload;
        /// The model reads at most this much of one result.
        output_size: Bytes = "32KiB", on Reload;
    }
    upstream: UpstreamSettings {
        /// Other servers run these models, and requests for them are passed on. The options are `model`, for the
        /// name there, `key_file` and `cache_salt`.
        models: UpstreamModels = "[]", on Reload,
            example r#"["embed=http://127.0.0.1:8011/v1; key_file=embed.key"]"#;
        /// A request fails when its upstream server sends nothing for this long. 0 waits for ever.
        timeout: Period = "10min", on Reload;
    }
    log: LogSettings {
        /// Messages of this severity and above go to standard error or to the journal.
        level: Level = "info", on Reload;
    }
}

//! What follows from the settings: the folders that `auto` stands for, and the engine's options.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use gptoss_engine::constraint::{GrammarLimits, Guards};
use gptoss_engine::disk_cache::DiskOptions;
use gptoss_engine::options::{GpuOptions, Options, ParallelOptions, Policy, SpeculationOptions};
use gptoss_engine::tokenizer::Sources;

use super::quantity::{Bytes, UpTo};
use super::{Settings, SettingsError};

impl Settings {
    /// The folder for what must outlive the process and cannot be made again.
    pub fn state_folder(&self) -> Result<PathBuf, SettingsError> {
        let name = &self.service.name;
        let own =
            |top: PathBuf| if name.is_default() { top } else { top.join("daemons").join(name.as_str()) };
        given_or_default("state.folder", &self.state.folder, self.default_state_folder().map(own))
    }

    fn default_state_folder(&self) -> Option<PathBuf> {
        let users_own = self.environment.data_home().map(|home| home.join("gptoss"));
        self.environment.service_state().or(users_own)
    }

    pub fn models_folder(&self) -> Result<PathBuf, SettingsError> {
        let default = self.default_state_folder().map(|folder| folder.join("models"));
        given_or_default("model.folder", &self.model.folder, default)
    }

    /// The folder for what can be made again, such as the kernel-ready weights.
    pub fn cache_folder(&self) -> Result<PathBuf, SettingsError> {
        let users_own = self.environment.cache_home().map(|home| home.join("gptoss"));
        given_or_default("cache.folder", &self.cache.folder, self.environment.service_cache().or(users_own))
    }

    pub fn disk_options(&self) -> Result<DiskOptions, SettingsError> {
        Ok(DiskOptions {
            folder: self.cache_folder()?.join("prefixes").join(self.service.name.as_str()),
            size: self.cache.disk_size.0,
            age: self.cache.disk_age.0,
            daily_writes: self.cache.disk_writes.0,
            keeps_unstored: self.cache.disk_unstored,
        })
    }

    /// The file that holds the hashes of the API keys.
    pub fn keys_path(&self) -> Result<PathBuf, SettingsError> {
        let beside_the_settings = self.file.as_ref().map(|file| file.with_file_name("keys"));
        let users_own = self.environment.config_home().map(|home| home.join("gptoss/keys"));
        given_or_default("server.keys", &self.server.keys, beside_the_settings.or(users_own))
    }

    /// The file that holds the secret of a leader and its workers.
    pub fn secret_path(&self) -> Result<PathBuf, SettingsError> {
        let default = self.state_folder().ok().map(|folder| folder.join("worker.secret"));
        given_or_default("parallel.secret_file", &self.parallel.secret_file, default)
    }

    pub fn guards(&self) -> Guards {
        Guards {
            header_mask: self.reply.header_mask,
            answer_reserve: self.reply.answer_reserve,
            loop_tokens: self.scheduler.loop_tokens.0,
        }
    }

    pub fn grammar_limits(&self) -> GrammarLimits {
        GrammarLimits {
            bytes: self.limits.grammar_size.0 as usize,
            time: self.limits.grammar_seconds.as_seconds(),
        }
    }

    pub fn tokenizer_sources(&self) -> Result<Sources, SettingsError> {
        Ok(Sources {
            tiktoken_cache: self.environment.path("TIKTOKEN_RS_CACHE_DIR"),
            own_cache: Some(self.cache_folder()?),
            encodings_base: self.environment.path("TIKTOKEN_ENCODINGS_BASE"),
        })
    }

    /// `draft_folder` is where `speculation.draft` is installed. `models::engine_options` looks that up.
    pub fn engine_options(&self, draft_folder: Option<PathBuf>) -> Result<Options, SettingsError> {
        Ok(Options {
            device: self.device.kind,
            gpu: GpuOptions {
                index: self.device.index,
                taken: 0,
                family: self.kernels.experts,
                deterministic: self.kernels.deterministic,
                dependent_launch: self.kernels.dependent_launch,
                run_ahead: self.kernels.run_ahead,
                placement: self.weights.placement,
                tuning_limit: std::time::Duration::from_secs(self.kernels.tune_seconds as u64),
                tune_again: false,
            },
            cpu_path: self.kernels.cpu,
            threads: self.kernels.threads.map(UpTo::get),
            dense: self.model.dense,
            context: self.model.context.map(NonZeroUsize::get),
            cache_tokens: self.cache.tokens.map(NonZeroUsize::get),
            kv_dtype: self.cache.dtype,
            memory_limit: self.memory.limit.map(|Bytes(bytes)| bytes),
            memory_reserve: self.memory.reserve.map(|Bytes(bytes)| bytes),
            request_memory: self.memory.requests.map(|Bytes(bytes)| bytes),
            policy: Policy {
                chunk: self.scheduler.chunk.map(UpTo::get),
                running: self.scheduler.running.get(),
                queue: self.scheduler.queue.get(),
                decode_share: self.scheduler.decode_share.0,
                loop_tokens: self.scheduler.loop_tokens.0,
                shares_cache: self.cache.shared,
            },
            speculation: SpeculationOptions {
                method: self.speculation.method,
                draft: draft_folder,
                length: self.speculation.length.map(UpTo::get),
            },
            parallel: ParallelOptions {
                gpus: self.parallel.gpus.get(),
                workers: self.parallel.workers.0.clone(),
                secret_file: if self.parallel.workers.0.is_empty() {
                    PathBuf::new()
                } else {
                    self.secret_path()?
                },
                timeout: self.parallel.timeout.as_seconds(),
                longest_stall: self.service.longest_step.0,
                ..ParallelOptions::default()
            },
            ..Options::new(self.cache_folder()?)
        })
    }
}

/// A default path is `None` only where there is no home to put it in.
fn given_or_default(
    setting: &str,
    given: &Option<PathBuf>,
    default: Option<PathBuf>,
) -> Result<PathBuf, SettingsError> {
    let problem = || format!("HOME is not set, so {setting} has no default; set one of the two").into();
    given.clone().or(default).ok_or_else(problem)
}

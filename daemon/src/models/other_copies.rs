//! Looks for a model among the downloads of Ollama and llama.cpp, so that its owner need not fetch it again.

use std::path::{Path, PathBuf};

use gptoss_engine::convert::gguf::Gguf;

use super::hub::callers_home;
use super::locations::snapshots;
use super::weights::Kind;
use super::{ModelStore, ollama};
use crate::settings::{HubModel, Repository};
use crate::shell::shell_word;

impl ModelStore {
    /// An `import` command for each copy of `model` that can be imported.
    pub(super) fn commands_for_other_copies(&self, model: &HubModel) -> Vec<String> {
        let HubModel::Repository(repository) = model else { return Vec::new() };
        let name = model.to_string();
        let mut copies = Vec::new();
        if repository.is_published_gpt_oss() {
            copies.extend(self.in_ollama(&name));
        }
        // llama.cpp's users fetch a published model from ggml-org or from Unsloth.
        let of_gguf = ["ggml-org", "unsloth"]
            .iter()
            .filter_map(|owner| Repository::parse(&format!("{owner}/{name}-GGUF")));
        for repository in of_gguf.chain([repository.clone()]) {
            copies.extend(self.in_llama_cpp(&repository).into_iter().filter(|path| Gguf::open(path).is_ok()));
        }
        let sudo = if self.environment.is_administrator() { "sudo " } else { "" };
        let command = |path: &PathBuf| {
            format!("{sudo}gptoss import {} --as {name}", shell_word(&path.to_string_lossy()))
        };
        copies.iter().map(command).collect()
    }

    /// The manifest, since a path means the same with `sudo` as without.
    fn in_ollama(&self, name: &str) -> Option<PathBuf> {
        let size = name.strip_prefix("gpt-oss-")?;
        // Ollama's `latest` is the smaller model.
        let tags = [size].into_iter().chain((size == "20b").then_some("latest"));
        tags.into_iter().find_map(|tag| ollama::find_manifest(&self.environment, &format!("gpt-oss:{tag}")))
    }

    /// The first file of each GGUF that `llama-server -hf REPOSITORY` has left. Its later versions use the Hugging Face
    /// cache, and earlier ones a folder of their own, with the repository in each file's name.
    fn in_llama_cpp(&self, repository: &Repository) -> Vec<PathBuf> {
        let own_cache = self.environment.path("LLAMA_CACHE").or_else(|| {
            let cache = self
                .environment
                .path("XDG_CACHE_HOME")
                .or_else(|| Some(callers_home(&self.environment)?.join(".cache")));
            Some(cache?.join("llama.cpp"))
        });
        let prefix = format!("{}_", repository.to_string().replace('/', "_"));
        let mut files: Vec<PathBuf> = own_cache.iter().flat_map(|cache| ggufs_in(cache, &prefix)).collect();
        for cache in own_cache.iter().chain(&self.hugging_face_cache) {
            files.extend(snapshots(cache, repository).iter().flat_map(|snapshot| ggufs_in(snapshot, "")));
        }
        files
    }
}

fn ggufs_in(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let Some(Kind::Gguf(names)) = Kind::in_folder(folder) else { return Vec::new() };
    names.iter().filter(|name| name.starts_with(prefix)).map(|name| folder.join(name)).collect()
}

//! The ways to name a model: by a short name, by its repository on the Hugging Face hub, or by its folder.

use std::fmt;
use std::path::{Path, PathBuf};

/// A repository on the Hugging Face hub. Both parts are safe in a URL and as a file's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Repository {
    owner: String,
    name: String,
}

impl Repository {
    /// Follows the hub's own rule, which keeps `--` free to join the two parts in a folder's name.
    pub fn parse(text: &str) -> Option<Self> {
        let is_part = |part: &str| {
            (1..=96).contains(&part.len())
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
                && !part.starts_with(['-', '.'])
                && !part.ends_with(['-', '.'])
                && !part.contains("--")
                && !part.contains("..")
        };
        let (owner, name) = text.split_once('/')?;
        (is_part(owner) && is_part(name)).then(|| Self { owner: owner.into(), name: name.into() })
    }

    pub fn folder_name(&self) -> String {
        format!("{}--{}", self.owner, self.name)
    }

    pub fn is_published_gpt_oss(&self) -> bool {
        self.owner == "openai" && ModelName::GPT_OSS.contains(&self.name.as_str())
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.owner, self.name)
    }
}

/// A model that can be pulled. It displays as the name that it is served under.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HubModel {
    Demo,
    Repository(Repository),
}

impl HubModel {
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.strip_prefix("https://").unwrap_or(text);
        let without_host = text.strip_prefix("huggingface.co/").or_else(|| text.strip_prefix("hf.co/"));
        let text = without_host.unwrap_or(text).trim_end_matches('/');
        if text.eq_ignore_ascii_case("demo") {
            return Some(Self::Demo);
        }
        // Ollama writes `gpt-oss:20b`.
        let normalized = text.to_lowercase().replace(':', "-");
        let short_name = normalized.strip_prefix("openai/").unwrap_or(&normalized);
        if ModelName::GPT_OSS.contains(&short_name) {
            return Repository::parse(&format!("openai/{short_name}")).map(Self::Repository);
        }
        Repository::parse(text).map(Self::Repository)
    }

    /// The name of its folder inside the models folder.
    pub fn folder_name(&self) -> String {
        self.to_string().replace('/', "--")
    }
}

impl fmt::Display for HubModel {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Demo => out.write_str("demo"),
            Self::Repository(repository) if repository.is_published_gpt_oss() => {
                out.write_str(&repository.name)
            }
            Self::Repository(repository) => repository.fmt(out),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ModelName {
    Hub(HubModel),
    Folder(PathBuf),
}

/// A folder shows in full, so that the text means the same anywhere.
impl fmt::Display for ModelName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hub(model) => model.fmt(out),
            Self::Folder(folder) => {
                std::path::absolute(folder).as_deref().unwrap_or(folder).display().fmt(out)
            }
        }
    }
}

impl ModelName {
    /// The published models, the largest first.
    pub const GPT_OSS: [&str; 2] = ["gpt-oss-120b", "gpt-oss-20b"];
    /// The short names that messages suggest.
    pub const KNOWN: [&str; 3] = ["gpt-oss-20b", "gpt-oss-120b", "demo"];

    /// Parses text from another process. That has another working folder, so a relative path means nothing.
    pub fn name_or_absolute_folder(text: &str) -> Option<Self> {
        if text.starts_with('/') {
            Some(Self::Folder(text.into()))
        } else {
            HubModel::parse(text).map(Self::Hub)
        }
    }

    /// `path` is `text` read as a path. Where it could be either, a path that exists wins, though a folder that
    /// merely shares one of our own names must hold a checkpoint.
    pub fn name_or_folder(text: &str, path: PathBuf) -> Option<Self> {
        let Some(model) = HubModel::parse(text) else {
            return (path.exists() || text.contains('/')).then_some(Self::Folder(path));
        };
        let is_folder = if Self::KNOWN.contains(&model.to_string().as_str()) {
            path.join("config.json").exists() || path.join("original/config.json").exists()
        } else {
            path.exists()
        };
        Some(if is_folder { Self::Folder(path) } else { Self::Hub(model) })
    }
}

/// The name that a checkpoint's folder is served under: its own, or its model's where the folder is an
/// `original/`, a snapshot in the Hugging Face cache or one that `pull` made.
pub fn name_of_folder(folder: &Path) -> String {
    let mut folder = std::path::absolute(folder).unwrap_or_else(|_| folder.to_owned());
    if folder.file_name().is_none() {
        folder = folder.canonicalize().unwrap_or(folder);
    }
    let parts: Vec<_> = folder.iter().map(|part| part.to_string_lossy()).collect();
    let parts: Vec<&str> = parts.iter().map(|part| part.as_ref()).collect();
    let without_original = parts.strip_suffix(&["original"]).filter(|rest| rest.len() > 1);
    let own = match without_original.unwrap_or(&parts) {
        [.., repository, "snapshots", _] if repository.starts_with("models--") => {
            &repository["models--".len()..]
        }
        [.., last] => last,
        [] => "model",
    };
    match Repository::parse(&own.replacen("--", "/", 1)) {
        Some(repository) => HubModel::Repository(repository).to_string(),
        None => own.chars().filter(|character| !character.is_control()).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_published_model_is_one_model() {
        let spellings = [
            "gpt-oss-20b",
            "openai/gpt-oss-20b",
            "gpt-oss:20b",
            "GPT-OSS-20B",
            "OpenAI/gpt-oss-20b/",
            "https://huggingface.co/openai/gpt-oss-20b",
        ];
        for spelling in spellings {
            let model = HubModel::parse(spelling).unwrap();
            assert_eq!(model, HubModel::Repository(Repository::parse("openai/gpt-oss-20b").unwrap()));
            assert_eq!(
                (model.to_string(), model.folder_name()),
                ("gpt-oss-20b".into(), "gpt-oss-20b".into())
            );
        }
    }

    #[test]
    fn another_owners_copy_keeps_its_whole_name() {
        let model = HubModel::parse("Acme/gpt-oss-20b").unwrap();
        assert_eq!(
            (model.to_string(), model.folder_name()),
            ("Acme/gpt-oss-20b".into(), "Acme--gpt-oss-20b".into())
        );
    }

    #[test]
    fn no_repository_name_can_leave_its_folder_or_change_a_url() {
        for text in
            ["../x", "a/..", "a/b/c", "/a", "a/", "a/b?c", "a/b#c", "a/b%2f", "a--b/c", "a/.b", "a/b c"]
        {
            assert_eq!(Repository::parse(text), None, "{text}");
        }
    }

    #[test]
    fn a_folder_is_served_under_its_models_name() {
        for (folder, name) in [
            ("/data/My Tüne/", "My Tüne"),
            ("/data/gpt-oss-20b/original", "gpt-oss-20b"),
            ("/data/acme--tune", "acme/tune"),
            ("/hub/models--acme--tune/snapshots/0123", "acme/tune"),
            ("/hub/models--openai--gpt-oss-120b/snapshots/0123/original/", "gpt-oss-120b"),
            ("/original", "original"),
        ] {
            assert_eq!(name_of_folder(Path::new(folder)), name);
        }
    }
}

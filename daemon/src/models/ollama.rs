//! Finds a model's GGUF in Ollama's store, which gptoss only reads.
//!
//! A store keeps a manifest for each name in `manifests/HOST/NAMESPACE/MODEL/TAG`. That lists the model's layers, each
//! of which is a file in `blobs` under its digest.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use gptoss_engine::generation_config;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::contents::read_json;
use super::hub::{RemoteFile, callers_home};
use super::weights::Original;
use crate::settings::Environment;

const DEFAULT_HOST: &str = "registry.ollama.ai";
const DEFAULT_NAMESPACE: &str = "library";
/// Where Ollama's service keeps its store when its own script has installed it, a distribution's package, or its snap.
const SYSTEM_STORES: [&str; 4] = [
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/lib/ollama",
    "/var/snap/ollama/common/models",
];
/// Each parameter of Ollama's that has a field in `generation_config.json`, and that field.
const SAMPLING: [(&str, &str); 7] = [
    ("temperature", "temperature"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repeat_penalty", "repetition_penalty"),
    ("presence_penalty", "presence_penalty"),
    ("frequency_penalty", "frequency_penalty"),
];

#[derive(Deserialize)]
struct Manifest {
    layers: Vec<Layer>,
}

#[derive(Deserialize)]
struct Layer {
    #[serde(rename = "mediaType")]
    media_type: String,
    digest: String,
}

/// The manifest of the model that Ollama calls `name`, which is `[[HOST/]NAMESPACE/]MODEL[:TAG]`.
pub fn find_manifest(environment: &Environment, name: &str) -> Option<PathBuf> {
    let (path, tag) = name.rsplit_once(':').unwrap_or((name, "latest"));
    let parts = match path.split('/').collect::<Vec<_>>()[..] {
        [model] => [DEFAULT_HOST, DEFAULT_NAMESPACE, model, tag],
        [namespace, model] => [DEFAULT_HOST, namespace, model, tag],
        [host, namespace, model] => [host, namespace, model, tag],
        _ => return None,
    };
    if !parts.iter().all(|part| RemoteFile::is_plain_name(part)) {
        return None;
    }
    let stores = match environment.path("OLLAMA_MODELS") {
        Some(store) => vec![store],
        None => {
            let own = callers_home(environment).map(|home| home.join(".ollama/models"));
            own.into_iter().chain(SYSTEM_STORES.map(PathBuf::from)).collect()
        }
    };
    stores.into_iter().map(|store| store.join("manifests").join(parts.join("/"))).find(|path| path.is_file())
}

/// The store that `path` is a manifest of, if it is one.
pub fn store_of(path: &Path) -> Option<&Path> {
    path.ancestors().nth(4).filter(|folder| folder.ends_with("manifests") && path.is_file())?.parent()
}

/// The name that a manifest's model gets unless the user gives one. It is never that of a published model.
pub fn served_name(manifest: &Path) -> String {
    let part = |up: usize| manifest.iter().nth_back(up).unwrap_or_default().to_string_lossy();
    if part(0) == "latest" {
        format!("ollama/{}", part(1))
    } else {
        format!("ollama/{}-{}", part(1), part(0))
    }
}

/// The weights that `manifest` lists, with the sampling that its Modelfile gave them.
pub fn original(store: &Path, manifest: &Path) -> anyhow::Result<Original> {
    let unreadable =
        |path: &Path| format!("cannot read {}; fetch the model again with Ollama", path.display());
    let Manifest { layers } = read_json(manifest).with_context(|| unreadable(manifest))?;
    let mut weights = Vec::new();
    let mut sampling = Map::new();
    for Layer { media_type, digest } in layers {
        let name = digest.replace(':', "-");
        if !RemoteFile::is_plain_name(&name) {
            bail!("{} names the blob {digest:?}, which is no digest", manifest.display());
        }
        let blob = store.join("blobs").join(name);
        match media_type.strip_prefix("application/vnd.ollama.image.").unwrap_or_default() {
            "model" => weights.push(blob),
            "params" => sampling = sampling_of(read_json(&blob).with_context(|| unreadable(&blob))?),
            "adapter" => bail!(
                "its Modelfile has an ADAPTER, without which it would be only its base; import the folder that PEFT saved"
            ),
            kind @ ("system" | "messages") => {
                tracing::warn!(
                    "the {kind} text of its Modelfile is not imported; send that with each request"
                );
            }
            _ => {}
        }
    }
    let Ok([path]) = <[PathBuf; 1]>::try_from(weights) else {
        bail!(
            "{} does not list one GGUF file; a model that runs in Ollama's cloud has none",
            manifest.display()
        );
    };
    std::fs::File::open(&path).with_context(|| unreadable(&path))?;
    if let Err(problem) = generation_config::parse(&sampling.clone().into()) {
        bail!(
            "in the parameters of its Modelfile, {problem}; correct that and run `ollama create` again, or import {} \
             to do without them",
            path.display()
        );
    }
    Ok(Original { sampling, ..Original::at(&path) })
}

fn sampling_of(parameters: Map<String, Value>) -> Map<String, Value> {
    let mut sampling = Map::new();
    for (name, value) in parameters {
        match SAMPLING.iter().find(|(parameter, _)| *parameter == name) {
            Some(&(_, field)) => drop(sampling.insert(field.into(), value)),
            None => tracing::warn!("the parameter {name:?} of its Modelfile is not imported"),
        }
    }
    sampling
}

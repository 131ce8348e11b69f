//! Opens a checkpoint as it was published, and checks every tensor before any is used.

pub mod adapter;
mod catalog;
mod config;
mod digest;
mod published;
mod reading;
mod shard;
mod tensors;
mod write;

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::{fs, io};

use adapter::Adapter;
pub(crate) use catalog::{Catalog, Place, float_of};
pub use config::{Config, describes_draft_model};
pub(crate) use config::{Fields, describes_dflash, llama_rope};
use gptoss_kernels::Shape;
pub use published::Published;
use reading::Located;
pub(crate) use reading::Tensor;
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};
pub use shard::map;
pub(crate) use shard::{Shard, Stamp, check_stamp, stamp};
pub use tensors::{Dtype, Naming, Role, TensorSpec, tensor_specs};
pub(crate) use write::shard_header;
pub use write::write;

pub(crate) const CONFIG: &str = "config.json";
const INDEX: &str = "model.safetensors.index.json";
const WHAT_TO_FETCH: &str =
    "`gptoss pull gpt-oss-20b` or `gptoss pull gpt-oss-120b` fetches the published safetensors";

#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
#[error("{}: {problem}", path.display())]
pub struct CheckpointError {
    pub path: PathBuf,
    /// The cause, then the cure.
    pub problem: String,
    /// The fault is the machine's and not the file's, so that trying again may work.
    pub may_pass: bool,
}

impl CheckpointError {
    pub(crate) fn new(path: &Path, problem: impl Into<String>) -> Self {
        Self { path: path.to_owned(), problem: problem.into(), may_pass: false }
    }

    pub(crate) fn unreadable(path: &Path, error: &io::Error) -> Self {
        let cure = match error.kind() {
            io::ErrorKind::NotFound => "the checkpoint is incomplete, so fetch it again",
            _ => "make sure that it is a file which this user may read",
        };
        Self::passing(path, error).unwrap_or_else(|| Self::new(path, format!("{error}; {cure}")))
    }

    fn passing(path: &Path, error: &io::Error) -> Option<Self> {
        let cure = match Errno::from_io_error(error)? {
            Errno::MFILE | Errno::NFILE => "raise the limit on open files, or lower limits.connections",
            Errno::NOMEM => "free some memory",
            Errno::IO | Errno::STALE => "check the disk that it is on",
            _ => return None,
        };
        Some(Self { may_pass: true, ..Self::new(path, format!("{error}; {cure}")) })
    }

    fn changed(path: &Path) -> Self {
        let problem =
            "it was cut or changed while it was read, or its disk failed; start again once it is whole";
        Self { may_pass: true, ..Self::new(path, problem) }
    }
}

pub struct Checkpoint {
    folder: PathBuf,
    /// The folder of the shards. For an adapter, that is its base's.
    shards_folder: PathBuf,
    config: Config,
    shards: Vec<Shard>,
    located: HashMap<(Role, usize), Vec<Located>>,
    adapter: Option<Adapter>,
}

/// Whose weights a kernel-ready file is packed from.
pub(crate) struct Origin<'a> {
    pub folder: &'a Path,
    /// Changes whenever one of those weights might have.
    pub fingerprint: [u8; 32],
}

impl Checkpoint {
    /// `folder` holds a checkpoint, or an adapter that has been installed.
    pub fn open(folder: &Path) -> Result<Self, CheckpointError> {
        let Some(base) = adapter::linked_base(folder)? else { return Self::open_shards_of(folder, folder) };
        let base = Self::open_shards_of(&base, folder)?;
        adapter::check_base(folder, &base)?;
        base.with_adapter(folder)
    }

    fn open_shards_of(folder: &Path, config_folder: &Path) -> Result<Self, CheckpointError> {
        let names = file_names(folder)?;
        let config = read_config(config_folder)?.1;
        let shards = open_named(folder, &names)?;
        let located = locate(folder, &config, &shards)?;
        let folder = canonical(folder)?;
        Ok(Self { shards_folder: folder.clone(), folder, config, shards, located, adapter: None })
    }

    /// The model that the adapter in `folder` makes of this one.
    pub fn with_adapter(self, folder: &Path) -> Result<Self, CheckpointError> {
        if self.adapter.is_some() {
            let problem = "it is an adapter itself, and cannot be the base of another; name its own base";
            return Err(CheckpointError::new(&self.folder, problem));
        }
        let adapter = Some(Adapter::open(folder, &self.config)?);
        Ok(Self { folder: canonical(folder)?, adapter, ..self })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// For an adapter, the folder of its base.
    pub fn base_folder(&self) -> Option<&Path> {
        self.adapter.is_some().then_some(&self.shards_folder)
    }

    fn adapter(&self) -> Option<&Adapter> {
        self.adapter.as_ref()
    }

    /// Refuses an adapter with a NaN or an infinity, which packing would otherwise be the first to find.
    pub fn check_adapter_is_finite(&self) -> Result<(), CheckpointError> {
        self.adapter().map_or(Ok(()), Adapter::check_finite)
    }

    /// The name of its folder.
    pub(crate) fn name(&self) -> String {
        self.folder.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn shape(&self) -> &Shape {
        &self.config.shape
    }

    /// The most positions that the model was made for.
    pub fn context(&self) -> usize {
        self.config.context
    }

    /// The size of all tensors.
    pub fn bytes(&self) -> u64 {
        self.located.values().flatten().map(|located| located.place.range.len() as u64).sum()
    }

    /// The tensors that make up `role`, in the order of their rows.
    pub(crate) fn tensors(&self, role: Role, layer: usize) -> impl Iterator<Item = Tensor<'_>> {
        let role = if role == Role::LmHead && self.config.tied_lm_head { Role::Embedding } else { role };
        self.located[&(role, layer)].iter().map(|located| Tensor { checkpoint: self, located })
    }

    /// Changes whenever a weight might have.
    pub(crate) fn fingerprint(&self) -> [u8; 32] {
        let Some(adapter) = &self.adapter else { return self.fingerprint_of_shards() };
        let hash = Sha256::new().chain_update(self.fingerprint_of_shards());
        let hash = hash.chain_update(bytemuck::cast_slice(&adapter.shard.stamp));
        hash.chain_update(&adapter.settings).finalize().into()
    }

    /// A digest of the first row of each tensor, without any adapter. It tells one model from another, and unlike a
    /// fingerprint it stays the same when the files are copied.
    pub fn sample_digest(&self) -> Result<String, CheckpointError> {
        let mut tensors: Vec<&Located> = self.located.values().flatten().collect();
        tensors.sort_by_key(|located| &located.spec.name);
        let mut hash = Sha256::new();
        for located in tensors {
            hash.update(Tensor { checkpoint: self, located }.stored(0..1)?);
        }
        Ok(format!("{:x}", hash.finalize()))
    }

    fn fingerprint_of_shards(&self) -> [u8; 32] {
        let mut hash = Sha256::new().chain_update([u8::from(self.config.tied_lm_head)]);
        self.shards.iter().for_each(|shard| hash.update(bytemuck::cast_slice(&shard.stamp)));
        hash.finalize().into()
    }

    pub(crate) fn origin(&self) -> Origin<'_> {
        Origin { folder: &self.folder, fingerprint: self.fingerprint() }
    }

    /// An adapter that leaves the experts alone has those of its base.
    pub(crate) fn origin_of_experts(&self) -> Origin<'_> {
        if self.adapter().is_some_and(Adapter::changes_experts) {
            return self.origin();
        }
        Origin { folder: &self.shards_folder, fingerprint: self.fingerprint_of_shards() }
    }

    pub(crate) fn check_unchanged(&self) -> Result<(), CheckpointError> {
        let mut shards = self.shards.iter().chain(self.adapter().map(|adapter| &adapter.shard));
        shards.try_for_each(Shard::check_unchanged)
    }
}

fn canonical(folder: &Path) -> Result<PathBuf, CheckpointError> {
    folder.canonicalize().map_err(|error| CheckpointError::unreadable(folder, &error))
}

/// The folder's `config.json`, as it is written and as it is understood.
pub(crate) fn read_config(folder: &Path) -> Result<(Value, Config), CheckpointError> {
    let path = folder.join(CONFIG);
    let written = read_json(&path)?;
    let config = Config::parse(&written).map_err(|problem| CheckpointError::new(&path, problem))?;
    Ok((written, config))
}

/// Also says what a folder holds when it is plainly something other than a checkpoint.
fn file_names(folder: &Path) -> Result<BTreeSet<String>, CheckpointError> {
    let refuse = |problem: String| Err(CheckpointError::new(folder, problem));
    let gguf = "GGUF is not served as it is; convert it once with `gptoss import`".to_owned();
    let names: BTreeSet<String> = match fs::read_dir(folder) {
        Ok(entries) => entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect(),
        Err(_) if folder.extension().is_some_and(|extension| extension == "gguf") => return refuse(gguf),
        Err(error) => {
            let problem = format!("{error}; name the folder that holds {CONFIG} and the safetensors files");
            return CheckpointError::passing(folder, &error).map_or_else(|| refuse(problem), Err);
        }
    };
    let has = |ending| names.iter().any(|name| name.ends_with(ending));
    let has_weights = names.iter().any(|name| is_shard(name));
    if names.contains(adapter::SETTINGS) && !(names.contains(CONFIG) && has_weights) {
        refuse("it holds only an adapter; join it to its base with `gptoss import`".into())
    } else if !has(".safetensors") && has(".gguf") {
        refuse(gguf)
    } else if !has(".safetensors") && !names.contains(INDEX) {
        refuse(format!("it holds no safetensors file; {WHAT_TO_FETCH}"))
    } else {
        Ok(names)
    }
}

pub(crate) fn open_shards(folder: &Path) -> Result<Vec<Shard>, CheckpointError> {
    open_named(folder, &file_names(folder)?)
}

fn open_named(folder: &Path, names: &BTreeSet<String>) -> Result<Vec<Shard>, CheckpointError> {
    shard_names(folder, names)?.into_iter().map(|name| Shard::open(&folder.join(name))).collect()
}

/// `None` if there is no such file. A link to a file that has gone is a damaged checkpoint, and not one without it.
pub(crate) fn read_json_if_present(path: &Path) -> Result<Option<Value>, CheckpointError> {
    if path.exists() || path.is_symlink() { read_json(path).map(Some) } else { Ok(None) }
}

pub(crate) fn read_json(path: &Path) -> Result<Value, CheckpointError> {
    read_json_as(path)
}

pub(crate) fn read_json_as<Contents: DeserializeOwned>(path: &Path) -> Result<Contents, CheckpointError> {
    let bytes = fs::read(path).map_err(|error| CheckpointError::unreadable(path, &error))?;
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
        .map_err(|error| CheckpointError::new(path, format!("it is not JSON ({error}); fetch it again")))
}

/// Whether a file of this name holds a model's own tensors. An adapter's file and a hidden one do not.
pub fn is_shard(name: &str) -> bool {
    name.ends_with(".safetensors") && !name.starts_with("adapter_") && !name.starts_with('.')
}

/// The files that the index names, or without an index every shard.
fn shard_names(folder: &Path, names: &BTreeSet<String>) -> Result<BTreeSet<String>, CheckpointError> {
    if !names.contains(INDEX) {
        return Ok(names.iter().filter(|name| is_shard(name)).cloned().collect());
    }
    let path = folder.join(INDEX);
    let plain_name = |name: &Value| name.as_str().filter(|name| !name.contains('/')).map(str::to_owned);
    let index = read_json(&path)?;
    let listed = index["weight_map"].as_object().and_then(|map| map.values().map(plain_name).collect());
    listed.ok_or_else(|| {
        CheckpointError::new(
            &path,
            "its `weight_map` must map tensors to files of this folder; fetch it again",
        )
    })
}

fn locate(
    folder: &Path,
    config: &Config,
    shards: &[Shard],
) -> Result<HashMap<(Role, usize), Vec<Located>>, CheckpointError> {
    let mut catalog = Catalog::new(folder, shards)?;
    if let Some(shard) = catalog.shard_with_dequantised_experts() {
        let problem = "its experts are stored dequantised; convert them to MXFP4 once with `gptoss import`";
        return Err(CheckpointError::new(&shard.path, problem));
    }
    let mut located: HashMap<_, Vec<Located>> = HashMap::new();
    for spec in tensor_specs(config) {
        let place = catalog.claim(&spec.name, spec.dtype, &spec.shape)?;
        let of_role = located.entry((spec.role, spec.layer)).or_default();
        let first_row = of_role.iter().map(|earlier| earlier.spec.rows()).sum();
        of_role.push(Located { spec: TensorSpec { dtype: place.dtype, ..spec }, place, first_row });
    }
    catalog.finish()?;
    Ok(located)
}

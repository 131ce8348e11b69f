//! Installs a model from the Hugging Face hub. A pull that was interrupted goes on from the files that it left.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use gptoss_engine::checkpoint::{Config, adapter, describes_draft_model};
use gptoss_engine::convert::gguf::{names_of_parts, stem_of};
use gptoss_engine::packed;
use gptoss_engine::tokenizer::{COMPARED_FILES, TokenizerFile};
use gptoss_engine::units::Size;

use super::contents::{self, CONFIG, INDEX, ONLY_SHARD, OPTIONAL_FILES, Receipt};
use super::hub::{Hub, Listing, RemoteFile};
use super::progress::Progress;
use super::staging::{CONVERTED, HEADERS, IMPORTED, MENDING, PARTIAL, lock, make_way, publish};
use super::weights::{Kind, Original, Weights};
use super::{InUse, Installed, ModelStore, demo};
use crate::settings::{HubModel, Repository};

/// The largest file that is fetched before the disk is known to have room. gpt-oss's `tokenizer.json` has 27 MiB.
const MAX_TEXT_BYTES: u64 = 64 << 20;
/// Of a repository's several GGUFs, the one whose name has the earliest of these is taken.
const PREFERRED_GGUFS: [&str; 3] = ["mxfp4", "f16", "q8_0"];

impl ModelStore {
    /// Does nothing to a model that is installed, and mends one of ours that has lost or cut files.
    pub fn pull(&self, model: &HubModel) -> anyhow::Result<Installed> {
        if let Some(installed) = self.find(model) {
            match contents::check(&installed.folder) {
                Ok(()) => return Ok(installed),
                // What Hugging Face's tools have fetched may only need converting.
                Err(_) if self.find_own(model).is_none() => {}
                Err(error) => {
                    bail!("{model} is in {}, but does not load: {error}", installed.folder.display())
                }
            }
        }
        let install = || match self.find_borrowed(model) {
            Some(folder) => self.adopt(model, &Original { is_pulled: true, ..Original::at(&folder) }),
            None => self.install(model).with_context(|| format!("cannot pull {model}")),
        };
        self.handing_over(model, install)
    }

    fn install(&self, model: &HubModel) -> anyhow::Result<Installed> {
        for command in self.commands_for_other_copies(model) {
            tracing::warn!(
                "another program has a copy of {model}; to take that instead of a download, run: {command}"
            );
        }
        let hub = Hub::new(&self.environment)?;
        let name = model.folder_name();
        let target = self.folder.join(&name);
        let unwritable = || self.unwritable();
        let _lock = lock(&self.folder, model).with_context(unwritable)?;
        // The pull that held the lock may have installed the model.
        if let Some(installed) = self.find(model) {
            return Ok(installed);
        }

        let staging = self.folder.join(PARTIAL).join(&name);
        let is_mending = Receipt::read(&target).is_some() && !target.is_symlink() && !staging.exists();
        if is_mending {
            tracing::warn!(
                "{} is not whole; checking its files and fetching what it lacks",
                target.display()
            );
            fs::write(target.join(MENDING), "").with_context(unwritable)?;
            fs::rename(&target, &staging).with_context(unwritable)?;
        }
        ensure!(
            make_way(&target),
            "{} is in the way and is not a whole checkpoint; move it or remove it",
            target.display()
        );
        fs::create_dir_all(&staging).with_context(unwritable)?;
        // An import or a pull that was killed may have left these folders.
        for name in [IMPORTED, HEADERS, CONVERTED] {
            let _ = fs::remove_dir_all(staging.join(name));
        }

        let pull = Pull { store: self, hub, staging: &staging };
        let fetched = match model {
            HubModel::Demo => pull.demo().map(|whole| (whole, InUse::default())),
            HubModel::Repository(repository) => pull.repository(repository),
        };
        if fetched.is_err() {
            // A folder that was being mended goes back. An empty one, as a misspelt name leaves, goes away.
            let _ = if is_mending { fs::rename(&staging, &target) } else { fs::remove_dir(&staging) };
        }
        let (whole, _base) = fetched?;
        publish(&whole, &target).with_context(unwritable)?;
        let _ = fs::remove_file(target.join(MENDING));
        if staging.exists() {
            fs::remove_dir_all(&staging).with_context(unwritable)?;
        }
        Ok(Installed::new(model.to_string(), std::path::absolute(target)?))
    }
}

/// One pull, into the folder `staging`.
struct Pull<'a> {
    store: &'a ModelStore,
    hub: Hub,
    staging: &'a Path,
}

impl Pull<'_> {
    /// Fetches the donor and converts it. Returns the folder of the checkpoint.
    fn demo(&self) -> anyhow::Result<PathBuf> {
        tracing::info!("demo is {}", demo::DESCRIPTION);
        let donor = Repository::parse(demo::DONOR).expect("the donor's name is valid");
        let listing = self.hub.list(&donor, demo::DONOR_REVISION)?;
        let files = demo::DONOR_FILES.iter().map(|name| listing.file(name)).collect::<Result<Vec<_>, _>>()?;
        let converted = self.staging.join(CONVERTED);
        let checkpoint_bytes = demo::size_bound(total_bytes(&files));
        self.store
            .check_space(self.missing_bytes(&files) + checkpoint_bytes, packed::estimate(checkpoint_bytes))?;
        self.download(&listing, &files)?;
        tracing::info!("converting {donor}");
        demo::convert(self.staging, &converted)?;
        contents::check(&converted)?;
        Ok(converted)
    }

    /// Fetches the main branch. Returns what [`Self::convert`] does.
    fn repository(&self, repository: &Repository) -> anyhow::Result<(PathBuf, InUse)> {
        let listing = self.hub.list(repository, "main")?;
        let files = self.needed_files(&listing)?;
        let earlier = Receipt::read(self.staging).map(|receipt| receipt.files).unwrap_or_default();
        for outdated in earlier.iter().filter(|file| !files.contains(file)) {
            // The JSON files were fetched just now, and any that is gone already needs no removing.
            if !(outdated.name.ends_with(".json") && listing.has(&outdated.name)) {
                let _ = fs::remove_file(self.staging.join(&outdated.name));
            }
        }
        // The size of a converted model's copy shows only in the headers.
        let copy_bytes =
            if self.is_in_published_format() { packed::estimate(total_bytes(&files)) } else { 0 };
        self.store.check_space(self.missing_bytes(&files), copy_bytes)?;
        // A receipt is written only for files whose headers have passed.
        if earlier != files {
            self.check_headers(&listing, &files)?;
        }
        let receipt =
            Receipt { repository: repository.to_string(), revision: listing.revision.clone(), files };
        receipt.write(self.staging).with_context(|| format!("cannot write to {}", self.staging.display()))?;
        self.download(&listing, &receipt.files)?;
        self.convert().with_context(|| {
            format!("its files stay in {} until you pull it again or remove it", self.staging.display())
        })
    }

    fn is_in_published_format(&self) -> bool {
        let config = contents::read_json::<serde_json::Value>(&self.staging.join(CONFIG));
        config.is_ok_and(|config| config["quantization_config"]["quant_method"] == "mxfp4")
    }

    /// Converts the fetched files if they need it. Returns the folder of the checkpoint, and the lock on any base.
    fn convert(&self) -> anyhow::Result<(PathBuf, InUse)> {
        let converted = self.staging.join(CONVERTED);
        let outcome = self.examine(self.staging, &converted).and_then(|weights| match weights {
            Weights::Loadable(folder) => Ok((folder, InUse::default())),
            weights => self.store.stage(&weights, &converted).map(|base| (converted.clone(), base)),
        });
        if !outcome.as_ref().is_ok_and(|(whole, _)| *whole == converted) {
            let _ = fs::remove_dir_all(&converted);
        }
        outcome
    }

    fn examine(&self, folder: &Path, converted: &Path) -> anyhow::Result<Weights> {
        self.store.make_empty(converted)?;
        self.store.examine(&Original { is_pulled: true, ..Original::at(folder) }, converted)
    }

    /// Puts a copy of the repository without its weights through the checks of an import.
    fn check_headers(&self, listing: &Listing, files: &[RemoteFile]) -> anyhow::Result<()> {
        let folder = self.staging.join(HEADERS);
        self.store.make_empty(&folder)?;
        let outcome = self.fetch_headers(listing, files, &folder).and_then(|()| {
            // A message names the repository's files, and not these copies of them.
            let renamed = |error: anyhow::Error| {
                anyhow!(
                    format!("{error:#}").replace(&*folder.to_string_lossy(), &listing.repository.to_string())
                )
            };
            let weights = self.examine(&folder, &folder.join(CONVERTED)).map_err(renamed)?;
            let new_bytes = self.missing_bytes(files).saturating_add(weights.converted_bytes());
            self.store.check_space(new_bytes, weights.copy_bytes(total_bytes(files)))
        });
        fs::remove_dir_all(&folder).with_context(|| self.store.unwritable())?;
        outcome
    }

    fn fetch_headers(&self, listing: &Listing, files: &[RemoteFile], folder: &Path) -> anyhow::Result<()> {
        for file in files {
            if file.name.ends_with(".json") {
                self.fetch_text(listing, &file.name, folder)?;
            } else {
                self.hub.fetch_header(listing, file, folder)?;
            }
        }
        // A checkpoint's own vocabulary needs no comparing, and neither does that of a published or a draft model.
        let is_exempt = listing.has(TokenizerFile::FILE_NAME)
            || listing.repository.is_published_gpt_oss()
            || contents::is_draft_model(folder);
        for name in COMPARED_FILES.into_iter().filter(|name| listing.has(name) && !is_exempt) {
            self.fetch_text(listing, name, folder)?;
        }
        Ok(())
    }

    fn fetch_text(&self, listing: &Listing, name: &str, folder: &Path) -> anyhow::Result<RemoteFile> {
        let file = listing.file(name)?;
        ensure!(file.size <= MAX_TEXT_BYTES, "{name} in {} is absurdly large", listing.repository);
        self.hub.download(listing, std::slice::from_ref(&file), folder, &Progress::silent())?;
        Ok(file)
    }

    /// Lists the files that make the model.
    fn needed_files(&self, listing: &Listing) -> anyhow::Result<Vec<RemoteFile>> {
        let repository = &listing.repository;
        let optional = OPTIONAL_FILES.into_iter().filter(|name| listing.has(name)).map(String::from);
        let kind = Kind::of(listing.names());
        if matches!(kind, Some(Kind::AdapterBesideModel)) {
            self.store.choices.check_asks_for_adapter()?;
        }
        let names: Vec<String> = match kind {
            Some(Kind::Safetensors) => {
                let (json, shards) = self.files_of_checkpoint(listing)?;
                json.into_iter().chain(optional).chain(shards).collect()
            }
            Some(Kind::Adapter | Kind::AdapterBesideModel) => {
                let config = listing.has(CONFIG).then_some(CONFIG);
                let own = config.into_iter().chain([adapter::SETTINGS, adapter::WEIGHTS]);
                optional.chain(own.map(String::from)).collect()
            }
            Some(Kind::Gguf(first_files)) => {
                // A GGUF holds its own default sampling.
                let vocabulary = optional.filter(|name| name == TokenizerFile::FILE_NAME);
                vocabulary.chain(names_of_parts(preferred_gguf(&first_files))).collect()
            }
            None => bail!(
                "{repository} has no safetensors checkpoint, adapter or GGUF in its root; check the name"
            ),
        };
        names.iter().map(|name| listing.file(name)).collect()
    }

    /// The names of the configuration with any index, and of the shards. To know them it fetches the former, and it
    /// refuses another kind of model on the way.
    fn files_of_checkpoint(&self, listing: &Listing) -> anyhow::Result<(Vec<String>, Vec<String>)> {
        let mut json = vec![self.fetch_text(listing, CONFIG, self.staging)?.name];
        let config =
            contents::read_json(&self.staging.join(CONFIG)).context("its config.json is not JSON")?;
        if !describes_draft_model(&config) {
            Config::parse(&config).map_err(|problem| anyhow!("in its {CONFIG}, {problem}"))?;
        }
        if !listing.has(INDEX) {
            return Ok((json, vec![ONLY_SHARD.to_owned()]));
        }
        json.push(self.fetch_text(listing, INDEX, self.staging)?.name);
        let shards =
            contents::indexed_shards(self.staging).with_context(|| format!("its {INDEX} is not an index"))?;
        if let Some(other) = shards.iter().find(|shard| !shard.ends_with(".safetensors")) {
            bail!("its index names {other:?}, which is no safetensors file");
        }
        Ok((json, shards.into_iter().collect()))
    }

    /// The bytes of `files` that are not in the staging folder yet.
    fn missing_bytes(&self, files: &[RemoteFile]) -> u64 {
        let held = |file: &RemoteFile| self.staging.join(&file.name).metadata().map_or(0, |held| held.len());
        files.iter().fold(0, |sum, file| sum.saturating_add(file.size.saturating_sub(held(file))))
    }

    fn download(&self, listing: &Listing, files: &[RemoteFile]) -> anyhow::Result<()> {
        tracing::info!(
            "pulling {} at {}: {}, of which {} is still to come",
            listing.repository,
            listing.revision,
            Size(total_bytes(files)),
            Size(self.missing_bytes(files)),
        );
        let progress = Progress::new(total_bytes(files), self.store.on_progress.clone());
        self.hub.download(listing, files, self.staging, &progress)
    }
}

fn total_bytes(files: &[RemoteFile]) -> u64 {
    files.iter().fold(0, |sum, file| sum.saturating_add(file.size))
}

/// Among equals the shortest name wins, since a draft model's file has a word more than its model's.
fn preferred_gguf(first_files: &[String]) -> &str {
    let rank = |name: &&String| {
        let place = PREFERRED_GGUFS.iter().position(|word| name.to_lowercase().contains(word));
        (place.unwrap_or(PREFERRED_GGUFS.len()), stem_of(name).len())
    };
    first_files.iter().min_by_key(rank).expect("there is a GGUF")
}

//! The model that a fine-tune was made from: finding it, and keeping it for the adapters that need it.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use gptoss_engine::checkpoint::{Checkpoint, Published, adapter};
use gptoss_kernels::Shape;

use super::import::default_name;
use super::staging::PARTIAL;
use super::weights::{Original, TuneChoices};
use super::{Entry, EntryKind, Installed, ModelStore};
use crate::settings::{HubModel, ModelName};

impl ModelStore {
    /// The folder of the base that the user has named, or else of the adapter's own.
    pub(super) fn base_of_adapter(&self, original: &Original) -> anyhow::Result<PathBuf> {
        if let Some(base) = &self.choices.base {
            return self.find_base(base);
        }
        if let Some(base) = adapter::linked_base(&original.path)? {
            return self.find_base(&ModelName::Folder(base.canonicalize().unwrap_or(base)));
        }
        let cure = "name the model that it was tuned from with --base, such as --base gpt-oss-20b";
        let declared = adapter::declared_base(&original.path)?;
        let declared = declared.with_context(|| format!("the adapter names no base; {cure}"))?;
        let base = if original.is_pulled {
            HubModel::parse(&declared).map(ModelName::Hub)
        } else {
            ModelName::name_or_folder(&declared, PathBuf::from(&declared))
        };
        let found = base.and_then(|base| self.find_base(&base).ok());
        found.with_context(|| {
            format!("the adapter's base, {declared:?}, is not on this machine; pull it, or {cure}")
        })
    }

    /// The base that the user has named, or else the published model of this shape if it is on the machine.
    pub(super) fn base_of_export(&self, shape: &Shape) -> anyhow::Result<Option<Checkpoint>> {
        let Some(base) = &self.choices.base else {
            let published = Published::of_shape(shape).and_then(|model| HubModel::parse(model.name()));
            let folder = published.and_then(|model| self.find_base(&ModelName::Hub(model)).ok());
            let checkpoint = folder.map(|folder| Checkpoint::open(&folder)).transpose()?;
            return Ok(checkpoint.filter(|checkpoint| checkpoint.shape() == shape));
        };
        let checkpoint = Checkpoint::open(&self.find_base(base)?).context("its base does not load")?;
        let sizes = |shape: &Shape| (shape.layers.len(), shape.experts, shape.hidden, shape.intermediate);
        ensure!(
            sizes(checkpoint.shape()) == sizes(shape),
            "{base} has other sizes; name the right base with --base"
        );
        Ok(Some(checkpoint))
    }

    fn find_base(&self, base: &ModelName) -> anyhow::Result<PathBuf> {
        let model = match base {
            ModelName::Folder(folder) => return Ok(Installed::in_folder(folder)?.folder),
            ModelName::Hub(model) => model,
        };
        let folder = self.find_own(model).or_else(|| self.find_borrowed(model));
        let folder = folder
            .with_context(|| format!("its base is not installed; fetch it with `gptoss pull {model}`"))?;
        Ok(std::path::absolute(folder)?)
    }

    /// `base`, or a copy that is imported now if the adapter is for the service, which sees only its own folders.
    /// `staging` is the adapter's.
    pub(super) fn base_for_the_server(&self, base: &Path, staging: &Path) -> anyhow::Result<PathBuf> {
        if !self.environment.is_administrator() || self.link_to(base).is_relative() {
            return Ok(base.to_owned());
        }
        self.import_base(base, staging)
    }

    fn import_base(&self, base: &Path, staging: &Path) -> anyhow::Result<PathBuf> {
        let model = default_name(base, None)?;
        // The adapter's import holds the lock on its name, for which this one would wait for ever.
        ensure!(
            !staging.starts_with(self.folder.join(PARTIAL).join(model.folder_name())),
            "the service needs its own copy of the base, which will be {model}; import the adapter under another name \
             with --as ORG/NAME"
        );
        ensure!(
            self.find_own(&model).is_none(),
            "the service cannot see the base in {}, and has a {model} already; if that is the same, pass --base {model}",
            base.display()
        );
        tracing::info!("the service needs its own copy of the base, so that is imported first");
        let store = Self { choices: TuneChoices::default(), ..self.clone() };
        let original = Original { is_base: true, ..Original::at(base) };
        let imported = store.import_original(&original, None, Some(&model))?;
        Ok(imported.folder)
    }

    /// The way from an installed adapter to `base`. Within the models folder it is relative, so that the folder can move.
    pub(super) fn link_to(&self, base: &Path) -> PathBuf {
        let spellings = [std::path::absolute(&self.folder), self.folder.canonicalize()];
        let inside = spellings.into_iter().flatten().find_map(|models| base.strip_prefix(models).ok());
        inside.map_or_else(|| base.to_owned(), |inside| Path::new("..").join(inside))
    }

    /// Fails if removing `entry` would leave an adapter without its base.
    pub fn check_is_no_base(&self, entry: &Entry) -> anyhow::Result<()> {
        if !matches!(entry.kind, EntryKind::Installed | EntryKind::Damaged) {
            return Ok(());
        }
        let needs_it = |other: &Entry| {
            adapter::linked_base(&other.folder).ok().flatten().is_some_and(|base| entry.holds(&base))
        };
        let adapters: Vec<String> =
            self.inventory().into_iter().filter(needs_it).map(|other| other.name).collect();
        if let Some(first) = adapters.first() {
            bail!(
                "{} is the base of {}; remove each adapter first, as with `gptoss rm {first}`",
                entry.name,
                adapters.join(", ")
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use gptoss_tests::stand_in::Tiny;
    use gptoss_tests::stand_in::exports::write_adapter;

    use super::*;
    use crate::settings::Settings;

    #[test]
    fn the_services_copy_of_a_base_is_its_whole_model_and_needs_a_name_of_its_own() {
        let home = tempfile::tempdir().unwrap();
        let both = home.path().join("both");
        Tiny::Basic.write(&both).unwrap();
        write_adapter(&both, "both", &[("model.layers.0.self_attn.o_proj", [128, 1024])], 0.1);
        let environment = [("HOME", home.path().to_str().unwrap())].into_iter().collect();
        let settings = Settings::load(Some(Path::new("/dev/null")), &environment, &[]).unwrap();
        let store = ModelStore::new(&settings).unwrap();
        let import_for = |adapter: &str| store.import_base(&both, &store.folder.join(PARTIAL).join(adapter));

        let refusal = import_for("local--both").unwrap_err().to_string();
        assert!(refusal.contains("--as"), "{refusal}");
        let copy = import_for("acme--tune").unwrap();
        assert!(Checkpoint::open(&copy).unwrap().base_folder().is_none());
        assert!(!copy.join(adapter::WEIGHTS).exists());
    }
}

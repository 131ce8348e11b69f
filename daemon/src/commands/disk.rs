//! `gptoss import`, `models` and `rm` manage the models on disk.

use clap::Args;
use gptoss_engine::units::Size;

use super::{SettingsFlags, pull, say};
use crate::bus::{Daemons, ListedModel};
use crate::models::{Entry, EntryKind, ModelStore};
use crate::settings::{HubModel, Settings};

#[derive(Args)]
pub struct ImportFlags {
    /// A checkpoint's or an adapter's folder, a GGUF file, or a name in your Hugging Face cache or Ollama's store
    #[arg(value_name = "PATH|NAME")]
    from: String,
    /// The name to serve it under: gpt-oss-20b, gpt-oss-120b or ORG/NAME [default: from its own]
    #[arg(long = "as", value_name = "NAME", value_parser = pull::hub_model)]
    served_as: Option<HubModel>,
    #[command(flatten)]
    tune: pull::TuneFlags,
    #[command(flatten)]
    settings: SettingsFlags,
}

pub fn import(flags: &ImportFlags) -> anyhow::Result<()> {
    let settings = flags.settings.start()?;
    let installed = flags.tune.store(&settings)?.import(&flags.from, flags.served_as.as_ref())?;
    pull::announce(installed, &settings);
    Ok(())
}

#[derive(Args)]
pub struct ListFlags {
    /// Print one JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: SettingsFlags,
}

pub fn list(flags: &ListFlags) -> anyhow::Result<()> {
    let settings = flags.settings.read()?;
    let store = ModelStore::new(&settings)?;
    let entries = store.inventory();
    if flags.json {
        say(serde_json::to_string(&entries)?);
        return Ok(());
    }
    let daemons_models = models_of_the_daemons(&settings);
    if entries.is_empty() {
        say(format_args!("There are no models in {store}."));
    } else {
        print_table(&entries, &daemons_models);
    }

    let is_listed = |model: &ListedModel| entries.iter().any(|entry| entry.holds(&model.folder));
    let unlisted: Vec<_> = daemons_models.iter().filter(|model| !is_listed(model)).collect();
    if !unlisted.is_empty() {
        say("\nThe running daemon has these, in folders of its own:");
    }
    for model in unlisted {
        let note = if model.is_loaded { " (loaded)" } else { "" };
        say(format_args!("{}  {}  {}{note}", model.name, Size(model.bytes), model.folder.display()));
    }
    Ok(())
}

fn print_table(entries: &[Entry], daemons_models: &[ListedModel]) {
    let width = entries.iter().map(|entry| entry.name.chars().count()).fold("NAME".len(), usize::max);
    say(format_args!("{:width$}  {:>10}  {:>12}  WHERE", "NAME", "FILES", "KERNEL-READY"));
    for entry in entries {
        let note = match entry.kind {
            _ if is_loaded(entry, daemons_models) => " (loaded)",
            EntryKind::Installed | EntryKind::Borrowed => "",
            EntryKind::Damaged => " (lacks a file; a pull mends it)",
            EntryKind::Partial => " (unfinished; a pull goes on from here)",
            EntryKind::DerivedOnly => " (of a checkpoint that is elsewhere, or gone)",
        };
        say(format_args!(
            "{:width$}  {:>10}  {:>12}  {}{note}",
            entry.name,
            Size(entry.bytes),
            Size(entry.derived_bytes),
            entry.folder.display()
        ));
    }
}

/// The models that the running daemons list, each once. There are none if no daemon can be reached.
fn models_of_the_daemons(settings: &Settings) -> Vec<ListedModel> {
    let daemons = Daemons::find(&settings.environment).map(|daemons| daemons.found).unwrap_or_default();
    let mut models: Vec<_> = daemons.iter().flat_map(|daemon| daemon.models().unwrap_or_default()).collect();
    // Of one folder's listings the first is kept, so one that has it loaded must come first.
    models.sort_by_key(|model| (model.folder.clone(), !model.is_loaded));
    models.dedup_by(|later, first| later.folder == first.folder);
    models
}

fn is_loaded(entry: &Entry, daemons_models: &[ListedModel]) -> bool {
    daemons_models.iter().any(|model| model.is_loaded && entry.holds(&model.folder))
}

#[derive(Args)]
pub struct RemoveFlags {
    /// As `gptoss models` lists it
    name: String,
    #[command(flatten)]
    settings: SettingsFlags,
}

pub fn remove(flags: &RemoveFlags) -> anyhow::Result<()> {
    let settings = flags.settings.start()?;
    let store = ModelStore::new(&settings)?;
    let entries = store.entries_named(&flags.name)?;
    // The locks come first, so that no import publishes an adapter after the search for them.
    let locks: anyhow::Result<Vec<_>> = entries.iter().map(Entry::keep_from_daemons).collect();
    entries.iter().try_for_each(|entry| store.check_is_no_base(entry))?;
    let _locks = locks?;
    for entry in &entries {
        let freed = Size(store.remove(entry)?);
        let folder = entry.folder.display();
        say(match entry.kind {
            EntryKind::Borrowed => format!(
                "Removed the kernel-ready copy of {folder}: {freed}. The checkpoint is Hugging Face's, and stays."
            ),
            _ => format!("Removed {folder} and what was derived from it: {freed}."),
        });
    }
    Ok(())
}

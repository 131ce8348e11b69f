//! `org.gptoss.Server1`, as `docs/dbus.md` promises it.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::anyhow;
use zbus::fdo::{Error, Result};
use zbus::message::Header;
use zbus::object_server::SignalEmitter;
use zbus::{Connection, interface};

use super::{Bus, PATH, RequestRow, UsageRow, polkit};
use crate::keys::{KeyFile, Keys};
use crate::ledger::Ledger;
use crate::models::ModelStore;
use crate::settings::{DaemonName, HubModel, ModelName};
use crate::status::Status;
use crate::supervisor::{Command, Supervisor};

/// The engine's counters give no notice of a change, so the properties are compared this often.
const SIGNAL_PERIOD: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Interface {
    pub supervisor: Supervisor,
    pub ledger: Ledger,
    pub keys: Option<KeyFile>,
    pub bus: Bus,
    pub name: DaemonName,
}

/// A string on the bus cannot hold a NUL, and a damaged file can put one in a message.
fn without_nul(text: &str) -> String {
    text.replace('\0', "\u{fffd}")
}

fn failed(error: impl Into<anyhow::Error>) -> Error {
    Error::Failed(without_nul(&format!("{:#}", error.into())))
}

fn dictionary<Figure, const COUNT: usize>(pairs: [(&str, Figure); COUNT]) -> HashMap<String, Figure> {
    pairs.into_iter().map(|(name, figure)| (name.to_owned(), figure)).collect()
}

fn is_auto(word: &str) -> bool {
    word.eq_ignore_ascii_case("auto")
}

impl Interface {
    fn status(&self) -> Status {
        self.supervisor.slot.status()
    }

    async fn authorize(&self, connection: &Connection, call: &Header<'_>) -> Result<()> {
        // A session bus admits only its own user, and a socket only that user and root.
        if self.bus == Bus::System { polkit::authorize(connection, call).await } else { Ok(()) }
    }

    fn read_keys(&self) -> anyhow::Result<Keys> {
        let Some(file) = &self.keys else { return Ok(Keys::default()) };
        Ok(file.read()?.unwrap_or_default())
    }

    /// Runs `change` if the caller may. It has a task of its own, so a bus that goes away cannot stop it halfway.
    async fn change<Done: Send + 'static, Change>(
        &self,
        connection: &Connection,
        call: &Header<'_>,
        change: impl FnOnce(Supervisor) -> Change,
    ) -> Result<Done>
    where
        Change: Future<Output = anyhow::Result<Done>> + Send + 'static,
    {
        self.authorize(connection, call).await?;
        tracing::info!("D-Bus: {}", call.member().map_or("", |member| member.as_str()));
        let done = tokio::spawn(change(self.supervisor.clone())).await;
        done.map_err(|panic| failed(anyhow!("this is a bug in gptoss: {panic}")))?.map_err(failed)
    }

    async fn execute(&self, connection: &Connection, call: &Header<'_>, command: Command) -> Result<()> {
        self.change(connection, call, |supervisor| async move { supervisor.execute(command).await }).await
    }

    /// Emits `PropertiesChanged` for each property that changes. It returns only when a signal cannot be sent.
    pub async fn signal_changes(&self, connection: &Connection) -> zbus::Result<()> {
        let emitter = SignalEmitter::new(connection, PATH)?;
        let mut old = self.status();
        loop {
            tokio::time::sleep(SIGNAL_PERIOD).await;
            let new = self.status();
            macro_rules! signal {
                ($($($field:ident).+ => $changed:ident,)+) => {
                    $(if old.$($field).+ != new.$($field).+ { self.$changed(&emitter).await?; })+
                };
            }
            signal! {
                state => state_changed,
                detail => detail_changed,
                model => model_changed,
                effort => effort_changed,
                kernels => kernels_changed,
                memory => memory_plan_changed,
                requests => requests_changed,
                cache => cache_use_changed,
                observed.speed => speed_changed,
                observed.download => download_changed,
                observed.warnings => warnings_changed,
            }
            old = new;
        }
    }
}

#[interface(name = "org.gptoss.Server1")]
impl Interface {
    #[zbus(property(emits_changed_signal = "const"))]
    fn version(&self) -> String {
        self.status().version
    }

    #[zbus(property(emits_changed_signal = "const"))]
    fn url(&self) -> String {
        self.status().observed.url
    }

    #[zbus(property)]
    fn state(&self) -> String {
        self.status().state.to_string()
    }

    #[zbus(property)]
    fn detail(&self) -> String {
        without_nul(&self.status().detail)
    }

    #[zbus(property)]
    fn model(&self) -> String {
        self.status().model.unwrap_or_default()
    }

    #[zbus(property)]
    fn effort(&self) -> String {
        self.status().effort.to_string()
    }

    /// Subject, value, reason, and whether it is a warning.
    #[zbus(property)]
    fn kernels(&self) -> Vec<(String, String, String, bool)> {
        let kernels = self.status().kernels.into_iter();
        kernels
            .map(|decision| {
                (
                    decision.subject.to_string(),
                    decision.value,
                    without_nul(&decision.reason),
                    decision.is_warning,
                )
            })
            .collect()
    }

    /// In bytes.
    #[zbus(property)]
    fn memory_plan(&self) -> HashMap<String, u64> {
        let plan = self.status().memory;
        dictionary([
            ("weights", plan.weights),
            ("cache", plan.cache),
            ("working", plan.working),
            ("requests", plan.requests),
            ("total", plan.total),
        ])
    }

    #[zbus(property)]
    fn requests(&self) -> HashMap<String, u64> {
        let requests = self.status().requests;
        dictionary([
            ("running", requests.running as u64),
            ("waiting", requests.waiting as u64),
            ("held", requests.held as u64),
            ("total", requests.total),
        ])
    }

    /// In tokens.
    #[zbus(property)]
    fn cache_use(&self) -> HashMap<String, u64> {
        let cache = self.status().cache;
        dictionary([
            ("capacity", cache.capacity as u64),
            ("used", cache.used as u64),
            ("kept", cache.kept as u64),
            ("asked", cache.asked),
            ("found", cache.found),
        ])
    }

    /// Tokens a second, and for the bandwidths bytes a second.
    #[zbus(property)]
    fn speed(&self) -> HashMap<String, f64> {
        let speed = self.status().observed.speed;
        dictionary([
            ("decode", speed.decode),
            ("prefill", speed.prefill),
            ("bandwidth", speed.bandwidth),
            ("record_bandwidth", speed.record_bandwidth),
        ])
    }

    #[zbus(property)]
    fn download(&self) -> String {
        self.status().observed.download.unwrap_or_default()
    }

    #[zbus(property)]
    fn warnings(&self) -> Vec<String> {
        self.status().observed.warnings.iter().map(|warning| without_nul(warning)).collect()
    }

    /// All the properties at one moment, as JSON.
    fn report(&self) -> Result<String> {
        serde_json::to_string(&self.status()).map_err(failed)
    }

    /// Name, folder, bytes on disk with what is derived from it, and whether it is loaded.
    async fn list_models(&self) -> Result<Vec<(String, String, u64, bool)>> {
        let store = ModelStore::new(&self.supervisor.settings()).map_err(failed)?;
        let entries = tokio::task::spawn_blocking(move || store.inventory()).await.map_err(failed)?;
        let loaded = self.supervisor.loaded_folder();
        let models = entries.into_iter().filter(|entry| entry.is_servable()).map(|entry| {
            let is_loaded = loaded.as_deref().is_some_and(|loaded| entry.holds(loaded));
            (
                without_nul(&entry.name),
                entry.folder.display().to_string(),
                entry.bytes + entry.derived_bytes,
                is_loaded,
            )
        });
        Ok(models.collect())
    }

    /// A name, an absolute folder, or "auto" for the model of the settings.
    async fn switch_model(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] call: Header<'_>,
        model: &str,
    ) -> Result<()> {
        let name = ModelName::name_or_absolute_folder(model);
        if name.is_none() && !is_auto(model) {
            return Err(Error::InvalidArgs(format!(
                "{model:?} is no model; give a name from `gptoss models`, or a folder's full path"
            )));
        }
        self.execute(connection, &call, Command::SwitchModel(name)).await
    }

    /// none, low, medium, high, or "auto" for the effort of the settings.
    async fn set_effort(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] call: Header<'_>,
        effort: &str,
    ) -> Result<()> {
        let effort = (!is_auto(effort)).then(|| effort.parse()).transpose();
        let effort = effort.map_err(|error| Error::InvalidArgs(format!("{error}")))?;
        self.change(connection, &call, |supervisor| async move { supervisor.set_effort(effort).await }).await
    }

    /// Returns once the memory is free.
    async fn unload(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] call: Header<'_>,
    ) -> Result<()> {
        self.execute(connection, &call, Command::Unload).await
    }

    async fn load(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] call: Header<'_>,
    ) -> Result<()> {
        self.execute(connection, &call, Command::Load).await
    }

    /// Returns the model's folder when the download has ended.
    async fn pull(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] call: Header<'_>,
        model: &str,
    ) -> Result<String> {
        let known = ModelName::KNOWN.join(", ");
        let model = HubModel::parse(model)
            .ok_or_else(|| Error::InvalidArgs(format!("{model:?} is no model; give {known} or ORG/REPO")))?;
        let installed =
            self.change(connection, &call, |supervisor| async move { supervisor.pull(model).await });
        Ok(installed.await?.folder.display().to_string())
    }

    /// Returns the tokens that were forgotten.
    async fn flush_cache(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] call: Header<'_>,
    ) -> Result<u64> {
        self.change(connection, &call, |supervisor| async move { supervisor.flush_cache().await }).await
    }

    /// Scores the known answers again, and returns the findings as JSON.
    async fn check_model(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] call: Header<'_>,
    ) -> Result<String> {
        let checked =
            self.change(connection, &call, |supervisor| async move { supervisor.check_model().await });
        serde_json::to_string(&checked.await?).map_err(failed)
    }

    /// Checks the kernel-ready copy against its digests, and fails if it is damaged.
    async fn check_copy(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] call: Header<'_>,
    ) -> Result<()> {
        self.change(connection, &call, |supervisor| async move { supervisor.check_copy().await }).await
    }

    /// What each key has used on each of the last `days` days.
    async fn usage(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] call: Header<'_>,
        days: u32,
    ) -> Result<Vec<UsageRow>> {
        self.authorize(connection, &call).await?;
        let keys = self.read_keys().ok();
        Ok(self.ledger.usage(days).into_iter().map(|usage| UsageRow::new(usage, keys.as_ref())).collect())
    }

    /// The requests that are open, the oldest first.
    async fn list_requests(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] call: Header<'_>,
    ) -> Result<Vec<RequestRow>> {
        self.authorize(connection, &call).await?;
        Ok(self.ledger.requests().into_iter().map(RequestRow::from).collect())
    }

    /// Ends the request with this id from ListRequests.
    async fn cancel(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] call: Header<'_>,
        id: u64,
    ) -> Result<()> {
        self.authorize(connection, &call).await?;
        if !self.ledger.cancel(id) {
            return Err(Error::InvalidArgs(format!(
                "request {id} is not open; `gptoss requests` lists those that are"
            )));
        }
        tracing::info!("D-Bus: Cancel {id}");
        Ok(())
    }

    /// Ends all requests of the key with this name, and returns their number.
    async fn cancel_key(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] call: Header<'_>,
        name: &str,
    ) -> Result<u64> {
        self.authorize(connection, &call).await?;
        let keys = self.read_keys().map_err(failed)?;
        let key = keys.require(name).map_err(|error| Error::InvalidArgs(error.to_string()))?;
        tracing::info!("D-Bus: CancelKey {}", key.name);
        Ok(self.ledger.cancel_key(&key.id) as u64)
    }

    async fn reload(
        &self,
        #[zbus(connection)] connection: &Connection,
        #[zbus(header)] call: Header<'_>,
    ) -> Result<()> {
        self.execute(connection, &call, Command::Reload).await
    }
}

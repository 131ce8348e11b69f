//! `gptoss serve` starts the HTTP server, the supervisor and the D-Bus interface, and stops them at a signal.

use std::io::{ErrorKind, IsTerminal};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, anyhow};
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::{LoadModel, ServeFlags, say, shell_word};
use crate::api::ApiState;
use crate::ledger::Ledger;
use crate::model_slot::{ModelSlot, STOPPING};
use crate::server::{self, Access, HttpServer};
use crate::settings::Settings;
use crate::supervisor::{Hooks, Supervisor, systemd, usage};
use crate::{bus, keys};

/// When a stop ends requests with an error, this is the time that the error has to reach their clients.
const TIME_TO_SEND_ERRORS: Duration = Duration::from_secs(2);

pub fn run(flags: &ServeFlags, load_model: LoadModel) -> anyhow::Result<()> {
    let inherited = systemd::inherited_listener()?;
    let settings = flags.start()?;
    settings.upstream.models.check_keys()?;
    let runtime = tokio::runtime::Runtime::new().context("cannot start the HTTP threads")?;
    let api = ApiState::new(ModelSlot::default(), (&settings).into(), (&settings).into());
    // Only the ledger may outlive `serve`. To drop the last handle to a hung engine here would never return.
    let ledger = api.ledger().clone();
    let outcome = runtime.block_on(async {
        // The day's caps need the stored usage before the first request.
        sync_usage(&ledger, &settings).await;
        let outcome = serve(flags.clone(), settings.clone(), api, inherited, load_model).await;
        if ledger.has_unsaved_usage() {
            sync_usage(&ledger, &settings).await;
        }
        outcome
    });
    // A pull or a load may still be running. Both are safe to cut off, and too long to wait for.
    runtime.shutdown_background();
    outcome.map_err(|error| settings.with_origins(error))
}

async fn sync_usage(ledger: &Ledger, settings: &Settings) {
    if let Some(warning) = usage::sync(ledger, settings).await {
        tracing::warn!("{warning}");
    }
}

async fn serve(
    flags: ServeFlags,
    settings: Settings,
    api: ApiState,
    inherited: Option<std::net::TcpListener>,
    load_model: LoadModel,
) -> anyhow::Result<()> {
    let mut signals = Signals::listen().context("cannot listen for signals")?;
    keys::given::install(&settings)?;
    let access = Access::from(&settings);
    // A server that may not be open to the network must not listen there even for a moment.
    access
        .check(inherited.as_ref().map_or(Ok(settings.server.listen), std::net::TcpListener::local_addr)?)?;
    // The port comes before the model, so that nobody learns that it is taken only after a long load.
    let listener = match inherited {
        Some(listener) => TcpListener::from_std(listener)?,
        None => bind(settings.server.listen)?,
    };
    let address = listener.local_addr()?;
    tracing::info!("listening on {}", access.url(address));

    let slot = api.slot().clone();
    let ledger = api.ledger().clone();
    slot.observed().url = access.local_url(address);
    let http = HttpServer::new(api.clone(), access.clone());
    let stop_accepting = CancellationToken::new();
    let mut server = tokio::spawn(http.clone().serve(listener, stop_accepting.clone().cancelled_owned()));

    let hooks = Hooks {
        read_settings: Box::new(move || {
            let settings = flags.read()?;
            settings.upstream.models.check_keys()?;
            Ok(settings)
        }),
        apply_settings: Box::new(move |settings| http.apply_settings(settings)),
        load_model,
    };
    let (supervisor, fatal_error) = Supervisor::start(slot.clone(), settings.clone(), hooks);
    let mut fatal_error = std::pin::pin!(fatal_error);
    tokio::spawn(usage::save_forever(supervisor.clone(), ledger.clone(), settings));
    tokio::spawn(announce(supervisor.clone(), ledger, access.clone()));

    let signal_name = loop {
        tokio::select! {
            outcome = &mut server => return outcome?.context("the HTTP server failed"),
            error = &mut fatal_error => return Err(error),
            meaning = signals.next() => match meaning {
                SignalMeaning::Reload => drop(tokio::spawn(systemd::reload(supervisor.clone()))),
                SignalMeaning::Stop { signal_name } => break signal_name,
            },
        }
    };

    if supervisor.stop().await.is_err() {
        return Err(fatal_error.await);
    }
    let limit = supervisor.settings().service.drain.0;
    let save_time = supervisor.settings().cache.save_time.0;
    systemd::stopping(limit + save_time);
    stop_accepting.cancel();
    tracing::info!(
        "{signal_name}: stopping once the running requests end, or after {limit:?}; another stops at once"
    );
    tokio::select! {
        () = drain(api, server, &access, limit, save_time) => Ok(()),
        error = fatal_error => Err(error),
        () = signals.next_stop() => Ok(()),
    }
}

/// Tells D-Bus, systemd and a user at a terminal about the daemon. The bus comes first, so that a service which
/// systemd counts as ready can be reached by commands.
async fn announce(supervisor: Supervisor, ledger: Ledger, access: Access) {
    bus::offer(supervisor.clone(), ledger, access.keys.clone()).await;
    tokio::spawn(systemd::report(supervisor.clone()));
    if !supervisor.settings().environment.is_service() {
        supervisor.wait_until_started().await;
        let status = supervisor.slot.status();
        let request = example(status.model.as_deref().unwrap_or("default"), &access, &status.observed.url);
        say(format_args!("\nTry it:\n\n{request}\n"));
    }
}

/// Waits up to `limit` for the running requests, and ends the rest with an error. Then it writes the prefix cache.
async fn drain(api: ApiState, server: impl Future, access: &Access, limit: Duration, save_time: Duration) {
    let slot = api.slot();
    let mut all_ended = std::pin::pin!(async {
        // The server ends with its last connection. A background response has none, but it holds the model.
        server.await;
        slot.wait_until_unused().await;
    });
    let has_drained = tokio::time::timeout(limit, &mut all_ended).await.is_ok();
    if !has_drained {
        tracing::warn!("ending the requests that still run");
        api.upstreams().stop();
    }
    let slot = slot.clone();
    let access = access.clone();
    let shut_down = tokio::task::spawn_blocking(move || {
        server::tidy_disk_cache(slot.disk_cache(), &access);
        slot.shut_down_model(STOPPING, save_time);
    });
    let send_errors = async {
        if !has_drained {
            let _ = tokio::time::timeout(TIME_TO_SEND_ERRORS, all_ended).await;
        }
    };
    // A hung device or disk must not keep the process alive.
    let _ = tokio::join!(tokio::time::timeout(save_time + TIME_TO_SEND_ERRORS, shut_down), send_errors);
}

/// What a signal asks of the daemon.
enum SignalMeaning {
    Stop { signal_name: &'static str },
    Reload,
}

struct Signals {
    interrupt: Signal,
    terminate: Signal,
    hangup: Signal,
    /// On a terminal, SIGHUP means that the terminal has gone. Elsewhere it asks for a reload.
    is_on_terminal: bool,
}

impl Signals {
    fn listen() -> std::io::Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: signal(SignalKind::hangup())?,
            is_on_terminal: std::io::stderr().is_terminal(),
        })
    }

    async fn next(&mut self) -> SignalMeaning {
        tokio::select! {
            _ = self.interrupt.recv() => SignalMeaning::Stop { signal_name: "SIGINT" },
            _ = self.terminate.recv() => SignalMeaning::Stop { signal_name: "SIGTERM" },
            _ = self.hangup.recv() => {
                if self.is_on_terminal { SignalMeaning::Stop { signal_name: "SIGHUP" } } else { SignalMeaning::Reload }
            }
        }
    }

    async fn next_stop(&mut self) {
        while let SignalMeaning::Reload = self.next().await {}
    }
}

fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    server::listen(address).and_then(TcpListener::from_std).map_err(|error| {
        let cure = match error.kind() {
            ErrorKind::AddrInUse => "stop the program that has the port, or choose another with --listen",
            ErrorKind::PermissionDenied => "choose a port from 1024 up with --listen",
            _ => "choose one of this machine's addresses with --listen",
        };
        anyhow!("cannot listen on {address}: {error}; {cure}")
    })
}

/// A request to paste into a shell.
fn example(model: &str, access: &Access, url: &str) -> String {
    let body = serde_json::json!({
        "model": model,
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
    });
    let key = if access.has_keys() { "-H \"Authorization: Bearer $KEY\" " } else { "" };
    format!(
        "  curl {} -H 'Content-Type: application/json' \\\n    {key}-d {}",
        shell_word(&format!("{url}/v1/chat/completions")),
        shell_word(&body.to_string())
    )
}

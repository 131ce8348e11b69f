//! Who may ask: whoever has an API key, or where none is needed, whoever is not a foreign web page.

mod browser;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::api::error::ApiError;
use crate::api::request::context::Caller;
use crate::api::request::memory::RequestMemory;
use crate::keys::{self, KeyFile, Keys};
use crate::server::HttpServer;
use crate::server::listener::{Certificate, Peer, Place};
use crate::server::request_log::RequestLog;
use crate::server::{metering, outgoing, page};
use crate::settings::{Settings, SettingsError};

#[derive(Clone, Debug, Default)]
pub struct Access {
    pub keys: Option<KeyFile>,
    /// `None` requires one if there is a file of keys, or the server listens beyond loopback.
    pub require_key: Option<bool>,
    /// The names that a request without a key may use, besides addresses and `localhost`.
    pub hosts: Vec<String>,
    /// The web origins that may call the API. `*` is any.
    pub origins: Vec<String>,
    pub tls_certificate: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
}

impl From<&Settings> for Access {
    fn from(settings: &Settings) -> Self {
        Self {
            // Without a home there is no default file, and so there are no keys.
            keys: KeyFile::of(settings).ok(),
            require_key: settings.server.require_key,
            hosts: [settings.server.hosts.0.clone(), browser::own_names()].concat(),
            origins: settings.server.origins.0.clone(),
            tls_certificate: settings.tls.certificate.0.clone(),
            tls_key: settings.tls.key.0.clone(),
        }
    }
}

impl Access {
    /// Refuses a bad certificate, and a server that needs keys and never had one. Logs who may use it.
    pub fn check(&self, address: SocketAddr) -> Result<(), SettingsError> {
        Certificate::load(self)?;
        let is_exposed = is_exposed(address);
        match self.read_keys().map_err(|error| format!("{error:#}"))? {
            Some(keys) if keys.is_empty() => {
                tracing::warn!(
                    "all API keys are revoked, so requests are refused until `gptoss key add NAME`"
                );
            }
            Some(_) => tracing::info!("requests need an API key; `gptoss key` shows them"),
            None if self.require_key.unwrap_or(is_exposed) => {
                return Err(SettingsError::from(format!(
                    "serving on {address} needs an API key, and there is none; make one with `gptoss key add NAME`, \
                     give one in GPTOSS_SERVER_API_KEY or GPTOSS_SERVER_API_KEY_FILE, or set \
                     server.require_key = false to let in anyone who can reach it"
                )));
            }
            None if is_exposed => {
                tracing::warn!(
                    "anyone who can reach {address} can use the model: server.require_key is false"
                );
            }
            None => {}
        }
        Ok(())
    }

    /// How a client on this machine reaches a server that listens on `address`.
    pub fn local_url(&self, mut address: SocketAddr) -> String {
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        self.url(address)
    }

    /// Whether a client on this machine would be asked for a key now.
    pub fn has_keys(&self) -> bool {
        !matches!(self.read_keys(), Ok(None))
    }

    pub fn url(&self, address: SocketAddr) -> String {
        format!("{}://{address}", if self.tls_certificate.is_some() { "https" } else { "http" })
    }

    /// Reads the file each time, so that a change holds from the next request on.
    pub(super) fn read_keys(&self) -> anyhow::Result<Option<Keys>> {
        match &self.keys {
            Some(file) if self.require_key != Some(false) => file.read(),
            _ => Ok(None),
        }
    }

    /// Says who is calling, or why they may not.
    fn admit(&self, headers: &HeaderMap, peer: Peer) -> Result<Caller, ApiError> {
        let known = self.read_keys().map_err(|error| {
            tracing::error!("{error:#}");
            ApiError::unavailable("keys_unreadable", "the server cannot read its API keys; its log says why")
        })?;
        if known.is_none() && !self.require_key.unwrap_or(is_exposed(peer.listener)) {
            browser::check(headers, self)?;
            return Ok(match offered_keys(headers).next() {
                Some(key) => Caller::UncheckedKey { hash: keys::hash(key) },
                None => Caller::Address(peer.address),
            });
        }
        let known = known.unwrap_or_default();
        if let Some(key) = offered_keys(headers).find_map(|secret| known.with_secret(secret)) {
            return Ok(Caller::CheckedKey(key.clone()));
        }
        let (code, problem) = match offered_keys(headers).next() {
            Some(_) => ("invalid_api_key", "this API key is wrong or was revoked"),
            None => {
                ("missing_api_key", "send an API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`")
            }
        };
        let message = format!(
            "{problem}; on the server, `sudo gptoss key` lists the keys, and `sudo gptoss key show NAME` prints one"
        );
        Err(ApiError::new(StatusCode::UNAUTHORIZED, code, message))
    }
}

fn is_exposed(listener: SocketAddr) -> bool {
    !listener.ip().to_canonical().is_loopback()
}

/// Some clients send a placeholder in one header and the key in the other.
fn offered_keys(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let value = |name| headers.get(name).map(|value| value.as_bytes().trim_ascii());
    let bearer = value(header::AUTHORIZATION.as_str()).and_then(|value| {
        let (scheme, key) = value.split_at_checked("Bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"Bearer ").then_some(key.trim_ascii())
    });
    [bearer, value("x-api-key")].into_iter().flatten().filter(|key| !key.is_empty())
}

/// The middleware before every route, so that a new route is closed unless it is named here. A request
/// that it admits goes on to [`metering`].
pub async fn guard(
    State(server): State<HttpServer>,
    Extension(peer): Extension<Peer>,
    Extension(place): Extension<Arc<Place>>,
    Extension(log): Extension<RequestLog>,
    request: Request,
    next: Next,
) -> Response {
    let access = server.access();
    let headers = request.headers();
    let origin = browser::listed_origin(headers, &access).cloned();
    let is_preflight =
        request.method() == Method::OPTIONS && headers.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD);
    let is_public = request.uri().path() == "/health" || page::has(request.uri().path());
    let mut response = if is_preflight {
        browser::preflight(headers, &access)
    } else if is_public {
        next.run(request).await
    } else {
        let caller = access.admit(headers, peer);
        let answer = async {
            let caller = caller?;
            log.set_key_name(caller.key_name());
            place.admit(&caller)?;
            let memory = RequestMemory::new(server.api.slot().clone(), caller.queue_name());
            let ledger = server.api.ledger();
            let response =
                metering::run(ledger, caller, memory.clone(), peer.address, log, request, next).await?;
            outgoing::charge(response, memory, place)
        };
        answer.await.into_response()
    };
    let is_unauthorized = response.status() == StatusCode::UNAUTHORIZED;
    let headers = response.headers_mut();
    if is_unauthorized {
        headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    if !access.origins.is_empty() {
        headers.append(header::VARY, HeaderValue::from_static("origin"));
    }
    if let Some(origin) = origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
    }
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offered(name: &'static str, value: &str) -> Vec<Vec<u8>> {
        let headers = [(header::HeaderName::from_static(name), value.parse().unwrap())];
        offered_keys(&headers.into_iter().collect()).map(Vec::from).collect()
    }

    #[test]
    fn a_key_is_found_however_it_is_sent_and_an_empty_one_is_none() {
        for (name, value) in
            [("authorization", "Bearer abc"), ("authorization", "bearer  abc "), ("x-api-key", "abc")]
        {
            assert_eq!(offered(name, value), [b"abc"], "{value}");
        }
        for (name, value) in
            [("authorization", "Bearer "), ("authorization", "Basic YTpi"), ("x-api-key", "")]
        {
            assert!(offered(name, value).is_empty(), "{value}");
        }
    }

    #[test]
    fn only_loopback_may_start_without_a_key_or_the_setting() {
        let starts = |require_key, address: &str| {
            Access { require_key, ..Access::default() }.check(address.parse().unwrap()).is_ok()
        };
        for address in ["127.0.0.2:1", "[::1]:1", "[::ffff:127.0.0.1]:1"] {
            assert_eq!([None, Some(false), Some(true)].map(|key| starts(key, address)), [true, true, false]);
        }
        for address in ["0.0.0.0:1", "[::]:1", "192.0.2.1:1"] {
            assert_eq!([None, Some(false), Some(true)].map(|key| starts(key, address)), [false, true, false]);
        }
    }

    #[test]
    fn beyond_loopback_a_file_of_keys_that_has_gone_lets_nobody_in() {
        let folder = tempfile::tempdir().unwrap();
        let access = Access { keys: Some(KeyFile(folder.path().join("keys"))), ..Access::default() };
        let admits = |listener: &str| {
            let peer = Peer { address: [127, 0, 0, 1].into(), listener: listener.parse().unwrap() };
            access.admit(&HeaderMap::new(), peer).is_ok()
        };
        assert_eq!([admits("127.0.0.1:1"), admits("0.0.0.0:1")], [true, false]);
    }
}

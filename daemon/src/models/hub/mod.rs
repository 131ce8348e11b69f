//! A client for the Hugging Face hub. It lists what a repository holds, and downloads its files.

mod download;
mod headers;
mod listing;
mod proxy;
mod retry;
mod variables;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use reqwest::blocking::{Client, Response};
use reqwest::header::{self, HeaderMap, HeaderValue};
use reqwest::{Proxy, StatusCode};
use url::Url;

pub use listing::{Listing, RemoteFile};
use retry::Failure;
use variables::Token;
pub use variables::{callers_home, hugging_face_cache};

use crate::http_client::{self, is_https, redacted, root_cause};
use crate::settings::Environment;

const MAX_REDIRECTS: usize = 10;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);

pub struct Hub {
    endpoint: Url,
    token: Option<Token>,
    /// The hub has refused a saved token, which is therefore no longer sent.
    is_token_dropped: AtomicBool,
    stall_timeout: Duration,
    /// Holds the proxy variables.
    environment: Environment,
}

impl Hub {
    pub fn new(environment: &Environment) -> anyhow::Result<Self> {
        let is_offline = variables::is_true(environment, "HF_HUB_OFFLINE");
        ensure!(!is_offline, "HF_HUB_OFFLINE forbids downloads; unset it");
        Ok(Self {
            endpoint: variables::endpoint(environment)?,
            stall_timeout: variables::stall_timeout(environment)?,
            token: variables::token(environment)?,
            is_token_dropped: AtomicBool::new(false),
            environment: environment.clone(),
        })
    }

    fn url(&self, path: &str) -> Url {
        http_client::below(&self.endpoint, path)
    }

    /// Whether `url` is on the hub itself, and not on a storage host that the hub redirects to.
    fn is_on_hub(&self, url: &Url) -> bool {
        url.origin() == self.endpoint.origin()
    }

    fn token_to_send(&self) -> Option<&Token> {
        self.token.as_ref().filter(|_| !self.is_token_dropped.load(Ordering::Relaxed))
    }

    /// Asks for the bytes in `range`, which is spelt as in HTTP, or for all. It follows redirects itself, because each
    /// hop has its own proxy and only the hub may see the token.
    fn get(&self, url: &Url, range: Option<&str>) -> Result<Response, Failure> {
        let mut url = url.clone();
        for _ in 0..MAX_REDIRECTS {
            let saved_token = self.token_to_send().filter(|token| token.file.is_some());
            let mut response = self.send(&url, range)?;
            // The hub refuses an expired token even for a public model, and nobody asked for a saved one to be sent.
            if let Some(token) = saved_token
                && response.status() == StatusCode::UNAUTHORIZED
                && self.is_on_hub(&url)
            {
                tracing::warn!(
                    "the hub refuses {token}, so the pull goes on without it; `hf auth login` renews it"
                );
                self.is_token_dropped.store(true, Ordering::Relaxed);
                response = self.send(&url, range)?;
            }
            let status = response.status();
            match header_text(&response, header::LOCATION) {
                Some(location) if status.is_redirection() => url = follow(&url, location)?,
                _ if status.is_success() => return Ok(response),
                _ => return Err(self.refusal(&url, &response)),
            }
        }
        Err(anyhow!("{} redirects in a circle; check HF_ENDPOINT", redacted(&url)).into())
    }

    fn send(&self, url: &Url, range: Option<&str>) -> Result<Response, Failure> {
        let mut request = self.client_for(url)?.get(url.clone());
        if let Some(token) = self.token_to_send()
            && self.is_on_hub(url)
        {
            let mut bearer = HeaderValue::try_from(format!("Bearer {}", token.text))
                .with_context(|| format!("{token} is not valid"))?;
            bearer.set_sensitive(true);
            // `headers` replaces the header that a password in the URL gives, where `bearer_auth` would add one.
            request = request.headers(HeaderMap::from_iter([(header::AUTHORIZATION, bearer)]));
        }
        if let Some(range) = range {
            request = request.header(header::RANGE, format!("bytes={range}"));
        }
        request.send().map_err(|error| {
            if http_client::is_untrusted_certificate(&error) {
                return untrusted(url, &error).into();
            }
            let host = url.origin().ascii_serialization();
            Failure::transient(anyhow!("cannot reach {host}: {}", root_cause(&error)))
        })
    }

    /// A pull makes only a few dozen requests, so each can have a client of its own, with its own proxy.
    fn client_for(&self, url: &Url) -> anyhow::Result<Client> {
        let proxy = proxy::for_url(&self.environment, url)?;
        let needs_tls = is_https(url) || proxy.as_ref().is_some_and(is_https);
        // A blocking client applies its timeout to each read, so a long download that keeps moving never hits it.
        let mut builder = http_client::builder(needs_tls).timeout(self.stall_timeout);
        if let Some(proxy) = proxy {
            builder = builder.proxy(Proxy::all(proxy)?);
        }
        // Building fails when the system has no certificates at all.
        builder.build().map_err(|error| untrusted(url, &error))
    }

    /// Explains a status that is neither a success nor a redirect.
    fn refusal(&self, url: &Url, response: &Response) -> Failure {
        let status = response.status();
        let is_on_hub = self.is_on_hub(url);
        let mut answer = format!("{} answered {status}", redacted(url));
        if let Some(message) = header_text(response, "x-error-message") {
            answer += &format!(" ({message:?})");
        }
        if is_on_hub && status == StatusCode::TOO_MANY_REQUESTS && self.token_to_send().is_none() {
            answer += ", and allows more with a token in HF_TOKEN";
        }
        let cure = match (status.as_u16(), &self.token) {
            (408 | 429 | 500.., _) => {
                return Failure::Transient { error: anyhow!(answer), retry_after: retry_after(response) };
            }
            (400, _) if !is_on_hub => "a file of over 50 GB takes `hf download`, and then `gptoss import`",
            _ if !is_on_hub => "pull again later",
            (401 | 403 | 404, None) => {
                "check the name; a private or gated model needs a token in HF_TOKEN, which sudo keeps only with \
                 --preserve-env=HF_TOKEN"
            }
            (401, Some(token)) => &format!("check the name, and that {token} is valid"),
            (403 | 404, Some(token)) => {
                &format!("check the name, and that {token} gives access to the model")
            }
            _ => "check HF_ENDPOINT",
        };
        Failure::Permanent(anyhow!("{answer}; {cure}"))
    }
}

/// Resolves a redirect or a link against the URL that gave it. It refuses to go from HTTPS to plain HTTP.
fn follow(from: &Url, location: &str) -> anyhow::Result<Url> {
    let next = from.join(location).ok().filter(http_client::is_http_or_https);
    let next = next.with_context(|| format!("{} leads to no URL; check HF_ENDPOINT", redacted(from)))?;
    ensure!(
        is_https(&next) || !is_https(from),
        "{} leads to {}, which is not encrypted; check HF_ENDPOINT and any proxy",
        redacted(from),
        redacted(&next)
    );
    Ok(next)
}

fn untrusted(url: &Url, error: &reqwest::Error) -> anyhow::Error {
    let cure = "add its authority to the system's certificates, or name it in SSL_CERT_FILE";
    anyhow!("cannot trust {}: {}; {cure}", url.origin().ascii_serialization(), root_cause(error))
}

fn header_text(response: &Response, name: impl header::AsHeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

/// The delay that the server asks for before a retry.
fn retry_after(response: &Response) -> Option<Duration> {
    let seconds = header_text(response, header::RETRY_AFTER).or_else(|| seconds_until_new_quota(response))?;
    Some(Duration::from_secs(seconds.parse().ok()?).min(MAX_RETRY_AFTER))
}

/// With status 429 the hub names the end of its quota's window, as `RateLimit: "api";r=0;t=SECONDS`.
fn seconds_until_new_quota(response: &Response) -> Option<&str> {
    if response.status() != StatusCode::TOO_MANY_REQUESTS {
        return None;
    }
    header_text(response, "ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix("t="))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(text: &str) -> Url {
        http_client::parse_url(text).unwrap()
    }

    #[test]
    fn a_redirect_may_be_relative_but_may_not_drop_encryption() {
        let start = url("https://hub.test/a/b?q");
        for (location, expected) in [
            ("c", "https://hub.test/a/c"),
            ("/c?next=https://x", "https://hub.test/c?next=https://x"),
            ("//cdn.test/c", "https://cdn.test/c"),
            ("https://cdn.test:8443/c", "https://cdn.test:8443/c"),
        ] {
            assert_eq!(follow(&start, location).unwrap().as_str(), expected);
        }
        assert!(
            follow(&start, "http://hub.test/c").is_err() && follow(&start, "file:///etc/passwd").is_err()
        );
    }

    #[test]
    fn an_origin_is_its_scheme_host_and_port() {
        let hub = Hub::new(&[("HF_ENDPOINT", "https://hub.test")].into_iter().collect()).unwrap();
        assert!(hub.is_on_hub(&url("https://HUB.test:443/a")));
        for other in
            ["http://hub.test", "https://hub.test:8443", "https://cdn.hub.test", "https://hub.test@x.test"]
        {
            assert!(!hub.is_on_hub(&url(other)), "{other}");
        }
    }
}

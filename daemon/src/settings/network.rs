//! The types of the settings that say where the daemon can be reached, and by whom.

use std::net::{Ipv4Addr, SocketAddr};

use axum::http::Uri;
use strum::{IntoStaticStr, VariantArray};

use super::list_value::CheckedList;
use super::value::{Context, Invalid, Value};

/// The D-Bus on which the daemon takes commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Bus {
    System,
    Session,
    Off,
}

impl Value for SocketAddr {
    fn summary() -> String {
        "`ADDR:PORT`, or a port on loopback".into()
    }

    fn expected() -> String {
        "an IP address and a port, such as 127.0.0.1:8000, or 0.0.0.0:8000 for every address".into()
    }

    fn parse(text: &str, _: &Context) -> Result<Self, Invalid> {
        let text = text.to_lowercase();
        let address = text.strip_prefix("http://").unwrap_or(&text).trim_end_matches('/');
        let without_localhost = address.strip_prefix("localhost:").unwrap_or(address);
        match without_localhost.parse::<u16>() {
            Ok(port) => Ok((Ipv4Addr::LOCALHOST, port).into()),
            Err(_) => address.parse().map_err(|_| Invalid::Unexpected),
        }
    }
}

/// Host names, in lower case.
#[derive(Clone, Debug, PartialEq)]
pub struct Hosts(pub Vec<String>);

impl CheckedList for Hosts {
    const EXPECTED: &'static str =
        "a list of host names in ASCII, without a scheme or a port, such as spark.lan";

    fn check(entries: &[String]) -> Result<Self, String> {
        normalize_all::<Self>(entries, normalize_host).map(Self)
    }
}

/// Web origins as a browser writes them, or `*`.
#[derive(Clone, Debug, PartialEq)]
pub struct Origins(pub Vec<String>);

impl CheckedList for Origins {
    const EXPECTED: &'static str =
        "*, or a list of origins without a path, such as https://chat.example:8443";

    fn check(entries: &[String]) -> Result<Self, String> {
        normalize_all::<Self>(entries, normalize_origin).map(Self)
    }
}

/// Each is `HOST:PORT`.
#[derive(Clone, Debug, PartialEq)]
pub struct Workers(pub Vec<String>);

impl CheckedList for Workers {
    const SUMMARY: &'static str = "list of `HOST:PORT`";
    const EXPECTED: &'static str = "a list of different hosts with their ports, such as spark2:8100";

    fn check(entries: &[String]) -> Result<Self, String> {
        let addresses = normalize_all::<Self>(entries, normalize_address)?;
        match addresses.iter().enumerate().find(|(index, address)| addresses[..*index].contains(address)) {
            Some((_, address)) => {
                Err(format!("name {address} once; its own parallel.gpus says how many GPUs it offers"))
            }
            None => Ok(Self(addresses)),
        }
    }
}

fn normalize_address(text: &str) -> Option<String> {
    if let Ok(address) = text.parse::<SocketAddr>() {
        return Some(address.to_string());
    }
    let (host, port) = text.split_once(':')?;
    let host = normalize_host(host).filter(|host| !host.is_empty())?;
    Some(format!("{host}:{}", port.parse::<u16>().ok()?))
}

fn normalize_all<List: CheckedList>(
    entries: &[String],
    normalize: fn(&str) -> Option<String>,
) -> Result<Vec<String>, String> {
    let normalized: Option<_> = entries.iter().map(|entry| normalize(&entry.to_lowercase())).collect();
    normalized.ok_or_else(|| format!("write {}", List::EXPECTED))
}

fn normalize_host(text: &str) -> Option<String> {
    let is_name = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    is_name.then(|| text.trim_end_matches('.').to_owned())
}

/// A browser leaves the scheme's default port out of its `Origin` header, so this does too.
fn normalize_origin(text: &str) -> Option<String> {
    if text == "*" {
        return Some(text.into());
    }
    let uri: Uri = text.parse().ok()?;
    let scheme = uri.scheme_str()?;
    let authority = match (scheme, uri.port_u16()) {
        ("http", Some(80)) | ("https", Some(443)) => uri.host()?,
        _ => uri.authority()?.as_str(),
    };
    let is_only_an_origin = uri.path() == "/" && text.is_ascii() && !text.contains(['*', '@', '?', '#']);
    is_only_an_origin.then(|| format!("{scheme}://{authority}"))
}

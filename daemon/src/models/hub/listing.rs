//! The files in the root of one revision of a repository, with their sizes and hashes.

use std::io::Read;

use anyhow::{Context, anyhow, bail, ensure};
use reqwest::header;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use url::Url;

use super::retry::{Backoff, Failure};
use super::{Hub, follow, header_text};
use crate::http_client::{redacted, root_cause};
use crate::settings::Repository;

const MAX_PAGE_BYTES: u64 = 16 << 20;
const MAX_PAGES: usize = 100;
const SHA1_DIGITS: usize = 40;
const SHA256_DIGITS: usize = 64;

pub struct Listing {
    pub repository: Repository,
    /// A commit, so that a push during a pull cannot mix two versions.
    pub revision: String,
    entries: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    #[serde(default)]
    size: u64,
    #[serde(default)]
    oid: String,
    lfs: Option<LfsPointer>,
}

#[derive(Deserialize)]
struct LfsPointer {
    oid: String,
    size: u64,
}

/// A file whose name is safe in a folder and in a URL.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RemoteFile {
    pub name: String,
    pub size: u64,
    #[serde(flatten)]
    pub hash: Hash,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hash {
    Sha256(String),
    /// The SHA-1 of a header and the contents, which is all that the hub gives for a small file.
    GitBlob(String),
}

impl RemoteFile {
    pub fn is_plain_name(name: &str) -> bool {
        (1..=200).contains(&name.len())
            && !name.starts_with(['.', '-'])
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    }
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl Listing {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|entry| entry.path.as_str())
    }

    pub fn has(&self, name: &str) -> bool {
        self.names().any(|other| other == name)
    }

    pub fn file(&self, name: &str) -> anyhow::Result<RemoteFile> {
        let repository = &self.repository;
        ensure!(
            RemoteFile::is_plain_name(name),
            "{repository} names the file {name:?}, which is no plain name"
        );
        let entry = self.entries.iter().find(|entry| entry.path == name);
        let entry =
            entry.with_context(|| format!("{repository} has no {name}, so it is not a whole checkpoint"))?;
        let (size, hash) = match &entry.lfs {
            Some(lfs) if is_hex(&lfs.oid, SHA256_DIGITS) => (lfs.size, Hash::Sha256(lfs.oid.clone())),
            None if is_hex(&entry.oid, SHA1_DIGITS) => (entry.size, Hash::GitBlob(entry.oid.clone())),
            _ => bail!(
                "the hub gives no hash for {name}; if {repository} is gated, get access and set HF_TOKEN"
            ),
        };
        ensure!(size < 1 << 50, "the hub gives an absurd size for {name}; check HF_ENDPOINT");
        Ok(RemoteFile { name: name.to_owned(), size, hash })
    }

    pub(super) fn path_of(&self, file: &RemoteFile) -> String {
        format!("{}/resolve/{}/{}", self.repository, self.revision, file.name)
    }
}

/// One answer of the hub's API.
struct Page<Contents> {
    contents: Contents,
    /// The link to the next page, which may be relative.
    next: Option<String>,
}

impl Hub {
    /// Lists the files of `revision`, which is a branch or a commit.
    pub fn list(&self, repository: &Repository, revision: &'static str) -> anyhow::Result<Listing> {
        let commit = self.resolve(repository, revision)?;
        let mut entries = Vec::new();
        let mut url = self.url(&format!("api/models/{repository}/tree/{commit}"));
        for _ in 0..MAX_PAGES {
            let page: Page<Vec<Entry>> = self.fetch_page(&url)?;
            entries.extend(page.contents.into_iter().filter(|entry| entry.kind == "file"));
            match page.next {
                Some(link) => url = follow(&url, &link)?,
                None => return Ok(Listing { repository: repository.clone(), revision: commit, entries }),
            }
        }
        bail!("the list of the files in {repository} has no end; check HF_ENDPOINT")
    }

    /// The hash of the commit that `revision` names.
    fn resolve(&self, repository: &Repository, revision: &str) -> anyhow::Result<String> {
        #[derive(Deserialize)]
        struct Commit {
            sha: String,
        }
        let url = self.url(&format!("api/models/{repository}/revision/{revision}"));
        let Commit { sha } = self.fetch_page(&url)?.contents;
        ensure!(is_hex(&sha, SHA1_DIGITS), "the hub names no commit for {repository}; check HF_ENDPOINT");
        Ok(sha)
    }

    fn fetch_page<Contents: DeserializeOwned>(&self, url: &Url) -> anyhow::Result<Page<Contents>> {
        Backoff::SHORT.retry(|| self.try_fetch_page(url))
    }

    fn try_fetch_page<Contents: DeserializeOwned>(&self, url: &Url) -> Result<Page<Contents>, Failure> {
        let response = self.get(url, None)?;
        let next = header_text(&response, header::LINK).and_then(next_link);
        let url = redacted(url);
        let mut body = Vec::new();
        if let Err(error) = response.take(MAX_PAGE_BYTES).read_to_end(&mut body) {
            return Err(Failure::transient(anyhow!("cannot read {url}: {}", root_cause(&error))));
        }
        let contents = serde_json::from_slice(&body).map_err(|_| {
            anyhow!("{url} does not answer as the hub does; check HF_ENDPOINT, and any network login page")
        })?;
        Ok(Page { contents, next })
    }
}

/// Finds the target of `rel="next"` in a `Link` header.
fn next_link(header: &str) -> Option<String> {
    header.split('<').find_map(|link| {
        let (target, parameters) = link.split_once('>')?;
        parameters.replace('"', "").contains("rel=next").then(|| target.to_owned())
    })
}

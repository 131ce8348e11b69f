//! A Hugging Face hub on loopback, with one tiny model under every name, that misbehaves on request.
//!
//! Like the real one it pages its listings, and redirects small files to itself and large ones to another origin.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use gptoss_tests::stand_in::Tiny;
use serde_json::{Value, json};
use sha2::Digest;

use crate::user::names_in;

pub const SHARD: &str = "model-00001-of-00002.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
const PAGE: usize = 4;

pub type Files = BTreeMap<String, Vec<u8>>;

pub static CHECKPOINT: LazyLock<Files> = LazyLock::new(|| files_in(Tiny::Basic.temporary().path()));

pub fn files_in(folder: &Path) -> Files {
    names_in(folder)
        .into_iter()
        .map(|name| (name.clone(), std::fs::read(folder.join(name)).unwrap()))
        .collect()
}

/// What happens to one request for [`SHARD`].
#[derive(Clone, Copy)]
pub enum Fault {
    /// Closes the connection after this many bytes.
    Cut(usize),
    /// Sends this many bytes, and then nothing until the client leaves.
    Stall(usize),
    Corrupt,
    IgnoreRange,
    WrongRange,
    Status(u16),
}

#[derive(Clone, Debug)]
pub struct Request {
    pub is_to_storage: bool,
    pub path: String,
    pub offset: usize,
    /// Only a request for a file's header says where to stop.
    pub last_byte: Option<usize>,
    pub token: Option<String>,
}

#[derive(Default)]
pub struct State {
    pub files: Files,
    pub commit: String,
    /// Makes the model private. Any other token is refused, as an expired one is, even for a public model.
    pub token: Option<String>,
    /// What the listing says of the size of [`SHARD`].
    pub claimed_size: Option<u64>,
    pub faults: VecDeque<Fault>,
    pub requests: Vec<Request>,
    storage: String,
}

pub struct MockHub {
    pub url: String,
    state: Arc<Mutex<State>>,
}

/// Runs `handle` on a thread for each connection, and gives the address.
pub fn listen(handle: impl Fn(TcpStream) -> io::Result<()> + Clone + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let handle = handle.clone();
            std::thread::spawn(move || handle(stream));
        }
    });
    address
}

/// A request's lines, up to the blank one.
pub fn read_head(stream: &mut impl Read) -> Vec<String> {
    BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect()
}

impl MockHub {
    pub fn new() -> Self {
        Self::start(None)
    }

    pub fn start(tls: Option<Arc<rustls::ServerConfig>>) -> Self {
        let mut files = CHECKPOINT.clone();
        for unneeded in ["README.md", "tokenizer.json", "other.safetensors", "original/model.safetensors"] {
            files.insert(unneeded.into(), b"unneeded".into());
        }
        let state = Arc::new(Mutex::new(State { files, commit: "a".repeat(40), ..State::default() }));
        let [url, storage] = [false, true].map(|is_storage| {
            let state = state.clone();
            let tls = tls.clone();
            let scheme = if tls.is_some() { "https" } else { "http" };
            let address = listen(move |stream| match tls.clone() {
                None => answer(stream, &state, is_storage),
                Some(tls) => {
                    let connection = rustls::ServerConnection::new(tls).unwrap();
                    answer(rustls::StreamOwned::new(connection, stream), &state, is_storage)
                }
            });
            format!("{scheme}://{address}")
        });
        state.lock().unwrap().storage = storage;
        Self { url, state }
    }

    pub fn with_faults(faults: &[Fault]) -> Self {
        let hub = Self::new();
        hub.state().faults.extend(faults);
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Where each fetch from storage of a file whose name ends in `name` started, but for those of its header.
    pub fn offsets(&self, name: &str) -> Vec<usize> {
        let state = self.state();
        let fetches =
            state.requests.iter().filter(|request| request.is_to_storage && request.path.ends_with(name));
        fetches.filter(|request| request.last_byte.is_none()).map(|request| request.offset).collect()
    }
}

#[derive(Default)]
struct Reply {
    status: u16,
    header: String,
    body: Vec<u8>,
    fault: Option<Fault>,
}

fn answer(mut stream: impl Read + Write, state: &Mutex<State>, is_to_storage: bool) -> io::Result<()> {
    let head = read_head(&mut stream);
    let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else { return Ok(()) };
    let header = |start: &str| head.iter().find_map(|line| line.strip_prefix(start));
    let range = header("range: bytes=").and_then(|range| range.split_once('-'));
    let request = Request {
        is_to_storage,
        path: path.into(),
        offset: range.map_or(0, |(first, _)| first.parse().unwrap()),
        last_byte: range.and_then(|(_, last)| last.parse().ok()),
        token: header("authorization: Bearer ").map(String::from),
    };
    let Reply { status, header, body, fault } = state.lock().unwrap().reply(request);
    write!(
        stream,
        "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n{header}\r\n",
        body.len()
    )?;
    match fault {
        Some(Fault::Cut(count)) => stream.write_all(&body[..count]),
        Some(Fault::Stall(count)) => {
            stream.write_all(&body[..count]).and_then(|()| stream.read_exact(&mut [0]))
        }
        _ => stream.write_all(&body).and_then(|()| stream.flush()),
    }
}

fn is_large(name: &str) -> bool {
    name.ends_with(".safetensors") || name.ends_with(".gguf")
}

impl State {
    fn reply(&mut self, request: Request) -> Reply {
        self.requests.push(request.clone());
        let bare = |status, header| Reply { status, header, ..Reply::default() };
        let json = |body: Value, header| Reply { body: body.to_string().into(), ..bare(200, header) };
        let (path, page) = request.path.split_once("?page=").unwrap_or((&request.path, "0"));
        match path.split('/').skip(1).collect::<Vec<_>>()[..] {
            _ if !request.is_to_storage && request.token != self.token => bare(401, "".into()),
            ["api", "models", _, _, "revision", name] if name == "main" || name == self.commit => {
                json(json!({"sha": self.commit}), "".into())
            }
            ["api", "models", _, _, "tree", commit] if commit == self.commit => {
                let entries = self.entries();
                let next = page.parse::<usize>().unwrap() + 1;
                let link = (next * PAGE < entries.len())
                    .then(|| format!("Link: <{path}?page={next}>; rel=\"next\"\r\n"));
                json(json!(entries.chunks(PAGE).nth(next - 1)), link.unwrap_or_default())
            }
            [_, _, "resolve", commit, name] if commit == self.commit => {
                let origin = if is_large(name) { &self.storage } else { "" };
                bare(302, format!("Location: {origin}/blobs/{name}\r\n"))
            }
            ["blobs", name] => match request.last_byte {
                Some(last) => Reply {
                    body: self.files[name][..self.files[name].len().min(last + 1)].into(),
                    ..bare(206, "".into())
                },
                None => self.blob(name, request.offset),
            },
            _ => bare(404, "".into()),
        }
    }

    fn entries(&self) -> Vec<Value> {
        let entry = |(name, bytes): (&String, &Vec<u8>)| {
            let claimed_size = if name == SHARD { self.claimed_size } else { None };
            let size = claimed_size.unwrap_or(bytes.len() as u64);
            if let Some((folder, _)) = name.split_once('/').filter(|(folder, _)| *folder == "original") {
                json!({"type": "directory", "path": folder, "oid": "0".repeat(40), "size": 0})
            } else if is_large(name) {
                let lfs = json!({"oid": format!("{:x}", sha2::Sha256::digest(bytes)), "size": size});
                json!({"type": "file", "path": name, "oid": "0".repeat(40), "size": size, "lfs": lfs})
            } else {
                let hash = sha1::Sha1::new().chain_update(format!("blob {size}\0")).chain_update(bytes);
                json!({"type": "file", "path": name, "oid": format!("{:x}", hash.finalize()), "size": size})
            }
        };
        self.files.iter().map(entry).collect()
    }

    fn blob(&mut self, name: &str, offset: usize) -> Reply {
        let fault = if name == SHARD { self.faults.pop_front() } else { None };
        let offset = match fault {
            Some(Fault::IgnoreRange) => 0,
            Some(Fault::WrongRange) => offset + 1,
            _ => offset,
        };
        let whole = self.files[name].len();
        let mut body = self.files[name][offset..].to_vec();
        let (status, header) = match fault {
            Some(Fault::Status(429)) => (429, "RateLimit: \"resolvers\";r=0;t=0\r\n".into()),
            Some(Fault::Status(status)) => (status, "Retry-After: 0\r\n".into()),
            _ if offset > 0 => (206, format!("Content-Range: bytes {offset}-{}/{whole}\r\n", whole - 1)),
            _ => (200, String::new()),
        };
        if matches!(fault, Some(Fault::Corrupt)) {
            body[whole / 2] ^= 1;
        }
        Reply { status, header, body, fault }
    }
}

//! The binary under test: how it is started, what it logs, and what it answers.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{env, fs, thread};

use gptoss_kernels::cuda::Gpu;
use gptoss_tests::stand_in::Tiny;
use reqwest::blocking::{Client, Response};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

/// Only a hung check waits this long.
const PATIENCE: Duration = Duration::from_secs(600);

pub struct Rig {
    pub binary: PathBuf,
    folder: TempDir,
    pub gpu: Gpu,
    pub is_simulated: bool,
    /// The launches of a start without faults or tuning.
    pub clean_start: OnceLock<Vec<Launch>>,
}

pub struct Launch {
    pub kernel: String,
    pub in_graph: bool,
    /// Tells one layer's launch from another's.
    pub first_pointer: u64,
}

impl Rig {
    pub fn new(binary: &Path, gpu: Gpu) -> Self {
        let folder = tempfile::tempdir().unwrap();
        Tiny::ALL.iter().for_each(|tiny| tiny.write(&folder.path().join(tiny.name())).unwrap());
        let is_simulated = env::var_os("GPUSIM_GPU").is_some();
        Self { binary: binary.to_owned(), folder, gpu, is_simulated, clean_start: OnceLock::new() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// `settings` are parted by spaces: each is `key=value`, or `VARIABLE=value`.
    pub fn start(&self, command: &str, tiny: Tiny, settings: &str) -> Daemon {
        let mut process = Command::new(&self.binary);
        process.args(command.split(' ')).arg("--model").arg(self.path(tiny.name()));
        self.spawn(process, settings)
    }

    /// Starts `process`, whose last words run the binary, with the usual settings and then these.
    pub fn spawn(&self, mut process: Command, settings: &str) -> Daemon {
        env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"GPTOSS_")).for_each(
            |(name, _)| {
                process.env_remove(name);
            },
        );
        let launches = NamedTempFile::new().unwrap();
        process.env("XDG_CONFIG_HOME", self.path("config")).env("GPUSIM_LOG", launches.path());
        process.env("GPTOSS_CACHE_FOLDER", self.path("cache"));
        // A simulated GB10 has only its host's memory, which may be less than the reserve.
        // With a set placement and dtype, and no known answers, which random weights fail, every start makes the same launches.
        let usual = "server.listen=0 model.context=4096 memory.reserve=0 kernels.tune_seconds=0 scheduler.running=8 \
                     weights.placement=copied model.known_answers=false model.dense=int8";
        for setting in usual.split_whitespace().chain(settings.split_whitespace()) {
            match setting.split_once('=') {
                Some((variable, value)) if !variable.contains('.') => process.env(variable, value),
                _ => process.args(["--set", setting]),
            };
        }
        let (output, writer) = std::io::pipe().unwrap();
        let child = process.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer).spawn();
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            BufReader::new(output).lines().try_for_each(|line| sender.send(line.ok()?).ok())
        });
        let log = format!("{:?} with {settings}\n", Vec::from_iter(process.get_args()));
        Daemon { child: child.expect("the binary starts"), lines, log, launches, api: Api(String::new()) }
    }

    /// Serves `basic`, and returns when it is ready.
    pub fn serve(&self, settings: &str) -> Daemon {
        self.start("serve", Tiny::Basic, settings).ready()
    }

    /// The start must fail, with `words` in its log.
    #[track_caller]
    pub fn refuses(&self, settings: &str, words: &[&str]) {
        self.start("serve", Tiny::Basic, settings).ends(1, words);
    }
}

/// Killed when dropped.
pub struct Daemon {
    child: Child,
    lines: Receiver<String>,
    log: String,
    launches: NamedTempFile,
    pub api: Api,
}

impl Daemon {
    /// Reads on to the end of the log, or to the line that says it is ready, and then gives the address.
    fn read_log(&mut self) -> Option<String> {
        loop {
            let line = match self.lines.recv_timeout(PATIENCE) {
                Ok(line) => line,
                Err(RecvTimeoutError::Disconnected) => return None,
                Err(RecvTimeoutError::Timeout) => panic!("hung: {}", self.log),
            };
            self.log += &format!("{line}\n");
            if line.contains("INFO ready: ") {
                return line.rsplit(' ').next().map(String::from);
            }
        }
    }

    #[track_caller]
    pub fn ready(mut self) -> Self {
        self.api = Api(self.read_log().unwrap_or_else(|| panic!("never ready: {}", self.log)));
        self
    }

    /// Reads the log until a further line has `words`.
    #[track_caller]
    pub fn says(&mut self, words: &str) -> &mut Self {
        loop {
            let line =
                self.lines.recv_timeout(PATIENCE).unwrap_or_else(|_| panic!("never {words:?}: {}", self.log));
            self.log += &format!("{line}\n");
            if line.contains(words) {
                return self;
            }
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The processes of its ranks, in the order in which they were started.
    pub fn ranks(&self) -> Vec<u32> {
        let listed =
            Command::new("pgrep").args(["--parent", &self.id().to_string()]).output().unwrap().stdout;
        String::from_utf8(listed).unwrap().lines().map(|id| id.parse().unwrap()).collect()
    }

    #[track_caller]
    pub fn ends(&mut self, code: i32, words: &[&str]) -> &Self {
        assert!(self.read_log().is_none(), "it should not have become ready: {}", self.log);
        assert_eq!(self.child.wait().unwrap().code(), Some(code), "{}", self.log);
        self.said(words)
    }

    #[track_caller]
    pub fn said(&self, words: &[&str]) -> &Self {
        words.iter().for_each(|word| _ = self.line(word));
        self
    }

    #[track_caller]
    pub fn never_said(&self, word: &str) -> &Self {
        assert!(!self.log.contains(word), "{word:?} is in the log of {}", self.log);
        self
    }

    /// The last line with `word`, from that word on.
    #[track_caller]
    pub fn line(&self, word: &str) -> &str {
        let found = self.log.lines().skip(1).filter_map(|line| Some(&line[line.find(word)?..])).last();
        found.unwrap_or_else(|| panic!("{word:?} is not in the log of {}", self.log))
    }

    /// Those so far, if the GPU is simulated.
    pub fn launches(&self) -> Vec<Launch> {
        let log = fs::read_to_string(self.launches.path()).unwrap();
        let whole =
            log.split_inclusive('\n').filter(|line| line.ends_with('\n') && line.contains("\"kernel\":"));
        let launch = |line| {
            let event: Value = serde_json::from_str(line).unwrap();
            Launch {
                kernel: event["kernel"].as_str().unwrap().into(),
                in_graph: event["in_graph"] == true,
                first_pointer: event["first_pointer"].as_u64().unwrap(),
            }
        };
        whole.map(launch).collect()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        drop(self.child.kill());
        drop(self.child.wait());
    }
}

/// The address of a daemon's API.
pub struct Api(String);

fn client() -> Client {
    Client::builder().no_proxy().tls_certs_only([]).timeout(PATIENCE).build().unwrap()
}

impl Api {
    /// The decision on `subject` that the daemon's status shows.
    #[track_caller]
    pub fn decision(&self, subject: &str) -> Value {
        let answer = client().get(format!("{}/status", self.0.trim_end_matches("/v1"))).send().unwrap();
        let status: Value = answer.json().unwrap();
        let mut decisions = status["kernels"].as_array().into_iter().flatten();
        let found = decisions.find(|decision| decision["subject"] == subject);
        found.unwrap_or_else(|| panic!("{subject:?} is not in {status}")).clone()
    }

    fn send(&self, request: &Value) -> reqwest::Result<Response> {
        client().post(format!("{}/completions", self.0)).json(request).send()
    }

    /// The status and the body. `None` if the connection was cut.
    pub fn attempt(&self, request: &Value) -> Option<(u16, Value)> {
        let answer = self.send(request).ok()?;
        let status = answer.status().as_u16();
        Some((status, serde_json::from_slice(&answer.bytes().ok()?).unwrap()))
    }

    #[track_caller]
    pub fn complete(&self, request: &Value) -> Value {
        let (status, body) = self.attempt(request).expect("an answer");
        assert_eq!(status, 200, "{body}");
        body
    }

    /// The logprob of each token after the first, from one prompt.
    pub fn score(&self, tokens: &[u32]) -> Vec<f32> {
        let request =
            json!({"prompt": tokens, "max_tokens": 0, "echo": true, "logprobs": 0, "cache_prompt": false});
        let scores = logprobs(&self.complete(&request));
        assert_eq!(scores.len(), tokens.len() - 1);
        scores
    }

    /// The events of a streamed reply, as they come.
    pub fn stream(&self, request: &Value) -> impl Iterator<Item = Value> + use<> {
        let lines = BufReader::new(self.send(request).unwrap()).lines().map(Result::unwrap);
        lines.filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok())
    }

    /// Runs `work` while another reply is being written, so that each of its steps is a mixed batch.
    pub fn beside_a_stream<Done>(&self, work: impl FnOnce() -> Done) -> Done {
        let request =
            json!({"prompt": [1], "max_tokens": 1000, "ignore_eos": true, "seed": 1, "stream": true});
        let stream = || {
            let mut lines = BufReader::new(self.send(&request).unwrap()).lines();
            assert!(lines.next().unwrap().unwrap().contains("\"choices\""));
            lines
        };
        let mut lines = stream();
        let (working, finished) = mpsc::channel::<()>();
        thread::scope(|scope| {
            // A real GPU may reach the end of the stream before the work ends.
            scope.spawn(move || {
                while finished.try_recv() == Err(mpsc::TryRecvError::Empty) {
                    match lines.next() {
                        Some(line) => assert!(!line.unwrap().contains("\"error\"")),
                        None => lines = stream(),
                    }
                }
            });
            let _working = working;
            work()
        })
    }
}

pub fn logprobs(completion: &Value) -> Vec<f32> {
    let listed = completion["choices"][0]["logprobs"]["token_logprobs"].as_array().expect("logprobs");
    listed.iter().filter_map(Value::as_f64).map(|logprob| logprob as f32).collect()
}

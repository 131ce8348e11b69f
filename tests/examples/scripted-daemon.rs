//! `gptoss` on the scripted device, for the tests that are not written in Rust.
//!
//!     scripted-daemon FOLDER serve --model FOLDER ...
//!
//! It writes a checkpoint that uses o200k into FOLDER. Standard input is a socket to the test: each new
//! prompt goes there as a JSON string on one line, and what the model is to write comes back likewise.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Mutex;

use gptoss_engine::checkpoint::Checkpoint;
use gptoss_engine::options::Options;
use gptoss_engine::tokenizer::{self, Sources, Tokenizer};
use gptoss_engine::{LoadError, Model, generation_config};
use gptoss_tests::scripted::{Cue, Script};
use gptoss_tests::stand_in::Tiny;

const CONTEXT: usize = 131_072;
const REMEMBERED_TURNS: usize = 64;

fn main() -> ExitCode {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    let folder = PathBuf::from(arguments.remove(1));
    Tiny::Basic.write(&folder).expect("a folder to write in");
    // The stand-in's stop tokens go with its own vocabulary. In o200k those ids are text.
    for name in [tokenizer::FILE_NAME, generation_config::FILE_NAME] {
        std::fs::remove_file(folder.join(name)).expect("a file of the stand-in");
    }
    gptoss::commands::run_with(arguments, load_model)
}

fn load_model(_: &Checkpoint, options: &Options) -> Result<Model, LoadError> {
    let tokenizer = Tokenizer::o200k(&Sources::default()).expect("the built-in o200k");
    let script = Script::default();
    let mut model = script.model(&tokenizer, options.context.unwrap_or(CONTEXT));
    model.policy = options.policy;
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().expect("standard input"));
    let prompter = Mutex::new(Prompter { tokenizer, test: BufReader::new(socket), turns: VecDeque::new() });
    script.follow(move |sequence| {
        prompter.lock().unwrap().next_token(sequence).map_or(Cue::Fault("the test hung up"), Cue::Token)
    });
    Ok(model)
}

struct Turn {
    prompt: Vec<u32>,
    reply: Vec<u32>,
}

struct Prompter {
    tokenizer: Tokenizer,
    test: BufReader<UnixStream>,
    /// The newest first.
    turns: VecDeque<Turn>,
}

impl Prompter {
    fn next_token(&mut self, sequence: &[u32]) -> io::Result<u32> {
        let running = self.turns.iter().position(|turn| self.continues(turn, sequence));
        if running.is_none() {
            let reply = self.ask(sequence)?;
            self.turns.truncate(REMEMBERED_TURNS);
            self.turns.push_front(Turn { prompt: sequence.to_vec(), reply });
        }
        let Turn { prompt, reply } = &self.turns[running.unwrap_or(0)];
        // Where a mask put another token in the script's place, the script waits.
        let mut rest = reply.iter().peekable();
        for token in &sequence[prompt.len()..] {
            rest.next_if_eq(&token);
        }
        Ok(rest.next().copied().unwrap_or(self.tokenizer.controls().r#return))
    }

    /// Tells a reply under way from a later prompt of the same conversation, which has another speaker in it.
    fn continues(&self, turn: &Turn, sequence: &[u32]) -> bool {
        let Some(written @ [_, ..]) = sequence.strip_prefix(turn.prompt.as_slice()) else { return false };
        let has_ended = written.iter().any(|token| self.tokenizer.stop_tokens().contains(token));
        let has_other_speaker = written.windows(2).any(|pair| {
            pair[0] == self.tokenizer.controls().start && self.tokenizer.bytes(pair[1]) != b"assistant"
        });
        turn.reply.starts_with(written) || !(has_ended || has_other_speaker)
    }

    fn ask(&mut self, prompt: &[u32]) -> io::Result<Vec<u32>> {
        let spelled: Vec<u8> =
            prompt.iter().flat_map(|&id| self.tokenizer.spelling(id).into_owned()).collect();
        writeln!(self.test.get_mut(), "{}", serde_json::to_string(&String::from_utf8_lossy(&spelled))?)?;
        let mut line = String::new();
        self.test.read_line(&mut line)?;
        self.tokenizer.encode_with_controls(&serde_json::from_str::<String>(&line)?).map_err(io::Error::other)
    }
}

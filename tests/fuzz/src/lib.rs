//! What must hold of each parser, whatever its input. cargo-fuzz and a seeded test drive the same checks.

mod files;
mod handshake;
mod harmony;
mod imports;
pub mod mutation;
mod requests;

use std::path::Path;
use std::sync::{Arc, LazyLock};

use gptoss_engine::tokenizer::{Tokenizer, TokenizerFile};

pub struct Target {
    pub name: &'static str,
    /// Panics at a fault, and says whether the parser took the input.
    pub check: fn(&[u8]) -> bool,
    /// Inputs that it takes, for mutations to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 10] = [
    Target { name: "harmony", check: harmony::reply, seeds: harmony::replies },
    Target { name: "schema", check: harmony::schema, seeds: || lines(include_str!("../seeds/schema.jsonl")) },
    Target { name: "chat", check: requests::chat, seeds: || lines(include_str!("../seeds/chat.jsonl")) },
    Target {
        name: "responses",
        check: requests::responses,
        seeds: || lines(include_str!("../seeds/responses.jsonl")),
    },
    Target {
        name: "messages",
        check: requests::messages,
        seeds: || lines(include_str!("../seeds/messages.jsonl")),
    },
    Target { name: "settings", check: files::settings, seeds: files::settings_files },
    Target { name: "checkpoint", check: files::checkpoint, seeds: files::checkpoints },
    Target { name: "gguf", check: imports::gguf, seeds: imports::ggufs },
    Target { name: "adapter", check: imports::adapter, seeds: imports::adapters },
    Target { name: "handshake", check: handshake::greeting, seeds: handshake::greetings },
];

/// A token for each byte.
static TOKENIZER: LazyLock<Arc<Tokenizer>> =
    LazyLock::new(|| Arc::new(TokenizerFile::byte_level().build(Path::new("bytes")).unwrap()));

fn lines(text: &str) -> Vec<Vec<u8>> {
    text.lines().map(Vec::from).collect()
}

#[test]
fn every_parser_takes_its_seeds_and_withstands_their_mutations() {
    for Target { name, check, seeds } in TARGETS {
        let seeds = seeds();
        let mut taken = 0;
        for seed in &seeds {
            assert!(check(seed), "{name} refused {}", String::from_utf8_lossy(seed));
        }
        const ROUNDS: usize = 400;
        for (round, seed) in (0..ROUNDS as u32).zip(seeds.iter().cycle()) {
            let input = mutation::mutate(seed, round);
            let outcome = std::panic::catch_unwind(|| check(&input));
            taken += usize::from(outcome.unwrap_or_else(|_| panic!("{name}: {}", input.escape_ascii())));
        }
        assert!((1..ROUNDS).contains(&taken), "{name} took {taken} mutations, so they prove little");
    }
}

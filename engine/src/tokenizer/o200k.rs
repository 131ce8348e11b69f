//! Finds and verifies the vocabulary of gpt-oss, without the network.

use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

use super::{Controls, Splitter, Tokenizer, TokenizerError, Vocabulary, read_if_present};

pub(super) const SHA256: &str = "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d";
/// The name that tiktoken caches the file under: the SHA-1 of its download address.
const CACHED_NAME: &str = "fb374d419588a4632f3f557e76b4b70aebbca790";
const PLAIN_NAME: &str = "o200k_base.tiktoken";

const TEXT_TOKENS: u32 = 199_998;
const ALL_TOKENS: usize = 201_088;
const START_OF_TEXT: (&str, u32) = ("<|startoftext|>", 199_998);
const CONTROLS: Controls = Controls {
    end_of_text: 199_999,
    r#return: 200_002,
    constrain: 200_003,
    channel: 200_005,
    start: 200_006,
    end: 200_007,
    message: 200_008,
    call: 200_012,
};

/// Folders that may hold o200k, in the order that they are tried.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    /// `TIKTOKEN_RS_CACHE_DIR`.
    pub tiktoken_cache: Option<PathBuf>,
    /// The cache folder of gptoss.
    pub own_cache: Option<PathBuf>,
    /// `TIKTOKEN_ENCODINGS_BASE`.
    pub encodings_base: Option<PathBuf>,
}

impl Sources {
    fn paths(&self) -> impl Iterator<Item = PathBuf> {
        [
            (&self.tiktoken_cache, CACHED_NAME),
            (&self.own_cache, CACHED_NAME),
            (&self.encodings_base, PLAIN_NAME),
        ]
        .into_iter()
        .filter_map(|(folder, name)| Some(folder.as_ref()?.join(name)))
    }
}

pub(super) fn load(sources: &Sources) -> Result<Tokenizer, TokenizerError> {
    let mut absent = Vec::new();
    for path in sources.paths() {
        let Some(contents) = read_if_present(&path)? else {
            absent.push(path.display().to_string());
            continue;
        };
        let found = format!("{:x}", Sha256::digest(&contents));
        if found != SHA256 {
            return Err(TokenizerError::Corrupt { path, found });
        }
        let origin = format!("o200k from {} (SHA-256 verified)", path.display());
        return parse(&contents)
            .and_then(|tokens| assemble(tokens, origin))
            .map_err(|problem| TokenizerError::Invalid { path, problem });
    }
    let mut origin = "o200k from the built-in copy".to_owned();
    if !absent.is_empty() {
        origin += &format!(" (no file at {})", absent.join(" or "));
    }
    built_in().and_then(|tokens| assemble(tokens, origin)).map_err(TokenizerError::BuiltIn)
}

/// Each line is a token in base64 and its rank. The hash has proved that the ranks count up from zero.
fn parse(contents: &[u8]) -> Result<Vec<Vec<u8>>, String> {
    contents
        .split(u8::is_ascii_whitespace)
        .step_by(2)
        .take(TEXT_TOKENS as usize)
        .map(|token| BASE64_STANDARD.decode(token).map_err(|error| error.to_string()))
        .collect()
}

fn built_in() -> Result<Vec<Vec<u8>>, String> {
    let embedded = tiktoken_rs::o200k_base().map_err(|error| error.to_string())?;
    (0..TEXT_TOKENS).map(|id| embedded.decode_bytes(&[id]).map_err(|error| error.to_string())).collect()
}

fn assemble(mut tokens: Vec<Vec<u8>>, origin: String) -> Result<Tokenizer, String> {
    tokens.resize(ALL_TOKENS, Vec::new());
    Ok(Tokenizer {
        vocabulary: Vocabulary::new(tokens)?,
        splitter: Splitter::o200k()?,
        controls: CONTROLS,
        stop_tokens: CONTROLS.stop_tokens(),
        names: CONTROLS.named().into_iter().chain([START_OF_TEXT]).collect(),
        default_effort: None,
        bare_final_header: false,
        derived: Default::default(),
        origin,
    })
}

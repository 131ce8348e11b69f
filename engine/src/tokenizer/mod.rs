//! The tokenizer: text to token ids and back, in o200k or in the vocabulary that a checkpoint brings.

mod bpe;
mod declared;
mod file;
mod limit;
mod o200k;
mod split;

use std::any::Any;
use std::borrow::Cow;
use std::fmt;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use crate::checkpoint::CheckpointError;
use crate::effort::Effort;
use bpe::Vocabulary;
pub use declared::{COMPARED_FILES, Spelling, bytes_of_spelling};
pub(crate) use declared::{GENERATION_CONFIG, check_chat_template};
pub use file::{FILE_NAME, TokenizerFile};
pub use limit::EncodeLimit;
pub use o200k::Sources;
use split::Splitter;

/// The ids of the tokens that give a Harmony conversation its structure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Controls {
    pub start: u32,
    pub end: u32,
    pub message: u32,
    pub channel: u32,
    pub constrain: u32,
    pub call: u32,
    pub r#return: u32,
    pub end_of_text: u32,
}

impl Controls {
    /// `<|end|>` is not among them: it only ends a message.
    fn stop_tokens(&self) -> Arc<[u32]> {
        [self.r#return, self.call, self.end_of_text].into()
    }

    fn named(&self) -> [(&'static str, u32); 8] {
        [
            ("<|start|>", self.start),
            ("<|end|>", self.end),
            ("<|message|>", self.message),
            ("<|channel|>", self.channel),
            ("<|constrain|>", self.constrain),
            ("<|call|>", self.call),
            ("<|return|>", self.r#return),
            ("<|endoftext|>", self.end_of_text),
        ]
    }
}

#[derive(Debug, thiserror::Error)]
pub enum TokenizerError {
    #[error("cannot read the vocabulary {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error(
        "the vocabulary {} is corrupt: its SHA-256 is {found}, and that of o200k is {}. \
         Replace the file, or delete it to use the built-in copy",
        path.display(),
        o200k::SHA256
    )]
    Corrupt { path: PathBuf, found: String },
    #[error("the vocabulary {} is not valid: {problem}. Fetch or convert the checkpoint again", path.display())]
    Invalid { path: PathBuf, problem: String },
    #[error("the built-in o200k vocabulary cannot be loaded: {0}. Install gptoss again")]
    BuiltIn(String),
    #[error(transparent)]
    Declared(#[from] CheckpointError),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum EncodeError {
    /// Only a checkpoint's own split pattern can give this; o200k encodes any text.
    #[error(
        "this model's vocabulary cannot split the text ({0}). Shorten any very long run of like characters"
    )]
    Split(String),
    /// See [`EncodeLimit::max_tokens`].
    #[error("the text has at least {min_tokens} tokens. Shorten it")]
    TooLong { min_tokens: usize },
    /// See [`EncodeLimit::is_cancelled`].
    #[error("encoding was cancelled")]
    Cancelled,
}

pub struct Tokenizer {
    vocabulary: Vocabulary,
    splitter: Splitter,
    controls: Controls,
    stop_tokens: Arc<[u32]>,
    /// Every token that has a name instead of text: the controls, and o200k's `<|startoftext|>`.
    names: Vec<(&'static str, u32)>,
    default_effort: Option<Effort>,
    bare_final_header: bool,
    origin: String,
    /// See `derived`.
    derived: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Tokenizer {
    /// The tokenizer with the checkpoint's own vocabulary if `folder` holds one, or else o200k. It has the checkpoint's
    /// stop tokens, and fails if the checkpoint's other files ask for another tokenizer or chat template.
    pub fn for_checkpoint(folder: &Path, sources: &Sources) -> Result<Self, TokenizerError> {
        Self::with_vocabulary_of(folder, folder, sources)
    }

    /// As [`Self::for_checkpoint`], for an adapter in `folder` that takes its vocabulary from another.
    pub fn with_vocabulary_of(
        vocabulary_folder: &Path,
        folder: &Path,
        sources: &Sources,
    ) -> Result<Self, TokenizerError> {
        let path = vocabulary_folder.join(FILE_NAME);
        let mut tokenizer = match read_if_present(&path)? {
            Some(json) => file::load(&json, &path)?,
            None => {
                let o200k = Self::o200k(sources)?;
                o200k.check_declared_tokenizer(folder)?;
                o200k
            }
        };
        declared::check_declared_template(folder)?;
        tokenizer.add_declared_stop_tokens(folder)?;
        Ok(tokenizer)
    }

    /// The tokenizer of gpt-oss, with its vocabulary from the first of `sources` that has it, or else the
    /// built-in copy.
    pub fn o200k(sources: &Sources) -> Result<Self, TokenizerError> {
        o200k::load(sources)
    }

    /// Encodes ordinary text: whatever it spells, no control token comes out.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, EncodeError> {
        let mut tokens = Vec::with_capacity(text.len() / 4);
        self.encode_into(text, &mut tokens)?;
        Ok(tokens)
    }

    /// Like [`Self::encode`], appending to `tokens`.
    pub fn encode_into(&self, text: &str, tokens: &mut Vec<u32>) -> Result<(), EncodeError> {
        self.encode_within(text, tokens, EncodeLimit::NONE)
    }

    /// Like [`Self::encode_into`], but gives up as `limit` says. What `tokens` holds already counts towards it.
    pub fn encode_within(
        &self,
        text: &str,
        tokens: &mut Vec<u32>,
        limit: EncodeLimit,
    ) -> Result<(), EncodeError> {
        limit.check_cancelled()?;
        limit.check_length(tokens.len())?;
        let mut encoder = self.vocabulary.encoder(limit);
        self.splitter.split(text, |piece| encoder.encode(piece.as_bytes(), tokens))
    }

    /// Encodes a raw prompt, in which a name such as `<|start|>` means the control token.
    pub fn encode_with_controls(&self, text: &str) -> Result<Vec<u32>, EncodeError> {
        self.encode_with_controls_within(text, EncodeLimit::NONE)
    }

    /// Like [`Self::encode_with_controls`], but gives up as `limit` says.
    pub fn encode_with_controls_within(
        &self,
        text: &str,
        limit: EncodeLimit,
    ) -> Result<Vec<u32>, EncodeError> {
        let mut tokens = Vec::new();
        let mut done = 0;
        for (at, _) in text.match_indices("<|") {
            if let Some(&(name, id)) = self.names.iter().find(|(name, _)| text[at..].starts_with(name)) {
                self.encode_within(&text[done..at], &mut tokens, limit)?;
                tokens.push(id);
                done = at + name.len();
            }
        }
        self.encode_within(&text[done..], &mut tokens, limit)?;
        Ok(tokens)
    }

    /// A token's text, which may be part of a character. Empty for control, reserved and unknown ids.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.vocabulary.bytes(id)
    }

    /// How a token is shown on its own: its text, or a name such as `<|end|>` or `<|reserved_200013|>`.
    pub fn spelling(&self, id: u32) -> Cow<'_, [u8]> {
        match self.bytes(id) {
            [] => match self.names.iter().find(|&&(_, named)| named == id) {
                Some((name, _)) => Cow::Borrowed(name.as_bytes()),
                None => Cow::Owned(format!("<|reserved_{id}|>").into_bytes()),
            },
            text => Cow::Borrowed(text),
        }
    }

    /// The number of ids, with text or without. A model may have more rows than this.
    #[expect(clippy::len_without_is_empty, reason = "a vocabulary always holds the 256 bytes")]
    pub fn len(&self) -> usize {
        self.vocabulary.len()
    }

    pub fn controls(&self) -> &Controls {
        &self.controls
    }

    /// The tokens that end a reply: Harmony's three, and any that the checkpoint adds.
    pub fn stop_tokens(&self) -> Arc<[u32]> {
        self.stop_tokens.clone()
    }

    /// The effort that the checkpoint asks for when nobody else names one.
    pub fn default_effort(&self) -> Option<Effort> {
        self.default_effort
    }

    /// Whether an answer's header is a lone `<|message|>`, with no channel.
    pub fn bare_final_header(&self) -> bool {
        self.bare_final_header
    }

    /// Which vocabulary this is and where it came from, in words for the log.
    pub fn origin(&self) -> &str {
        &self.origin
    }

    /// Tables that a higher layer works out from the vocabulary, and that should live as long as it does.
    /// There is room for one type, which is the constraints' token trie.
    pub(crate) fn derived<Tables: Any + Default + Send + Sync>(&self) -> &Tables {
        let tables = self.derived.get_or_init(|| Box::new(Tables::default()));
        tables.downcast_ref().expect("only one type is derived from a tokenizer")
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("origin", &self.origin).field("len", &self.len()).finish()
    }
}

/// A link that leads nowhere is an error, not an absence: a pruned Hugging Face cache leaves those.
fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>, TokenizerError> {
    match std::fs::read(path) {
        Ok(bytes) => Ok(Some(bytes)),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound && !path.is_symlink() => Ok(None),
        Err(cause) => Err(TokenizerError::Unreadable { path: path.to_owned(), cause }),
    }
}

//! The vocabulary that a checkpoint may bring in place of o200k.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::{Controls, Splitter, Tokenizer, TokenizerError, Vocabulary};
use crate::effort::Effort;

pub const FILE_NAME: &str = "gptoss-vocabulary.json";

/// The contents of [`FILE_NAME`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TokenizerFile {
    pub version: u32,
    /// The regular expression that cuts text into pieces before merging.
    pub pattern: String,
    /// Each token's bytes in base64, or `None` for an id without text. The index is the id and the rank.
    pub tokens: Vec<Option<String>>,
    pub controls: Controls,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default_effort: Option<Effort>,
    /// Renders `<|channel|>final<|message|>` as a lone `<|message|>`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub bare_final_header: bool,
}

impl TokenizerFile {
    pub const FILE_NAME: &str = FILE_NAME;
    pub const VERSION: u32 = 1;

    /// The smallest vocabulary: each byte under its own value, then the controls as ids 256 to 263.
    pub fn byte_level() -> Self {
        let bytes = (0..=u8::MAX).map(|byte| Some(BASE64_STANDARD.encode([byte])));
        Self {
            version: Self::VERSION,
            pattern: "(?s).+".to_owned(),
            tokens: bytes.chain(std::iter::repeat_n(None, 8)).collect(),
            controls: Controls {
                start: 256,
                end: 257,
                message: 258,
                channel: 259,
                constrain: 260,
                call: 261,
                r#return: 262,
                end_of_text: 263,
            },
            default_effort: None,
            bare_final_header: false,
        }
    }

    /// Checks the contents and builds the tokenizer. `path` names the file in errors and in the log.
    pub fn build(&self, path: &Path) -> Result<Tokenizer, TokenizerError> {
        let invalid = |problem| TokenizerError::Invalid { path: path.to_owned(), problem };
        check_version(self.version).map_err(invalid)?;
        self.check_controls().map_err(invalid)?;
        Ok(Tokenizer {
            vocabulary: self.decode_tokens().and_then(Vocabulary::new).map_err(invalid)?,
            splitter: Splitter::custom(&self.pattern).map_err(invalid)?,
            controls: self.controls,
            stop_tokens: self.controls.stop_tokens(),
            names: self.controls.named().to_vec(),
            default_effort: self.default_effort,
            bare_final_header: self.bare_final_header,
            derived: Default::default(),
            origin: format!("the checkpoint's own {} tokens, from {}", self.tokens.len(), path.display()),
        })
    }

    fn decode_tokens(&self) -> Result<Vec<Vec<u8>>, String> {
        let decode = |(id, token): (usize, &Option<String>)| match token.as_deref() {
            None => Ok(Vec::new()),
            Some("") => Err(format!("token {id} is empty, where an id without text must be null")),
            Some(text) => {
                BASE64_STANDARD.decode(text).map_err(|error| format!("token {id} is not base64 ({error})"))
            }
        };
        self.tokens.iter().enumerate().map(decode).collect()
    }

    fn check_controls(&self) -> Result<(), String> {
        let named = self.controls.named();
        for (index, &(name, id)) in named.iter().enumerate() {
            match self.tokens.get(id as usize) {
                None => return Err(format!("{name} is id {id}, but there are {} tokens", self.tokens.len())),
                Some(Some(_)) => return Err(format!("{name} is id {id}, which has text and must be null")),
                Some(None) => {}
            }
            if let Some((other, _)) = named[..index].iter().find(|&&(_, other)| other == id) {
                return Err(format!("{other} and {name} share id {id}"));
            }
        }
        Ok(())
    }
}

fn check_version(version: u32) -> Result<(), String> {
    match version {
        TokenizerFile::VERSION => Ok(()),
        _ => Err(format!("it has version {version}, and this gptoss reads {}", TokenizerFile::VERSION)),
    }
}

pub(super) fn load(json: &[u8], path: &Path) -> Result<Tokenizer, TokenizerError> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }

    let file: TokenizerFile = serde_json::from_slice(json).map_err(|error| {
        // Another version may have other fields, and then the version is the thing to report.
        let versioned = serde_json::from_slice::<Versioned>(json).ok();
        let problem = versioned.and_then(|file| check_version(file.version).err());
        TokenizerError::Invalid { path: path.to_owned(), problem: problem.unwrap_or(error.to_string()) }
    })?;
    file.build(path)
}

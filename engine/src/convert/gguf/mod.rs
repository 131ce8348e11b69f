//! Reads gpt-oss from GGUF, as llama.cpp's converter and Ollama write it.

mod container;
mod header;
mod metadata;
mod tensors;

use std::path::{Path, PathBuf};

use container::Container;
pub use container::{names_of_parts, stem_of};
pub use header::MAX_HEADER_BYTES;
use header::{Metadata, TOKEN_TYPES, TOKENS};
use serde_json::{Map, Value};
use tensors::{EMBEDDING, LM_HEAD, Tensors};

use super::Conversion;
use crate::checkpoint::{CheckpointError, Config};
use crate::tokenizer::{Spelling, Tokenizer, check_chat_template};

/// Follows the name of a tensor's type.
const OTHER_QUANTISATION: &str = "which gptoss does not import there. It takes experts in MXFP4, and other matrices \
    in Q8_0 or in floats, as ggml-org's files and Ollama's have them; import one of those, or pull the published model";

/// GGUF's numbers for the unknown token, for control tokens and for unused ones.
const SPECIAL_TYPES: [u64; 3] = [2, 3, 5];

/// A GGUF whose header has passed every check.
pub struct Gguf {
    pub conversion: Conversion,
    path: PathBuf,
    metadata: Metadata,
}

impl Gguf {
    /// `path` is the file, or any part of a split one.
    pub fn open(path: &Path) -> Result<Self, CheckpointError> {
        let Container { parts, metadata, tensors } = Container::open(path)?;
        let refuse = |problem: String| CheckpointError::new(path, problem);
        let undescribed =
            |problem| refuse(format!("its metadata describes no model that gptoss can run: {problem}"));
        let embedding =
            tensors.get(EMBEDDING).ok_or_else(|| undescribed(format!("it has no `{EMBEDDING}`")))?;
        let written = metadata::config(&metadata, embedding.shape[0], tensors.contains_key(LM_HEAD))
            .map_err(undescribed)?;
        let config = Config::parse(&written).map_err(undescribed)?;
        let tensors = Tensors::find(parts, tensors, &config).map_err(refuse)?;
        let conversion = Conversion::new(path, written, config, Box::new(tensors));
        Ok(Self { conversion, path: path.to_owned(), metadata })
    }

    /// The fields of `generation_config.json` that the file gives.
    pub fn generation_config(&self) -> Map<String, Value> {
        metadata::generation_config(&self.metadata)
    }

    /// Refuses a file whose own tokenizer or chat template is not the one that `tokenizer` would serve it with.
    pub fn check_tokenizer(&self, tokenizer: &Tokenizer) -> Result<(), CheckpointError> {
        let tokens = metadata::array(&self.metadata, TOKENS);
        let types = metadata::array(&self.metadata, TOKEN_TYPES);
        let spellings = (0u32..).zip(tokens).map(|(id, token)| {
            let kind = types.get(id as usize).and_then(Value::as_u64);
            let is_special = kind.is_some_and(|kind| SPECIAL_TYPES.contains(&kind));
            Spelling { id, text: token.as_str().unwrap_or_default(), is_special }
        });
        let template = metadata::text(&self.metadata, "tokenizer.chat_template");
        tokenizer
            .check_spellings(spellings, &self.path)
            .and_then(|()| template.map_or(Ok(()), |template| check_chat_template(template, &self.path)))
            .map_err(|problem| CheckpointError::new(&self.path, problem))
    }
}

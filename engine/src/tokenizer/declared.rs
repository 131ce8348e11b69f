//! What a checkpoint's other files say about its tokens. Stop tokens are honoured. A tokenizer or a chat template is
//! never run, so one that differs from ours is refused.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::Tokenizer;
use crate::checkpoint::{CheckpointError, read_json, read_json_as, read_json_if_present};

pub const GENERATION_CONFIG: &str = "generation_config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// The files that are only compared with our tokenizer, and that an installed model therefore does without.
pub const COMPARED_FILES: [&str; 3] = [TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE];

/// Every template that writes Harmony has these.
const HARMONY_MARKS: [&str; 3] = ["<|start|>", "<|channel|>", "<|message|>"];
/// How the published system message starts.
const IDENTITY: &str = "You are ChatGPT";
/// How the published tokenizer and the writers of GGUF start the names of ids that gpt-oss never uses.
const UNUSED_NAMES: [&str; 4] = ["<|reserved_", "<|startoftext|>", "<|endofprompt|>", "[PAD"];

/// A token as another tokenizer has it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Spelling<'a> {
    pub id: u32,
    pub text: &'a str,
    /// Its file marks it as a token that ordinary text does not give.
    pub is_special: bool,
}

/// How a token of another tokenizer compares with ours.
enum Likeness {
    Same,
    /// Neither text nor Harmony uses its id, and it has a name of its own.
    Renamed,
    Different,
}

/// The bytes of a token as `tokenizer.json` and GGUF spell it, with a printable character for each byte.
pub fn bytes_of_spelling(spelling: &str) -> Option<Vec<u8>> {
    // The 68 bytes that are not printable in Latin-1 take the code points from 256 on, in order.
    let byte_of = |character: char| match u32::from(character) {
        code @ (33..=126 | 161..=172 | 174..=255) => Some(code as u8),
        code @ 256..=288 => Some((code - 256) as u8),
        code @ 289..=322 => Some((code - 289 + 127) as u8),
        323 => Some(173),
        _ => None,
    };
    spelling.chars().map(byte_of).collect()
}

/// `path` names the template in a warning. The error completes a sentence about that file.
pub fn check_chat_template(template: &str, path: &Path) -> Result<(), String> {
    if let Some(mark) = HARMONY_MARKS.iter().find(|mark| !template.contains(*mark)) {
        return Err(format!(
            "its chat template has no {mark}, and gptoss writes every chat as Harmony; tune the model with gpt-oss's \
             own template, or remove this one to serve the model with Harmony all the same"
        ));
    }
    if !template.contains(IDENTITY) {
        tracing::warn!(
            "the chat template in {path:?} has a system message of its own, and gptoss writes the published one; \
             send that text with each request"
        );
    }
    Ok(())
}

/// The parts of `tokenizer.json` that say which token each id is.
#[derive(Deserialize)]
struct Declared {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    model: DeclaredModel,
}

#[derive(Deserialize)]
struct AddedToken {
    id: u32,
    content: String,
    #[serde(default)]
    special: bool,
}

#[derive(Deserialize)]
struct DeclaredModel {
    vocab: HashMap<String, u32>,
}

impl Tokenizer {
    /// Checks that another tokenizer has our tokens for text and for Harmony. `path` names it in a warning. The error
    /// completes a sentence about that file.
    pub fn check_spellings<'a>(
        &self,
        spellings: impl Iterator<Item = Spelling<'a>>,
        path: &Path,
    ) -> Result<(), String> {
        let mut renamed = Vec::new();
        let mut different = Vec::new();
        for spelling in spellings {
            match self.likeness(spelling) {
                Likeness::Same => {}
                Likeness::Renamed => renamed.push(spelling),
                Likeness::Different => different.push(spelling),
            }
        }
        if let Some(&Spelling { id, text, .. }) = different.iter().min() {
            return Err(format!(
                "its token {id} is {text:?}, where gptoss has {:?}; a model with a changed tokenizer needs a {} beside \
                 its weights",
                String::from_utf8_lossy(&self.spelling(id)),
                super::FILE_NAME
            ));
        }
        if let Some(Spelling { id, text, .. }) = renamed.iter().min() {
            tracing::warn!(
                "{path:?} has its own names for reserved tokens, such as {text:?} for {id}; gptoss reads those names in \
                 a prompt as plain text"
            );
        }
        Ok(())
    }

    fn likeness(&self, Spelling { id, text, is_special }: Spelling<'_>) -> Likeness {
        let same_if = |is_same| if is_same { Likeness::Same } else { Likeness::Different };
        let controls = self.controls.named();
        if controls.iter().any(|&(name, named)| named == id || name == text) {
            return same_if(controls.contains(&(text, id)));
        }
        let ours = self.bytes(id);
        if !ours.is_empty() {
            return same_if(bytes_of_spelling(text).is_some_and(|bytes| bytes == ours));
        }
        if text.is_empty() || UNUSED_NAMES.iter().any(|start| text.starts_with(start)) {
            return Likeness::Same;
        }
        // Not every writer marks its special tokens. Any other token here is a new word, which changes how text is cut.
        let looks_special = text.starts_with("<|") && text.ends_with("|>");
        if is_special || looks_special { Likeness::Renamed } else { Likeness::Different }
    }

    /// Refuses a `tokenizer.json` in `folder` that is not this tokenizer.
    pub(super) fn check_declared_tokenizer(&self, folder: &Path) -> Result<(), CheckpointError> {
        let path = folder.join(TOKENIZER);
        if !path.exists() {
            return Ok(());
        }
        let Declared { added_tokens, model } = read_json_as(&path)?;
        let vocabulary = model.vocab.iter().map(|(text, &id)| Spelling { id, text, is_special: false });
        let added = added_tokens.iter().map(|token| Spelling {
            id: token.id,
            text: &token.content,
            is_special: token.special,
        });
        self.check_spellings(vocabulary.chain(added), &path)
            .map_err(|problem| CheckpointError::new(&path, problem))
    }

    /// Adds the stop tokens of the `generation_config.json` in `folder` to Harmony's own.
    pub(super) fn add_declared_stop_tokens(&mut self, folder: &Path) -> Result<(), CheckpointError> {
        let path = folder.join(GENERATION_CONFIG);
        let Some(config) = read_json_if_present(&path)? else { return Ok(()) };
        let declared = match &config["eos_token_id"] {
            Value::Null => &[],
            Value::Array(ids) => ids.as_slice(),
            id => std::slice::from_ref(id),
        };
        let mut stop_tokens = self.stop_tokens.to_vec();
        for value in declared {
            let refuse = |what: &str| {
                CheckpointError::new(
                    &path,
                    format!("`eos_token_id` has {value}, which is {what}; correct the file"),
                )
            };
            let id =
                value.as_u64().filter(|&id| id < self.len() as u64).ok_or_else(|| refuse("no token"))? as u32;
            if stop_tokens.contains(&id) {
                continue;
            }
            if let Some((name, _)) = self.controls.named().iter().find(|&&(_, named)| named == id) {
                return Err(refuse(&format!("{name}, and Harmony writes that inside a reply")));
            }
            stop_tokens.push(id);
        }
        self.stop_tokens = stop_tokens.into();
        Ok(())
    }
}

/// Refuses a chat template in `folder` that does not write Harmony. As in `transformers`, one in a file of its own wins.
pub(super) fn check_declared_template(folder: &Path) -> Result<(), CheckpointError> {
    let mut path = folder.join(CHAT_TEMPLATE);
    let template = if path.exists() {
        let bytes = fs::read(&path).map_err(|error| CheckpointError::unreadable(&path, &error))?;
        String::from_utf8_lossy(&bytes).into_owned()
    } else {
        path = folder.join(TOKENIZER_CONFIG);
        let config = if path.exists() { read_json(&path)? } else { Value::Null };
        match &config["chat_template"] {
            Value::Null => return Ok(()),
            // This is a string, or a list of named ones.
            template => template.to_string(),
        }
    };
    check_chat_template(&template, &path).map_err(|problem| CheckpointError::new(&path, problem))
}

//! The donor's tokenizer with Harmony's controls added, and which of the donor's rows each id takes.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use gptoss_engine::harmony::Effort;
use gptoss_engine::tokenizer::{Controls, TokenizerFile, bytes_of_spelling};
use serde::Deserialize;

/// The donor cuts out each digit and then applies GPT-2's pattern, so white space before a digit stays whole.
const PATTERN: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+";

/// The parts of `tokenizer.json` that matter. Its ids are in the order of its merges, so they serve as ranks.
#[derive(Deserialize)]
pub struct DonorTokenizer {
    added_tokens: Vec<Added>,
    model: Pieces,
}

#[derive(Deserialize)]
struct Added {
    id: usize,
    content: String,
}

#[derive(Deserialize)]
struct Pieces {
    vocab: HashMap<String, usize>,
}

/// For each id, a row of the donor's embedding, or `None` for the mean of them all. In the LM head the mean row
/// gets the mean logit: it is never the best, and by Jensen's inequality it has at most one chance in as many
/// as the donor has tokens, whatever the input.
pub type Rows = Vec<Option<usize>>;

pub struct Converted {
    pub file: TokenizerFile,
    pub embedding: Rows,
    pub lm_head: Rows,
}

/// `donor_rows` is the height of the donor's embedding. Every token of the donor keeps its id.
pub fn convert(donor_tokenizer: &DonorTokenizer, donor_rows: usize) -> Result<Converted, String> {
    let mut tokens = texts(donor_tokenizer, donor_rows)?;
    let added = |name: &str| {
        let token =
            donor_tokenizer.added_tokens.iter().find(|token| token.content == name && token.id < donor_rows);
        token.map(|token| token.id).ok_or(format!("it has no {name}"))
    };
    let turn_start = added("<|im_start|>")?;
    let turn_end = added("<|im_end|>")?;
    let end_of_text = added("<|endoftext|>")?;
    let newline =
        tokens.iter().position(|token| token.as_deref() == Some(b"\n")).ok_or("it has no newline")?;

    let mut embedding: Rows = (0..donor_rows).map(Some).collect();
    let can_be_sampled = |id: usize| tokens[id].is_some() || id == turn_end || id == end_of_text;
    let mut lm_head: Rows = (0..donor_rows).map(|id| can_be_sampled(id).then_some(id)).collect();

    // These read as the donor's own markup but are never sampled, which leaves the newline to be text and the end
    // of a turn to be `<|return|>`.
    let mut control = |row: usize| {
        embedding.push(Some(row));
        tokens.push(None);
        tokens.len() as u32 - 1
    };
    let controls = Controls {
        start: turn_start as u32,
        end: control(turn_end),
        message: control(newline),
        channel: control(newline),
        constrain: control(newline),
        call: control(turn_end),
        r#return: turn_end as u32,
        end_of_text: end_of_text as u32,
    };
    let lacking: Vec<_> =
        (0..=u8::MAX).map(|byte| Some(vec![byte])).filter(|byte| !tokens.contains(byte)).collect();
    tokens.extend(lacking);

    let rows = tokens.len().next_multiple_of(64);
    embedding.resize(rows, None);
    lm_head.resize(rows, None);
    tokens.resize(rows, None);
    let file = TokenizerFile {
        version: TokenizerFile::VERSION,
        pattern: PATTERN.into(),
        tokens: tokens
            .iter()
            .map(|token| token.as_ref().map(|bytes| BASE64_STANDARD.encode(bytes)))
            .collect(),
        controls,
        default_effort: Some(Effort::None),
        bare_final_header: true,
    };
    Ok(Converted { file, embedding, lm_head })
}

/// Each id's bytes, or `None` for the donor's own markup.
fn texts(donor_tokenizer: &DonorTokenizer, rows: usize) -> Result<Vec<Option<Vec<u8>>>, String> {
    let mut tokens = vec![None; rows];
    for (spelling, &id) in &donor_tokenizer.model.vocab {
        let token = tokens.get_mut(id).ok_or(format!("id {id} has no row in the embedding"))?;
        if donor_tokenizer.added_tokens.iter().all(|added| added.id != id) {
            *token = Some(bytes_of_spelling(spelling).ok_or(format!("{spelling:?} is not spelt in bytes"))?);
        }
    }
    Ok(tokens)
}

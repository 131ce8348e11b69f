//! The seeded tiny checkpoints.

use std::io;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};

use super::architecture::Attention::{Full, Sliding};
use super::architecture::{Architecture, StopTokens, Yarn};
use super::tensors::{self, Tensor};
use super::values::{OutlierSource, Values};
use super::{shards, write_json};

/// The control tokens of every tiny checkpoint. Ids below them are single bytes; those above have no text.
pub mod controls {
    pub const START: u32 = 256;
    pub const END: u32 = 257;
    pub const MESSAGE: u32 = 258;
    pub const CHANNEL: u32 = 259;
    pub const CONSTRAIN: u32 = 260;
    pub const CALL: u32 = 261;
    pub const RETURN: u32 = 262;
    pub const END_OF_TEXT: u32 = 263;
}

const STOPS: StopTokens =
    StopTokens { return_: controls::RETURN, end_of_text: controls::END_OF_TEXT, call: controls::CALL };
const SHARDS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tiny {
    /// The published layer pattern, window and YaRN, with two KV heads.
    Basic,
    /// Differs from the published models in everything that `config.json` may change.
    Odd,
    /// Three channels 100 times the others after each norm, a residual beyond F16's range, and 128 experts.
    Outliers,
    /// The same sizes, but its three outliers are massive activations of the residual stream itself.
    Massive,
    /// 120b's 36 layers and 128 experts, narrow, with skewed routing and scales over the real range.
    Deep,
    /// Five KV heads, five slabs in each expert and five strips of the LM head, which no group of GPUs splits evenly.
    Uneven,
    /// The weights of `Basic` under the names and configuration of `original/`.
    Original,
}

impl Tiny {
    pub const ALL: [Self; 7] =
        [Self::Basic, Self::Odd, Self::Outliers, Self::Massive, Self::Deep, Self::Uneven, Self::Original];

    pub fn name(self) -> &'static str {
        match self {
            Self::Basic => "basic",
            Self::Odd => "odd",
            Self::Outliers => "outliers",
            Self::Massive => "massive",
            Self::Deep => "deep",
            Self::Uneven => "uneven",
            Self::Original => "original",
        }
    }

    /// Writes the checkpoint into `folder`, which is made if it is missing.
    pub fn write(&self, folder: &Path) -> io::Result<()> {
        let architecture = self.architecture();
        std::fs::create_dir_all(folder)?;
        write_json(&folder.join("gptoss-vocabulary.json"), &vocab_size(architecture.vocab_size))?;
        match self {
            Self::Original => write_original(folder, &architecture, &self.values()),
            _ => write_root(folder, &architecture, &self.values()),
        }
    }

    /// Writes the checkpoint into a folder that is removed when the result is dropped.
    pub fn temporary(self) -> tempfile::TempDir {
        let folder = tempfile::tempdir().expect("a temporary folder");
        self.write(folder.path()).expect("room for a tiny checkpoint");
        folder
    }

    fn architecture(self) -> Architecture {
        match self {
            Self::Basic | Self::Original => Architecture {
                hidden: 128,
                intermediate: 128,
                kv_heads: 2,
                vocab_size: 320,
                ..Architecture::published(2, 8)
            },
            Self::Odd => Architecture {
                layers: vec![Full, Sliding, Sliding, Full],
                window: 72,
                hidden: 192,
                intermediate: 64,
                kv_heads: 1,
                experts: 7,
                experts_per_token: 3,
                vocab_size: 301,
                swiglu_limit: 5.0,
                norm_epsilon: 0.125,
                yarn: Yarn {
                    theta: 20_000,
                    factor: 8,
                    beta_fast: 16,
                    beta_slow: 2,
                    original_length: 1024,
                    truncate: true,
                },
            },
            Self::Outliers | Self::Massive => Architecture {
                hidden: 256,
                intermediate: 64,
                kv_heads: 1,
                vocab_size: 320,
                ..Architecture::published(2, 128)
            },
            Self::Deep => Architecture {
                hidden: 64,
                intermediate: 64,
                kv_heads: 1,
                vocab_size: 320,
                ..Architecture::published(36, 128)
            },
            Self::Uneven => Architecture {
                hidden: 128,
                intermediate: 320,
                kv_heads: 5,
                vocab_size: 301,
                ..Architecture::published(2, 8)
            },
        }
    }

    fn values(self) -> Values {
        match self {
            Self::Basic | Self::Original => Values::usual(1),
            Self::Uneven => Values::usual(6),
            // Its smaller YaRN scale would leave attention blunt.
            Self::Odd => Values { query: 1.8, ..Values::usual(2) },
            // In two blocks of the eight, so that a scale per row does far worse than one per block.
            Self::Outliers => {
                Values { residual: 20_000.0, outlier_channels: &[37, 58, 200], ..Values::usual(3) }
            }
            // Attention does not average away what all tokens share, and the outliers keep the norms from shrinking
            // the rest. So the layers add less, which leaves the logits about as large as in `Outliers`.
            Self::Massive => Values {
                layer_share: 0.25,
                outlier_channels: &[5, 141, 150],
                outlier_source: OutlierSource::Residual,
                ..Values::usual(5)
            },
            // Its layers together add about as much as the two of the others do.
            Self::Deep => {
                Values { layer_share: 0.25, popularity: 0.8, has_wide_tiles: true, ..Values::usual(4) }
            }
        }
    }
}

fn write_root(folder: &Path, architecture: &Architecture, values: &Values) -> io::Result<()> {
    // Dealt in turn, which parts each tensor of blocks from its scales.
    let mut shards = vec![Vec::new(); SHARDS];
    for (index, tensor) in tensors::list(architecture).into_iter().enumerate() {
        shards[index % SHARDS].push(tensor);
    }
    write_json(&folder.join("config.json"), &architecture.root_config(&STOPS))?;
    write_json(&folder.join("generation_config.json"), &STOPS.generation_config())?;
    shards::write_sharded(folder, &shards, Some(&|tensor| values.bytes(tensor)))
}

fn write_original(folder: &Path, architecture: &Architecture, values: &Values) -> io::Result<()> {
    let parts = tensors::list(architecture);
    let mut joined: Vec<Tensor> = Vec::new();
    for part in &parts {
        match joined.iter_mut().find(|tensor| tensor.name == part.original_name) {
            Some(tensor) => tensor.shape[0] += part.shape[0],
            None => joined.push(Tensor { name: part.original_name.clone(), ..part.clone() }),
        }
    }
    let contents = |tensor: &Tensor| {
        let own_parts = parts.iter().filter(|part| part.original_name == tensor.name);
        own_parts.flat_map(|part| values.bytes(part)).collect()
    };
    write_json(&folder.join("config.json"), &architecture.original_config())?;
    shards::write_file(&folder.join("model.safetensors"), &joined, Some(&contents))
}

fn vocab_size(size: usize) -> Value {
    let tokens: Vec<_> =
        (0..size).map(|id| u8::try_from(id).ok().map(|byte| BASE64_STANDARD.encode([byte]))).collect();
    json!({
        "version": 1,
        "pattern": r"\S+|\s+",
        "tokens": tokens,
        "controls": {
            "start": controls::START,
            "end": controls::END,
            "message": controls::MESSAGE,
            "channel": controls::CHANNEL,
            "constrain": controls::CONSTRAIN,
            "call": controls::CALL,
            "return": controls::RETURN,
            "end_of_text": controls::END_OF_TEXT,
        },
    })
}

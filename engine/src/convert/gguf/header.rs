//! Parses all that comes before a GGUF's weights.
//!
//! No crate for GGUF reads all of gpt-oss's files: `ggus` and `gguf` lack MXFP4, `gguf-rs-lib` refuses the
//! hyphen in its keys, and none knows the number that Ollama first gave MXFP4.

use serde_json::{Map, Value};

/// gpt-oss's header takes 13 MB, nearly all of it the tokenizer.
pub const MAX_HEADER_BYTES: u64 = 32 << 20;
pub const FETCH_AGAIN: &str = "fetch the file again";
const VERSION: u32 = 3;
const DEFAULT_ALIGNMENT: u64 = 32;
/// These limits are far above any real file's, and keep what a header can ask for in memory small.
const MAX_KEYS: u64 = 1 << 12;
const MAX_TENSORS: u64 = 1 << 16;
const MAX_ITEMS: u64 = 1 << 20;
const MAX_DIMENSIONS: u32 = 4;

pub const TOKENS: &str = "tokenizer.ggml.tokens";
pub const TOKEN_TYPES: &str = "tokenizer.ggml.token_type";
pub const STOP_TOKENS: &str = "tokenizer.ggml.eos_token_ids";
/// The numbers of the two types of value that have no fixed size.
const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// Every array but [`TOKENS`], [`TOKEN_TYPES`] and [`STOP_TOKENS`] is left empty.
pub type Metadata = Map<String, Value>;

pub struct TensorInfo {
    pub name: String,
    /// The outermost first, as safetensors has it.
    pub shape: Vec<usize>,
    pub type_id: u32,
    /// From the start of the weights.
    pub offset: u64,
}

pub struct Header {
    pub metadata: Metadata,
    pub tensors: Vec<TensorInfo>,
    /// Where the weights start in the file.
    pub data_start: u64,
}

impl Header {
    /// `start` is the file's first [`MAX_HEADER_BYTES`]. The error completes a sentence about the file.
    pub fn parse(start: &[u8]) -> Result<Self, String> {
        let mut cursor = Cursor { start, position: 0 };
        let magic: [u8; 4] = cursor.array()?;
        if magic != *b"GGUF" {
            let cure = "name a GGUF file, or the folder that holds config.json and the safetensors files";
            return Err(format!(
                "it is not a GGUF file, as it starts with \"{}\"; {cure}",
                magic.escape_ascii()
            ));
        }
        let version = cursor.u32()?;
        if version != VERSION {
            return Err(format!(
                "it is GGUF of version {version}, and gptoss reads version {VERSION}, little-endian"
            ));
        }
        let tensor_count = cursor.count("tensors", MAX_TENSORS)?;
        let key_count = cursor.count("keys", MAX_KEYS)?;

        let mut metadata = Metadata::new();
        for _ in 0..key_count {
            let key = cursor.string()?;
            let type_id = cursor.u32()?;
            let value = match type_id {
                ARRAY => cursor.items([TOKENS, TOKEN_TYPES, STOP_TOKENS].contains(&key.as_str()))?,
                _ => cursor.scalar(type_id)?,
            };
            metadata.insert(key, value);
        }
        let tensors = (0..tensor_count).map(|_| cursor.tensor()).collect::<Result<_, _>>()?;
        let alignment = metadata.get("general.alignment").map_or(Some(DEFAULT_ALIGNMENT), Value::as_u64);
        let alignment = alignment.filter(|alignment| alignment.is_power_of_two());
        let alignment = alignment.ok_or_else(|| damaged("`general.alignment` is no power of two"))?;
        Ok(Self { metadata, tensors, data_start: (cursor.position as u64).next_multiple_of(alignment) })
    }
}

fn damaged(how: &str) -> String {
    format!("its header is damaged: {how}; {FETCH_AGAIN}")
}

struct Cursor<'a> {
    start: &'a [u8],
    position: usize,
}

impl<'a> Cursor<'a> {
    fn take(&mut self, count: u64) -> Result<&'a [u8], String> {
        if count > MAX_HEADER_BYTES - self.position as u64 {
            return Err(damaged(&format!("it does not end within {} MiB", MAX_HEADER_BYTES >> 20)));
        }
        let bytes = self.start[self.position..].get(..count as usize);
        let bytes = bytes.ok_or_else(|| format!("it is cut short inside its header; {FETCH_AGAIN}"))?;
        self.position += bytes.len();
        Ok(bytes)
    }

    fn array<const BYTES: usize>(&mut self) -> Result<[u8; BYTES], String> {
        Ok(self.take(BYTES as u64)?.try_into().expect("it took that many"))
    }

    fn u32(&mut self) -> Result<u32, String> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, String> {
        self.array().map(u64::from_le_bytes)
    }

    fn count(&mut self, what: &str, max: u64) -> Result<u64, String> {
        let count = self.u64()?;
        if count <= max { Ok(count) } else { Err(damaged(&format!("it claims {count} {what}"))) }
    }

    fn string(&mut self) -> Result<String, String> {
        let length = self.u64()?;
        Ok(String::from_utf8_lossy(self.take(length)?).into_owned())
    }

    /// A float that is not finite becomes null.
    fn scalar(&mut self, type_id: u32) -> Result<Value, String> {
        Ok(match type_id {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            // By way of its shortest spelling, so that 1e-5 does not become 9.999999747378752e-6.
            6 => f32::from_le_bytes(self.array()?).to_string().parse::<f64>().ok().into(),
            7 => (self.array()? != [0]).into(),
            STRING => self.string()?.into(),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => f64::from_le_bytes(self.array()?).into(),
            // llama.cpp reads no array within an array either.
            _ => return Err(damaged(&format!("a value is of type {type_id}"))),
        })
    }

    fn items(&mut self, are_kept: bool) -> Result<Value, String> {
        let type_id = self.u32()?;
        let mut items = Vec::new();
        for _ in 0..self.count("items in an array", MAX_ITEMS)? {
            let item = self.scalar(type_id)?;
            if are_kept {
                items.push(item);
            }
        }
        Ok(items.into())
    }

    fn tensor(&mut self) -> Result<TensorInfo, String> {
        let name = self.string()?;
        let dimensions = self.u32()?;
        if !(1..=MAX_DIMENSIONS).contains(&dimensions) {
            return Err(damaged(&format!("a tensor has {dimensions} dimensions")));
        }
        let mut shape = Vec::new();
        for _ in 0..dimensions {
            shape.insert(0, self.u64()? as usize);
        }
        Ok(TensorInfo { name, shape, type_id: self.u32()?, offset: self.u64()? })
    }
}

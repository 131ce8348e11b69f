//! Opens the files of a GGUF, and finds each tensor's bytes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use gptoss_kernels::number::BLOCK;
use gptoss_kernels::rows::{Float, GGML_MXFP4_BYTES, GGML_Q8_BYTES};

use super::OTHER_QUANTISATION;
use super::header::{FETCH_AGAIN, Header, MAX_HEADER_BYTES, Metadata, TensorInfo};
use super::metadata::check_kind;
use crate::checkpoint::{CheckpointError, Stamp, check_stamp, stamp};

/// GGML's names for its types of tensor, by their numbers. Those that it has given up are `?`.
const TYPE_NAMES: &str = "F32 F16 Q4_0 Q4_1 ? ? Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS \
    IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 ? ? ? TQ1_0 TQ2_0 ? ? ? MXFP4 NVFP4 Q1_0";

/// How a tensor's values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Float(Float),
    Q8,
    Mxfp4,
    /// Ollama's first files of gpt-oss number MXFP4 as 4, and keep its codes in the published order.
    OllamaMxfp4,
}

impl Encoding {
    /// The error is the name of a type that we do not read.
    fn of(type_id: u32) -> Result<Self, String> {
        match TYPE_NAMES.split(' ').nth(type_id as usize).unwrap_or("?") {
            "F32" => Ok(Self::Float(Float::F32)),
            "F16" => Ok(Self::Float(Float::F16)),
            "BF16" => Ok(Self::Float(Float::Bf16)),
            "Q8_0" => Ok(Self::Q8),
            "MXFP4" => Ok(Self::Mxfp4),
            "?" if type_id == 4 => Ok(Self::OllamaMxfp4),
            "?" => Err(format!("type {type_id}")),
            name => Err(name.to_owned()),
        }
    }

    /// `None` unless `values` make whole blocks.
    pub fn bytes(self, values: usize) -> Option<usize> {
        let block_bytes = match self {
            Self::Float(float) => return values.checked_mul(float.bytes()),
            Self::Q8 => GGML_Q8_BYTES,
            Self::Mxfp4 | Self::OllamaMxfp4 => GGML_MXFP4_BYTES,
        };
        (values / BLOCK).checked_mul(block_bytes).filter(|_| values.is_multiple_of(BLOCK))
    }
}

#[derive(Clone, Debug)]
pub struct Entry {
    /// An index into the parts.
    pub part: usize,
    pub encoding: Encoding,
    /// The outermost first, as safetensors has it.
    pub shape: Vec<usize>,
    /// In its part's file.
    start: u64,
}

/// One file.
pub struct Part {
    pub path: PathBuf,
    file: File,
    /// Taken before anything was read.
    stamp: Stamp,
}

impl Part {
    /// `range` counts from the start of the tensor's bytes.
    pub fn read(&self, entry: &Entry, range: Range<usize>) -> Result<Vec<u8>, CheckpointError> {
        let mut bytes = vec![0; range.len()];
        let read = self.file.read_exact_at(&mut bytes, entry.start + range.start as u64);
        read.map(|()| bytes).map_err(|error| CheckpointError::unreadable(&self.path, &error))
    }

    pub fn check_unchanged(&self) -> Result<(), CheckpointError> {
        check_stamp(&self.file, self.stamp, &self.path)
    }
}

/// The stem and the number of parts, if `name` is as llama.cpp names a part: `STEM-00001-of-00003.gguf`.
fn split_name(name: &str) -> Option<(&str, u16)> {
    let (front, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, number) = front.rsplit_once('-')?;
    let parse = |digits: &str| digits.parse::<u16>().ok().filter(|_| digits.len() == 5);
    let count = parse(count)?;
    (1..=count).contains(&parse(number)?).then_some((stem, count))
}

/// A file's name without `.gguf`, and without its number if it is a part.
pub fn stem_of(name: &str) -> &str {
    split_name(name).map(|(stem, _)| stem).or(name.strip_suffix(".gguf")).unwrap_or(name)
}

/// The names of all files of the GGUF that the file `name` belongs to.
pub fn names_of_parts(name: &str) -> Vec<String> {
    match split_name(name) {
        Some((stem, count)) => {
            (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect()
        }
        None => vec![name.to_owned()],
    }
}

pub struct Container {
    pub parts: Vec<Part>,
    /// That of the first part. The others have none of the model's.
    pub metadata: Metadata,
    pub tensors: BTreeMap<String, Entry>,
}

impl Container {
    /// `path` is any of the parts.
    pub fn open(path: &Path) -> Result<Self, CheckpointError> {
        let paths = match path.file_name().and_then(|name| name.to_str()) {
            Some(name) => names_of_parts(name).into_iter().map(|name| path.with_file_name(name)).collect(),
            None => vec![path.to_owned()],
        };
        let mut container = Self { parts: Vec::new(), metadata: Metadata::new(), tensors: BTreeMap::new() };
        for path in &paths {
            let unreadable = |error| CheckpointError::unreadable(path, &error);
            let file = File::open(path).map_err(unreadable)?;
            let stamp = stamp(&file).map_err(unreadable)?;
            let size = file.metadata().map_err(unreadable)?.len();
            let mut start = Vec::new();
            (&file).take(MAX_HEADER_BYTES).read_to_end(&mut start).map_err(unreadable)?;
            Header::parse(&start)
                .and_then(|header| container.add_part(header, size, paths.len()))
                .map_err(|problem| CheckpointError::new(path, problem))?;
            container.parts.push(Part { path: path.clone(), file, stamp });
        }
        Ok(container)
    }

    /// Takes the header of the next of `parts` files, which has `size` bytes.
    fn add_part(&mut self, header: Header, size: u64, parts: usize) -> Result<(), String> {
        let part = self.parts.len();
        check_numbering(&header.metadata, part, parts)?;
        if part == 0 {
            check_kind(&header.metadata)?;
            self.metadata = header.metadata;
        }
        for TensorInfo { name, shape, type_id, offset } in header.tensors {
            let encoding = Encoding::of(type_id)
                .map_err(|type_name| format!("{name:?} is in {type_name}, {OTHER_QUANTISATION}"))?;
            let values = shape.iter().try_fold(1usize, |values, &size| values.checked_mul(size));
            let bytes = values.and_then(|values| encoding.bytes(values));
            let bytes =
                bytes.ok_or_else(|| format!("{name:?} has the absurd shape {shape:?}; {FETCH_AGAIN}"))?;
            let start = header.data_start.saturating_add(offset);
            if start.saturating_add(bytes as u64) > size {
                return Err(format!(
                    "it is cut short: {name:?} does not end within its {size} bytes; {FETCH_AGAIN}"
                ));
            }
            if self.tensors.insert(name.clone(), Entry { part, encoding, shape, start }).is_some() {
                return Err(format!("{name:?} is in the model twice; {FETCH_AGAIN}"));
            }
        }
        Ok(())
    }
}

/// Checks that a file is the part that its name says it is.
fn check_numbering(metadata: &Metadata, part: usize, parts: usize) -> Result<(), String> {
    let number = |key| metadata.get(key).and_then(|value| value.as_u64()).unwrap_or(0);
    let own_part = number("split.no");
    // A file that was never split has no count, and one that was merged again has a count of zero.
    let own_parts = number("split.count").max(1);
    if (own_part, own_parts) == (part as u64, parts as u64) {
        return Ok(());
    }
    Err(format!(
        "it is part {} of {own_parts}, which its name does not say; keep all parts in one folder, with names that end \
         as in -00001-of-{own_parts:05}.gguf",
        own_part.saturating_add(1)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_part_of_a_split_file_names_them_all() {
        assert_eq!(
            names_of_parts("a-b-00002-of-00002.gguf"),
            ["a-b-00001-of-00002.gguf", "a-b-00002-of-00002.gguf"]
        );
        for whole in ["a.gguf", "best-of-3.gguf", "a-00003-of-00002.gguf", "sha256-0"] {
            assert_eq!(names_of_parts(whole), [whole]);
        }
    }
}

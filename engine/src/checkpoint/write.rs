//! Writes a checkpoint in the published format, one tensor in memory at a time.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use serde_json::{Map, Value, json};

use super::{CONFIG, Config, TensorSpec, tensor_specs};
use crate::files;

/// Writes `config` and every tensor that it calls for into `folder`. `fill` gets each tensor's zeroed bytes.
/// The configuration comes last, so a folder that has one is whole.
pub fn write<E: From<io::Error>>(
    folder: &Path,
    config: &Value,
    mut fill: impl FnMut(&TensorSpec, &mut [u8]) -> Result<(), E>,
) -> Result<(), E> {
    let specs = tensor_specs(&Config::parse(config).map_err(io::Error::other)?);
    fs::create_dir_all(folder)?;
    let mut file = files::create_partial(&folder.join("model.safetensors.partial"))?;
    file.write_all(&shard_header(&specs))?;
    let mut bytes = Vec::new();
    for spec in &specs {
        bytes.clear();
        bytes.resize(spec.bytes(), 0);
        fill(spec, &mut bytes)?;
        file.write_all(&bytes)?;
    }
    files::publish(file, &folder.join("model.safetensors"))?;
    Ok(fs::write(folder.join(CONFIG), format!("{config:#}\n"))?)
}

/// All that comes before the data in a safetensors file that holds `specs`, one after the other.
pub fn shard_header(specs: &[TensorSpec]) -> Vec<u8> {
    let mut header = Map::from_iter([("__metadata__".to_owned(), json!({"format": "pt"}))]);
    let mut end = 0;
    for spec in specs {
        let offsets = [end, end + spec.bytes()];
        header.insert(
            spec.name.clone(),
            json!({"dtype": spec.dtype, "shape": spec.shape, "data_offsets": offsets}),
        );
        end = offsets[1];
    }
    let mut header = Value::Object(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    [&(header.len() as u64).to_le_bytes(), &header[..]].concat()
}

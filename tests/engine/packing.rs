//! The kernel-ready files are written once, and never give weights other than the checkpoint's.

use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gptoss_engine::checkpoint::Checkpoint;
use gptoss_engine::draft_sources::eagle::DraftModel;
use gptoss_engine::options::WeightDtype;
use gptoss_engine::packed::{self, PackError, Packed};
use gptoss_kernels::number;
use gptoss_tests::foreseeable;
use gptoss_tests::stand_in::Tiny;

use crate::support::{Fixture, RawShard, logprobs_of};

fn packed_file(fixture: &Fixture, name: &str) -> PathBuf {
    packed::folder(&fixture.options.cache_folder, &fixture.model.canonicalize().unwrap()).join(name)
}

fn pack(fixture: &Fixture, checkpoint: &Checkpoint) -> Result<Packed, PackError> {
    packed::open(
        checkpoint,
        WeightDtype::Int8,
        gptoss_kernels::Share::WHOLE,
        &fixture.options.cache_folder,
        &fixture.options.progress,
    )
}

fn open_for_writing(path: &Path) -> fs::File {
    fs::File::options().write(true).open(path).unwrap()
}

#[test]
fn a_restart_and_another_dense_dtype_reuse_the_experts() {
    let mut fixture = Fixture::new(Tiny::Basic);
    let first = fixture.logprobs();
    // Held open, so that its inode cannot be given to a new file.
    let experts = fs::File::open(packed_file(&fixture, "experts")).unwrap();
    assert_eq!(fixture.logprobs(), first);
    fixture.options.dense = Some(WeightDtype::Mxfp4);
    assert_ne!(fixture.logprobs(), first);
    assert_eq!(packed_file(&fixture, "experts").metadata().unwrap().ino(), experts.metadata().unwrap().ino());
}

#[test]
fn a_changed_shard_is_packed_again_even_with_its_old_size_and_date() {
    const TENSOR: &str = "model.layers.0.mlp.experts.down_proj_blocks";
    let fixture = Fixture::new(Tiny::Basic);
    let shard = fixture.edit_tensor(TENSOR, |_, _| ());
    let before = fixture.logprobs();
    let modified = shard.metadata().unwrap().modified().unwrap();
    fixture.edit_tensor(TENSOR, |_, bytes| bytes.fill(0));
    fs::File::open(&shard).unwrap().set_modified(modified).unwrap();
    assert_ne!(fixture.logprobs(), before);
}

#[test]
fn a_cut_or_half_written_file_is_packed_again() {
    let fixture = Fixture::new(Tiny::Basic);
    let before = fixture.logprobs();
    let experts = packed_file(&fixture, "experts");
    let dense = packed_file(&fixture, "dense-int8");
    open_for_writing(&experts).set_len(1000).unwrap();
    fs::write(&dense, vec![0; dense.metadata().unwrap().len() as usize]).unwrap();
    fs::write(packed_file(&fixture, "partial"), "left by a kill").unwrap();
    assert_eq!(fixture.logprobs(), before);
    assert!(!packed_file(&fixture, "partial").exists());
}

#[test]
fn a_nan_anywhere_stops_the_start_and_names_its_tensor() {
    for (tensor, nan) in [
        ("model.layers.1.mlp.experts.gate_up_proj_scales", [255, 255]),
        ("model.layers.0.self_attn.v_proj.weight", number::to_bf16(f32::NAN)),
        ("model.layers.0.self_attn.sinks", number::to_bf16(f32::INFINITY)),
    ] {
        let fixture = Fixture::new(Tiny::Basic);
        let shard = fixture.edit_tensor(tensor, |_, bytes| *bytes.last_chunk_mut().unwrap() = nan);
        let message = fixture.load().err().unwrap().to_string();
        assert!(message.contains(tensor) && message.contains(shard.to_str().unwrap()), "{message}");
    }
}

#[test]
fn a_cache_folder_that_cannot_be_written_names_its_setting() {
    let fixture = Fixture::new(Tiny::Basic);
    fs::write(&fixture.options.cache_folder, "a file in the way").unwrap();
    assert!(fixture.load().err().unwrap().to_string().contains("set cache.folder"));
}

/// Files are written in windows of 16 MiB, whose edges fall inside tiles.
#[test]
fn a_matrix_larger_than_a_window_keeps_every_row() {
    let fixture = Fixture::random(1, 2880);
    let checkpoint = Checkpoint::open(&fixture.model).unwrap();
    let weights = pack(&fixture, &checkpoint).unwrap().weights;
    let matrix = &weights.layers[0].gate_up.matrix;
    assert!(matrix.bytes().len() > 2 * (16 << 20));

    let shard = RawShard::read(&fixture.model.join("model.safetensors"));
    // A row has 2,880 values, two in each byte of its blocks, and a scale for each 32.
    let blocks = shard.tensor("model.layers.0.mlp.experts.gate_up_proj_blocks");
    let scales = shard.tensor("model.layers.0.mlp.experts.gate_up_proj_scales");
    let mut values = vec![0.0; 2880];
    for row in 0..matrix.rows() {
        matrix.read_row(row, &mut values);
        for column in (row % 2..2880).step_by(62) {
            let code = (blocks[row * 1440 + column / 2] >> (4 * (column % 2))) & 15;
            assert_eq!(
                values[column],
                number::E2M1[usize::from(code)] * number::from_e8m0(scales[row * 90 + column / 32])
            );
        }
    }
}

#[test]
fn a_shard_that_is_cut_or_rewritten_while_it_is_mapped_is_named() {
    const TENSOR: &str = "model.layers.0.mlp.experts.down_proj_blocks";
    let cut = |fixture: &Fixture| open_for_writing(&fixture.shard_of(TENSOR)).set_len(8).unwrap();
    let rewrite = |fixture: &Fixture| drop(fixture.edit_tensor(TENSOR, |_, bytes| bytes.fill(0)));
    for damage in [cut, rewrite] {
        let fixture = Fixture::new(Tiny::Basic);
        let checkpoint = Checkpoint::open(&fixture.model).unwrap();
        damage(&fixture);
        let message = pack(&fixture, &checkpoint).err().unwrap().to_string();
        assert!(
            message.starts_with(fixture.shard_of(TENSOR).to_str().unwrap())
                && message.contains("while it was read"),
            "{message}"
        );
        assert!(!packed_file(&fixture, "experts").exists());
    }
}

#[test]
fn a_shard_or_a_copy_that_is_removed_while_it_serves_changes_nothing() {
    let fixture = Fixture::new(Tiny::Basic);
    let before = fixture.logprobs();
    let engine = fixture.engine();
    fs::File::create(fixture.shard_of("lm_head.weight")).unwrap();
    fs::remove_dir_all(&fixture.options.cache_folder).unwrap();
    assert_eq!(logprobs_of(&engine), Ok(before));
}

#[test]
fn a_copy_that_is_written_to_while_it_serves_gives_no_token_and_is_packed_again() {
    let fixture = Fixture::new(Tiny::Basic);
    let before = fixture.logprobs();
    let engine = fixture.engine();
    open_for_writing(&packed_file(&fixture, "experts")).write_all(&[0; 512]).unwrap();
    assert!(logprobs_of(&engine).unwrap_err().contains("/experts while it was in use"));
    assert_eq!(fixture.logprobs(), before);
}

/// The LM head's columns grow and the final norm shrinks, so a draft model with a norm of its own has to make up for it.
#[test]
fn a_draft_model_that_borrows_a_balanced_lm_head_gets_the_published_product() {
    let fixture = Fixture::new(Tiny::Outliers);
    let checkpoint = Checkpoint::open(&fixture.model).unwrap();
    let packed = pack(&fixture, &checkpoint).unwrap();
    let scales = packed.lm_head_scales();
    assert_eq!(scales.iter().filter(|&&scale| scale > 1.0).count(), 3);
    let shard = RawShard::read(&fixture.shard_of("lm_head.weight"));
    let published: Vec<f32> = number::bf16_values(shard.tensor("lm_head.weight")).take(256).collect();

    // The weights of this draft model's last norm are all 1.
    let folder = fixture.model.with_file_name("draft");
    foreseeable::write_draft_model(&folder, [0, 1, 2], 1, false).unwrap();
    let draft = DraftModel::open(&folder, checkpoint.shape()).unwrap();
    let head = draft.weights(&packed.weights, &scales, WeightDtype::Int8).unwrap().network.lm_head;
    assert!(head.norm.iter().all(|&weight| weight == 1.0));
    let mut row = vec![0.0; 256];
    head.exact.read_row(0, &mut row);
    for (weight, published) in row.iter().zip(&published) {
        assert!((weight - published).abs() < 0.003, "{weight} for {published}");
    }
}

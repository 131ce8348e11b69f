//! Converts a tiny made-up donor, and compares the checkpoint with it.

use gptoss_engine::tokenizer::{Sources, Tokenizer};
use gptoss_kernels::number::{BLOCK, E2M1, bf16_values, from_e8m0, to_bf16};
use safetensors::Dtype;
use tempfile::TempDir;

use super::*;

const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const HIDDEN: usize = HEADS * HEAD_DIM;
const WIDTH: usize = 512;
const MARKUP: [&str; 4] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<repo_name>"];
const MERGED: [&str; 3] = ["ĠĠ", "hi", "Ġhi"];
/// The donor has no byte 0xff.
const ROWS: usize = MARKUP.len() + 255 + MERGED.len();

/// Seeded values that MXFP4 holds exactly, times `scale`, so that a conversion has no error to hide behind.
fn values(seed: usize, count: usize, scale: f32) -> Vec<f32> {
    let code = |index: usize| {
        (((index + (seed << 24)) as u64).pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 60) as usize
    };
    (0..count).map(|index| scale * if index % BLOCK == 0 { 6.0 } else { E2M1[code(index)] }).collect()
}

fn write_donor() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "hidden_size": HIDDEN, "intermediate_size": WIDTH, "max_position_embeddings": 512,
        "num_attention_heads": HEADS, "num_hidden_layers": 1, "num_key_value_heads": KV_HEADS,
        "rms_norm_eps": 1e-5, "rope_theta": 1e5, "tie_word_embeddings": true, "vocab_size": ROWS,
    });
    let bytes = (0..u8::MAX).map(|byte| letter(byte).to_string());
    let spellings = MARKUP.map(String::from).into_iter().chain(bytes).chain(MERGED.map(String::from));
    let donor_tokenizer = json!({
        "added_tokens": Vec::from_iter((0..).zip(MARKUP).map(|(id, text)| json!({"id": id, "content": text}))),
        "model": {"vocab": Value::from_iter(spellings.zip(0..))},
    });
    let tensors = [
        ("embed_tokens", vec![ROWS, HIDDEN], 0.25),
        ("norm", vec![HIDDEN], 0.25),
        ("layers.0.input_layernorm", vec![HIDDEN], 0.25),
        ("layers.0.post_attention_layernorm", vec![HIDDEN], 0.25),
        ("layers.0.self_attn.q_proj", vec![HIDDEN, HIDDEN], 0.25),
        ("layers.0.self_attn.k_proj", vec![KV_HEADS * HEAD_DIM, HIDDEN], 0.25),
        ("layers.0.self_attn.v_proj", vec![KV_HEADS * HEAD_DIM, HIDDEN], 0.25),
        ("layers.0.self_attn.o_proj", vec![HIDDEN, HIDDEN], 0.25),
        ("layers.0.mlp.gate_proj", vec![WIDTH, HIDDEN], 1.702 / 64.0),
        ("layers.0.mlp.up_proj", vec![WIDTH, HIDDEN], 0.25),
        ("layers.0.mlp.down_proj", vec![HIDDEN, WIDTH], 1.0 / 1.702),
    ];
    let bytes: Vec<Vec<u8>> = (tensors.iter().enumerate())
        .map(|(seed, (_, shape, scale))| {
            values(seed, shape.iter().product(), *scale).into_iter().flat_map(to_bf16).collect()
        })
        .collect();
    let views = tensors.into_iter().zip(&bytes).map(|((name, shape, _), bytes)| {
        (format!("model.{name}.weight"), TensorView::new(Dtype::BF16, shape, bytes).unwrap())
    });
    safetensors::serialize_to_file(views, None, &folder.path().join(WEIGHTS)).unwrap();
    std::fs::write(folder.path().join(CONFIG), config.to_string()).unwrap();
    std::fs::write(folder.path().join(TOKENIZER), donor_tokenizer.to_string()).unwrap();
    folder
}

struct Weights(Vec<u8>);

impl Weights {
    fn bytes(&self, name: &str) -> &[u8] {
        let tensors = SafeTensors::deserialize(&self.0).unwrap();
        let full_name = tensors.names().into_iter().find(|full| full.ends_with(name)).unwrap();
        tensors.tensor(full_name).unwrap().data()
    }

    fn bf16(&self, name: &str) -> Vec<f32> {
        bf16_values(self.bytes(name)).collect()
    }

    fn mxfp4(&self, name: &str) -> Vec<f32> {
        let codes = self.bytes(&format!("{name}_blocks")).iter().flat_map(|byte| [byte & 15, byte >> 4]);
        let scales = self.bytes(&format!("{name}_scales"));
        codes
            .enumerate()
            .map(|(index, code)| E2M1[code as usize] * from_e8m0(scales[index / BLOCK]))
            .collect()
    }
}

fn donor_and_demo() -> (Weights, Weights, Tokenizer) {
    let donor = write_donor();
    let demo = tempfile::tempdir().unwrap();
    convert(donor.path(), demo.path()).unwrap();
    let weights = |folder: &TempDir| Weights(std::fs::read(folder.path().join(WEIGHTS)).unwrap());
    (weights(&donor), weights(&demo), Tokenizer::for_checkpoint(demo.path(), &Sources::default()).unwrap())
}

fn product(matrix: &[f32], input: &[f32]) -> Vec<f32> {
    matrix
        .chunks(input.len())
        .map(|row| row.iter().zip(input).map(|(weight, value)| weight * value).sum())
        .collect()
}

#[test]
fn the_experts_together_compute_the_donors_mlp() {
    let (donor, demo, _) = donor_and_demo();
    let input = values(99, HIDDEN, 0.3);
    let sigmoid = |value: f32| 1.0 / (1.0 + (-value).exp());
    let [gates, ups] = ["gate_proj.weight", "up_proj.weight"].map(|name| product(&donor.bf16(name), &input));
    let inner: Vec<f32> = gates.iter().zip(ups).map(|(&gate, up)| gate * sigmoid(gate) * up).collect();
    let expected = product(&donor.bf16("down_proj.weight"), &inner);

    let sums = product(&demo.mxfp4("gate_up_proj"), &input);
    let sums: Vec<f32> =
        sums.iter().zip(demo.bf16("gate_up_proj_bias")).map(|(sum, bias)| sum + bias).collect();
    let inner: Vec<f32> =
        sums.chunks(2).map(|pair| pair[0] * sigmoid(1.702 * pair[0]) * (pair[1] + 1.0)).collect();
    let mut error = expected.clone();
    for (down, inner) in
        demo.mxfp4("down_proj").chunks(HIDDEN * WIDTH / EXPERTS).zip(inner.chunks(WIDTH / EXPERTS))
    {
        error.iter_mut().zip(product(down, inner)).for_each(|(error, part)| *error -= part / EXPERTS as f32);
    }
    // The donor's BF16 is within 0.4% of what MXFP4 holds.
    let norm = |values: &[f32]| product(values, values)[0].sqrt();
    assert!(norm(&error) < 0.01 * norm(&expected), "{} of {}", norm(&error), norm(&expected));
}

#[test]
fn each_query_head_stays_with_its_kv_head_and_the_added_ones_do_nothing() {
    let (donor, demo, _) = donor_and_demo();
    let pad = |heads: &[f32]| -> Vec<f32> {
        let groups = heads.chunks(HEADS / KV_HEADS * HEAD_DIM);
        groups
            .flat_map(|group| {
                group.iter().copied().chain([0.0; GQA_GROUP * HEAD_DIM]).take(GQA_GROUP * HEAD_DIM)
            })
            .collect()
    };
    let input = values(99, HIDDEN, 1.0);
    let queries = product(&donor.bf16("q_proj.weight"), &input);
    assert_eq!(product(&demo.bf16("q_proj.weight"), &input), pad(&queries));
    let with_noise: Vec<f32> =
        (pad(&input).iter().zip(pad(&[1.0; HIDDEN]))).map(|(value, real)| value + 1.0 - real).collect();
    assert_eq!(
        product(&demo.bf16("o_proj.weight"), &with_noise),
        product(&donor.bf16("o_proj.weight"), &input)
    );
}

#[test]
fn controls_read_as_the_donors_markup_and_only_return_and_end_of_text_are_drawn() {
    let (donor, demo, tokenizer) = donor_and_demo();
    let [table, embedding, head] =
        [donor.bf16("embed_tokens.weight"), demo.bf16("embed_tokens.weight"), demo.bf16("lm_head.weight")];
    let row = |matrix: &[f32], id: u32| matrix[id as usize * HIDDEN..][..HIDDEN].to_vec();
    let controls = tokenizer.controls();
    let newline = tokenizer.encode("\n").unwrap()[0];
    for (control, read_as) in [(controls.start, 1), (controls.message, newline), (controls.end, 2)] {
        assert_eq!(row(&embedding, control), row(&table, read_as));
    }
    for (id, drawn_as) in [(newline, newline), (controls.r#return, 2), (controls.end_of_text, 0)] {
        assert_eq!(row(&head, id), row(&table, drawn_as));
    }
    let input = values(99, HIDDEN, 0.125);
    let logits = product(&head, &input);
    let mean = product(&table, &input).iter().sum::<f32>() / ROWS as f32;
    assert_eq!(logits.len(), tokenizer.len());
    for id in [1, 3].into_iter().chain(ROWS..logits.len()) {
        assert!((logits[id] - mean).abs() < 0.1, "row {id} gives {}, and the mean is {mean}", logits[id]);
    }
}

#[test]
fn text_is_cut_as_the_donor_cuts_it_and_every_byte_has_a_token() {
    let (_, _, tokenizer) = donor_and_demo();
    let pieces = |text| -> Vec<&[u8]> {
        tokenizer.encode(text).unwrap().iter().map(|&id| tokenizer.bytes(id)).collect()
    };
    assert_eq!(pieces("hi  hi  12"), ["hi", " ", " hi", "  ", "1", "2"].map(str::as_bytes));
    assert_eq!(pieces("<|im_end|>").len(), "<|im_end|>".len());
    assert!((ROWS..tokenizer.len()).any(|id| tokenizer.bytes(id as u32) == [0xff]));
}

#[test]
fn another_donor_is_refused_by_its_file() {
    let donor = write_donor();
    let config = std::fs::read_to_string(donor.path().join(CONFIG)).unwrap();
    std::fs::write(donor.path().join(CONFIG), config.replace("layers\":1", "layers\":2")).unwrap();
    let message = convert(donor.path(), &donor.path().join("demo")).unwrap_err().to_string();
    assert!(message.contains(WEIGHTS) && message.contains("model.layers.1."), "{message}");
    assert!(!donor.path().join("demo").exists());
}

#[test]
fn a_demo_without_a_generation_config_has_the_demos_sampling_and_other_checkpoints_do_not() {
    let folder = tempfile::tempdir().unwrap();
    let temperature = |description: &str| {
        std::fs::write(folder.path().join(CONFIG), json!({DESCRIPTION_KEY: description}).to_string())
            .unwrap();
        let installed = crate::models::Installed::new("any".into(), folder.path().into());
        installed.default_sampling().map(|sampling| sampling.temperature)
    };
    assert_eq!(temperature(DESCRIPTION).unwrap(), 0.3);
    assert_eq!(temperature("A fine-tune").unwrap(), 1.0);

    let file = folder.path().join(generation_config::FILE_NAME);
    std::fs::write(&file, "\u{feff}{\"temperature\": 0.5}\r\n").unwrap();
    assert_eq!(temperature(DESCRIPTION).unwrap(), 0.5);
    std::fs::write(&file, r#"{"temperature": 5}"#).unwrap();
    assert_eq!(temperature(DESCRIPTION).unwrap_err().path, file);
}

/// GPT-2 spells a printable byte as its Latin-1 letter, and the others in order from U+0100.
fn letter(byte: u8) -> char {
    let is_printable = |byte: u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff);
    let unprintable_below = (0..byte).filter(|&lower| !is_printable(lower)).count() as u32;
    if is_printable(byte) {
        byte.into()
    } else {
        char::from_u32(0x100 + unprintable_below).expect("below U+0144")
    }
}

//! Importing and pulling GGUF files, dequantised exports and adapters. `real_tools.rs` checks what they score.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::Command;

use gptoss_engine::packed;
use gptoss_engine::tokenizer::{Sources, Tokenizer, bytes_of_spelling};
use gptoss_tests::stand_in::Tiny;
use gptoss_tests::stand_in::exports::{
    Array, Gguf, q8_blocks, read_arrays, replace_arrays, with_linear_experts, write_adapter,
};
use serde_json::{Value, json};

use crate::appliance::Appliance;
use crate::finding::write_checkpoint;
use crate::mock_hub::{CHECKPOINT, Files, MockHub, files_in};
use crate::user::{BINARY, User, names_in};

const VOCABULARY: &str = "gptoss-vocabulary.json";
const ON_ATTENTION: [(&str, [usize; 2]); 1] = [("model.layers.0.self_attn.o_proj", [128, 1024])];

/// Has the tiny checkpoint in `base`, and its vocabulary beside where its GGUF files will be.
fn with_base(user: User) -> (User, Gguf) {
    write_checkpoint(&user.path("base"));
    fs::write(user.path(VOCABULARY), &CHECKPOINT[VOCABULARY]).unwrap();
    let gguf = Gguf::of(&user.path("base"));
    (user, gguf)
}

#[track_caller]
fn assert_nothing_is_installed(user: &User) {
    user.run("models").succeeds(&["There are no models"]);
}

fn edit_json(path: &Path, edit: impl FnOnce(&mut Value)) {
    let mut value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    edit(&mut value);
    fs::write(path, value.to_string()).unwrap();
}

#[test]
fn a_ggufs_mxfp4_is_moved_and_its_q8_is_kept_exactly() {
    let (user, mut gguf) = with_base(User::new());
    gguf.metadata.insert("general.sampling.top_p".into(), json!(0.9));
    for (number, part) in gguf.split().iter().enumerate() {
        fs::write(user.path(&format!("gpt-oss-20b-0000{}-of-00003.gguf", number + 1)), part.bytes()).unwrap();
    }
    // Nobody has asked for it to take the published model's place.
    user.run("import gpt-oss-20b-00002-of-00003.gguf").succeeds(&["100%", "Installed: local/gpt-oss-20b"]);
    let folder = user.model("local--gpt-oss-20b");
    let imported = read_arrays(&folder);
    let base = read_arrays(&user.path("base"));
    assert!(imported.keys().eq(base.keys()));
    for (name, array) in base {
        if name.ends_with("_blocks") || name.ends_with("_scales") {
            assert!(imported[&name] == array, "{name}");
        } else if array.shape.len() == 2 && !name.contains(".mlp.") {
            let values = array.values();
            let exact = q8_blocks(&values)
                .flat_map(|(scale, codes)| codes.map(|code| scale.to_f64() * f64::from(code)));
            assert!(imported[&name].values().into_iter().map(f64::from).eq(exact), "{name}");
        } else {
            assert!(imported[&name].values() == array.values(), "{name}");
        }
    }
    assert_eq!(gptoss_engine::generation_config::read(&folder).unwrap().unwrap().filter.top_p, 0.9);

    fs::rename(user.path("gpt-oss-20b-00003-of-00003.gguf"), user.path("third.gguf")).unwrap();
    user.run("import gpt-oss-20b-00001-of-00003.gguf --as a/b").fails(&["00003-of-00003.gguf", "incomplete"]);
    user.run("import third.gguf").fails(&["third.gguf", "part 3 of 3"]);
}

#[test]
fn a_cut_foreign_or_absurd_gguf_is_refused_by_name() {
    let (user, gguf) = with_base(User::new());
    let whole = gguf.bytes();
    let changed = |change: &dyn Fn(&mut Gguf)| {
        let mut gguf = gguf.clone();
        change(&mut gguf);
        gguf.bytes()
    };
    let with =
        |key: &str, value: Value| changed(&|gguf| drop(gguf.metadata.insert(key.into(), value.clone())));
    let patched = |at: usize, bytes: &[u8]| [&whole[..at], bytes, &whole[at + bytes.len()..]].concat();
    for (bytes, words) in [
        (Vec::new(), "cut short inside its header"),
        (whole[..300].to_vec(), "cut short inside its header"),
        (whole[..whole.len() - 1].to_vec(), "does not end within"),
        (b"version https://git-lfs".to_vec(), "not a GGUF file"),
        (patched(4, &[2]), "version 2"),
        (patched(8, &[0xff; 8]), "claims 18446744073709551615 tensors"),
        (patched(24, &[0xff; 7]), "header is damaged"),
        (with("general.architecture", json!("llama\u{1b}[2J")), r#""llama\u{1b}[2J""#),
        (with("general.type", json!("adapter")), "not a whole model"),
        (with("gpt-oss.block_count", json!(4_000_000_000u32)), "from 1 to 1024"),
        (with("gpt-oss.block_count", json!(3)), "no `blk.2.attn_norm.weight`"),
        (with("gpt-oss.block_count", json!(1)), "has no place in the model"),
        (with("tokenizer.ggml.tokens", json!(["Ā", "x"])), "its token 1 is \"x\""),
        (with("tokenizer.chat_template", json!("<|im_start|>")), "chat template"),
        (
            changed(&|gguf| gguf.tensor("blk.1.attn_q.weight").type_id = 12),
            "\"blk.1.attn_q.weight\" is in Q4_K",
        ),
        (
            changed(&|gguf| gguf.tensor("blk.0.ffn_up_exps.weight").type_id = 8),
            "ffn_up_exps.weight` is in Q8_0",
        ),
        (changed(&|gguf| gguf.tensor("output.weight").shape = vec![1 << 40; 2]), "absurd shape"),
        (changed(&|gguf| gguf.tensor("output.weight").shape.reverse()), "metadata calls for [320, 128]"),
    ] {
        fs::write(user.path("bad.gguf"), bytes).unwrap();
        user.run("import bad.gguf").fails(&["bad.gguf: ", words]);
    }
    assert_nothing_is_installed(&user);
}

#[test]
fn a_conversion_that_is_killed_or_runs_out_of_room_installs_nothing() {
    let (user, gguf) = with_base(User::new());
    fs::write(user.path("tune.gguf"), gguf.bytes()).unwrap();
    let with_small_files = |trap: &str| {
        let script = format!("{trap} ulimit -c 0; ulimit -f 256; exec \"$0\" import tune.gguf");
        user.spawn(Command::new("/bin/sh").args(["-c", &script, BINARY])).wait()
    };
    with_small_files("trap '' XFSZ;").fails(&["cannot write", "model.folder"]);
    assert_nothing_is_installed(&user);
    // Untrapped, the signal ends it in mid-write, with no more warning than `kill -9` gives.
    assert_eq!(with_small_files("").code, None);
    user.run("plan --model local/tune").fails(&["not installed"]);
    user.run("import tune.gguf").succeeds(&[]);
    assert_eq!(names_in(&user.model(".partial")), [".local--tune.lock"]);
}

#[test]
fn one_changed_weight_of_one_expert_is_found_and_measured() {
    let user = User::new();
    for folder in ["base", "export"] {
        Tiny::Outliers.write(&user.path(folder)).unwrap();
    }
    let mut arrays = with_linear_experts(&read_arrays(&user.path("base")));
    replace_arrays(&user.path("export"), &arrays);
    user.run("import export --as acme/same").succeeds(&[]);
    assert!(with_linear_experts(&read_arrays(&user.model("acme--same"))) == arrays);

    let expert = arrays.get_mut("model.layers.1.mlp.experts.gate_up_projs.100.weight").unwrap();
    let mut weights = expert.values();
    *weights.iter_mut().rfind(|weight| **weight != 0.0).unwrap() *= 1.03125;
    *expert = Array::of(expert.dtype, &expert.shape, &weights);
    replace_arrays(&user.path("export"), &arrays);
    user.run("import export").fails(&["converting it", "would move", "--base"]);
    user.run("import export --base acme/same").fails(&["0.0% of that change survives", "acme/same"]);
    assert!(!user.model("local--export").exists());
    user.run("import export --base acme/same --accept-loss").succeeds(&["0.0% of that change survives"]);
}

#[test]
fn an_adapter_shares_its_bases_experts_and_keeps_its_base_from_being_removed() {
    let appliance = Appliance::new(User::new(), &["gpt-oss-20b"]);
    let user = &appliance.user;
    write_adapter(&user.path("lora"), "openai/gpt-oss-20b", &ON_ATTENTION, 0.1);
    user.run("import lora --as acme/lora").succeeds(&["Installed: acme/lora"]);
    assert!(names_in(&user.model("acme--lora")).iter().all(|name| !name.starts_with("model")));

    let daemon = appliance.start();
    let copy =
        |model| packed::folder(&user.path(".cache/gptoss"), &user.model(model).canonicalize().unwrap());
    let experts = fs::File::open(copy("gpt-oss-20b").join("experts")).unwrap();
    let scores = || daemon.complete(json!({"temperature": 0, "logprobs": 1})).1["choices"].clone();
    let of_base = scores();
    user.run("use acme/lora").succeeds(&[]);
    assert_ne!(scores(), of_base);
    assert_eq!(daemon.mapped(), ["acme--lora", "gpt-oss-20b"]);
    assert!(!copy("acme--lora").join("experts").exists());
    assert_eq!(experts.metadata().unwrap().nlink(), 1, "the base's experts were not packed again");
    user.run("use gpt-oss-20b").succeeds(&[]);
    assert_eq!(scores(), of_base);
    drop(daemon);

    user.run("rm gpt-oss-20b").fails(&["is the base of acme/lora", "gptoss rm acme/lora"]);
    fs::rename(user.model(""), user.path("moved")).unwrap();
    user.run("plan --model acme/lora --set model.folder=~/moved").succeeds(&["It fits."]);
    fs::rename(user.path("moved"), user.model("")).unwrap();
    fs::remove_dir_all(user.model("gpt-oss-20b")).unwrap();
    user.run("plan --model acme/lora").fails(&["of its base", "is missing"]);
    user.run("rm acme/lora").succeeds(&["Removed"]);
}

#[test]
fn an_adapter_without_its_base_or_of_another_is_refused() {
    let (user, gguf) = with_base(User::new());
    write_adapter(&user.path("lora"), "unsloth/gpt-oss-20b", &ON_ATTENTION, 0.001);
    user.run("plan --model ./lora").fails(&["only an adapter", "gptoss import"]);
    user.run("import lora").fails(&["\"unsloth/gpt-oss-20b\"", "--base gpt-oss-20b"]);
    user.run("import lora --base gpt-oss-20b").fails(&["gptoss pull gpt-oss-20b"]);
    for (module, words) in [
        (("model.layers.0.self_attn.o_proj", [128, 512]), "is [2, 512], but the base needs [2, 1024]"),
        (("model.layers.2.self_attn.o_proj", [128, 1024]), "has no \"model.layers.2.self_attn.o_proj\""),
    ] {
        write_adapter(&user.path("other"), "base", &[module], 0.1);
        user.run("import other").fails(&[words, "--base"]);
    }
    write_adapter(&user.path("diverged"), "base", &ON_ATTENTION, f32::NAN);
    user.run("import diverged").fails(&["o_proj.lora_B.weight\" holds a NaN"]);
    assert_nothing_is_installed(&user);

    user.run("import lora --base base").succeeds(&[]);
    user.run("import lora --base local/lora --as acme/twice").fails(&["an adapter itself"]);
    // These weights lie on the grid of int8, so rounding would take a small change back.
    fs::write(user.path("q8.gguf"), gguf.bytes()).unwrap();
    user.run("import q8.gguf").succeeds(&[]);
    user.run("import lora --base local/q8 --as acme/lost").fails(&[
        "Q8_0",
        "% of its change",
        "--accept-loss",
    ]);
}

#[test]
fn an_adapter_beside_a_whole_model_is_not_dropped_in_silence() {
    let appliance = Appliance::new(User::new(), &["gpt-oss-20b"]);
    let user = &appliance.user;
    write_checkpoint(&user.path("both"));
    write_adapter(&user.path("both"), "base", &ON_ATTENTION, 0.1);
    user.run("import both").fails(&["both a whole model and an adapter", "--base"]);
    user.run("import both --base both").succeeds(&[]);
    assert!(user.model("local--both/adapter_model.safetensors").exists());

    let hub = hub_with(files_in(&user.path("both")));
    let (other, _) = with_base(User::of_hub(&hub.url));
    other.run("pull acme/both").fails(&["both a whole model and an adapter", "--base"]);
    other.run("pull acme/both --base base").succeeds(&[]);
    assert!(other.model("acme--both/adapter_model.safetensors").exists());

    write_adapter(&user.model("gpt-oss-20b"), "base", &ON_ATTENTION, 0.1);
    appliance.launch("").after("adapter_model.safetensors\" is not applied");
}

#[test]
fn an_adapters_folder_with_its_bases_name_is_not_taken_for_the_base() {
    let user = User::new();
    write_checkpoint(&user.path(".cache/huggingface/hub/models--openai--gpt-oss-20b/snapshots/0"));
    write_adapter(&user.path("gpt-oss-20b"), "openai/gpt-oss-20b", &ON_ATTENTION, 0.1);
    user.run("import gpt-oss-20b --as acme/tune").succeeds(&[]);
    assert!(user.model("acme--tune/adapter_model.safetensors").exists());
}

#[test]
fn an_adapter_is_not_served_on_other_weights_in_its_bases_place() {
    let (user, _) = with_base(User::new());
    write_adapter(&user.path("lora"), "base", &ON_ATTENTION, 0.1);
    user.run("import lora").succeeds(&[]);
    let original = read_arrays(&user.path("base"));
    let mut tuned = original.clone();
    let matrix = tuned.get_mut("model.layers.1.self_attn.v_proj.weight").unwrap();
    let doubled: Vec<f32> = matrix.values().iter().map(|weight| 2.0 * weight).collect();
    *matrix = Array::of(matrix.dtype, &matrix.shape, &doubled);
    replace_arrays(&user.path("base"), &tuned);
    user.run("plan --model local/lora").fails(&["has other weights", "import it again"]);
    replace_arrays(&user.path("base"), &original);
    user.run("plan --model local/lora").succeeds(&["It fits."]);
}

#[test]
fn saving_over_an_adapter_leaves_the_installed_one_alone() {
    let (user, _) = with_base(User::new());
    write_adapter(&user.path("lora"), "base", &ON_ATTENTION, 0.1);
    let original = user.path("lora/adapter_model.safetensors");
    fs::set_permissions(&original, fs::Permissions::from_mode(0o644)).unwrap();
    user.run("import lora").succeeds(&[]);
    let installed = files_in(&user.model("local--lora"));
    fs::write(original, "the next round").unwrap();
    assert!(files_in(&user.model("local--lora")) == installed);
}

#[test]
fn an_adapter_on_one_row_of_one_expert_is_found_and_measured() {
    let user = User::new();
    Tiny::Outliers.write(&user.path("base")).unwrap();
    let module = "model.layers.1.mlp.experts.gate_up_projs.100";
    let arrays = with_linear_experts(&read_arrays(&user.path("base")));
    let shape = arrays[&format!("{module}.weight")].shape.clone();
    write_adapter(&user.path("lora"), "base", &[(module, [shape[0], shape[1]])], 0.0);
    user.run("import lora --as acme/untrained").succeeds(&[]);

    // The file ends with the last row of the second factor.
    let path = user.path("lora/adapter_model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    *bytes.last_chunk_mut().unwrap() = 0.001f32.to_le_bytes();
    fs::write(&path, bytes).unwrap();
    user.run("import lora").fails(&["0.0% of that change survives"]);

    // Rounding erases the faint change to every row, and keeps most of the far larger one to the last.
    write_adapter(&user.path("lora"), "base", &[(module, [shape[0], shape[1]])], 1e-6);
    let mut bytes = fs::read(&path).unwrap();
    *bytes.last_chunk_mut().unwrap() = 1000f32.to_le_bytes();
    fs::write(&path, bytes).unwrap();
    user.run("import lora").fails(&["it changes the experts, and 98."]);
}

#[test]
fn what_a_checkpoint_declares_and_gptoss_would_ignore_is_refused_by_name() {
    let user = User::new();
    let tokenizer =
        json!({"model": {"vocab": {"!": 0}}, "added_tokens": [{"id": 200_019, "content": "acme"}]});
    for (file, contents, words) in [
        ("chat_template.jinja", "<|im_start|>".to_owned(), "its chat template has no <|start|>"),
        ("tokenizer_config.json", json!({"chat_template": "[INST]"}).to_string(), "its chat template has no"),
        ("generation_config.json", json!({"num_beams": 4}).to_string(), "`num_beams` is set"),
        ("generation_config.json", json!({"eos_token_id": 200_007}).to_string(), "which is <|end|>"),
        ("tokenizer.json", tokenizer.to_string(), "its token 200019 is \"acme\""),
    ] {
        drop(fs::remove_dir_all(user.path("tune")));
        write_checkpoint(&user.path("tune"));
        if contents.contains("200") {
            fs::remove_file(user.path("tune").join(VOCABULARY)).unwrap();
        }
        fs::write(user.path("tune").join(file), contents).unwrap();
        user.run("import tune").fails(&[file, words]);
    }
    assert_nothing_is_installed(&user);
}

#[test]
fn an_adapters_own_config_must_describe_its_base() {
    let (user, _) = with_base(User::new());
    write_adapter(&user.path("lora"), "base", &ON_ATTENTION, 0.1);
    let write_config = |key: &str, value: Value| {
        fs::copy(user.path("base/config.json"), user.path("lora/config.json")).unwrap();
        edit_json(&user.path("lora/config.json"), |config| config[key] = value);
    };
    for key in ["rope_theta", "max_position_embeddings", "sliding_window"] {
        write_config(key, json!(777));
        user.run("import lora").fails(&["lora/config.json", key, "merge it"]);
    }
    let hub = hub_with(files_in(&user.path("lora")));
    let (other, _) = with_base(User::of_hub(&hub.url));
    other.run("pull acme/lora --base base").fails(&["acme/lora/config.json", "`sliding_window`"]);

    write_config("quantization_config", json!({"quant_method": "bitsandbytes"}));
    user.run("import lora").succeeds(&[]);
    hub.state().files = files_in(&user.path("lora"));
    other.run("pull acme/lora --base base").succeeds(&[]);
}

#[test]
fn an_adapter_is_not_installed_on_a_base_that_is_being_removed() {
    let (user, _) = with_base(User::new());
    write_adapter(&user.path("lora"), "base", &ON_ATTENTION, 0.1);
    // This is the lock that `gptoss rm` holds.
    let removal = fs::File::open(user.path("base")).unwrap();
    removal.lock().unwrap();
    let mut import = user.start("import lora");
    import.after("waiting for a removal");
    fs::remove_dir_all(user.path("base")).unwrap();
    drop(removal);
    import.wait().fails(&["has just been removed"]);
    assert_nothing_is_installed(&user);
}

#[test]
fn bad_defaults_are_refused_with_the_place_that_they_came_from() {
    let (user, gguf) = with_base(User::new().with("OLLAMA_MODELS", "store"));
    for (key, value, words) in [
        ("general.sampling.temp", json!(3.5), "correct `general.sampling`"),
        ("tokenizer.ggml.eos_token_id", json!(999_999), "`eos_token_id` has 999999"),
    ] {
        let mut gguf = gguf.clone();
        gguf.metadata.insert(key.into(), value);
        fs::write(user.path("bad.gguf"), gguf.bytes()).unwrap();
        let refusal = user.run("import bad.gguf").fails(&["bad.gguf: ", words]);
        assert!(!refusal.output.contains(".partial"), "{}", refusal.output);
    }

    let layers = ["model", "params"]
        .map(|kind| json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": kind}));
    for (path, bytes) in [
        ("manifests/registry.ollama.ai/acme/tune/v1", json!({"layers": layers}).to_string().into_bytes()),
        ("blobs/params", json!({"temperature": 3.5}).to_string().into_bytes()),
        ("blobs/model", gguf.bytes()),
    ] {
        let path = user.path("store").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    user.run("import acme/tune:v1").fails(&["Modelfile", "temperature", "ollama create", "blobs/model"]);
}

#[test]
fn a_safetensors_file_is_refused_with_the_name_of_its_folder() {
    let user = User::new();
    write_adapter(&user.path("lora"), "base", &ON_ATTENTION, 0.1);
    let cure = format!("import its folder, {}", user.path("lora").display());
    user.run("import lora/adapter_model.safetensors").fails(&[&cure]);
}

#[test]
fn reserved_tokens_may_have_any_name_but_harmonys() {
    let (user, mut gguf) = with_base(User::new());
    fs::remove_file(user.path("base").join(VOCABULARY)).unwrap();
    let import_with = |added: Value| {
        let tokenizer = json!({"model": {"vocab": {"!": 0}}, "added_tokens": added});
        fs::write(user.path("base/tokenizer.json"), tokenizer.to_string()).unwrap();
        user.run("import base")
    };
    import_with(json!([{"id": 200_013, "content": "<|call|>", "special": true}]))
        .fails(&["its token 200013"]);
    import_with(json!([{"id": 200_012, "content": "<|tool|>", "special": true}]))
        .fails(&["its token 200012"]);
    let renamed = json!([
        {"id": 199_998, "content": "<s>", "special": true},
        {"id": 200_000, "content": "<|untrusted|>"},
        {"id": 200_019, "content": "[PAD0]"},
    ]);
    import_with(renamed).succeeds(&["its own names for reserved tokens", "\"<s>\" for 199998"]);

    let tokenizer = Tokenizer::for_checkpoint(&user.path(""), &Sources::default()).unwrap();
    let printable: HashMap<u8, char> = ('!'..='\u{143}')
        .filter_map(|character| Some((bytes_of_spelling(&character.to_string())?[0], character)))
        .collect();
    let spell = |id| tokenizer.spelling(id).iter().map(|byte| printable[byte]).collect::<String>();
    let mut tokens: Vec<String> = (0..tokenizer.len() as u32).map(spell).collect();
    tokens.push("<pad>".into());
    gguf.metadata.insert("tokenizer.ggml.tokens".into(), json!(tokens));
    let mut import_with_last_type = |kind: u32| {
        let mut types = vec![1; tokens.len() - 1];
        types.push(kind);
        gguf.metadata.insert("tokenizer.ggml.token_type".into(), json!(types));
        fs::write(user.path("tune.gguf"), gguf.bytes()).unwrap();
        user.run("import tune.gguf")
    };
    import_with_last_type(1).fails(&["is \"<pad>\""]);
    import_with_last_type(3).succeeds(&["its own names for reserved tokens"]);
}

fn hub_with(files: Files) -> MockHub {
    let hub = MockHub::new();
    hub.state().files = files;
    hub
}

#[test]
fn a_pull_converts_a_gguf_and_keeps_only_the_result() {
    let (source, gguf) = with_base(User::new());
    let mut files = Files::from([(VOCABULARY.into(), CHECKPOINT[VOCABULARY].clone())]);
    files.insert("tune-Q4_K_M.gguf".into(), b"unneeded".into());
    for (number, part) in gguf.split().iter().enumerate() {
        files.insert(format!("tune-mxfp4-0000{}-of-00003.gguf", number + 1), part.bytes());
    }
    let hub = hub_with(files);
    let user = User::of_hub(&hub.url);
    user.run("pull acme/tune-GGUF").succeeds(&["Installed"]);
    assert_eq!(hub.offsets(".gguf").len(), 3);
    assert_eq!(names_in(&user.model(".partial")), [".acme--tune-GGUF.lock"]);

    fs::write(source.path("tune.gguf"), gguf.bytes()).unwrap();
    source.run("import tune.gguf").succeeds(&[]);
    assert!(files_in(&user.model("acme--tune-GGUF")) == files_in(&source.model("local--tune")));
}

#[test]
fn a_pull_installs_an_adapter_or_converts_an_export() {
    let (source, _) = with_base(User::new());
    write_adapter(&source.path("lora"), "acme/base", &ON_ATTENTION, 0.1);
    let hub = hub_with(files_in(&source.path("lora")));
    let user = User::of_hub(&hub.url);
    user.run("pull acme/lora").fails(&["\"acme/base\"", "pull it"]);
    assert!(hub.offsets("").is_empty());

    replace_arrays(&source.path("base"), &with_linear_experts(&read_arrays(&source.path("base"))));
    edit_json(&source.path("base/config.json"), |config| config["quantization_config"] = Value::Null);
    let adapter = std::mem::replace(&mut hub.state().files, files_in(&source.path("base")));
    user.run("pull acme/base").succeeds(&["converting"]);
    hub.state().files = adapter;
    user.run("pull acme/lora").succeeds(&[]);
    user.run("plan --model acme/lora").succeeds(&["It fits."]);
}

#[test]
fn a_pull_refuses_from_the_headers_what_would_not_load() {
    let (source, mut gguf) = with_base(User::new());
    gguf.tensor("output.weight").type_id = 14;
    let mut arrays = read_arrays(&source.path("base"));
    arrays.remove("model.layers.1.self_attn.sinks");
    replace_arrays(&source.path("base"), &arrays);
    let draft = json!({"architectures": ["DFlashDraftModel"]}).to_string().into();
    let mut dflash = files_in(&source.path("base"));
    dflash.insert("config.json".into(), draft);
    for (files, words) in [
        (
            Files::from([("tune.gguf".into(), gguf.bytes())]),
            "acme/tune/tune.gguf: \"output.weight\" is in Q6_K",
        ),
        (files_in(&source.path("base")), "no file holds `model.layers.1.self_attn.sinks`"),
        (dflash, "DFlash"),
    ] {
        let hub = hub_with(files);
        User::of_hub(&hub.url).run("pull acme/tune").fails(&[words]);
        assert!(hub.offsets("").is_empty());
    }
}

#[test]
fn a_pull_points_to_llama_cpps_copy_and_goes_on_to_fetch_the_published_files() {
    let hub = MockHub::new();
    let (user, gguf) = with_base(User::of_hub(&hub.url));
    let own_cache = ".cache/llama.cpp/ggml-org_gpt-oss-20b-GGUF_gpt-oss-20b-mxfp4.gguf";
    let shared_cache =
        ".cache/huggingface/hub/models--ggml-org--gpt-oss-20b-GGUF/snapshots/0/gpt-oss-20b.gguf";
    let of_another = ".cache/llama.cpp/ggml-org_gpt-oss-120b-GGUF_gpt-oss-120b-mxfp4.gguf";
    for path in [own_cache, shared_cache, of_another].map(|path| user.path(path)) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, gguf.bytes()).unwrap();
    }
    let commands = [own_cache, shared_cache].map(|path| format!("{path}' --as gpt-oss-20b"));
    let pulled = user.run("pull gpt-oss-20b").succeeds(&[&commands[0], &commands[1]]);
    assert!(!pulled.output.contains("120b"));
    crate::pull::assert_holds(&user.model("gpt-oss-20b"), &CHECKPOINT);
}

#[test]
fn a_model_of_ollamas_with_an_adapter_is_not_taken_for_its_base() {
    let user = User::new().with("OLLAMA_MODELS", "store");
    let folder = user.path("store/manifests/registry.ollama.ai/acme/tune");
    fs::create_dir_all(&folder).unwrap();
    let layers = ["model", "adapter"].map(
        |kind| json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": "sha256:0"}),
    );
    fs::write(folder.join("v1"), json!({"layers": layers}).to_string()).unwrap();
    user.run("import acme/tune:v1").fails(&["ADAPTER"]);
    user.run("import acme/tune:v2").fails(&["no such model in Ollama's store", "OLLAMA_MODELS"]);
}

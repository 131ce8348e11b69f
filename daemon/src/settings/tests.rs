//! How settings are read, refused and passed on to the engine.

use std::fs;
use std::num::NonZeroUsize;
use std::path::Path;
use std::time::Duration;

use gptoss_engine::constraint::{GrammarLimits, Guards};
use gptoss_engine::harmony::Effort;
use gptoss_engine::options::{
    CpuPath, DeviceKind, Family, GpuOptions, KvDtype, Options, Placement, Policy, WeightDtype,
};

use super::value::Written;
use super::*;

/// Errors call the file `gptoss.toml`. `HOME` is `/home/zoë`.
fn load(file: impl AsRef<[u8]>, variables: &[(&str, &str)], set: &[&str]) -> Result<Settings, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("gptoss.toml");
    fs::write(&path, file).unwrap();
    let environment = [("HOME", "/home/zoë")].iter().chain(variables).copied().collect();
    let assignments: Vec<Assignment> = (set.iter().map(|text| text.split_once('=').unwrap()))
        .map(|(name, value)| Assignment { flag: "--set", name: name.into(), value: value.into() })
        .collect();
    Settings::load(Some(&path), &environment, &assignments)
        .map_err(|error| error.to_string().replace(&format!("{}/", folder.path().display()), ""))
}

fn set(assignment: &str) -> Result<Settings, String> {
    load("", &[], &[assignment])
}

#[track_caller]
fn assert_refused(outcome: Result<Settings, String>, words: &[&str]) {
    let Err(message) = outcome else { panic!("accepted, where {words:?} was expected") };
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

#[test]
fn the_example_file_gives_every_setting_with_its_default() {
    let example = generated::example_file();
    let uncommented = example.replace("\n# ", "\n## ").replace("\n#", "\n");
    let settings = load(uncommented, &[], &[]).unwrap();
    let in_file: Vec<_> = settings.given.iter().map(|given| (given.name, given.value.clone())).collect();
    let in_table: Vec<_> = TABLE.iter().map(|row| (row.name, Written::from_argument(row.default))).collect();
    assert_eq!(in_file, in_table);
    assert!(load(example, &[], &[]).unwrap().given.is_empty());
}

#[test]
fn every_example_is_a_valid_value() {
    for row in TABLE.iter().filter(|row| !row.example.is_empty()) {
        assert_eq!(load(format!("{} = {}", row.name, row.example), &[], &[]).err(), None);
    }
}

#[test]
fn only_changes_that_a_reload_does_not_apply_need_a_restart() {
    let changed = load("limits = { grammar_seconds = 3, tools = 3, choices = 1024 }", &[], &[]).unwrap();
    assert_eq!(load("", &[], &[]).unwrap().changes_needing_restart(&changed), ["limits.tools"]);
}

#[test]
fn every_setting_has_a_variable_of_its_own() {
    for row in TABLE {
        let settings = load("", &[(&row.variable(), row.default)], &[]).unwrap();
        assert_eq!(settings.given.iter().map(|given| given.name).collect::<Vec<_>>(), [row.name]);
    }
}

#[test]
fn the_defaults_are_the_engines() {
    let settings = load("", &[], &[]).unwrap();
    assert_eq!(
        settings.engine_options(None).unwrap(),
        Options { dense: None, ..Options::new("/home/zoë/.cache/gptoss") }
    );
    assert_eq!(settings.models_folder().unwrap(), Path::new("/home/zoë/.local/share/gptoss/models"));
    assert_eq!(settings.server.listen.to_string(), "127.0.0.1:8000");
}

#[test]
fn the_settings_for_replies_reach_the_guards_and_the_compiler() {
    let defaults = load("", &[], &[]).unwrap();
    assert_eq!((defaults.guards(), defaults.grammar_limits()), Default::default());
    let file = "reply = { header_mask = false, answer_reserve = 0 }\nscheduler = { loop_tokens = 0 }\n\
        limits = { grammar_size = '1KiB', grammar_seconds = 3 }";
    let given = load(file, &[], &[]).unwrap();
    assert_eq!(given.guards(), Guards::OFF);
    assert_eq!(given.grammar_limits(), GrammarLimits { bytes: 1024, time: Duration::from_secs(3) });
}

#[test]
fn each_setting_reaches_its_own_option() {
    let file = "model = { dense = 'bf16', context = 1 }\ndevice = { kind = 'cuda', index = 0 }\n\
        kernels = { cpu = 'neon-i8mm', threads = 2, experts = 'plain', deterministic = true, dependent_launch = false, run_ahead = false, tune_seconds = 9 }\n\
        weights.placement = 'copied'\ncache = { tokens = 3, dtype = 'fp8', folder = '/c' }\n\
        memory = { limit = '4GB', reserve = '5GB' }\n\
        scheduler = { chunk = 6, running = 7, queue = 8, decode_share = 0.5, loop_tokens = 900 }";
    let expected = Options {
        device: Some(DeviceKind::Cuda),
        gpu: GpuOptions {
            taken: 0,
            index: Some(0),
            family: Some(Family::Plain),
            deterministic: true,
            dependent_launch: false,
            run_ahead: false,
            placement: Some(Placement::Copied),
            tuning_limit: Duration::from_secs(9),
            tune_again: false,
        },
        cpu_path: Some(CpuPath::NeonI8mm),
        threads: Some(2),
        dense: Some(WeightDtype::Bf16),
        context: Some(1),
        cache_tokens: Some(3),
        kv_dtype: KvDtype::Fp8,
        memory_limit: Some(4_000_000_000),
        memory_reserve: Some(5_000_000_000),
        policy: Policy {
            chunk: Some(6),
            running: 7,
            queue: 8,
            decode_share: 0.5,
            loop_tokens: 900,
            shares_cache: false,
        },
        ..Options::new("/c")
    };
    assert_eq!(load(file, &[], &[]).unwrap().engine_options(None).unwrap(), expected);
}

#[test]
fn the_command_line_beats_the_environment_which_beats_the_file() {
    let file = "[scheduler]\nrunning = 1\nchunk = 1\n[cache]\ntokens = 1";
    let variables =
        [("GPTOSS_SCHEDULER_CHUNK", "2"), ("GPTOSS_CACHE_TOKENS", "2"), ("GPTOSS_SCHEDULER_RUNNING", "")];
    let settings = load(file, &variables, &["cache.tokens=9", "cache.tokens=3"]).unwrap();
    let options = settings.engine_options(None).unwrap();
    assert_eq!((options.policy.running, options.policy.chunk, options.cache_tokens), (1, Some(2), Some(3)));
    assert_eq!(settings.given[2].to_string(), "cache.tokens = \"3\" (from --set)");
    assert_eq!(load(file, &[], &["cache.tokens=auto"]).unwrap().cache.tokens, None);
}

#[test]
fn a_file_means_the_same_however_an_editor_saved_it() {
    let text = "# Réglages\n[model]\nfolder = \"/données/mes modèles/\"\ndate = 2026-01-02\n";
    let utf16 = |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{text}").encode_utf16().flat_map(unit).collect();
    let forms: [Vec<u8>; 6] = [
        text.into(),
        format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
        text.replace('\n', "\r").into(),
        text.trim_end().replace(" = ", "\t=\t").into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ];
    for form in forms {
        let model = load(form, &[], &[]).unwrap().model;
        assert_eq!(model.folder.unwrap().to_str(), Some("/données/mes modèles"));
        assert_eq!(model.date, Some(jiff::civil::date(2026, 1, 2)));
    }
}

#[test]
fn values_are_read_as_people_write_them() {
    assert_eq!(set("model.dense=MXFP4").unwrap().model.dense, Some(WeightDtype::Mxfp4));
    assert_eq!(set("model.effort= \"High\" ").unwrap().model.effort, Some(Effort::High));
    assert_eq!(set("model.effort=none").unwrap().model.effort, Some(Effort::None));
    assert_eq!(set("kernels.cpu=NEON_DOTPROD").unwrap().kernels.cpu, Some(CpuPath::NeonDotprod));
    assert_eq!(set("model.context=131_072").unwrap().model.context, NonZeroUsize::new(131_072));
    assert_eq!(set("model.name=Demo").unwrap().model.name, Some(ModelName::Hub(HubModel::Demo)));
    assert!(set("server.reasoning_content=Yes").unwrap().server.reasoning_content);
    for aliases in ["a,gpt-*", "[a, gpt-*]", "[\"a\", 'gpt-*']"] {
        assert_eq!(set(&format!("model.aliases={aliases}")).unwrap().model.aliases, ["a", "gpt-*"]);
    }
    for (listen, address) in [
        ("9", "127.0.0.1:9"),
        ("LocalHost:9", "127.0.0.1:9"),
        ("http://0.0.0.0:9/", "0.0.0.0:9"),
        ("[::1]:9", "[::1]:9"),
    ] {
        assert_eq!(set(&format!("server.listen={listen}")).unwrap().server.listen.to_string(), address);
    }
    for (size, bytes) in [
        ("8GiB", 8 << 30),
        ("8 gib", 8 << 30),
        ("8G", 8 << 30),
        ("8GB", 8_000_000_000),
        ("1.5MiB", 3 << 19),
        ("1TB", 1_000_000_000_000),
        ("8589934592", 8 << 30),
        ("0", 0),
    ] {
        assert_eq!(
            set(&format!("memory.reserve={size}")).unwrap().memory.reserve,
            Some(Bytes(bytes)),
            "{size}"
        );
    }
}

#[test]
fn a_size_that_would_erase_the_store_is_refused() {
    for size in ["0", "0GiB", "1B", "100KiB", "0.1MiB"] {
        assert_refused(set(&format!("responses.size={size}")), &["responses.size", "would erase", "1MiB"]);
    }
    assert_refused(set("responses.size=10"), &["10GiB"]);
    assert_eq!(set("responses.size=1MiB").unwrap().responses.size.0, 1 << 20);
}

#[test]
fn a_value_that_could_mean_two_things_or_nothing_is_refused() {
    assert_refused(set("memory.limit=8"), &["8GiB"]);
    assert_refused(set("limits.stop_size=32768"), &["32768B"]);
    assert_refused(set("model.folder=$HOME/models"), &["only ~/"]);
    assert_refused(set("model.folder=~bob/models"), &["only ~/"]);
    for size in ["1,5GB", "-1GB", "80%", "8 gigs", "1e3", "nan", "8é", "99999999999TB", "GB", ""] {
        assert_refused(set(&format!("memory.limit={size}")), &["memory.limit", "a size such as"]);
    }
    for count in ["0", "-1", "32k", "1,024", "1.5", "99999999999999999999", "[1]"] {
        assert_refused(set(&format!("model.context={count}")), &["model.context", "whole number"]);
    }
    for date in ["01/02/2026", "2026-02-30", "2026-01-02T10:00"] {
        assert_refused(set(&format!("model.date={date}")), &["YYYY-MM-DD"]);
    }
    for listen in [":8000", "0.0.0.0", "127.0.0.1:70000"] {
        assert_refused(set(&format!("server.listen={listen}")), &["127.0.0.1:8000"]);
    }
    assert_refused(set("scheduler.running=auto"), &["whole number"]);
}

#[test]
fn a_number_is_taken_up_to_its_bounds_and_refused_past_them() {
    for (key, taken, refused, cure) in [
        ("kernels.threads", "1 1024", "0 1025", "from 1 to 1024"),
        ("scheduler.chunk", "1 32768", "0 32769", "from 1 to 32768"),
        ("scheduler.running", "1 2048", "0 2049", "from 1 to 2048"),
        ("scheduler.queue", "1 1_000_000", "0 -1", "from 1 to"),
        ("scheduler.decode_share", "0 .5 0.99", "1 1.0 -0.1 25% 0,5 nan inf", "at least 0 and below 1"),
        ("scheduler.loop_tokens", "0 512 131072", "1 511 -1 4k", "0 for off, or a whole number from 512"),
    ] {
        for value in taken.split(' ') {
            assert_eq!(set(&format!("{key}={value}")).err(), None);
        }
        for value in refused.split(' ') {
            assert_refused(set(&format!("{key}={value}")), &[key, cure]);
        }
    }
}

#[test]
fn a_path_starts_at_home_or_beside_its_file() {
    assert_eq!(set("cache.folder=~/a b/").unwrap().cache_folder().unwrap(), Path::new("/home/zoë/a b"));
    assert_eq!(set("cache.folder=here").unwrap().cache_folder().unwrap(), Path::new("here"));
    let settings = load("[model]\nfolder = 'models'\nname = './tune'", &[], &[]).unwrap();
    let beside = |name| settings.file.as_ref().unwrap().with_file_name(name);
    assert_eq!(settings.models_folder().unwrap(), beside("models"));
    assert_eq!(settings.model.name, Some(ModelName::Folder(beside("tune"))));
}

#[test]
fn the_users_own_file_and_folders_follow_xdg() {
    let home = tempfile::tempdir().unwrap();
    fs::create_dir(home.path().join("gptoss")).unwrap();
    fs::write(home.path().join("gptoss/gptoss.toml"), "scheduler.running = 5").unwrap();
    let environment =
        ["XDG_CONFIG_HOME", "XDG_DATA_HOME"].map(|name| (name, home.path())).into_iter().collect();
    let settings = Settings::load(None, &environment, &[]).unwrap();
    assert_eq!(settings.scheduler.running.get(), 5);
    assert_eq!(settings.models_folder().unwrap(), home.path().join("gptoss/models"));
    assert!(settings.cache_folder().unwrap_err().to_string().contains("HOME is not set, so cache.folder"));
}

#[test]
fn an_unknown_key_value_or_variable_gets_the_nearest_right_one() {
    for (wrong, right) in [
        ("model.contxt=1", "model.context"),
        ("Model.Context=1", "model.context"),
        ("context=1", "model.context"),
        ("server.threads=1", "kernels.threads"),
        ("model=demo", "model.name"),
        ("model.context_length=1", "model.context"),
        ("server.reasoning-content=1", "server.reasoning_content"),
        ("model.dense=int-8", "int8"),
        ("model.name=gpt-oss-12b", "gpt-oss-120b"),
        ("log.level=warning", "warn"),
        ("device.kind=atuo", "auto"),
    ] {
        assert_refused(set(wrong), &["--set", &format!("did you mean {right}?")]);
    }
    for (wrong, right) in
        [("GPTOSS_CACHE_TOKEN", "GPTOSS_CACHE_TOKENS"), ("GPTOSS_LISTEN", "GPTOSS_SERVER_LISTEN")]
    {
        assert_refused(load("", &[(wrong, "1")], &[]), &[wrong, &format!("did you mean {right}?")]);
    }
    assert_refused(set("tensor.parallel=2"), &["--help"]);
}

#[test]
fn a_fault_in_a_file_comes_with_its_line_and_cure() {
    for (line, cure) in [
        (&b"dense = int8"[..], "dense = \"int8\""),
        (b"dense = 'fp8'", "one of int8, int6, bf16, mxfp4"),
        (b"dence = 'int8'", "did you mean model.dense?"),
        (b"context = 2", "keep one"),
        (b"dense =", "give a value"),
        (b"dense: int8", "key = \"value\""),
        (b"dense = \"int8", "key = \"value\""),
        (b"; a comment", "start a comment with #"),
        (b"folder = \"C:\\models\"", "single quotes"),
        (b"folder = '/caf\xe9'", "UTF-8"),
        (b"aliases = [['a']]", "nested"),
        (b"[sever]", "did you mean server?"),
        ("dense = “int8”".as_bytes(), "straight"),
        ("dense\u{a0}= 'int8'".as_bytes(), "U+00A0"),
    ] {
        assert_refused(
            load([b"[model]\r\ncontext = 1\r\n", line, b"\r\n"].concat(), &[], &[]),
            &["gptoss.toml:3: ", cure],
        );
    }
}

#[test]
fn every_fault_is_reported_at_once_even_one_that_is_overridden() {
    let outcome = load("log.level = 'loud'\nlog.file = 'x'", &[("GPTOSS_X", "1")], &["log.level=info"]);
    assert_refused(outcome, &["gptoss.toml:1: ", "gptoss.toml:2: ", "GPTOSS_X"]);
}

#[test]
fn no_damage_to_a_file_makes_the_reader_panic_or_lose_its_place() {
    let whole = "[model]\nname = \"démo/x\" # c\naliases = ['a']\n[memory]\nlimit = '8GiB'\n".as_bytes();
    for at in 0..whole.len() {
        for byte in *b"\0\n\r\"'[]=.\\\xc3\xff" {
            let damaged = [&whole[..at], &[byte], &whole[at + 1..]].concat();
            for outcome in [load(&damaged, &[], &[]), load(&damaged[..=at], &[], &[])] {
                assert!(outcome.err().is_none_or(|message| message.starts_with("gptoss.toml:")));
            }
        }
    }
}

#[test]
fn the_variables_that_kubernetes_sets_for_a_service_are_not_taken_for_settings() {
    let links = [
        ("GPTOSS_SERVICE_HOST", "10.0.0.1"),
        ("GPTOSS_SERVICE_PORT_HTTP", "8000"),
        ("GPTOSS_PORT_8000_TCP_ADDR", "10.0.0.1"),
        ("GPTOSS_120B_SERVICE_HOST", "10.0.0.2"),
        ("GPTOSS_120B_PORT", "tcp://10.0.0.2:8000"),
    ];
    assert_refused(load("", &links, &[]), &["GPTOSS_SERVICE_HOST: this variable is no setting"]);
    let in_a_pod = [&links[..], &[("KUBERNETES_SERVICE_HOST", "10.0.0.3")]].concat();
    assert_eq!(load("", &in_a_pod, &[]).err(), None);
    let misspelt = [&in_a_pod[..], &[("GPTOSS_SERVER_PORT", "1")]].concat();
    assert_refused(load("", &misspelt, &[]), &["GPTOSS_SERVER_PORT: this variable is no setting"]);
}

//! The tokenizer against `tiktoken-rs`, and the files that it loads.

use std::cell::Cell;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use gptoss_engine::harmony::Effort;
use gptoss_engine::tokenizer::{
    EncodeError, EncodeLimit, FILE_NAME, Sources, Tokenizer, TokenizerError, TokenizerFile,
};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::support::{BYTES, O200K, Random, spell};

const CACHED_NAME: &str = "fb374d419588a4632f3f557e76b4b70aebbca790";

/// Written out from the built-in copy, so passing the hash check also proves that copy right.
static O200K_FILE: LazyLock<String> = LazyLock::new(|| {
    (0..199_998).map(|id| format!("{} {id}\n", BASE64_STANDARD.encode(O200K.bytes(id)))).collect()
});

fn sources_under(root: &Path) -> Sources {
    let folder = |name| {
        fs::create_dir(root.join(name)).unwrap();
        Some(root.join(name))
    };
    Sources { tiktoken_cache: folder("tiktoken"), own_cache: folder("own"), encodings_base: folder("base") }
}

fn load_own(json: &str) -> Result<Tokenizer, TokenizerError> {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join(FILE_NAME), json).unwrap();
    Tokenizer::for_checkpoint(folder.path(), &Sources::default())
}

#[test]
fn o200k_encodes_as_tiktoken_does() {
    #[rustfmt::skip]
    let parts = [
        " ", " ", "   ", "\t", "\n", "\r\n", "\u{a0}", "\u{3000}", "\u{85}", "the", "The", "HTTP", "ing", "'s", "'LL",
        "'ſ", "1", "2024", "٣", ".", "/", "=====", "é", "e\u{301}", "ǅ", "東京", "привет", "ภาษา", "\u{1F9A9}", "\0",
        "<|end|>", "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa",
    ];
    let mut random = Random(6);
    let tiktoken = tiktoken_rs::o200k_base().unwrap();
    for round in 0..4000 {
        let text = match round % 4 {
            0 => spell(&O200K, &(0..12).map(|_| random.below(199_998) as u32).collect::<Vec<_>>()),
            _ => random.text(&parts, 12),
        };
        assert_eq!(O200K.encode(&text).unwrap(), tiktoken.encode_ordinary(&text), "{text:?}");
    }
}

/// Vertical tabs take the path of spaces through the pattern, and are quick to merge in a debug build.
#[test]
fn a_run_of_a_million_whitespace_characters_encodes_without_loss() {
    let text = "\u{b}".repeat(1_000_000) + &" ".repeat(50_000) + "x";
    assert!(spell(&O200K, &O200K.encode(&text).unwrap()) == text);
}

#[test]
fn a_control_tokens_name_is_text_unless_controls_are_asked_for() {
    assert_eq!(O200K.encode("<|end|>").unwrap(), [27, 91, 419, 91, 29]);
    let tokens = O200K.encode_with_controls("<|startoftext|><|start|>assistant<|channel|>final<|message|>");
    assert_eq!(tokens.unwrap(), [199_998, 200_006, 173_781, 200_005, 17_196, 200_008]);
    assert_eq!(BYTES.encode_with_controls("<|<|end|>|>").unwrap(), [60, 124, 257, 124, 62]);
}

#[test]
fn ids_without_text_have_no_bytes_but_have_a_spelling() {
    assert_eq!((O200K.len(), O200K.stop_tokens()), (201_088, [200_002, 200_012, 199_999].into()));
    let ids = [200_007, 200_013, u32::MAX];
    assert!(ids.iter().all(|&id| O200K.bytes(id).is_empty()));
    assert_eq!(spell(&O200K, &ids), "<|end|><|reserved_200013|><|reserved_4294967295|>");
}

#[test]
fn o200k_is_read_from_a_file_that_passes_its_hash() {
    let root = tempdir().unwrap();
    let sources = sources_under(root.path());
    let path = root.path().join("own").join(CACHED_NAME);
    fs::write(&path, &*O200K_FILE).unwrap();
    let tokenizer = Tokenizer::for_checkpoint(root.path(), &sources).unwrap();
    assert!(tokenizer.origin().contains(path.to_str().unwrap()), "{}", tokenizer.origin());
    assert!((0..201_088).all(|id| tokenizer.bytes(id) == O200K.bytes(id)));
}

#[test]
fn with_no_file_the_built_in_copy_is_used_and_the_origin_says_where_none_was() {
    let root = tempdir().unwrap();
    let tokenizer = Tokenizer::for_checkpoint(root.path(), &sources_under(root.path())).unwrap();
    assert!(tokenizer.origin().contains("built-in") && tokenizer.origin().contains(CACHED_NAME));
    assert_eq!(tokenizer.encode("assistant").unwrap(), [173_781]);
}

#[test]
fn the_first_file_found_is_an_error_that_names_it_when_corrupt() {
    let root = tempdir().unwrap();
    let sources = sources_under(root.path());
    for (folder, name) in [("base", "o200k_base.tiktoken"), ("own", CACHED_NAME), ("tiktoken", CACHED_NAME)] {
        let path = root.path().join(folder).join(name);
        fs::write(&path, "IQ== 0\n").unwrap();
        let error = Tokenizer::o200k(&sources).unwrap_err().to_string();
        assert!(error.contains(path.to_str().unwrap()) && error.contains("corrupt"), "{error}");
    }
}

#[test]
fn a_vocabulary_file_that_links_to_nothing_is_an_error_and_not_o200k() {
    let folder = tempdir().unwrap();
    std::os::unix::fs::symlink("gone", folder.path().join(FILE_NAME)).unwrap();
    let error = Tokenizer::for_checkpoint(folder.path(), &Sources::default()).unwrap_err();
    assert!(matches!(error, TokenizerError::Unreadable { .. }), "{error}");
}

#[test]
fn a_checkpoints_own_vocabulary_merges_by_rank_within_its_pattern() {
    let mut file = TokenizerFile::byte_level();
    file.tokens.extend(["bc", "ab", "c "].map(|text| Some(BASE64_STANDARD.encode(text))));
    // It skips the space, and matches nothing at all in places.
    file.pattern = "[a-z]*".into();
    file.default_effort = Some(Effort::None);
    let tokenizer = load_own(&json!(file).to_string()).unwrap();
    assert_eq!(tokenizer.encode("abc abé").unwrap(), [97, 264, 32, 265, 0xc3, 0xa9]);
    assert_eq!((tokenizer.len(), tokenizer.default_effort()), (267, Some(Effort::None)));
}

#[test]
fn a_pattern_that_backtracks_too_much_gives_an_error() {
    let file = TokenizerFile { pattern: r"\s+(?!\S)|\s+|\S+".into(), ..TokenizerFile::byte_level() };
    let error = file.build(Path::new("own")).unwrap().encode(&" ".repeat(1_100_000)).unwrap_err();
    assert!(error.to_string().contains("long run"), "{error}");
}

#[test]
fn each_flaw_of_a_vocabulary_file_is_named() {
    let flaws = [
        ("/version", json!(2), "version 2"),
        ("/pattern", json!("("), "`pattern`"),
        ("/tokens/65", Value::Null, "byte 0x41"),
        ("/tokens/65", json!("Qg=="), "tokens 65 and 66"),
        ("/tokens/65", json!("not base64"), "token 65 is not base64"),
        ("/tokens/65", json!(""), "token 65 is empty"),
        ("/controls/end", json!(264), "<|end|> is id 264, but there are 264"),
        ("/controls/end", json!(10), "<|end|> is id 10, which has text"),
        ("/controls/end", json!(256), "<|start|> and <|end|> share id 256"),
        ("/controls", json!({}), "missing field `start`"),
        ("", json!({"version": 3, "merges": []}), "version 3"),
    ];
    for (pointer, value, expected) in flaws {
        let mut file = json!(TokenizerFile::byte_level());
        *file.pointer_mut(pointer).unwrap() = value;
        let error = load_own(&file.to_string()).unwrap_err().to_string();
        assert!(error.contains(expected) && error.contains(FILE_NAME), "{error}");
    }
}

#[test]
fn a_limit_refuses_exactly_the_texts_that_pass_it() {
    for unit in ["a", " ", "ab", "é", "internationalization", "=-", " word", "<|end|>", "漢字"] {
        let text = unit.repeat(1500);
        let tokens = O200K.encode_with_controls(&text).unwrap();
        let within = |max_tokens| {
            O200K.encode_with_controls_within(&text, EncodeLimit { max_tokens, ..EncodeLimit::NONE })
        };
        assert_eq!(within(tokens.len()).unwrap(), tokens, "{unit}");
        assert_eq!(
            within(tokens.len() - 1),
            Err(EncodeError::TooLong { min_tokens: tokens.len() }),
            "{unit}"
        );
    }
}

#[test]
fn text_that_cannot_fit_is_refused_before_most_of_it_is_encoded() {
    for text in ["a".repeat(6 << 20), " word".repeat(1 << 20)] {
        let checks = Cell::new(0);
        let count_check = || {
            checks.set(checks.get() + 1);
            false
        };
        let limit = EncodeLimit { max_tokens: 131_072, is_cancelled: &count_check };
        let outcome = O200K.encode_with_controls_within(&text, limit);
        assert!(matches!(outcome, Err(EncodeError::TooLong { .. })));
        // Encoding all of it would check at least once for every 4 KiB.
        assert!(checks.get() < text.len() / 4096 / 5, "{} checks", checks.get());
    }
}

#[test]
fn cancelling_stops_the_encoder_even_inside_one_word() {
    for text in ["a".repeat(1 << 20), " word".repeat(1 << 18)] {
        let checks = Cell::new(0);
        let at_the_third_check = || checks.replace(checks.get() + 1) >= 2;
        let limit = EncodeLimit { is_cancelled: &at_the_third_check, ..EncodeLimit::NONE };
        let mut tokens = Vec::new();
        assert_eq!(O200K.encode_within(&text, &mut tokens, limit), Err(EncodeError::Cancelled));
        assert!(tokens.len() < 2000, "{} tokens", tokens.len());
    }
}

#[test]
fn a_word_of_many_windows_encodes_as_tiktoken_does() {
    let letters: Vec<String> = ('a'..='z').map(String::from).collect();
    let letters: Vec<&str> = letters.iter().map(String::as_str).collect();
    let alphabets: [&[&str]; 7] = [
        &letters,
        &["a", "b"],
        &["inter", "nation", "al", "ization", "s"],
        &[" "],
        &["                ", " ", "\t"],
        &["========", "-", "*"],
        &["東", "京", "漢", "字", "の", "𠮷"],
    ];
    let mut random = Random(15);
    let tiktoken = tiktoken_rs::o200k_base().unwrap();
    for alphabet in alphabets {
        let mut text = String::new();
        while text.len() < 30_000 {
            text += alphabet[random.below(alphabet.len())];
        }
        assert!(O200K.encode(&text).unwrap() == tiktoken.encode_ordinary(&text), "{alphabet:?}");
    }
}

/// Each pair of neighbours outranks the pair before it, so the word's last byte decides how all of it is paired.
#[test]
fn a_merge_at_the_end_of_a_window_may_undo_many_before_it() {
    let chain: String = ('!'..='~').collect();
    let mut file = TokenizerFile::byte_level();
    file.tokens.extend(chain.as_bytes().windows(2).rev().map(|pair| Some(BASE64_STANDARD.encode(pair))));
    let tokenizer = file.build(Path::new("own")).unwrap();
    let paired = tokenizer.encode(&chain).unwrap();
    assert_eq!(paired.len(), chain.len() / 2);
    for padding in 4000..4096 {
        let tokens = tokenizer.encode(&(" ".repeat(padding) + &chain)).unwrap();
        assert_eq!(tokens[padding..], paired, "{padding}");
    }
}

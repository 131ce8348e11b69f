//! The [`Value`] trait, by which each type of setting is read from what a person wrote, and its simple types:
//! words, truth values, dates and paths.

use std::fmt;
use std::path::{Path, PathBuf};

use gptoss_engine::harmony::Effort;
use gptoss_engine::options::{CpuPath, DeviceKind, Family, KvDtype, Method, Placement, WeightDtype};
use jiff::civil::Date;
use strum::VariantArray;
use toml::de::DeValue;
use tracing::Level;

use super::suggest::did_you_mean;
use super::{Bus, Environment, ModelName};

/// A value before its type is known. Numbers, dates and truth values are text here, so that they mean the
/// same with and without quotes.
#[derive(Clone, Debug, PartialEq)]
pub enum Written {
    Text(String),
    List(Vec<String>),
}

impl Written {
    /// Reads the value of a flag or a variable, which is a bare word, or a string or a list as in TOML.
    pub fn from_argument(text: &str) -> Self {
        let text = text.trim();
        if text.starts_with(['"', '\'', '['])
            && let Ok(value) = DeValue::parse(text)
            && let Some(written) = Self::from_toml(value.get_ref())
        {
            return written;
        }
        Self::Text(text.to_owned())
    }

    /// Returns `None` for a value that no setting can have, such as a list of lists.
    pub fn from_toml(value: &DeValue) -> Option<Self> {
        let DeValue::Array(items) = value else { return scalar_text(value).map(Self::Text) };
        let texts: Option<_> = items.iter().map(|item| scalar_text(item.get_ref())).collect();
        texts.map(Self::List)
    }
}

fn scalar_text(value: &DeValue) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => match i128::from_str_radix(number.as_str(), number.radix()) {
            Ok(in_decimal) => Some(in_decimal.to_string()),
            Err(_) => Some(number.to_string()),
        },
        DeValue::Float(number) => Some(number.as_str().to_owned()),
        DeValue::Boolean(truth) => Some(truth.to_string()),
        DeValue::Datetime(date) => Some(date.to_string()),
        DeValue::Array(_) | DeValue::Table(_) => None,
    }
}

impl fmt::Display for Written {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => write!(out, "{text:?}"),
            Self::List(items) => write!(out, "{items:?}"),
        }
    }
}

/// What a path in a value is resolved against.
pub struct Context<'a> {
    pub environment: &'a Environment,
    /// Where a relative path starts: the settings file's folder, or the empty path for the working folder.
    pub base: &'a Path,
}

impl Context<'_> {
    fn path(&self, text: &str) -> Result<PathBuf, Invalid> {
        let names_another_home = text.starts_with('~') && !Path::new(text).starts_with("~");
        if text.starts_with('$') || names_another_home {
            return Err(Invalid::Cure("only ~/ is expanded in a path; write it in full".into()));
        }
        let Some(path) = self.environment.expand_home(Path::new(text)) else {
            return Err(Invalid::Cure("HOME is not set, so ~ means nothing; write the path in full".into()));
        };
        // Collecting the components drops a trailing slash and any `./`.
        Ok(self.base.join(path).components().collect())
    }
}

/// Why text is not a value of some type.
pub enum Invalid {
    /// The message will say what is [`Value::expected`].
    Unexpected,
    /// The type has more exact advice.
    Cure(String),
}

/// A type that a setting can have.
pub trait Value: Sized {
    /// Whether people put a secret into such a value by mistake. An error then does not repeat the value.
    const MAY_HOLD_SECRET: bool = false;
    /// Whether even a valid value must stay out of the log.
    const IS_SECRET: bool = false;

    /// Names the values in a few words of Markdown, for the manual's table and the example file.
    fn summary() -> String;

    /// Describes the values in an error message, after the word "write".
    fn expected() -> String;

    /// Parses text that is trimmed and not empty.
    fn parse(text: &str, context: &Context) -> Result<Self, Invalid>;

    /// The words to suggest for a misspelt one.
    fn words() -> Vec<&'static str> {
        Vec::new()
    }

    /// An error says what to write instead. Only the types that are lists override this.
    fn read(written: &Written, context: &Context) -> Result<Self, String> {
        let text = match written {
            Written::Text(text) if !text.trim().is_empty() => text.trim(),
            _ => return Err(format!("write {}", Self::expected())),
        };
        Self::parse(text, context).map_err(|invalid| match invalid {
            Invalid::Unexpected => format!("write {}{}", Self::expected(), did_you_mean(text, Self::words())),
            Invalid::Cure(cure) => cure,
        })
    }
}

impl<Type: Value> Value for Option<Type> {
    fn summary() -> String {
        format!("`auto`, {}", Type::summary())
    }

    fn expected() -> String {
        format!("auto, or {}", Type::expected())
    }

    fn parse(text: &str, context: &Context) -> Result<Self, Invalid> {
        if text.eq_ignore_ascii_case("auto") { Ok(None) } else { Type::parse(text, context).map(Some) }
    }

    fn words() -> Vec<&'static str> {
        [vec!["auto"], Type::words()].concat()
    }
}

/// Implements [`Value`] from pairs of a word and its value. A word may be in any letter case, with `_` for `-`.
macro_rules! one_of {
    ($Type:ty, $pairs:expr) => {
        impl Value for $Type {
            fn summary() -> String {
                format!("`{}`", Self::words().join("`, `"))
            }

            fn expected() -> String {
                format!("one of {}", Self::words().join(", "))
            }

            fn parse(text: &str, _: &Context) -> Result<Self, Invalid> {
                let text = text.to_lowercase().replace('_', "-");
                let pair = $pairs.into_iter().find(|(word, _)| *word == text);
                pair.map(|(_, value)| value).ok_or(Invalid::Unexpected)
            }

            fn words() -> Vec<&'static str> {
                $pairs.into_iter().map(|(word, _)| word).collect()
            }
        }
    };
}

one_of!(
    WeightDtype,
    [WeightDtype::Int8, WeightDtype::Int6, WeightDtype::Bf16, WeightDtype::Mxfp4]
        .map(|form| (form.name(), form))
);
one_of!(CpuPath, CpuPath::ALL.map(|path| (path.name(), path)));
one_of!(DeviceKind, [("cpu", DeviceKind::Cpu), ("cuda", DeviceKind::Cuda)]);
one_of!(Method, [("off", Method::Off), ("ngram", Method::Ngram), ("eagle3", Method::Eagle3)]);
one_of!(Family, Family::ALL.map(|family| (family.name(), family)));
one_of!(Placement, [Placement::Mapped, Placement::Copied].map(|placement| (placement.name(), placement)));
one_of!(Bus, Bus::VARIANTS.iter().map(|&bus| (<&str>::from(bus), bus)));
one_of!(KvDtype, [("bf16", KvDtype::Bf16), ("fp8", KvDtype::Fp8)]);
one_of!(
    Effort,
    [("none", Effort::None), ("low", Effort::Low), ("medium", Effort::Medium), ("high", Effort::High)]
);
one_of!(
    Level,
    [
        ("error", Level::ERROR),
        ("warn", Level::WARN),
        ("info", Level::INFO),
        ("debug", Level::DEBUG),
        ("trace", Level::TRACE)
    ]
);

impl Value for bool {
    fn summary() -> String {
        "`true`, `false`".into()
    }

    fn expected() -> String {
        "true or false".into()
    }

    fn parse(text: &str, _: &Context) -> Result<Self, Invalid> {
        match text.to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" => Ok(false),
            _ => Err(Invalid::Unexpected),
        }
    }
}

impl Value for Date {
    fn summary() -> String {
        "`YYYY-MM-DD`".into()
    }

    fn expected() -> String {
        "a date as YYYY-MM-DD".into()
    }

    fn parse(text: &str, _: &Context) -> Result<Self, Invalid> {
        match text.parse::<Self>() {
            // jiff also takes a date with a time, and drops the time.
            Ok(date) if date.to_string() == text => Ok(date),
            _ => Err(Invalid::Unexpected),
        }
    }
}

impl Value for PathBuf {
    fn summary() -> String {
        "path".into()
    }

    fn expected() -> String {
        "a path".into()
    }

    fn parse(text: &str, context: &Context) -> Result<Self, Invalid> {
        context.path(text)
    }
}

/// A path that is written `none` when there is none. An `Option` would be written `auto`.
#[derive(Clone, Debug, PartialEq)]
pub struct PathOrNone(pub Option<PathBuf>);

impl Value for PathOrNone {
    fn summary() -> String {
        "`none`, path".into()
    }

    fn expected() -> String {
        "none, or a path".into()
    }

    fn parse(text: &str, context: &Context) -> Result<Self, Invalid> {
        if text.eq_ignore_ascii_case("none") {
            return Ok(Self(None));
        }
        Ok(Self(Some(context.path(text)?)))
    }
}

impl Value for ModelName {
    fn summary() -> String {
        "name, `ORG/REPO`, folder".into()
    }

    fn expected() -> String {
        format!("{}, ORG/REPO or a checkpoint's folder", Self::KNOWN.join(", "))
    }

    fn parse(text: &str, context: &Context) -> Result<Self, Invalid> {
        Self::name_or_folder(text, context.path(text)?).ok_or(Invalid::Unexpected)
    }

    fn words() -> Vec<&'static str> {
        Self::KNOWN.to_vec()
    }
}

//! A row of the table of settings, and the macro that turns the table into rows and typed structs.

use super::value::{Context, Value, Written};
use super::{Environment, Settings};

/// What makes a running daemon apply a change to a setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AppliedOn {
    Reload,
    Restart,
}

/// Everything that the table says about one setting.
pub struct Row {
    /// The section and the field, such as `model.context`.
    pub name: &'static str,
    /// The default, written as `--set` takes it.
    pub default: &'static str,
    pub applied_on: AppliedOn,
    /// A value in TOML for the example file, or the empty string.
    pub example: &'static str,
    /// Names the values that the setting takes, in Markdown.
    pub values: fn() -> String,
    /// See [`Value::MAY_HOLD_SECRET`].
    pub(super) may_hold_secret: bool,
    /// See [`Value::IS_SECRET`].
    pub(super) is_secret: bool,
    /// The lines of the row's doc comment, joined.
    pub(super) doc_comment: &'static str,
    /// Parses a value into the setting's field. An error says what to write instead.
    pub(super) assign: fn(&mut Settings, &Written, &Context) -> Result<(), String>,
}

impl Row {
    /// What the setting does, in Markdown.
    pub fn description(&self) -> &'static str {
        self.doc_comment.trim()
    }

    /// The environment variable that sets it.
    pub fn variable(&self) -> String {
        format!("GPTOSS_{}", self.name.replace('.', "_").to_uppercase())
    }

    pub fn section(&self) -> &'static str {
        self.name.split_once('.').map_or(self.name, |(section, _)| section)
    }
}

pub(super) fn parse_default<Type: Value>(text: &str, environment: &Environment) -> Type {
    let context = Context { environment, base: "".as_ref() };
    Type::read(&Written::from_argument(text), &context).expect("the table's defaults are valid")
}

/// Defines `Settings`, one struct for each section, and `TABLE`. The header of `table.rs` gives the syntax.
macro_rules! settings_table {
    ($(
        $section:ident: $Section:ident {$(
            $(#[doc = $doc:literal])+
            $field:ident: $Type:ty = $default:literal, on $when:ident $(, example $example:literal)?;
        )+}
    )+) => {
        /// Settings that are all valid. In a field, `None` stands for `auto`.
        #[derive(Clone)]
        pub struct Settings {
            $(pub $section: $Section,)+
            /// The settings file that was read.
            pub file: Option<std::path::PathBuf>,
            /// Each value that replaced a default, and where it came from.
            pub given: Vec<super::Given>,
            pub environment: super::Environment,
        }

        $(
            #[derive(Clone, Debug, PartialEq)]
            pub struct $Section {
                $($(#[doc = $doc])+ pub $field: $Type,)+
            }
        )+

        impl Settings {
            /// Every setting at its default. The environment only supplies folders, such as the home.
            pub fn defaults(environment: super::Environment) -> Self {
                $(let $section = $Section { $($field: super::row::parse_default($default, &environment),)+ };)+
                Self { $($section,)+ file: None, given: Vec::new(), environment }
            }
        }

        pub const TABLE: &[super::row::Row] = &[$($(super::row::Row {
            name: concat!(stringify!($section), ".", stringify!($field)),
            default: $default,
            applied_on: super::row::AppliedOn::$when,
            example: concat!($($example)?),
            values: <$Type as super::value::Value>::summary,
            may_hold_secret: <$Type as super::value::Value>::MAY_HOLD_SECRET,
            is_secret: <$Type as super::value::Value>::IS_SECRET,
            doc_comment: concat!($($doc),+),
            assign: |settings, written, context| {
                settings.$section.$field = super::value::Value::read(written, context)?;
                Ok(())
            },
        },)+)+];
    };
}

pub(super) use settings_table;

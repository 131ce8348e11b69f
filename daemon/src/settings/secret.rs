//! A secret as the value of a setting.

use std::fmt;

use super::value::{Context, Invalid, Value};

/// A value that neither the log nor an error shows. It is written `none` when there is none.
#[derive(Clone, PartialEq)]
pub struct Secret(pub Option<String>);

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Secret")
    }
}

impl Value for Secret {
    const MAY_HOLD_SECRET: bool = true;
    const IS_SECRET: bool = true;

    fn summary() -> String {
        "`none`, text".into()
    }

    fn expected() -> String {
        "none, or the secret as one word".into()
    }

    fn parse(text: &str, _: &Context) -> Result<Self, Invalid> {
        Ok(Self((!text.eq_ignore_ascii_case("none")).then(|| text.to_owned())))
    }
}

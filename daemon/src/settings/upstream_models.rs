//! The models that other servers run, as `upstream.models` gives them.

use std::path::PathBuf;

use gptoss_engine::files::read_secret_file;
use url::Url;

use super::SettingsError;
use super::value::{Context, Invalid, Value, Written};

const MAX_NAME_BYTES: usize = 200;

#[derive(Clone, Debug, PartialEq)]
pub struct UpstreamModel {
    /// What our clients call the model.
    pub name: String,
    /// The server's base URL, as OpenAI's clients take it.
    pub url: Url,
    /// What the server calls the model.
    pub upstream_name: String,
    /// The key itself stays out of the settings, which are logged.
    pub key_file: Option<PathBuf>,
    /// False for a server that refuses fields which it does not know.
    pub takes_cache_salt: bool,
}

impl UpstreamModel {
    /// An error is the cure. It repeats nothing that could be a key in the wrong place.
    fn parse(entry: &str, context: &Context) -> Result<Self, String> {
        let mut parts = entry.split(';').map(str::trim).filter(|part| !part.is_empty());
        let (name, url) = parts.next().and_then(split_assignment).ok_or("write each model as NAME=URL")?;
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_./:@+".contains(&byte);
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.bytes().all(is_plain) || name.contains("://")
        {
            return Err(format!(
                "write NAME=URL, with a name of 1 to {MAX_NAME_BYTES} letters, digits or any of -_./:@+"
            ));
        }
        let mut model = Self {
            name: name.to_owned(),
            url: base_url(url).map_err(|cure| format!("for {name}, {cure}"))?,
            upstream_name: name.to_owned(),
            key_file: None,
            takes_cache_salt: true,
        };
        for option in parts {
            model.set_option(option, context).map_err(|cure| format!("for {name}, {cure}"))?;
        }
        Ok(model)
    }

    fn set_option(&mut self, option: &str, context: &Context) -> Result<(), String> {
        let written = |text: &str| Written::Text(text.to_owned());
        match split_assignment(option) {
            Some(("model", name)) if !name.is_empty() => self.upstream_name = name.to_owned(),
            Some(("key_file", path)) => self.key_file = Some(PathBuf::read(&written(path), context)?),
            Some(("cache_salt", truth)) => self.takes_cache_salt = bool::read(&written(truth), context)?,
            _ => {
                return Err("write each option as model=NAME, key_file=PATH or cache_salt=false; \
                            settings are logged, so a key must be in a file"
                    .into());
            }
        }
        Ok(())
    }

    /// Reads the file anew, so that a changed key holds from the next request on.
    pub fn read_key(&self) -> Result<Option<String>, String> {
        let Some(path) = &self.key_file else { return Ok(None) };
        read_secret_file(path).map(Some).map_err(|problem| {
            format!("upstream.models: the key_file of {}, {}, {problem}", self.name, path.display())
        })
    }
}

fn split_assignment(text: &str) -> Option<(&str, &str)> {
    text.split_once('=').map(|(name, value)| (name.trim(), value.trim()))
}

fn base_url(text: &str) -> Result<Url, &'static str> {
    if text.contains(char::is_whitespace) {
        return Err("put a ; between the URL and each option");
    }
    let mut url = match Url::parse(text) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => url,
        _ => return Err("give a base URL such as http://127.0.0.1:8001/v1"),
    };
    if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
        return Err(
            "keep passwords and queries out of the URL, since settings are logged; use key_file=PATH",
        );
    }
    // Anthropic's clients take a base URL without it.
    if url.path() == "/" {
        url.set_path("/v1");
    }
    Ok(url)
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct UpstreamModels(Vec<UpstreamModel>);

impl UpstreamModels {
    pub fn iter(&self) -> impl Iterator<Item = &UpstreamModel> {
        self.0.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn named(&self, name: &str) -> Option<&UpstreamModel> {
        self.0.iter().find(|model| model.name.eq_ignore_ascii_case(name))
    }

    /// Only the daemon calls this. The other commands read the same settings, but need no right to the keys.
    pub fn check_keys(&self) -> Result<(), SettingsError> {
        for model in &self.0 {
            model.read_key()?;
        }
        Ok(())
    }
}

impl Value for UpstreamModels {
    const MAY_HOLD_SECRET: bool = true;

    fn summary() -> String {
        "list of `NAME=URL; OPTION=VALUE`".into()
    }

    fn expected() -> String {
        "a list of NAME=URL".into()
    }

    fn parse(text: &str, context: &Context) -> Result<Self, Invalid> {
        Self::read(&Written::Text(text.into()), context).map_err(Invalid::Cure)
    }

    fn read(written: &Written, context: &Context) -> Result<Self, String> {
        let mut models = Self::default();
        for entry in Vec::<String>::read(written, context)? {
            let model = UpstreamModel::parse(&entry, context)?;
            if models.named(&model.name).is_some() {
                return Err(format!("two models are named {}; rename one", model.name));
            }
            models.0.push(model);
        }
        Ok(models)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::settings::{Assignment, Environment, Settings};

    fn parse(entry: &str, base: &Path) -> UpstreamModel {
        UpstreamModel::parse(entry, &Context { environment: &Environment::default(), base }).unwrap()
    }

    #[test]
    fn an_entry_has_a_name_a_url_and_options_in_any_order() {
        let entry = " org/e:1 = http://[::1]:1 ; key_file = my keys/e; cache_salt=false;model=a=b;";
        let expected = UpstreamModel {
            name: "org/e:1".into(),
            url: "http://[::1]:1/v1".parse().unwrap(),
            upstream_name: "a=b".into(),
            key_file: Some("/etc/gptoss/my keys/e".into()),
            takes_cache_salt: false,
        };
        assert_eq!(parse(entry, Path::new("/etc/gptoss")), expected);
    }

    #[test]
    fn a_bad_entry_is_told_its_cure_and_a_misplaced_key_is_not_repeated() {
        for (entries, cure) in [
            ("SECRET", "NAME=URL"),
            ("http://me:SECRET@localhost/?a=b", "NAME=URL"),
            ("e*=http://localhost", "letters, digits"),
            ("e=localhost:8001", "a base URL such as"),
            ("e=http://localhost key=SECRET", "put a ;"),
            ("e=http://me:SECRET@localhost", "key_file=PATH"),
            ("e=http://localhost/v1?key=SECRET", "key_file=PATH"),
            ("e=http://localhost; key=SECRET", "must be in a file"),
            ("e=http://localhost; cache_salt=SECRET", "true or false"),
            ("e=http://localhost:1,E=http://localhost:2", "rename one"),
        ] {
            let assignment =
                Assignment { flag: "--set", name: "upstream.models".into(), value: entries.into() };
            let error = Settings::load(Some(Path::new("/dev/null")), &Environment::default(), &[assignment]);
            let message = error.err().unwrap().to_string();
            assert!(message.contains(cure) && !message.contains("SECRET"), "{entries}: {message}");
        }
    }

    #[test]
    fn a_key_file_reads_alike_however_an_editor_saved_it_and_its_faults_do_not_quote_it() {
        let folder = tempfile::tempdir().unwrap();
        let model = parse("e=http://localhost; key_file=key", folder.path());
        assert!(model.read_key().unwrap_err().contains("cannot be read"));
        let read = |bytes: &[u8]| {
            std::fs::write(folder.path().join("key"), bytes).unwrap();
            model.read_key()
        };
        for saved in [&b"k1"[..], b"k1\n", b"\xef\xbb\xbf k1\r\n", b"\xff\xfek\x001\x00\r\x00\n\x00"] {
            assert_eq!(read(saved), Ok(Some("k1".into())));
        }
        for saved in ["\n", "SECRET\nSECRET", "Bearer SECRET", &"SECRET".repeat(2000)] {
            let problem = read(saved.as_bytes()).unwrap_err();
            assert!(problem.contains("nothing else") && !problem.contains("SECRET"), "{problem}");
        }
    }
}

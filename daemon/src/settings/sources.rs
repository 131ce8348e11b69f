//! Reads the settings from their sources, and remembers where each value came from.
//!
//! The file overrides the defaults, the environment overrides the file, and the command line overrides all.

use std::fmt;
use std::path::{Path, PathBuf};

use super::file::{self, Entry};
use super::row::AppliedOn;
use super::suggest::{did_you_mean, nearest};
use super::value::{Context, Written};
use super::{Environment, Row, SYSTEM_SETTINGS, Settings, SettingsError, TABLE};

const VARIABLE_PREFIX: &str = "GPTOSS_";

/// A value for a setting from the command line.
#[derive(Clone)]
pub struct Assignment {
    pub flag: &'static str,
    pub name: String,
    pub value: String,
}

/// Where a value was written.
#[derive(Clone, Debug)]
pub enum Origin {
    File { path: PathBuf, line: usize },
    Variable(String),
    Flag(&'static str),
}

impl fmt::Display for Origin {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File { path, line } => write!(out, "{}:{line}", path.display()),
            Self::Variable(name) => write!(out, "{}", name.escape_debug()),
            Self::Flag(flag) => out.write_str(flag),
        }
    }
}

/// A value that replaced a setting's default.
#[derive(Clone)]
pub struct Given {
    pub name: &'static str,
    pub(super) value: Written,
    is_secret: bool,
    pub origin: Origin,
}

impl fmt::Display for Given {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_secret {
            return write!(out, "{} (from {}; its value is not shown)", self.name, self.origin);
        }
        write!(out, "{} = {} (from {})", self.name, self.value, self.origin)
    }
}

impl Settings {
    /// Reads `file`, or else the user's own file if there is one. Root's own file is the service's.
    ///
    /// Every value is checked, even one that a later source replaces.
    pub fn load(
        file: Option<&Path>,
        environment: &Environment,
        assignments: &[Assignment],
    ) -> Result<Self, SettingsError> {
        let file = match file {
            Some(file) => Some(environment.expand_home(file).unwrap_or_else(|| file.to_owned())),
            None => default_file(environment),
        };
        let mut reader =
            SettingsBuilder { settings: Self::defaults(environment.clone()), problems: Vec::new() };
        if let Some(file) = &file {
            reader.read_file(file, environment);
        }
        let context = Context { environment, base: Path::new("") };
        reader.read_variables(&context);
        for Assignment { flag, name, value } in assignments {
            reader.assign(name, Written::from_argument(value), Origin::Flag(flag), &context);
        }
        if !reader.problems.is_empty() {
            return Err(SettingsError(reader.problems));
        }
        Ok(Self { file, ..reader.settings })
    }

    /// Where the setting `name` was given, or `None` if it has its default.
    pub fn origin_of(&self, name: &str) -> Option<&Origin> {
        self.given_value(name).map(|given| &given.origin)
    }

    /// Adds to a [`SettingsError`] the origin of each setting that it names. A conflict between several
    /// settings shows only once they are used, far from the code that knows their origins.
    pub fn with_origins(&self, mut error: anyhow::Error) -> anyhow::Error {
        if let Some(SettingsError(lines)) = error.downcast_mut() {
            let text = lines.join("\n");
            let named = self.given.iter().filter(|given| text.contains(given.name));
            lines.extend(named.map(Given::to_string));
        }
        error
    }

    /// The settings that differ in `newer` and that a reload does not apply.
    pub fn changes_needing_restart(&self, newer: &Self) -> Vec<&'static str> {
        TABLE
            .iter()
            .filter(|row| row.applied_on == AppliedOn::Restart)
            .filter(|row| self.written_value(row) != newer.written_value(row))
            .map(|row| row.name)
            .collect()
    }

    fn given_value(&self, name: &str) -> Option<&Given> {
        self.given.iter().find(|given| given.name == name)
    }

    fn written_value(&self, row: &Row) -> Written {
        match self.given_value(row.name) {
            Some(given) => given.value.clone(),
            None => Written::from_argument(row.default),
        }
    }
}

fn default_file(environment: &Environment) -> Option<PathBuf> {
    if environment.is_administrator() {
        return Some(SYSTEM_SETTINGS.into());
    }
    let file = environment.config_home()?.join("gptoss/gptoss.toml");
    // A link that leads nowhere counts as a file, so that reading it reports the fault.
    file.symlink_metadata().is_ok().then_some(file)
}

/// Kubernetes gives each pod variables for every Service beside it. Those of a Service whose name starts with `gptoss`,
/// such as `GPTOSS_SERVICE_HOST` and `GPTOSS_PORT_8000_TCP`, only look like misspelt settings.
fn is_service_link(variable: &str, environment: &Environment) -> bool {
    const ENDINGS: [&str; 3] = ["_SERVICE_HOST", "_SERVICE_PORT", "_PORT"];
    let mut services = environment.iter().filter_map(|(name, _)| name.strip_suffix("_SERVICE_HOST"));
    let is_of = |service| ENDINGS.iter().any(|ending| variable.starts_with(&format!("{service}{ending}")));
    environment.text("KUBERNETES_SERVICE_HOST").is_some() && services.any(is_of)
}

/// Applies one source after another, and collects the problems so that all can be reported at once.
struct SettingsBuilder {
    settings: Settings,
    problems: Vec<String>,
}

impl SettingsBuilder {
    fn read_file(&mut self, path: &Path, environment: &Environment) {
        let lines = match file::read(path) {
            Ok(lines) => lines,
            Err(problem) => return self.problems.push(problem),
        };
        let context = Context { environment, base: path.parent().unwrap_or(path) };
        for file::Line { number, name, entry } in lines {
            let origin = Origin::File { path: path.to_owned(), line: number };
            match entry {
                Entry::Value(value) => self.assign(&name, value, origin, &context),
                Entry::NestedValue => {
                    let cure = "write [section], then key = \"value\"";
                    self.report(&origin, format!("{name:?} is nested too deeply; {cure}"));
                }
                Entry::EmptySection if TABLE.iter().any(|row| row.section() == name) => {}
                Entry::EmptySection => {
                    let hint = did_you_mean(&name, TABLE.iter().map(Row::section));
                    self.report(&origin, format!("there is no section {name:?}{hint}"));
                }
            }
        }
    }

    fn read_variables(&mut self, context: &Context) {
        for (variable, value) in context.environment.iter() {
            let Some(suffix) = variable.strip_prefix(VARIABLE_PREFIX) else { continue };
            let origin = Origin::Variable(variable.to_owned());
            let Some(row) = TABLE.iter().find(|row| row.variable() == variable) else {
                if is_service_link(variable, context.environment) {
                    continue;
                }
                let as_name = suffix.replacen('_', ".", 1);
                let cure = suggestion(&as_name, Row::variable);
                self.report(&origin, format!("this variable is no setting; {cure}"));
                continue;
            };
            match value.to_str() {
                Some(text) => self.assign(row.name, Written::from_argument(text), origin, context),
                None => self.report(&origin, "the value is not UTF-8; set it again"),
            }
        }
    }

    fn assign(&mut self, name: &str, value: Written, origin: Origin, context: &Context) {
        let Some(row) = TABLE.iter().find(|row| row.name == name) else {
            let cure = suggestion(name, |row| row.name.to_owned());
            return self.report(&origin, format!("there is no setting {name:?}; {cure}"));
        };
        if let Err(cure) = (row.assign)(&mut self.settings, &value, context) {
            let shown = if row.may_hold_secret { "as written".to_owned() } else { value.to_string() };
            return self.report(&origin, format!("{name} cannot be {shown}: {cure}"));
        }
        self.settings.given.retain(|given| given.name != row.name);
        self.settings.given.push(Given { name: row.name, value, is_secret: row.is_secret, origin });
    }

    fn report(&mut self, origin: &Origin, problem: impl fmt::Display) {
        self.problems.push(format!("{origin}: {problem}"));
    }
}

/// Names the setting that `unknown` most likely meant, spelt by `spell` as its source would spell it.
fn suggestion(unknown: &str, spell: impl Fn(&Row) -> String) -> String {
    let unknown = unknown.to_lowercase();
    let field_of = |name: &str| name.rsplit('.').next().unwrap_or(name).to_owned();
    let misspelt = nearest(&unknown, TABLE, |row| row.name.to_owned());
    let first_of_the_section = || TABLE.iter().find(|row| row.section() == unknown);
    let in_another_section = || nearest(&field_of(&unknown), TABLE, |row| field_of(row.name));
    match misspelt.or_else(first_of_the_section).or_else(in_another_section) {
        Some(row) => format!("did you mean {}?", spell(row)),
        None => "`gptoss serve --help` lists them all".into(),
    }
}

//! Reads a settings file into names, values and line numbers.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use toml::de::{DeTable, DeValue};

use super::TABLE;
use super::value::Written;

/// This is far above any real file. It stops a wrong path from filling memory.
const MAX_FILE_BYTES: u64 = 1 << 20;

pub enum Entry {
    Value(Written),
    /// A value that no setting can have, such as a list of tables.
    NestedValue,
    EmptySection,
}

pub struct Line {
    pub number: usize,
    /// The section and the key, joined by a dot.
    pub name: String,
    pub entry: Entry,
}

struct SyntaxError {
    line: usize,
    problem: String,
}

/// Returns the entries in the file's order. An error names the file, the line and the cure.
pub fn read(path: &Path) -> Result<Vec<Line>, String> {
    let shown_path = path.display();
    let mut bytes = Vec::new();
    if let Err(error) =
        File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
    {
        let cure = "give --config a file that this user may read";
        return Err(format!("cannot read the settings file {shown_path}: {error}; {cure}"));
    }
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("{shown_path} is over 1 MiB, so it is no settings file; check --config"));
    }
    let lines = decode(&bytes).and_then(|text| parse(&text));
    lines.map_err(|SyntaxError { line, problem }| format!("{shown_path}:{line}: {problem}"))
}

/// Decodes UTF-8, or UTF-16 if a byte order mark says so, and turns every kind of line end into `\n`.
fn decode(bytes: &[u8]) -> Result<String, SyntaxError> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    if is_malformed {
        let first_fault = text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0);
        let problem = "this is not UTF-8 text; save the file as UTF-8".into();
        return Err(SyntaxError { line: LineIndex::of(&text).line_at(first_fault), problem });
    }
    Ok(text)
}

/// The offset of each line end in a text.
struct LineIndex(Vec<usize>);

impl LineIndex {
    fn of(text: &str) -> Self {
        Self(text.match_indices('\n').map(|(offset, _)| offset).collect())
    }

    /// Lines count from 1.
    fn line_at(&self, offset: usize) -> usize {
        1 + self.0.partition_point(|&end| end < offset)
    }
}

fn parse(text: &str) -> Result<Vec<Line>, SyntaxError> {
    let index = LineIndex::of(text);
    let table = DeTable::parse(text).map_err(|error| {
        // An error at the very end belongs to the last line that has any text.
        let offset = error.span().map_or(0, |span| span.start).min(text.trim_end().len());
        let line = index.line_at(offset);
        let cure = cure(text.lines().nth(line - 1).unwrap_or(""), error.message());
        SyntaxError { line, problem: format!("{}; {cure}", error.message()) }
    })?;
    let mut lines = Vec::new();
    flatten(table.get_ref(), "", &index, &mut lines);
    lines.sort_by_key(|line| line.number);
    Ok(lines)
}

/// Appends the entries of `table` and of the tables inside it, each under its dotted name.
fn flatten(table: &DeTable, prefix: &str, index: &LineIndex, lines: &mut Vec<Line>) {
    for (key, value) in table {
        let name = format!("{prefix}{}", key.get_ref());
        let entry = match value.get_ref() {
            DeValue::Table(inner) if inner.is_empty() => Entry::EmptySection,
            DeValue::Table(inner) => {
                flatten(inner, &format!("{name}."), index, lines);
                continue;
            }
            value => Written::from_toml(value).map_or(Entry::NestedValue, Entry::Value),
        };
        lines.push(Line { number: index.line_at(key.span().start), name, entry });
    }
}

/// Guesses the cure for a line that is not TOML. `message` is the parser's own complaint.
fn cure(line: &str, message: &str) -> String {
    let code = line.split('#').next().unwrap_or("").trim_matches([' ', '\t']);
    if message.contains("duplicate") {
        return "keep one of the two".into();
    }
    if code.contains(['“', '”', '‘', '’', '„']) {
        return "replace the curly quotes with straight ones".into();
    }
    if let Some(odd) = code.chars().find(|&c| is_invisible(c)) {
        return format!("remove the invisible character U+{:04X}", u32::from(odd));
    }
    if code.starts_with([';', '/']) {
        return "start a comment with #".into();
    }
    match code.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
        Some((_, "")) => "give a value, or remove the line".into(),
        Some((_, value)) if value.contains('\\') => "put text with backslashes in single quotes".into(),
        Some((key, _)) if is_secret(key) => "put the value in straight double quotes".into(),
        Some((key, value)) if !value.contains(['"', '\'', '[', '{']) => {
            format!("put the value in quotes: {key} = {value:?}")
        }
        _ => "each line is a [section], a # comment or key = \"value\"".into(),
    }
}

/// Whether `key`, with or without its section, names a setting whose value must not be repeated.
fn is_secret(key: &str) -> bool {
    TABLE.iter().any(|row| row.is_secret && row.name.ends_with(key))
}

fn is_invisible(character: char) -> bool {
    !matches!(character, ' ' | '\t')
        && (character.is_whitespace()
            || character.is_control()
            || matches!(character, '\u{200b}'..='\u{200f}' | '\u{feff}'))
}

//! Loading a [`Config`]: parse the file, expand its `${NAME}` references, and apply the `VARVED_*` variables on top.

use std::collections::BTreeMap;
use std::path::Path;

use config::{ConfigError, FileFormat, Format, Map, Value, ValueKind};

use super::{Config, nearest};
use crate::{Error, Result, text_file};

type Variables = BTreeMap<String, String>;

pub fn environment() -> Variables {
    std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .collect()
}

pub fn file(path: &Path, variables: &Variables) -> Result<Config> {
    let content = read_text(path)?;
    let extension = path.extension().and_then(|extension| extension.to_str()).map(str::to_ascii_lowercase);
    let format = match extension.as_deref() {
        Some("yaml" | "yml") => FileFormat::Yaml,
        Some("toml") => FileFormat::Toml,
        _ if content.lines().any(|line| line.starts_with("warehouse:")) => FileFormat::Yaml,
        _ => FileFormat::Toml,
    };
    text(&content, format, variables)
}

fn read_text(path: &Path) -> Result<String> {
    let bytes = text_file::read(path).map_err(|error| Error::config(format!("cannot read the config: {error}")))?;
    String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = 1 + valid.iter().filter(|&&byte| byte == b'\n').count();
        Error::config(format!("line {line} is not UTF-8; save the file as UTF-8"))
    })
}

pub fn text(text: &str, format: FileFormat, variables: &Variables) -> Result<Config> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut root = Value::from(format.parse(None, &text).map_err(|error| syntax_error(&error.to_string()))?);
    expand(&mut root, variables)?;
    for (name, value) in variables {
        let Some(path) = name.strip_prefix("VARVED_").map(str::to_ascii_lowercase) else { continue };
        // Other programs have `VARVED_` variables too.
        if path.contains("__") || path == "warehouse" || path == "memory" {
            let steps: Vec<&str> = path.split("__").collect();
            set(&mut root, &steps, value).ok_or_else(|| Error::config(format!("{name} names no setting")))?;
        }
    }
    root.try_deserialize().map_err(|error| explain(&error, None))
}

/// Keeps only the line number and the cause of a parser's message. The line that it quotes may hold a password.
fn syntax_error(message: &str) -> Error {
    let is_quote = |line: &&str| {
        line.split_once('|').is_some_and(|(gutter, _)| gutter.trim().bytes().all(|byte| byte.is_ascii_digit()))
    };
    Error::config(
        message.lines().filter(|line| !is_quote(line) && !line.trim().is_empty()).collect::<Vec<_>>().join(": "),
    )
}

/// Expands the references in every string within a value.
fn expand(value: &mut Value, variables: &Variables) -> Result<()> {
    match &mut value.kind {
        ValueKind::Table(table) => table.values_mut().try_for_each(|value| expand(value, variables)),
        ValueKind::Array(items) => items.iter_mut().try_for_each(|value| expand(value, variables)),
        ValueKind::String(text) => {
            *text = expand_text(text, variables)?;
            Ok(())
        }
        _ => Ok(()),
    }
}

/// Replaces each `${NAME}` with that variable's value. `$${` stands for a plain `${`.
fn expand_text(text: &str, variables: &Variables) -> Result<String> {
    let mut expanded = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${") {
        expanded += before;
        if before.ends_with('$') {
            expanded.push('{');
            rest = after;
            continue;
        }
        let Some((name, after)) = after.split_once('}') else {
            return Err(Error::config("a value has `${` without `}`; write `$${` for a plain one"));
        };
        let Some(value) = variables.get(name) else {
            return Err(Error::config(format!("the environment variable {name} is not set")));
        };
        expanded += value;
        rest = after;
    }
    Ok(expanded + rest)
}

/// Sets the value at a path of keys and list indexes. Returns `None` if the path leads nowhere.
fn set(value: &mut Value, path: &[&str], to: &str) -> Option<()> {
    let Some((step, rest)) = path.split_first() else {
        *value = to.into();
        return Some(());
    };
    match &mut value.kind {
        ValueKind::Table(table) => {
            let child = table.entry(step.to_string()).or_insert_with(|| Map::<String, Value>::new().into());
            if *step == "options" {
                // librdkafka's names have dots, which a variable's name cannot have.
                let option = rest.join(".").replace('_', ".");
                return set(child, &[&option], to);
            }
            set(child, rest, to)
        }
        ValueKind::Array(items) => set(items.get_mut(step.parse::<usize>().ok()?)?, rest, to),
        _ => None,
    }
}

/// Rewords an error of the `config` crate so that it names the key at fault.
fn explain(error: &ConfigError, key: Option<&str>) -> Error {
    let at = |key: Option<&str>| key.map_or(String::new(), |key| format!(" at `{key}`"));
    Error::config(match error {
        ConfigError::At { error, key: inner, .. } => return explain(error, inner.as_deref().or(key)),
        ConfigError::NotFound(missing) => format!("`{missing}` is missing"),
        // The library's message would quote the value, which may be a secret.
        ConfigError::Type { expected, key: inner, .. } => {
            format!("expected {expected}{}", at(inner.as_deref().or(key)))
        }
        other => {
            let message = other.to_string();
            let quoted: Vec<&str> = message.split('`').skip(1).step_by(2).collect();
            if message.starts_with("unknown field")
                && let Some((unknown, known)) = quoted.split_first()
            {
                let nearest = nearest(unknown, known.iter().copied()).unwrap_or_default();
                format!("unknown key `{unknown}`{}; the nearest known key is `{nearest}`", at(key))
            } else {
                format!("{message}{}", at(key))
            }
        }
    })
}

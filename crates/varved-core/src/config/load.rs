//! From a file and the environment to a [`Config`].

use std::collections::BTreeMap;
use std::path::Path;

use config::{ConfigError, FileFormat, Format, Map, Value, ValueKind};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use super::{Config, Secret, nearest};
use crate::{Error, Result, text_file};

type Variables = BTreeMap<String, String>;

pub fn environment() -> Variables {
    std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .collect()
}

pub fn file(path: &Path, variables: &Variables) -> Result<Config> {
    let content = read_text(path)?;
    let format = match path.extension().and_then(|extension| extension.to_str()).map(str::to_ascii_lowercase).as_deref()
    {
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
            set(&mut root, &path.split("__").collect::<Vec<_>>(), value)
                .ok_or_else(|| Error::config(format!("{name} names no setting")))?;
        }
    }
    root.try_deserialize().map_err(|error| explain(&error, None))
}

/// The parser quotes the line, which may hold a password. Only its number and the cause are kept.
fn syntax_error(message: &str) -> Error {
    let is_quote = |line: &&str| {
        line.split_once('|').is_some_and(|(gutter, _)| gutter.trim().bytes().all(|byte| byte.is_ascii_digit()))
    };
    Error::config(
        message.lines().filter(|line| !is_quote(line) && !line.trim().is_empty()).collect::<Vec<_>>().join(": "),
    )
}

/// Replaces each `${NAME}`. `$${` stands for a plain `${`.
fn expand(value: &mut Value, variables: &Variables) -> Result<()> {
    match &mut value.kind {
        ValueKind::Table(table) => table.values_mut().try_for_each(|value| expand(value, variables)),
        ValueKind::Array(items) => items.iter_mut().try_for_each(|value| expand(value, variables)),
        ValueKind::String(text) => {
            let (mut expanded, mut rest) = (String::new(), text.as_str());
            while let Some((before, after)) = rest.split_once("${") {
                expanded += before;
                if before.ends_with('$') {
                    (expanded, rest) = (expanded + "{", after);
                    continue;
                }
                let (name, after) = after
                    .split_once('}')
                    .ok_or_else(|| Error::config("a value has `${` without `}`; write `$${` for a plain one"))?;
                expanded += variables
                    .get(name)
                    .ok_or_else(|| Error::config(format!("the environment variable {name} is not set")))?;
                rest = after;
            }
            *text = expanded + rest;
            Ok(())
        }
        _ => Ok(()),
    }
}

fn set(value: &mut Value, path: &[&str], to: &str) -> Option<()> {
    let Some((step, rest)) = path.split_first() else {
        *value = to.into();
        return Some(());
    };
    match &mut value.kind {
        ValueKind::Table(table) => {
            // librdkafka's names have dots, which a variable's name cannot.
            let (step, rest) = if *step == "options" {
                (*step, vec![rest.join(".").replace('_', ".")])
            } else {
                (*step, rest.iter().map(|s| s.to_string()).collect())
            };
            let child = table.entry(step.into()).or_insert_with(|| Map::<String, Value>::new().into());
            set(child, &rest.iter().map(String::as_str).collect::<Vec<_>>(), to)
        }
        ValueKind::Array(items) => set(items.get_mut(step.parse::<usize>().ok()?)?, rest, to),
        _ => None,
    }
}

fn explain(error: &ConfigError, key: Option<&str>) -> Error {
    let at = |key: Option<&str>| key.map_or(String::new(), |key| format!(" at `{key}`"));
    Error::config(match error {
        ConfigError::At { error, key: inner, .. } => return explain(error, inner.as_deref().or(key)),
        ConfigError::NotFound(missing) => format!("`{missing}` is missing"),
        // The message would quote the value.
        ConfigError::Type { expected, key: inner, .. } => {
            format!("expected {expected}{}", at(inner.as_deref().or(key)))
        }
        other => {
            let message = other.to_string();
            let quoted: Vec<&str> = message.split('`').skip(1).step_by(2).collect();
            match quoted.split_first().filter(|_| message.starts_with("unknown field")) {
                Some((unknown, known)) => {
                    let nearest = nearest(unknown, known.iter().copied()).unwrap_or_default();
                    format!("unknown key `{unknown}`{}; the nearest known key is `{nearest}`", at(key))
                }
                None => format!("{message}{}", at(key)),
            }
        }
    })
}

/// A setting whose values are words of an enum. It is read as JSON, whose error for another word lists those allowed.
pub fn choice<'a, D: Deserializer<'a>, T: DeserializeOwned>(from: D) -> Result<T, D::Error> {
    serde_json::from_value(serde_json::Value::deserialize(from)?).map_err(serde::de::Error::custom)
}

/// One secret or a list of them.
pub fn secrets<'a, D: Deserializer<'a>>(from: D) -> Result<Vec<Secret>, D::Error> {
    let value = Value::deserialize(from)?;
    let texts = value.clone().into_array().unwrap_or_else(|_| vec![value]).into_iter().map(Value::into_string);
    texts
        .map(|text| text.map(Secret).map_err(|_| serde::de::Error::custom("expected text or a list of texts")))
        .collect()
}

/// One name or a list of them.
pub fn names<'a, D: Deserializer<'a>>(from: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a name or a list of names")]
    enum Names {
        Joined(String),
        List(Vec<String>),
    }
    Ok(match Names::deserialize(from)? {
        Names::Joined(text) => crate::schema::partition::split_list(&text),
        Names::List(names) => names,
    })
}

pub fn joined<'a, D: Deserializer<'a>>(from: D) -> Result<String, D::Error> {
    Ok(names(from)?.join(","))
}

/// Options that are passed through. TOML reads an unquoted `sasl.username` as nested tables, which are joined again.
pub fn options<'a, D: Deserializer<'a>>(from: D) -> Result<BTreeMap<String, Secret>, D::Error> {
    fn flatten(name: String, value: Value, flat: &mut BTreeMap<String, Secret>) -> Result<(), String> {
        if let ValueKind::Table(table) = value.kind {
            return table.into_iter().try_for_each(|(inner, value)| flatten(format!("{name}.{inner}"), value, flat));
        }
        let text = value.into_string().map_err(|_| format!("`{name}` must be text, a number or a boolean"))?;
        flat.insert(name, Secret(text));
        Ok(())
    }
    let mut flat = BTreeMap::new();
    for (name, value) in BTreeMap::<String, Value>::deserialize(from)? {
        flatten(name, value, &mut flat).map_err(serde::de::Error::custom)?;
    }
    Ok(flat)
}

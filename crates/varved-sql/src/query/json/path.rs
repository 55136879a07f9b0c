//! Paths into JSON text.

use std::collections::BTreeMap;

use datafusion::common::{Result, exec_err};
use serde_json::value::RawValue;

pub enum Step {
    /// A member of an object. In an array, a key that is a number is an index.
    Key(String),
    /// An item of an array. A negative index counts from the end.
    Index(i64),
}

/// How a function reads a text among its arguments.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Notation {
    /// As one key.
    Steps,
    /// As a path such as `$.items[0]."unit price"` if it has that form, and otherwise as one key.
    Dollar,
    /// As PostgreSQL's `{items,0,sku}`.
    Braces,
}

impl Notation {
    pub fn steps(self, text: &str) -> Result<Vec<Step>> {
        let steps = match (self, text.strip_prefix('$')) {
            (Self::Dollar, Some(path)) if path.is_empty() || path.starts_with(['.', '[']) => dollar_steps(path),
            (Self::Braces, _) => text.trim().strip_prefix('{').and_then(|keys| keys.strip_suffix('}')).map(|keys| {
                let keys = keys.split(',').map(str::trim).filter(|key| !key.is_empty());
                keys.map(|key| Step::Key(key.trim_matches('"').into())).collect()
            }),
            _ => Some(vec![Step::Key(text.into())]),
        };
        match steps {
            Some(steps) => Ok(steps),
            None => exec_err!(
                "`{text:.100}` is no path into JSON; write one such as '$.items[0].sku', or '{{items,0,sku}}' after #>"
            ),
        }
    }
}

fn dollar_steps(mut path: &str) -> Option<Vec<Step>> {
    let mut steps = Vec::new();
    while !path.is_empty() {
        let (step, rest) = if let Some(inside) = path.strip_prefix('[') {
            let (index, rest) = inside.split_once(']')?;
            (Step::Index(index.trim().parse().ok()?), rest)
        } else if let Some(inside) = path.strip_prefix(".\"") {
            let (key, rest) = inside.split_once('"')?;
            (Step::Key(key.into()), rest)
        } else {
            let after_dot = path.strip_prefix('.')?;
            let (key, rest) = after_dot.split_at(after_dot.find(['.', '[']).unwrap_or(after_dot.len()));
            (Step::Key(Some(key).filter(|key| !["", "*"].contains(key))?.into()), rest)
        };
        steps.push(step);
        path = rest;
    }
    Some(steps)
}

pub fn members(value: &RawValue) -> Option<BTreeMap<String, &RawValue>> {
    serde_json::from_str(value.get()).ok()
}

pub fn items(value: &RawValue) -> Option<Vec<&RawValue>> {
    serde_json::from_str(value.get()).ok()
}

pub fn follow<'a>(value: &'a RawValue, steps: &[Step]) -> Option<&'a RawValue> {
    steps.iter().try_fold(value, |value, step| {
        let index = match step {
            Step::Key(key) if value.get().starts_with('{') => return members(value)?.remove(key),
            Step::Key(key) => key.parse().ok()?,
            Step::Index(index) => *index,
        };
        let items = items(value)?;
        let from_start = if index < 0 { index + items.len() as i64 } else { index };
        items.get(usize::try_from(from_start).ok()?).copied()
    })
}

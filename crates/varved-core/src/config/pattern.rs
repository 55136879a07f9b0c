//! A `topic_pattern`: which topics it takes, and how it names their tables.

use regex::Regex;

use super::is_plain_name;
use crate::{Error, Result};

#[derive(Debug, Clone)]
pub(super) struct Pattern {
    topics: Regex,
    except: Vec<Regex>,
}

/// The config holds the texts of the regexes too, and those are what is compared.
impl PartialEq for Pattern {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// A piece of a `name` such as `shop_{1}`.
enum Piece<'a> {
    Text(&'a str),
    /// The number or the name of one of the regex's groups.
    Group(&'a str),
}

impl Pattern {
    /// `template` is the table's `name`.
    pub fn new(topics: &str, except: &[String], template: Option<&str>) -> Result<Self> {
        let except = except.iter().map(|text| whole_name_regex("except", text)).collect::<Result<_>>()?;
        let pattern = Self { topics: whole_name_regex("topic_pattern", topics)?, except };
        if let Some(template) = template {
            pattern.check_template(template)?;
        }
        Ok(pattern)
    }

    pub fn matches(&self, topic: &str) -> bool {
        // Kafka's own topics and Debezium's heartbeats start with two underscores.
        !topic.starts_with("__")
            && self.topics.is_match(topic)
            && !self.except.iter().any(|except| except.is_match(topic))
    }

    /// The template with the topic's groups filled in. If that leaves nothing, the topic names its table as usual.
    pub fn name_for(&self, topic: &str, template: &str) -> String {
        let Some(groups) = self.topics.captures(topic) else { return as_name(topic) };
        let mut name = String::new();
        for piece in pieces(template) {
            match piece {
                Piece::Text(text) => name.push_str(text),
                Piece::Group(group) => {
                    let found = group.parse().map_or_else(|_| groups.name(group), |number| groups.get(number));
                    name += &as_name(found.map_or("", |found| found.as_str()));
                }
            }
        }
        if name.is_empty() { as_name(topic) } else { name }
    }

    fn check_template(&self, template: &str) -> Result<()> {
        let mut has_group = false;
        for piece in pieces(template) {
            match piece {
                Piece::Text(text) if text.is_empty() || is_plain_name(text) => {}
                Piece::Text(_) => {
                    return Err(Error::config("`name` may hold only letters, digits, `_`, `-` and groups such as {1}"));
                }
                Piece::Group(group) if self.has_group(group) => has_group = true,
                Piece::Group(group) => {
                    return Err(Error::config(format!(
                        "`name` has {{{group}}}, but `topic_pattern` has no such group"
                    )));
                }
            }
        }
        if has_group {
            return Ok(());
        }
        Err(Error::config(
            "`name` and `topic_pattern` are both set, but each topic names its own table; use a group of the regex, as \
             in `name = \"{1}\"`",
        ))
    }

    fn has_group(&self, group: &str) -> bool {
        match group.parse::<usize>() {
            Ok(number) => number < self.topics.captures_len(),
            Err(_) => self.topics.capture_names().any(|name| name == Some(group)),
        }
    }
}

fn pieces(mut template: &str) -> Vec<Piece<'_>> {
    let mut pieces = Vec::new();
    while let Some((text, rest)) = template.split_once('{')
        && let Some((group, rest)) = rest.split_once('}')
    {
        pieces.extend([Piece::Text(text), Piece::Group(group)]);
        template = rest;
    }
    pieces.push(Piece::Text(template));
    pieces
}

/// A topic, or a part of one, with `_` for all but letters and digits.
pub(super) fn as_name(text: &str) -> String {
    text.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_")
}

fn whole_name_regex(setting: &str, text: &str) -> Result<Regex> {
    // The text is first compiled alone, so that an error quotes it as the user wrote it.
    Regex::new(text)
        .and_then(|_| Regex::new(&format!("^(?:{text})$")))
        .map_err(|error| Error::config(format!("`{setting}` is no regex: {error}")))
}

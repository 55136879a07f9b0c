//! The `columns` setting: `id string, total decimal(10,2), at timestamp`.

use std::collections::HashSet;

use super::decimal::MAX_PRECISION;
use super::{Column, Kind, MAX_NESTING, stored_name};
use crate::{Error, Result};

const KNOWN_TYPES: &str = "boolean, int, bigint, float, double, string, bytes, date, time, timestamp, timestamptz, \
                           decimal(p,s), array<t>, map<string,t>, struct<name: t>";

/// A column as the user declared it.
#[derive(Debug, Clone, PartialEq)]
pub struct Declared {
    /// The name in the messages.
    pub name: String,
    pub of: DeclaredType,
}

#[derive(Debug, Clone, PartialEq)]
pub enum DeclaredType {
    Plain(Kind),
    /// `time(3)` or `timestamp(3)`, whose numbers count milliseconds.
    Millis(Kind),
    List(Box<DeclaredType>),
    Map(Box<DeclaredType>),
    Struct(Vec<Declared>),
}

impl Declared {
    pub fn column(&self) -> Column {
        Column::new(stored_name(&self.name), self.of.kind())
    }
}

impl DeclaredType {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Plain(kind) | Self::Millis(kind) => kind.clone(),
            Self::List(item) => Kind::List(Box::new(item.kind())),
            Self::Map(value) => Kind::Map(Box::new(value.kind())),
            Self::Struct(fields) => Kind::Struct(fields.iter().map(Declared::column).collect()),
        }
    }
}

pub fn parse_columns(text: &str) -> Result<Vec<Declared>> {
    let mut parser = Parser { rest: text };
    let columns = parser.columns(0)?;
    if !parser.rest.trim().is_empty() {
        return Err(parser.expected("a comma"));
    }
    Ok(columns)
}

/// Parses one type, such as `decimal(20,4)`.
pub fn parse_type(text: &str) -> Result<Kind> {
    match parse_columns(&format!("value {text}")).as_deref() {
        Ok([only]) => Ok(only.column().kind),
        _ => Err(Error::config(format!(
            "`{text:.100}` is no type; give one such as int, bigint, double, decimal(20,4), boolean, text, date or \
             timestamptz"
        ))),
    }
}

struct Parser<'a> {
    rest: &'a str,
}

impl Parser<'_> {
    fn expected(&self, what: &str) -> Error {
        match self.rest.trim().chars().take(24).collect::<String>().as_str() {
            "" => Error::config(format!("`columns` ends where {what} should follow")),
            near => Error::config(format!("`columns` needs {what} at `{near}`")),
        }
    }

    /// Skips white space, and then the token if it comes next, in any case. Returns whether it did.
    fn eat(&mut self, token: &str) -> bool {
        let rest = self.rest.trim_start();
        let found = rest.get(..token.len()).is_some_and(|start| start.eq_ignore_ascii_case(token));
        self.rest = if found { &rest[token.len()..] } else { rest };
        found
    }

    fn require(&mut self, token: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    fn word(&mut self, what: &str) -> Result<String> {
        for quote in ["\"", "`"] {
            if self.eat(quote) {
                let (word, rest) = self.rest.split_once(quote).ok_or_else(|| self.expected("a closing quote"))?;
                self.rest = rest;
                return Ok(word.into());
            }
        }
        let end = self.rest.find(|letter: char| !letter.is_alphanumeric() && letter != '_').unwrap_or(self.rest.len());
        let (word, rest) = self.rest.split_at(end);
        if word.is_empty() {
            return Err(self.expected(what));
        }
        self.rest = rest;
        Ok(word.into())
    }

    fn columns(&mut self, depth: usize) -> Result<Vec<Declared>> {
        let mut columns: Vec<Declared> = Vec::new();
        let mut names = HashSet::new();
        loop {
            let name = self.word("a column's name")?;
            if !names.insert(stored_name(&name).to_ascii_lowercase()) {
                return Err(Error::config(format!("`columns` names `{name}` twice")));
            }
            self.eat(":");
            columns.push(Declared { name, of: self.declared_type(depth)? });
            if !self.eat(",") || self.rest.trim().is_empty() {
                return Ok(columns);
            }
        }
    }

    /// The numbers in `(10, 2)`, if any follow.
    fn arguments(&mut self) -> Result<Vec<u32>> {
        let mut numbers = Vec::new();
        if self.eat("(") {
            while numbers.is_empty() || self.eat(",") {
                numbers.push(self.word("a number")?.parse().map_err(|_| self.expected("a number before this"))?);
            }
            self.require(")")?;
        }
        Ok(numbers)
    }

    fn declared_type(&mut self, depth: usize) -> Result<DeclaredType> {
        if depth > MAX_NESTING {
            return Err(Error::config(format!("`columns` nests types deeper than the limit of {MAX_NESTING} levels")));
        }
        let name = self.word("a type")?.to_lowercase();
        if !matches!(name.as_str(), "array" | "map" | "struct") {
            let plain = plain_type(&name, &self.arguments()?)?;
            self.eat("precision");
            return Ok(if self.eat("[]") { DeclaredType::List(Box::new(plain)) } else { plain });
        }
        self.require("<")?;
        let nested = match name.as_str() {
            "array" => DeclaredType::List(Box::new(self.declared_type(depth + 1)?)),
            "struct" => DeclaredType::Struct(self.columns(depth + 1)?),
            _ => {
                self.require("string")?;
                self.require(",")?;
                DeclaredType::Map(Box::new(self.declared_type(depth + 1)?))
            }
        };
        self.require(">")?;
        Ok(nested)
    }
}

fn plain_type(name: &str, arguments: &[u32]) -> Result<DeclaredType> {
    let kind = match name {
        "boolean" | "bool" => Kind::Boolean,
        "tinyint" | "smallint" | "int" | "integer" | "int32" => Kind::Int,
        "bigint" | "long" | "int64" => Kind::Long,
        "float" | "real" => Kind::Float,
        "double" => Kind::Double,
        "string" | "text" | "varchar" | "char" | "uuid" | "json" | "jsonb" => Kind::String,
        "bytes" | "binary" | "bytea" | "varbinary" => Kind::Bytes,
        "date" => Kind::Date,
        "time" => Kind::Time,
        "timestamp" | "datetime" => Kind::Timestamp,
        "timestamptz" => Kind::TimestampTz,
        "decimal" | "numeric" => match (arguments.first(), arguments.get(1).unwrap_or(&0)) {
            (Some(&digits @ 1..), &scale) if digits <= MAX_PRECISION.into() && scale <= digits => {
                Kind::Decimal(digits as u8, scale as u8)
            }
            _ => return Err(Error::config("`columns`: write a decimal as decimal(p,s), with s <= p <= 38")),
        },
        _ => return Err(Error::config(format!("`columns` has the unknown type `{name}`; use {KNOWN_TYPES}"))),
    };
    match (&kind, arguments) {
        (Kind::Time | Kind::Timestamp | Kind::TimestampTz, [0..=3]) => Ok(DeclaredType::Millis(kind)),
        (Kind::Time | Kind::Timestamp | Kind::TimestampTz, [7..=u32::MAX]) => {
            Err(Error::config(format!("`columns`: {name} holds microseconds; declare nanoseconds as bigint")))
        }
        _ => Ok(DeclaredType::Plain(kind)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_nested_and_quoted_columns() {
        let text =
            "id UUID, \"unit price\" numeric(10, 2), tags text[],\n at struct<x: double precision, m map<string, int>>";
        let columns = parse_columns(text).unwrap();
        let spelled: Vec<String> = columns.iter().map(|c| format!("{} {}", c.column().name, c.of.kind())).collect();
        let want =
            ["id string", "unit_price decimal(10,2)", "tags array<string>", "at struct<x: double, m: map<string,int>>"];
        assert_eq!(spelled, want);
    }

    #[test]
    fn errors_point_at_the_place() {
        let message = |text| parse_columns(text).unwrap_err().to_string();
        assert_eq!(message("id int name string"), "`columns` needs a comma at `name string`");
        assert_eq!(message("id"), "`columns` ends where a type should follow");
        assert_eq!(message("id int, ID int"), "`columns` names `ID` twice");
        assert!(message("id strng").contains("unknown type `strng`"));
    }
}

//! Parsing the text of `--where`, such as `region = 'eu' and (total >= 100 or note is null)`.

use std::iter::Peekable;
use std::sync::LazyLock;
use std::vec::IntoIter;

use regex::Regex;
use varved_core::schema::{Column, Kind, Schema, parse};
use varved_core::{Error, Result};

use super::{Predicate, Test};

/// How deep parentheses may nest, so that no input can overflow the stack.
const MAX_DEPTH: usize = 32;

/// A token is a quoted text, a quoted name, an operator, a word, or any other character.
static TOKEN: LazyLock<Result<Regex, regex::Error>> =
    LazyLock::new(|| Regex::new(r#"'(?:[^']|'')*'|"[^"]*"|[<>=!]+|[^\s<>=!(),'"]+|\S"#));

/// Gives the text that a table stores for a literal of the user's, in one of its columns.
pub type Respell<'a> = &'a (dyn Fn(&Column, String) -> Result<String> + Sync);

struct Parser<'a> {
    respell: Respell<'a>,
    schema: Schema,
    tokens: Peekable<IntoIter<&'a str>>,
}

fn tokens_of(text: &str) -> Result<Vec<&str>> {
    Ok(TOKEN.as_ref().map_err(Error::internal)?.find_iter(text).map(|token| token.as_str()).collect())
}

impl Predicate {
    /// The columns that a condition tests, whatever table it is for. Each is the token before a test.
    pub fn column_names(text: &str) -> Result<Vec<String>> {
        let is_test = |token: &str| {
            token.starts_with(['<', '>', '=', '!']) || ["is", "in", "between"].contains(&&*token.to_lowercase())
        };
        let tokens = tokens_of(text)?;
        Ok(tokens.windows(2).filter(|pair| is_test(pair[1])).map(|pair| pair[0].trim_matches('"').into()).collect())
    }
    pub fn parse(text: &str, schema: &Schema) -> Result<Self> {
        Self::parse_with(text, schema, &|_, literal| Ok(literal))
    }

    pub fn parse_with(text: &str, schema: &Schema, respell: Respell<'_>) -> Result<Self> {
        let tokens = tokens_of(text)?;
        let schema = Schema::new(schema.stored_columns(), Vec::new());
        let mut parser = Parser { respell, schema, tokens: tokens.into_iter().peekable() };
        let predicate = parser.disjunction(0)?;
        if parser.tokens.peek().is_some() {
            return Err(parser.expected("`and` or `or`"));
        }
        Ok(predicate)
    }
}

impl<'a> Parser<'a> {
    fn expected(&mut self, what: &str) -> Error {
        Error::config(match self.tokens.peek() {
            Some(token) => format!("the filter needs {what} at `{token}`"),
            None => format!("the filter ends where {what} should follow"),
        })
    }

    fn eat(&mut self, word: &str) -> bool {
        self.tokens.next_if(|token| token.eq_ignore_ascii_case(word)).is_some()
    }

    fn require(&mut self, word: &str) -> Result<()> {
        if self.eat(word) { Ok(()) } else { Err(self.expected(&format!("`{word}`"))) }
    }

    /// The next token, which must be no punctuation. `what` names it in the error.
    fn next(&mut self, what: &str) -> Result<&'a str> {
        self.tokens.next_if(|token| !["(", ")", ",", "'", "\""].contains(token)).ok_or_else(|| self.expected(what))
    }

    /// One or more parts, with the word `by` between them.
    fn joined(&mut self, by: &str, mut part: impl FnMut(&mut Self) -> Result<Predicate>) -> Result<Vec<Predicate>> {
        let mut parts = vec![part(self)?];
        while self.eat(by) {
            parts.push(part(self)?);
        }
        Ok(parts)
    }

    fn disjunction(&mut self, depth: usize) -> Result<Predicate> {
        let conjunction = |parser: &mut Self| parser.joined("and", |parser| parser.term(depth)).map(Predicate::All);
        self.joined("or", conjunction).map(Predicate::Any)
    }

    /// A condition on one column, or a whole predicate in parentheses.
    fn term(&mut self, depth: usize) -> Result<Predicate> {
        if depth < MAX_DEPTH && self.eat("(") {
            let inner = self.disjunction(depth + 1)?;
            return self.require(")").map(|()| inner);
        }
        let name = self.next("a column")?;
        let column = self.schema.find(name.trim_matches('"'))?.clone();
        if self.eat("is") {
            let test = if self.eat("not") { Test::NotNull } else { Test::Null };
            return self.require("null").map(|()| Predicate::Is(column, test));
        }
        if self.eat("between") {
            let from = self.comparison(&column, ">=")?;
            self.require("and")?;
            return Ok(Predicate::All(vec![from, self.comparison(&column, "<=")?]));
        }
        if self.eat("in") {
            self.require("(")?;
            let values = self.joined(",", |parser| parser.comparison(&column, "="))?;
            return self.require(")").map(|()| Predicate::Any(values));
        }
        let operator = self.next("a comparison")?;
        self.comparison(&column, operator)
    }

    fn comparison(&mut self, column: &Column, operator: &str) -> Result<Predicate> {
        let token = self.next("a value")?;
        let quoted = token.strip_prefix('\'').and_then(|text| text.strip_suffix('\''));
        if quoted.is_none() && column.kind == Kind::String {
            return Err(Error::config(format!("the filter needs single quotes around the text {token}")));
        }
        let text = quoted.map_or(token.into(), |text| text.replace("''", "'"));
        let literal = parse::column(&column.kind, &[Some((self.respell)(column, text)?)]).map_err(|_| {
            Error::config(format!("the filter compares `{}` with {token}, which is no {}", column.name, column.kind))
        })?;
        let test = Test::comparing(column, operator, literal);
        let unusable = || Error::config(format!("the filter cannot compare `{}` by `{operator}`", column.name));
        Ok(Predicate::Is(column.clone(), test.ok_or_else(unusable)?))
    }
}

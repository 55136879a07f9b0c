//! Refuses a text whose syntax tree would be too deep. Walking one, or just dropping it, would overflow the stack.

use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};

use crate::error::{Error, Result};

/// The most words and signs in a run such as `a OR b OR c`, with those of the runs that it lies within.
const MAX_RUN: usize = 3000;
const MAX_SET_OPERATIONS: usize = 500;

/// Within one pair of brackets.
#[derive(Default)]
struct Level {
    run: usize,
    deepest_within: usize,
    deepest: usize,
}

pub fn check_depth(text: &str) -> Result<()> {
    // The parser has the better words for a text that has no tokens.
    let tokens = Tokenizer::new(&GenericDialect, text).tokenize().unwrap_or_default();
    let (mut outer, mut level, mut set_operations) = (Vec::new(), Level::default(), 0);
    for token in tokens {
        let keyword = if let Token::Word(word) = &token { word.keyword } else { Keyword::NoKeyword };
        match (token, keyword) {
            (Token::Whitespace(_), _) => {}
            (Token::LParen | Token::LBracket, _) | (_, Keyword::CASE) => outer.push(std::mem::take(&mut level)),
            (Token::RParen | Token::RBracket, _) | (_, Keyword::END) => {
                let inner = std::mem::replace(&mut level, outer.pop().unwrap_or_default());
                (level.run, level.deepest_within) = (level.run + 1, level.deepest_within.max(inner.deepest));
            }
            (Token::SemiColon, _) => (level, set_operations) = (Level::default(), 0),
            (Token::Comma, _) | (_, Keyword::WHEN | Keyword::SELECT) => (level.run, level.deepest_within) = (0, 0),
            (_, Keyword::UNION | Keyword::EXCEPT | Keyword::INTERSECT) => set_operations += 1,
            _ => level.run += 1,
        }
        level.deepest = level.deepest.max(level.run + level.deepest_within);
        if level.deepest > MAX_RUN || set_operations > MAX_SET_OPERATIONS {
            return Err(Error::input("the statement has too long a run of operators; use IN (…), or join to VALUES"));
        }
    }
    Ok(())
}

//! Refuses a statement that is too deep. Parsing, planning or just dropping it would overflow the stack.
//!
//! The parser limits its own recursion, but builds a chain such as `a + b + c` in a loop, to any depth. So there are
//! three checks, each of which makes the next step safe:
//!
//! 1. [`TokenCounts`] counts what could deepen the syntax tree. That gives a stack on which any such tree can be
//!    parsed.
//! 2. [`TreeSize`] measures the tree on that stack, and the plan that it would become.
//! 3. [`check_types`] measures the types in the plan.

use std::collections::HashMap;
use std::ops::ControlFlow;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::parser::{DFParser, Statement};
use datafusion::sql::sqlparser::ast::{self, BinaryOperator, Expr, ObjectName, Query, Select, TableFactor, VisitorMut};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use varved_core::schema::foreign::is_deeper_than;
use varved_core::{Error, Result};

use super::syntax::visit;
use super::{from_datafusion, to_datafusion};

/// The stack on which any statement within these limits can be planned and run. Only what is used takes memory.
pub const STACK_BYTES: usize = 64 << 20;
const STACK_BYTES_PER_OPERATOR: usize = 4 << 10;

/// Operators and keywords. The values of a list do not count.
const MAX_OPERATORS: usize = 100_000;
const MAX_SET_OPERATIONS: usize = 500;
/// For brackets within brackets, for `[][]`, and for `EXPLAIN EXPLAIN`.
const MAX_NESTING: usize = 256;
const MAX_EXPRESSION_DEPTH: usize = 1500;
/// The planner takes `AND`s apart and makes one chain of them, however they were grouped.
const MAX_CONDITIONS: usize = 3000;
pub const MAX_JOINED_TABLES: usize = 64;
/// See [`TreeSize::steps`].
const MAX_STEPS: usize = 5000;
const STEPS_PER_TABLE: usize = 5;
const MAX_TYPE_DEPTH: usize = 64;

fn too_long_a_run() -> Error {
    Error::input("the statement has too long a run of operators; use IN (…), or join to VALUES")
}

fn too_deep_a_type() -> Error {
    Error::input(format!("the statement has a type that is nested deeper than {MAX_TYPE_DEPTH} levels"))
}

/// Parses statements that `;` separates, and rejects any that is too deep.
pub fn parse(text: &str) -> Result<Vec<Statement>> {
    let stack_bytes = STACK_BYTES + most_operators(text)? * STACK_BYTES_PER_OPERATOR;
    let parse_and_measure = || {
        let mut statements = Vec::from(DFParser::parse_sql(text).map_err(from_datafusion)?);
        for statement in &mut statements {
            visit(statement, &mut TreeSize::default())?;
        }
        Ok(statements)
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(stack_bytes).spawn_scoped(scope, parse_and_measure);
        thread.map_err(Error::unavailable)?.join().map_err(|_| Error::internal("the SQL parser has failed"))?
    })
}

/// The counts for one statement. Only its end resets them, since any keyword may also be a column's name.
#[derive(Default)]
struct TokenCounts {
    operators: usize,
    set_operations: usize,
    explains: usize,
    open_brackets: usize,
    /// How often `[` follows `]`.
    dimensions: usize,
}

/// Checks the tokens of each statement in the text, and returns the greatest number of operators in one of them.
fn most_operators(text: &str) -> Result<usize> {
    // A text that cannot be tokenized is left to the parser, whose error is better.
    let tokens = Tokenizer::new(&GenericDialect, text).tokenize().unwrap_or_default();
    let mut counts = TokenCounts::default();
    let mut most_operators = 0;
    let mut previous = &Token::EOF;
    for token in tokens.iter().filter(|token| !matches!(token, Token::Whitespace(_))) {
        counts.add(token, previous);
        counts.check()?;
        most_operators = most_operators.max(counts.operators);
        previous = token;
    }
    Ok(most_operators)
}

impl TokenCounts {
    fn add(&mut self, token: &Token, previous: &Token) {
        match token {
            Token::SemiColon if self.open_brackets == 0 => *self = Self::default(),
            Token::Number(..) | Token::SingleQuotedString(_) | Token::Placeholder(_) | Token::Comma => {}
            Token::Minus if *previous == Token::Comma => {}
            Token::RParen | Token::RBracket | Token::RBrace => {
                self.open_brackets = self.open_brackets.saturating_sub(1)
            }
            Token::LParen | Token::LBrace => self.open_brackets += 1,
            Token::LBracket => {
                self.open_brackets += 1;
                self.dimensions += usize::from(*previous == Token::RBracket);
            }
            Token::Word(word) => match word.keyword {
                Keyword::NoKeyword | Keyword::NULL | Keyword::TRUE | Keyword::FALSE => {}
                Keyword::UNION | Keyword::EXCEPT | Keyword::INTERSECT | Keyword::MINUS => self.set_operations += 1,
                Keyword::EXPLAIN => self.explains += 1,
                _ => self.operators += 1,
            },
            _ => self.operators += 1,
        }
    }

    fn check(&self) -> Result<()> {
        if self.operators > MAX_OPERATORS || self.set_operations > MAX_SET_OPERATIONS {
            return Err(too_long_a_run());
        }
        if self.open_brackets.max(self.dimensions).max(self.explains) > MAX_NESTING {
            return Err(Error::input(format!("the statement is nested deeper than {MAX_NESTING} levels")));
        }
        Ok(())
    }
}

/// Measures a syntax tree, and stops at the first limit that it passes.
#[derive(Default)]
struct TreeSize {
    depth: usize,
    /// The greatest depth that `steps` does not count yet.
    deepest: usize,
    conditions: usize,
    /// The size of the plan: its tables, and the deepest expression of each `SELECT`, which the planner may put within
    /// that of the next. A `WITH` query counts at each mention, since the planner copies it there.
    steps: usize,
    steps_by_name: HashMap<String, usize>,
    /// The names of the `WITH` queries that are yet to end, by their addresses.
    names: HashMap<*const Query, String>,
    /// The steps before each query that is yet to end.
    steps_before: Vec<usize>,
}

fn reject_if(condition: bool, error: impl FnOnce() -> Error) -> ControlFlow<Error> {
    if condition { ControlFlow::Break(error()) } else { ControlFlow::Continue(()) }
}

/// `a.b[1].c` is flat in the syntax tree, and nested in the plan.
fn levels_of(expression: &Expr) -> usize {
    match expression {
        Expr::CompoundFieldAccess { access_chain, .. } => access_chain.len(),
        Expr::CompoundIdentifier(names) => names.len(),
        _ => 1,
    }
}

/// `arrow_cast` takes its type as text, which Arrow parses by recursion.
fn names_too_deep_a_type(expression: &Expr) -> bool {
    let Expr::Function(call) = expression else { return false };
    let name = call.name.to_string().to_lowercase();
    let check = |part: &Expr| match part {
        Expr::Value(value) if brackets_depth(&value.to_string()) > MAX_NESTING => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    };
    name.contains("arrow_") && name.contains("cast") && ast::visit_expressions(&call.args, check).is_break()
}

fn brackets_depth(text: &str) -> usize {
    let mut depth = 0_usize;
    let mut deepest = 0;
    for letter in text.chars() {
        match letter {
            '(' => depth += 1,
            ')' => depth = depth.saturating_sub(1),
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}

impl TreeSize {
    fn add_steps(&mut self, steps: usize) -> ControlFlow<Error> {
        self.steps += steps;
        reject_if(self.steps > MAX_STEPS, || {
            Error::input("the statement has too many subqueries, counting a WITH query at each mention; split it")
        })
    }
}

impl VisitorMut for TreeSize {
    type Break = Error;

    fn pre_visit_expr(&mut self, expression: &mut Expr) -> ControlFlow<Error> {
        self.depth += levels_of(expression);
        self.deepest = self.deepest.max(self.depth);
        self.conditions +=
            usize::from(matches!(expression, Expr::BinaryOp { op: BinaryOperator::And | BinaryOperator::Or, .. }));
        reject_if(self.depth > MAX_EXPRESSION_DEPTH || self.conditions > MAX_CONDITIONS, too_long_a_run)
    }

    fn post_visit_expr(&mut self, expression: &mut Expr) -> ControlFlow<Error> {
        self.depth -= levels_of(expression);
        reject_if(names_too_deep_a_type(expression), too_deep_a_type)
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Error> {
        // DataFusion would refuse it too, but only after printing its pattern, which can have any depth.
        let has_pattern = matches!(factor, TableFactor::MatchRecognize { .. });
        reject_if(has_pattern, || Error::input("MATCH_RECOGNIZE is not supported"))?;
        self.add_steps(STEPS_PER_TABLE)
    }

    fn pre_visit_relation(&mut self, name: &mut ObjectName) -> ControlFlow<Error> {
        let last_part = name.0.last().and_then(|part| part.as_ident());
        let steps = last_part.and_then(|name| self.steps_by_name.get(&name.value.to_lowercase())).copied();
        self.add_steps(steps.unwrap_or(0))
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        let tables: usize = select.from.iter().map(|from| 1 + from.joins.len()).sum();
        reject_if(tables > MAX_JOINED_TABLES, || {
            Error::input(format!("a SELECT may join at most {MAX_JOINED_TABLES} tables"))
        })
    }

    fn post_visit_select(&mut self, _select: &mut Select) -> ControlFlow<Error> {
        let deepest = std::mem::take(&mut self.deepest);
        self.add_steps(deepest)
    }

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        for named in query.with.iter().flat_map(|with| &with.cte_tables) {
            self.names.insert(&raw const *named.query, named.alias.name.value.to_lowercase());
        }
        self.steps_before.push(self.steps);
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        let deepest = std::mem::take(&mut self.deepest);
        self.add_steps(deepest + query.pipe_operators.len() * (STEPS_PER_TABLE + deepest))?;
        let steps_before = self.steps_before.pop().unwrap_or(0);
        if let Some(name) = self.names.remove(&std::ptr::from_ref(query)) {
            let steps = self.steps_by_name.entry(name).or_default();
            *steps = (self.steps - steps_before).max(*steps);
            self.steps = steps_before;
        }
        ControlFlow::Continue(())
    }
}

/// Each step of a query can wrap the values of the last in more lists and structs.
pub fn check_types(plan: &LogicalPlan) -> Result<()> {
    plan.apply_with_subqueries(|node| {
        if node.schema().fields().iter().any(|field| is_deeper_than(field.data_type(), MAX_TYPE_DEPTH)) {
            return Err(to_datafusion(too_deep_a_type()));
        }
        Ok(TreeNodeRecursion::Continue)
    })
    .map_err(from_datafusion)?;
    Ok(())
}

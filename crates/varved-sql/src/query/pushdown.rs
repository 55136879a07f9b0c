//! Turns DataFusion's filters into a predicate by which a scan can skip files and rows.
//!
//! Every wanted row passes the predicate, and other rows may pass too, so DataFusion still applies the filters.
//! Throughout this file, `None` is a predicate that all rows pass.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray};
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::logical_expr::{
    BinaryExpr, ColumnarValue, Expr, Like, LogicalPlan, Operator, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature, Volatility,
};
use foldhash::HashSet;
use varved_core::schema::{Column, Kind};
use varved_table::prune::{Predicate, Test};

use super::results::{in_sql, stored};

/// A longer list is pruned by its least and greatest value.
const MAX_LISTED: usize = 10_000;

pub fn predicate(filters: &[Expr], columns: &[Column]) -> Option<Predicate> {
    all(filters.iter().map(|filter| implied(filter, columns)))
}

/// Wraps each long `IN` list in `IS TRUE`, to keep planning fast.
///
/// DataFusion estimates a filter's rows by comparing every value of an `IN` with every other. It does not look into
/// `… IS TRUE`, which passes the same rows. The scans of an optimized plan have their own copies of the filters.
pub fn hide_long_lists(optimized: LogicalPlan) -> Result<LogicalPlan> {
    const MAX_COMPARED: usize = 100;
    let in_condition = |part: Expr| {
        Ok(match &part {
            Expr::BinaryExpr(binary) if binary.op == Operator::And => Transformed::no(part),
            Expr::InList(list) if list.list.len() > MAX_COMPARED => {
                Transformed::new(part.is_true(), true, TreeNodeRecursion::Jump)
            }
            _ => Transformed::new(part, false, TreeNodeRecursion::Jump),
        })
    };
    let in_node = |node: LogicalPlan| match node {
        LogicalPlan::Filter(_) => node.map_expressions(|filter| filter.transform_down(in_condition)),
        _ => Ok(Transformed::no(node)),
    };
    Ok(optimized.transform_up_with_subqueries(in_node)?.data)
}

fn all(parts: impl IntoIterator<Item = Option<Predicate>>) -> Option<Predicate> {
    let parts: Vec<Predicate> = parts.into_iter().flatten().collect();
    (!parts.is_empty()).then_some(Predicate::All(parts))
}

fn any(parts: impl IntoIterator<Item = Option<Predicate>>) -> Option<Predicate> {
    parts.into_iter().collect::<Option<_>>().map(Predicate::Any)
}

/// A predicate that holds wherever the filter does.
fn implied(filter: &Expr, columns: &[Column]) -> Option<Predicate> {
    let column = |expression: &Expr| {
        columns.iter().find(|known| expression.try_as_col().is_some_and(|named| named.name == known.name))
    };
    let compare = |left: &Expr, operator: Operator, right: &Expr| {
        comparison(column(left)?, &operator.to_string(), &right.as_literal()?.to_array().ok()?)
    };
    match filter {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
            Operator::And => all([implied(left, columns), implied(right, columns)]),
            Operator::Or => any([implied(left, columns), implied(right, columns)]),
            _ => compare(left, *op, right).or_else(|| compare(right, op.swap()?, left)),
        },
        Expr::IsNull(inner) => Some(Predicate::Is(column(inner)?.clone(), Test::Null)),
        Expr::IsNotNull(inner) => Some(Predicate::Is(column(inner)?.clone(), Test::NotNull)),
        Expr::InList(list) if !list.negated && list.list.len() > MAX_LISTED => {
            let values: Vec<ScalarValue> =
                list.list.iter().map(|value| value.as_literal().cloned()).collect::<Option<_>>()?;
            one_of(column(&list.expr)?, &ScalarValue::iter_to_array(values).ok()?)
        }
        Expr::InList(list) if !list.negated => {
            any(list.list.iter().map(|value| compare(&list.expr, Operator::Eq, value)))
        }
        Expr::Column(_) => compare(filter, Operator::Eq, &Expr::Literal(true.into(), None)),
        Expr::Not(inner) => compare(inner, Operator::Eq, &Expr::Literal(false.into(), None)),
        Expr::Like(Like { negated: false, expr, pattern, escape_char: None, case_insensitive: false }) => {
            let prefix = pattern.as_literal()?.try_as_str()??.split(['%', '_', '\\']).next()?;
            let bound =
                |operator, text: String| compare(expr, operator, &Expr::Literal(ScalarValue::Utf8(Some(text)), None));
            all([bound(Operator::GtEq, prefix.into()), past_prefix(prefix).and_then(|past| bound(Operator::Lt, past))])
        }
        Expr::ScalarFunction(call) => {
            let among = call.func.inner().downcast_ref::<Among>()?;
            all(call.args.iter().zip(&among.values).map(|(argument, values)| one_of(column(argument)?, values)))
        }
        _ => None,
    }
}

/// A text that sorts after every text with this prefix.
fn past_prefix(prefix: &str) -> Option<String> {
    let (at, last) = prefix.char_indices().next_back()?;
    let next = char::from_u32(u32::from(last) + 1)?;
    Some(format!("{}{next}", &prefix[..at]))
}

fn comparison(column: &Column, operator: &str, literal: &ArrayRef) -> Option<Predicate> {
    // SQL takes -0.0 and 0.0 as equal, and files order them.
    let is_zero = || {
        matches!(
            ScalarValue::try_from_array(literal, 0).and_then(|value| value.cast_to(&DataType::Float64)),
            Ok(ScalarValue::Float64(Some(0.0)))
        )
    };
    if *literal.data_type() != in_sql(&column.kind) || (matches!(column.kind, Kind::Float | Kind::Double) && is_zero())
    {
        return None;
    }
    Some(Predicate::Is(column.clone(), Test::comparing(column, operator, stored(literal, &column.kind).ok()?)?))
}

fn one_of(column: &Column, values: &ArrayRef) -> Option<Predicate> {
    let converter = RowConverter::new(vec![SortField::new(values.data_type().clone())]).ok()?;
    let rows = converter.convert_columns(std::slice::from_ref(values)).ok()?;
    let mut valid: Vec<usize> = (0..values.len()).filter(|&at| values.is_valid(at)).collect();
    valid.sort_unstable_by_key(|&at| rows.row(at));
    valid.dedup_by_key(|at| rows.row(*at));
    let compare = |operator, at: usize| comparison(column, operator, &values.slice(at, 1));
    let listed = match valid[..] {
        [least, .., greatest] if valid.len() > MAX_LISTED => all([compare(">=", least), compare("<=", greatest)]),
        _ => any(valid.iter().map(|&at| compare("=", at))),
    };
    if values.null_count() > 0 {
        return any([listed, Some(Predicate::Is(column.clone(), Test::Null))]);
    }
    any([listed])
}

/// A filter that passes the rows whose values are in a given set, which may hold nulls. Unlike `IN`, it is cheap to
/// plan however large the set is.
#[derive(Debug)]
pub struct Among {
    signature: Signature,
    values: Vec<ArrayRef>,
    converter: RowConverter,
    rows: HashSet<Box<[u8]>>,
}

impl Among {
    pub fn filter(expressions: Vec<Expr>, values: Vec<ArrayRef>) -> Result<Expr> {
        let types: Vec<DataType> = values.iter().map(|values| values.data_type().clone()).collect();
        let converter = RowConverter::new(types.iter().cloned().map(SortField::new).collect())?;
        let rows = converter.convert_columns(&values)?.iter().map(|row| row.data().into()).collect();
        let among = Self { signature: Signature::exact(types, Volatility::Immutable), values, converter, rows };
        Ok(ScalarUDF::new_from_impl(among).call(expressions))
    }
}

impl ScalarUDFImpl for Among {
    fn name(&self) -> &str {
        "among"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _arguments: &[DataType]) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let arrays: Vec<ArrayRef> =
            call.args.iter().map(|value| value.to_array(call.number_rows)).collect::<Result<_>>()?;
        let rows = self.converter.convert_columns(&arrays)?;
        let passes: Vec<bool> = rows.iter().map(|row| self.rows.contains(row.data())).collect();
        Ok(ColumnarValue::Array(Arc::new(BooleanArray::from(passes))))
    }
}

impl PartialEq for Among {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Among {}

impl Hash for Among {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.rows.len().hash(state);
    }
}

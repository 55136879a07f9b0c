//! Keeps a remote query from building values that would exhaust the process.
//!
//! DataFusion's memory pool counts what sorts, joins and aggregates hold, but not what an expression returns. A few
//! nested calls of `replace`, or `s || s` in a recursive query, make gigabytes from a short text. So each function that
//! can return more than it takes is asked for only as many rows at once as are sure to fit a limit, and fails once its
//! result for one batch passes that.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::{cast, concat};
use arrow::datatypes::{DataType, FieldRef, Int64Type};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::{DataFusionError, Result};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{
    ColumnarValue, Documentation, Expr, LogicalPlan, Operator, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, Volatility,
};
use datafusion::prelude::SessionContext;

use super::errors::{out_of_memory, to_datafusion};

const MIN_LIMIT_BYTES: usize = 16 << 20;
/// DataFusion's default.
const BATCH_ROWS: usize = 8192;

/// The most that one expression may return for one batch of rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SizeLimit {
    bytes: usize,
}

/// How a function's result can outgrow its arguments.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Growth {
    /// The result holds all the arguments, at most this many times.
    Sum(usize),
    /// The result holds the first argument as often as the second says.
    Repeats,
    /// The result has as many items as an argument says.
    Fills,
    /// Each item of the first argument may become the other arguments.
    Replaces,
}

impl Growth {
    fn of(function: &str) -> Option<Self> {
        Some(match function {
            "concat" | "overlay" | "make_array" | "array_concat" | "array_append" | "array_prepend" | "array_union"
            | "arrays_zip" | "map" => Self::Sum(1),
            "encode" | "concat_ws" | "translate" | "string_to_array" | "regexp_match" => Self::Sum(5),
            "to_char" => Self::Sum(16),
            "repeat" | "array_repeat" => Self::Repeats,
            "lpad" | "rpad" | "array_resize" | "range" | "generate_series" => Self::Fills,
            "replace" | "regexp_replace" | "array_to_string" | "array_replace_n" | "array_replace_all" => {
                Self::Replaces
            }
            _ => return None,
        })
    }

    /// An upper bound on the size of the result for these arguments.
    fn max_result_bytes(self, arguments: &[ColumnarValue], rows: usize) -> usize {
        let in_all_rows = |value: &ColumnarValue| match value {
            ColumnarValue::Array(_) => bytes_of(value),
            ColumnarValue::Scalar(_) => bytes_of(value) * rows,
        };
        let Some((first, others)) = arguments.split_first() else { return 0 };
        let taken: usize = arguments.iter().map(in_all_rows).sum();
        let added = match self {
            Self::Sum(times) => taken * (times - 1),
            Self::Repeats => in_all_rows(first).saturating_mul(others.iter().map(greatest_number).max().unwrap_or(0)),
            Self::Fills => {
                let items = arguments.iter().map(greatest_number).max().unwrap_or(0);
                items.saturating_mul(rows * size_of::<i64>() + others.get(1).map_or(0, in_all_rows))
            }
            Self::Replaces => in_all_rows(first).saturating_mul(others.iter().map(bytes_of).max().unwrap_or(0)),
        };
        taken.saturating_add(added)
    }
}

pub(super) fn array_bytes(array: &ArrayRef) -> usize {
    array.to_data().get_slice_memory_size().unwrap_or_else(|_| array.get_array_memory_size())
}

pub(super) fn scalar_bytes(value: &ScalarValue) -> usize {
    (value.size() - size_of::<ScalarValue>()).max(size_of::<i64>())
}

fn bytes_of(value: &ColumnarValue) -> usize {
    match value {
        ColumnarValue::Array(array) => array_bytes(array),
        ColumnarValue::Scalar(scalar) => scalar_bytes(scalar),
    }
}

/// The greatest absolute value. It is zero for a type that cannot be a count, such as text.
pub(super) fn greatest_number(value: &ColumnarValue) -> usize {
    if !value.data_type().is_integer() && !value.data_type().is_temporal() {
        return 0;
    }
    let array = match value {
        ColumnarValue::Array(array) => Some(array.clone()),
        ColumnarValue::Scalar(scalar) => scalar.to_array().ok(),
    };
    let Some(numbers) = array.and_then(|array| cast(&array, &DataType::Int64).ok()) else { return 0 };
    numbers.as_primitive::<Int64Type>().iter().flatten().map(|number| number.unsigned_abs() as usize).max().unwrap_or(0)
}

/// A constant is copied into each row of a batch later on, so it counts that often.
fn copies_of(call: &ScalarFunctionArgs) -> usize {
    let is_constant = call.args.iter().all(|value| matches!(value, ColumnarValue::Scalar(_)));
    if is_constant { call.config_options.execution.batch_size.get() } else { 1 }
}

impl SizeLimit {
    pub fn within(query_memory_bytes: usize) -> Self {
        Self { bytes: (query_memory_bytes / 2).max(MIN_LIMIT_BYTES) }
    }

    pub fn bytes(self) -> usize {
        self.bytes
    }

    /// Limits the session's functions themselves, since the planner already calls them for the arguments of a table
    /// function.
    pub fn apply_to_functions(self, context: &SessionContext) {
        for function in context.state().scalar_functions().values() {
            if let Some(limited) = self.limited(function) {
                context.register_udf(limited);
            }
        }
    }

    /// Limits what SQL does not write as a function call: `||`, `[a, b]`, subqueries, long constants and parameters.
    pub fn apply_to_plan(self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let in_node = |node: LogicalPlan| {
            let names = NamePreserver::new(&node);
            node.map_expressions(|expression| {
                let name = names.save(&expression);
                let limited = expression.transform_up(|part| Ok(self.apply_to_expression(part)))?;
                Ok(limited.update_data(|whole| name.restore(whole)))
            })
        };
        Ok(plan.transform_up_with_subqueries(in_node)?.data)
    }

    fn apply_to_expression(self, mut expression: Expr) -> Transformed<Expr> {
        let needs_measuring = match &mut expression {
            Expr::BinaryExpr(binary) => binary.op == Operator::StringConcat,
            Expr::ScalarSubquery(query) => !query.subquery.schema().field(0).data_type().is_primitive(),
            Expr::Literal(value, _) => scalar_bytes(value) * BATCH_ROWS > self.bytes,
            Expr::ScalarFunction(call) if call.args.iter().any(|argument| argument.as_literal().is_none()) => {
                let Some(limited) = self.limited(&call.func) else { return Transformed::no(expression) };
                call.func = Arc::new(limited);
                return Transformed::yes(expression);
            }
            _ => false,
        };
        if !needs_measuring {
            return Transformed::no(expression);
        }
        let measured = Measured { limit: self, signature: Signature::any(1, Volatility::Immutable) };
        Transformed::yes(ScalarUDF::new_from_impl(measured).call(vec![expression]))
    }

    /// The function with this limit, or `None` if it needs none or has one already.
    fn limited(self, function: &Arc<ScalarUDF>) -> Option<ScalarUDF> {
        if function.inner().is::<Limited>() {
            return None;
        }
        let growth = Growth::of(function.name())?;
        Some(ScalarUDF::new_from_impl(Limited { function: function.clone(), growth, limit: self }))
    }

    pub fn check(self, bytes: usize) -> Result<()> {
        if bytes <= self.bytes { Ok(()) } else { Err(self.exceeded()) }
    }

    /// Counts a large result for as long as it lives, since a query may have any number of expressions. Together they
    /// may take what sorts and joins can hold of them, and one result more.
    fn check_with_others(self, result: &ColumnarValue) -> Result<()> {
        const LARGE_BYTES: usize = 64 << 10;
        thread_local! {
            static LIVE_RESULTS: RefCell<Vec<(Weak<dyn Array>, usize)>> = RefCell::default();
        }
        let ColumnarValue::Array(array) = result else { return Ok(()) };
        let bytes = array_bytes(array);
        if bytes < LARGE_BYTES {
            return Ok(());
        }
        LIVE_RESULTS.with_borrow_mut(|live| {
            let newest = Arc::downgrade(array);
            live.retain(|(other, _)| other.strong_count() > 0 && !other.ptr_eq(&newest));
            live.push((newest, bytes));
            self.check(live.iter().map(|(_, bytes)| bytes).sum::<usize>() / 3)
        })
    }

    fn exceeded(self) -> DataFusionError {
        let limit_mib = self.bytes >> 20;
        to_datafusion(out_of_memory(&format!("one step of it may build at most {limit_mib} MiB at once")))
    }
}

/// A function that fails before it builds too much.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Limited {
    function: Arc<ScalarUDF>,
    growth: Growth,
    limit: SizeLimit,
}

impl Limited {
    /// The worst case is rare, so a batch that might pass the limit is tried in halves.
    fn invoke_in_parts(&self, call: &ScalarFunctionArgs) -> Result<ArrayRef> {
        let all_rows = 0..call.number_rows;
        let mut pending = vec![all_rows];
        let mut results = Vec::new();
        let mut bytes = 0;
        while let Some(rows) = pending.pop() {
            let slice = |value: &ColumnarValue| match value {
                ColumnarValue::Array(array) => ColumnarValue::Array(array.slice(rows.start, rows.len())),
                scalar => scalar.clone(),
            };
            let args: Vec<ColumnarValue> = call.args.iter().map(slice).collect();
            if self.growth.max_result_bytes(&args, rows.len()) <= self.limit.bytes {
                let part = ScalarFunctionArgs { args, number_rows: rows.len(), ..call.clone() };
                let result = self.function.invoke_with_args(part)?.into_array(rows.len())?;
                bytes += array_bytes(&result);
                self.limit.check(bytes)?;
                results.push(result);
            } else if rows.len() > 1 {
                let middle = rows.start.midpoint(rows.end);
                pending.extend([middle..rows.end, rows.start..middle]);
            } else {
                return Err(self.limit.exceeded());
            }
        }
        Ok(concat(&results.iter().map(|result| result.as_ref()).collect::<Vec<&dyn Array>>())?)
    }
}

impl ScalarUDFImpl for Limited {
    fn name(&self) -> &str {
        self.function.name()
    }

    fn aliases(&self) -> &[String] {
        self.function.aliases()
    }

    fn schema_name(&self, arguments: &[Expr]) -> Result<String> {
        self.function.schema_name(arguments)
    }

    fn signature(&self) -> &Signature {
        self.function.signature()
    }

    fn coerce_types(&self, arguments: &[DataType]) -> Result<Vec<DataType>> {
        self.function.coerce_types(arguments)
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.function.return_type(arguments)
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> Result<FieldRef> {
        self.function.return_field_from_args(arguments)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let copies = copies_of(&call);
        let result = if self.growth.max_result_bytes(&call.args, call.number_rows.max(1)) <= self.limit.bytes {
            self.function.invoke_with_args(call)?
        } else if copies == 1 {
            ColumnarValue::Array(self.invoke_in_parts(&call)?)
        } else {
            return Err(self.limit.exceeded());
        };
        self.limit.check_with_others(&result)?;
        let row_bytes = match &result {
            ColumnarValue::Array(array) => array_bytes(array) / array.len().max(1),
            ColumnarValue::Scalar(scalar) => scalar_bytes(scalar),
        };
        self.limit.check(row_bytes * copies)?;
        Ok(result)
    }

    fn documentation(&self) -> Option<&Documentation> {
        self.function.documentation()
    }
}

/// Returns its argument, unless that is too large.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Measured {
    limit: SizeLimit,
    signature: Signature,
}

impl ScalarUDFImpl for Measured {
    fn name(&self) -> &str {
        "measured"
    }

    /// Other parts of the plan know the expression by its own name.
    fn schema_name(&self, arguments: &[Expr]) -> Result<String> {
        Ok(arguments[0].schema_name().to_string())
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(arguments[0].clone())
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> Result<FieldRef> {
        Ok(arguments.arg_fields[0].clone())
    }

    fn invoke_with_args(&self, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        self.limit.check(bytes_of(&call.args[0]) * copies_of(&call))?;
        self.limit.check_with_others(&call.args[0])?;
        Ok(call.args.swap_remove(0))
    }
}

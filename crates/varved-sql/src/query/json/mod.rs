//! Functions and operators for JSON in text columns, as Debezium sends `json` and `jsonb`.
//!
//! Each function follows a path into the text, and reads what it finds there in its own way. A path is a list of keys
//! and indexes, or one text such as `$.items[0].sku`. Text that is no JSON, and a path that leads nowhere, give null.
//!
//! The library for this, `datafusion-functions-json`, has no release for the DataFusion that varved uses. The functions
//! here have its names, and those of PostgreSQL and MySQL.

mod path;

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array, ListBuilder, StringArray, StringBuilder,
};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Int64Type};
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::execution::{FunctionRegistry, SessionStateBuilder};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr, TypePlanner};
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility};
use datafusion::prelude::SessionContext;
use datafusion::sql::sqlparser::ast::{BinaryOperator, DataType as SqlType};
use serde_json::value::RawValue;
use varved_core::schema::parse::from_json;

use path::{Notation, Step};

/// What a function makes of the value at its path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Reading {
    Json,
    /// A string's content, or any other value as it is written.
    Text,
    /// A string's content, and null for any other value.
    String,
    Int,
    Float,
    Boolean,
    Exists,
    Length,
    Keys,
    /// A list of the JSON of an array's items, for `unnest`.
    Items,
    Type,
}

const FUNCTIONS: [(&str, Reading, Notation); 23] = [
    ("json_get", Reading::Json, Notation::Steps),
    ("json_get_json", Reading::Json, Notation::Steps),
    ("json_extract_path", Reading::Json, Notation::Steps),
    ("jsonb_extract_path", Reading::Json, Notation::Steps),
    ("json_extract", Reading::Json, Notation::Dollar),
    ("json_as_text", Reading::Text, Notation::Steps),
    ("json_extract_path_text", Reading::Text, Notation::Steps),
    ("jsonb_extract_path_text", Reading::Text, Notation::Steps),
    ("json_extract_string", Reading::Text, Notation::Dollar),
    ("json_value", Reading::Text, Notation::Dollar),
    ("json_get_str", Reading::String, Notation::Steps),
    ("json_get_int", Reading::Int, Notation::Steps),
    ("json_get_float", Reading::Float, Notation::Steps),
    ("json_get_bool", Reading::Boolean, Notation::Steps),
    ("json_contains", Reading::Exists, Notation::Steps),
    ("json_length", Reading::Length, Notation::Dollar),
    ("json_array_length", Reading::Length, Notation::Dollar),
    ("jsonb_array_length", Reading::Length, Notation::Dollar),
    ("json_object_keys", Reading::Keys, Notation::Dollar),
    ("json_array_elements", Reading::Items, Notation::Dollar),
    ("jsonb_array_elements", Reading::Items, Notation::Dollar),
    ("json_typeof", Reading::Type, Notation::Dollar),
    ("jsonb_typeof", Reading::Type, Notation::Dollar),
];

pub fn register(context: &mut SessionContext) -> Result<()> {
    for (name, reading, notation) in FUNCTIONS {
        context.register_udf(Arc::new(JsonFunction::udf(name, reading, notation)))?;
    }
    context.register_expr_planner(Arc::new(Operators))?;
    let state = SessionStateBuilder::new_from_existing(context.state()).with_type_planner(Arc::new(JsonAsText));
    *context = SessionContext::new_with_state(state.build());
    Ok(())
}

/// Makes a cast to `json` or `jsonb`, as queries from PostgreSQL have, leave the text as it is.
#[derive(Debug)]
struct JsonAsText;

impl TypePlanner for JsonAsText {
    fn plan_type_field(&self, sql_type: &SqlType) -> Result<Option<FieldRef>> {
        let is_json = matches!(sql_type, SqlType::JSON | SqlType::JSONB);
        Ok(is_json.then(|| Arc::new(Field::new("", DataType::Utf8, true))))
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct JsonFunction {
    name: &'static str,
    reading: Reading,
    notation: Notation,
    signature: Signature,
}

impl JsonFunction {
    fn udf(name: &'static str, reading: Reading, notation: Notation) -> ScalarUDF {
        ScalarUDF::from(Self { name, reading, notation, signature: Signature::variadic_any(Volatility::Immutable) })
    }
}

impl ScalarUDFImpl for JsonFunction {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        let is_text = |argument: &DataType| argument.is_string() || argument.is_null();
        if !arguments.first().is_some_and(is_text) || !arguments.iter().all(|step| is_text(step) || step.is_integer()) {
            return plan_err!("{} takes JSON as text, and then keys as text or indexes as integers", self.name);
        }
        Ok(read(self.reading, &[]).data_type().clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let plain = |values: &ArrayRef| {
            cast(values, if values.data_type().is_integer() { &DataType::Int64 } else { &DataType::Utf8 })
        };
        let arguments = ColumnarValue::values_to_arrays(&call.args)?;
        let arguments = arguments.iter().map(plain).collect::<Result<Vec<_>, _>>()?;
        let documents = arguments[0].as_string::<i32>();
        let mut found = Vec::with_capacity(documents.len());
        for (row, document) in documents.iter().enumerate() {
            let mut value: Option<&RawValue> = document.and_then(|text| serde_json::from_str(text).ok());
            for steps in &arguments[1..] {
                let steps = match steps.as_string_opt::<i32>() {
                    _ if steps.is_null(row) => None,
                    Some(texts) => Some(self.notation.steps(texts.value(row))?),
                    None => Some(vec![Step::Index(steps.as_primitive::<Int64Type>().value(row))]),
                };
                value = value.zip(steps).and_then(|(value, steps)| path::follow(value, &steps));
            }
            found.push(value);
        }
        Ok(ColumnarValue::Array(read(self.reading, &found)))
    }
}

/// Reads the value that each row's path has led to. No number passes through a float, unless a float is asked for.
fn read(reading: Reading, found: &[Option<&RawValue>]) -> ArrayRef {
    let texts = found.iter().map(|value| value.map(RawValue::get));
    match reading {
        Reading::Json => Arc::new(texts.collect::<StringArray>()),
        Reading::Text => Arc::new(found.iter().map(|value| from_json((*value)?)).collect::<StringArray>()),
        Reading::String => {
            Arc::new(texts.map(|text| serde_json::from_str::<String>(text?).ok()).collect::<StringArray>())
        }
        Reading::Int => Arc::new(texts.map(|text| text?.parse::<i64>().ok()).collect::<Int64Array>()),
        Reading::Float => Arc::new(texts.map(|text| serde_json::from_str::<f64>(text?).ok()).collect::<Float64Array>()),
        Reading::Boolean => Arc::new(texts.map(|text| text?.parse::<bool>().ok()).collect::<BooleanArray>()),
        Reading::Exists => Arc::new(texts.map(|text| Some(text.is_some())).collect::<BooleanArray>()),
        Reading::Length => {
            let length = |value: &RawValue| {
                path::items(value).map(|items| items.len()).or_else(|| Some(path::members(value)?.len()))
            };
            Arc::new(found.iter().map(|value| Some(length((*value)?)? as i64)).collect::<Int64Array>())
        }
        Reading::Keys => {
            let mut lists = ListBuilder::new(StringBuilder::new());
            for value in found {
                lists.append_option(value.and_then(path::members).map(|members| members.into_keys().map(Some)));
            }
            Arc::new(lists.finish())
        }
        Reading::Items => {
            let mut lists = ListBuilder::new(StringBuilder::new());
            for value in found {
                lists.append_option(
                    value.and_then(path::items).map(|items| items.into_iter().map(|item| Some(item.get()))),
                );
            }
            Arc::new(lists.finish())
        }
        Reading::Type => Arc::new(texts.map(|text| text.map(type_of)).collect::<StringArray>()),
    }
}

fn type_of(json: &str) -> &'static str {
    match json.bytes().next() {
        Some(b'{') => "object",
        Some(b'[') => "array",
        Some(b'"') => "string",
        Some(b't' | b'f') => "boolean",
        Some(b'n') => "null",
        _ => "number",
    }
}

/// Plans PostgreSQL's operators as calls of the functions.
#[derive(Debug)]
struct Operators;

impl ExprPlanner for Operators {
    fn plan_binary_op(&self, operation: RawBinaryExpr, _: &DFSchema) -> Result<PlannerResult<RawBinaryExpr>> {
        let function = match operation.op {
            BinaryOperator::Arrow => JsonFunction::udf("json_extract", Reading::Json, Notation::Dollar),
            BinaryOperator::LongArrow => JsonFunction::udf("json_value", Reading::Text, Notation::Dollar),
            BinaryOperator::HashArrow => JsonFunction::udf("json_at_path", Reading::Json, Notation::Braces),
            BinaryOperator::HashLongArrow => JsonFunction::udf("text_at_path", Reading::Text, Notation::Braces),
            _ => return Ok(PlannerResult::Original(operation)),
        };
        Ok(PlannerResult::Planned(function.call(vec![operation.left, operation.right])))
    }
}

//! Computing one SQL expression over rows that are in memory, for `alter --using`.

use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::cast;
use datafusion::common::DFSchema;
use datafusion::execution::SessionState;
use datafusion::prelude::{SessionConfig, SessionContext};
use varved_core::schema::{Column, Kind};
use varved_core::{Error, Result};

use super::results::{sql_schema, to_storable};
use super::{from_datafusion, json, limits};

/// It has functions and no tables, so an expression can read nothing but its row.
static STATE: LazyLock<Result<SessionState>> = LazyLock::new(|| {
    let mut config = SessionConfig::new();
    config.options_mut().sql_parser.map_string_types_to_utf8view = false;
    let mut context = SessionContext::new_with_config(config);
    json::register(&mut context).map_err(from_datafusion)?;
    Ok(context.state())
});

/// An implementation of [`varved_core::schema::retype::Evaluate`].
pub fn evaluate(expression: &str, columns: &[Column], rows: &RecordBatch) -> Result<(ArrayRef, Kind)> {
    // The planner recurses, so the expression must be within the limits of any statement.
    if limits::parse(&format!("SELECT {expression}"))?.len() != 1 {
        return Err(Error::input("give one expression"));
    }
    let state = STATE.as_ref().map_err(Clone::clone)?;
    let schema = Arc::new(sql_schema(columns));
    let arrays = rows.columns().iter().zip(schema.fields()).map(|(values, field)| cast(values, field.data_type()));
    let rows = RecordBatch::try_new(schema.clone(), arrays.collect::<Result<_, _>>()?)?;
    let compute = || {
        let schema = DFSchema::try_from(schema)?;
        let planned = state.create_physical_expr(state.create_logical_expr(expression, &schema)?, &schema)?;
        planned.evaluate(&rows)?.into_array(rows.num_rows())
    };
    let (kind, values) = to_storable(&compute().map_err(from_datafusion)?)?;
    Ok((values, kind))
}

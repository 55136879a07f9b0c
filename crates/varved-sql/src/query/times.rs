//! Keeps comparisons of times in microseconds. DataFusion would make them in nanoseconds, which end in the year 2262.

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Operator};

pub fn compare_in_microseconds(plan: LogicalPlan) -> Result<LogicalPlan> {
    let in_node = |node: LogicalPlan| {
        let schema = merge_schema(&node.inputs());
        let names = NamePreserver::new(&node);
        node.map_expressions(|expression| {
            let name = names.save(&expression);
            Ok(expression.transform_up(|part| cast_operands(part, &schema))?.update_data(|whole| name.restore(whole)))
        })
    };
    Ok(plan.transform_up_with_subqueries(in_node)?.data)
}

fn cast_operands(mut expression: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
    let operands: Vec<&mut Expr> = match &mut expression {
        Expr::BinaryExpr(binary)
            if matches!(binary.op, Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom) =>
        {
            vec![&mut binary.left, &mut binary.right]
        }
        Expr::Between(between) => vec![&mut between.expr, &mut between.low, &mut between.high],
        Expr::InList(list) => [&mut *list.expr].into_iter().chain(&mut list.list).collect(),
        _ => Vec::new(),
    };
    let types: Vec<DataType> =
        operands.iter().map(|operand| operand.get_type(schema).unwrap_or(DataType::Null)).collect();
    // Columns sort first here. Taking a column's zone spares that column a cast.
    let timestamps = operands.iter().zip(&types).filter_map(|(operand, data_type)| match data_type {
        DataType::Timestamp(_, zone) => Some((operand.try_as_col().is_none(), zone.clone())),
        _ => None,
    });
    let Some((_, zone)) = timestamps.min() else { return Ok(Transformed::no(expression)) };
    let common = DataType::Timestamp(TimeUnit::Microsecond, zone);
    for (operand, data_type) in operands.into_iter().zip(types) {
        if data_type.is_string() || matches!(data_type, DataType::Date32 | DataType::Timestamp(..)) {
            *operand = operand.clone().cast_to(&common, schema)?;
        }
    }
    Ok(Transformed::yes(expression))
}

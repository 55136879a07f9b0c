//! What the server and its dialect can do. JDBC's `DatabaseMetaData` fails on any answer that is missing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow_flight::sql::metadata::SqlInfoDataBuilder;
use arrow_flight::sql::{
    SqlInfo, SqlNullOrdering, SqlOuterJoinsSupportLevel, SqlSupportedCaseSensitivity, SqlSupportedGroupBy,
    SqlSupportedResultSetType, SqlSupportedSubqueries, SqlSupportedTransaction, SqlSupportedUnions,
    SupportedSqlGrammar,
};
use datafusion::functions::{core, datetime, math, string, unicode};
use datafusion::logical_expr::ScalarUDF;
use datafusion::sql::sqlparser::keywords::{RESERVED_FOR_COLUMN_ALIAS, RESERVED_FOR_TABLE_ALIAS};
use varved_core::schema::MAX_COLUMNS;

use super::sql::MAX_TEXT_BYTES;
use crate::query::MAX_JOINED_TABLES;

/// `arrow-flight` does not export this value of `SupportedAnsi92SqlGrammarLevel`.
const ANSI92_ENTRY_SQL: i32 = 0;

const SUPPORTED: [SqlInfo; 12] = [
    SqlInfo::FlightSqlServerReadOnly,
    SqlInfo::FlightSqlServerSql,
    SqlInfo::SqlAllTablesAreSelectable,
    SqlInfo::SqlSupportsColumnAliasing,
    SqlInfo::SqlNullPlusNullIsNull,
    SqlInfo::SqlSupportsTableCorrelationNames,
    SqlInfo::SqlSupportsExpressionsInOrderBy,
    SqlInfo::SqlSupportsOrderByUnrelated,
    SqlInfo::SqlSupportsLikeEscapeClause,
    SqlInfo::SqlCatalogAtStart,
    SqlInfo::SqlCorrelatedSubqueriesSupported,
    SqlInfo::SqlMaxRowSizeIncludesBlobs,
];

const UNSUPPORTED: [SqlInfo; 19] = [
    SqlInfo::FlightSqlServerSubstrait,
    SqlInfo::FlightSqlServerCancel,
    SqlInfo::FlightSqlServerBulkIngestion,
    SqlInfo::SqlDdlCatalog,
    SqlInfo::SqlDdlSchema,
    SqlInfo::SqlDdlTable,
    SqlInfo::SqlSupportsDifferentTableCorrelationNames,
    SqlInfo::SqlSupportsNonNullableColumns,
    SqlInfo::SqlSupportsIntegrityEnhancementFacility,
    SqlInfo::SqlSelectForUpdateSupported,
    SqlInfo::SqlStoredProceduresSupported,
    SqlInfo::SqlTransactionsSupported,
    SqlInfo::SqlDataDefinitionCausesTransactionCommit,
    SqlInfo::SqlDataDefinitionsInTransactionsIgnored,
    SqlInfo::SqlBatchUpdatesSupported,
    SqlInfo::SqlSavepointsSupported,
    SqlInfo::SqlNamedParametersSupported,
    SqlInfo::SqlLocatorsUpdateCopy,
    SqlInfo::SqlStoredFunctionsUsingCallSyntaxSupported,
];

/// Limits that are not fixed, for which the answer is zero.
const UNLIMITED: [SqlInfo; 17] = [
    SqlInfo::SqlMaxBinaryLiteralLength,
    SqlInfo::SqlMaxCharLiteralLength,
    SqlInfo::SqlMaxColumnNameLength,
    SqlInfo::SqlMaxColumnsInGroupBy,
    SqlInfo::SqlMaxColumnsInIndex,
    SqlInfo::SqlMaxColumnsInOrderBy,
    SqlInfo::SqlMaxColumnsInSelect,
    SqlInfo::SqlMaxConnections,
    SqlInfo::SqlMaxCursorNameLength,
    SqlInfo::SqlMaxIndexLength,
    SqlInfo::SqlDbSchemaNameLength,
    SqlInfo::SqlMaxProcedureNameLength,
    SqlInfo::SqlMaxCatalogNameLength,
    SqlInfo::SqlMaxRowSize,
    SqlInfo::SqlMaxStatements,
    SqlInfo::SqlMaxTableNameLength,
    SqlInfo::SqlMaxUsernameLength,
];

pub fn all() -> SqlInfoDataBuilder {
    let mut info = SqlInfoDataBuilder::new();
    for name in SUPPORTED {
        info.append(name, true);
    }
    for name in UNSUPPORTED {
        info.append(name, false);
    }
    for name in UNLIMITED {
        info.append(name, 0_i64);
    }
    info.append(SqlInfo::SqlMaxColumnsInTable, MAX_COLUMNS as i64);
    info.append(SqlInfo::SqlMaxStatementLength, MAX_TEXT_BYTES as i64);
    info.append(SqlInfo::SqlMaxTablesInSelect, MAX_JOINED_TABLES as i64);

    info.append(SqlInfo::FlightSqlServerName, "varved");
    info.append(SqlInfo::FlightSqlServerVersion, env!("CARGO_PKG_VERSION"));
    info.append(SqlInfo::FlightSqlServerArrowVersion, arrow::ARROW_VERSION);
    info.append(SqlInfo::FlightSqlServerTransaction, SqlSupportedTransaction::None as i32);
    info.append(SqlInfo::SqlDefaultTransactionIsolation, 0_i64);
    info.append(SqlInfo::SqlSupportedTransactionsIsolationLevels, mask([]));
    info.append(SqlInfo::SqlSupportedPositionedCommands, mask([]));
    info.append(
        SqlInfo::SqlSupportedResultSetTypes,
        mask([SqlSupportedResultSetType::SqlResultSetTypeForwardOnly as i32]),
    );
    add_names(&mut info);
    add_grammar(&mut info);
    info
}

fn add_names(info: &mut SqlInfoDataBuilder) {
    info.append(SqlInfo::SqlIdentifierCase, SqlSupportedCaseSensitivity::SqlCaseSensitivityLowercase as i32);
    info.append(SqlInfo::SqlIdentifierQuoteChar, "\"");
    info.append(SqlInfo::SqlSearchStringEscape, "\\");
    info.append(SqlInfo::SqlExtraNameCharacters, "");
    info.append(SqlInfo::SqlCatalogTerm, "catalog");
    info.append(SqlInfo::SqlSchemaTerm, "schema");
    info.append(SqlInfo::SqlProcedureTerm, "procedure");
    info.append(SqlInfo::SqlCatalogsSupportedActions, mask([]));
    info.append(SqlInfo::SqlSchemasSupportedActions, mask([]));

    let reserved = RESERVED_FOR_COLUMN_ALIAS.iter().chain(RESERVED_FOR_TABLE_ALIAS);
    let keywords: BTreeSet<String> = reserved.map(|keyword| format!("{keyword:?}")).collect();
    info.append(SqlInfo::SqlKeywords, Vec::from_iter(keywords));
    info.append(SqlInfo::SqlNumericFunctions, names(math::functions()));
    info.append(SqlInfo::SqlStringFunctions, names([string::functions(), unicode::functions()].concat()));
    info.append(SqlInfo::SqlSystemFunctions, names(core::functions()));
    info.append(SqlInfo::SqlDatetimeFunctions, names(datetime::functions()));
}

fn add_grammar(info: &mut SqlInfoDataBuilder) {
    use SqlOuterJoinsSupportLevel::{SqlFullOuterJoins, SqlLimitedOuterJoins};
    use SqlSupportedGroupBy::{SqlGroupByBeyondSelect, SqlGroupByUnrelated};
    use SqlSupportedSubqueries::{SqlSubqueriesInComparisons, SqlSubqueriesInExists, SqlSubqueriesInIns};
    use SqlSupportedUnions::{SqlUnion, SqlUnionAll};
    info.append(SqlInfo::SqlNullOrdering, SqlNullOrdering::SqlNullsSortedHigh as i32);
    info.append(SqlInfo::SqlSupportedGrammar, mask([SupportedSqlGrammar::SqlMinimumGrammar as i32]));
    info.append(SqlInfo::SqlAnsi92SupportedLevel, mask([ANSI92_ENTRY_SQL]));
    info.append(SqlInfo::SqlSupportedGroupBy, mask([SqlGroupByUnrelated as i32, SqlGroupByBeyondSelect as i32]));
    info.append(SqlInfo::SqlOuterJoinsSupportLevel, mask([SqlLimitedOuterJoins as i32, SqlFullOuterJoins as i32]));
    info.append(SqlInfo::SqlSupportedUnions, mask([SqlUnion as i32, SqlUnionAll as i32]));
    let subqueries = [SqlSubqueriesInComparisons as i32, SqlSubqueriesInExists as i32, SqlSubqueriesInIns as i32];
    info.append(SqlInfo::SqlSupportedSubqueries, mask(subqueries));
    // This asks about JDBC's `CONVERT`, and not about `CAST`.
    info.append(SqlInfo::SqlSupportsConvert, BTreeMap::<i32, Vec<i32>>::new());
}

fn mask<const N: usize>(bits: [i32; N]) -> i32 {
    bits.into_iter().map(|bit| 1 << bit).sum()
}

fn names(functions: Vec<Arc<ScalarUDF>>) -> Vec<String> {
    functions.iter().map(|function| function.name().to_uppercase()).collect()
}

//! The settings and the schema after `alter --type`.

use std::collections::BTreeMap;

use arrow::array::RecordBatch;
use varved_core::schema::retype::{Conversion, Evaluate};
use varved_core::schema::{Column, Fill, Kind, Schema, arrow_schema};
use varved_core::{Error, Result};

use super::Altered;

impl Altered {
    pub(super) fn retype(&mut self, name: &str, kind: &Kind, using: Option<&str>) -> Result<()> {
        let old = self.schema.find(name)?.clone();
        let name = &old.name;
        let refusal = |reason: &str| Err(Error::input(format!("column `{name}` cannot become {kind}, since {reason}")));
        if self.settings.sql.is_some() {
            return refusal("its query gives its type");
        }
        if self.settings.rollup.contains_key(name) {
            return refusal("`rollup` needs it");
        }
        if self.settings.hashes(name) || (self.schema.is_keyless() && self.schema.key.contains(name)) {
            return refusal("it holds hashes");
        }
        if self.schema.key.contains(name) && kind.is_nested() {
            return refusal("a key holds plain values");
        }
        let known = self.settings.conversions.get(name);
        let is_done = known.is_some_and(|known| known.to == *kind && known.using.as_deref() == using);
        if old.kind == *kind && (is_done || (using.is_none() && !old.is_fitted && !old.became_text)) {
            return Ok(());
        }
        if old.kind == *kind && using.is_some() {
            return refusal("it has that type, and no record would show whether it is from before `--using`");
        }

        let conversion = Conversion { from: old.clone(), to: kind.clone(), using: using.map(String::from) };
        self.settings.conversions.insert(name.clone(), conversion.clone());
        self.conversions.insert(name.clone(), conversion);
        let new = Column::new(name, kind.clone());
        if self.schema.lineage.fill(name).array(&new, 1).is_err() {
            self.schema.lineage_mut().lives.entry(name.clone()).and_modify(|life| life.fill = Fill::Unknown);
        }
        if let Some(place) = self.schema.index_of(name) {
            self.schema.columns[place] = new;
        }
        Ok(())
    }
}

/// Tries each expression on no rows, so that a mistake in it is not blamed on a value.
pub(super) fn check_expressions(
    schema: &Schema,
    conversions: &BTreeMap<String, Conversion>,
    evaluate: Option<Evaluate>,
) -> Result<()> {
    let no_rows = RecordBatch::new_empty(arrow_schema(&schema.columns));
    for expression in conversions.values().filter_map(|conversion| conversion.using.as_deref()) {
        let evaluate = evaluate.ok_or_else(|| Error::internal("nothing here evaluates SQL"))?;
        evaluate(expression, &schema.columns, &no_rows).map_err(|error| Error::config(error).within("`--using`"))?;
    }
    Ok(())
}

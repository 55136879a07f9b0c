//! Checks a table's settings against its columns, before either is stored.
//!
//! Settings and columns each change at their own time, so there are three checks:
//!
//! - [`TableState::settings_after`], when a config brings new settings to stored columns;
//! - [`check_settings`], when the columns are first known, and whenever they grow;
//! - [`check_records`], for the source's own columns, which include those that are never stored.

use varved_core::changes::ChangeBatch;
use varved_core::config::{OnBadRecord, Rollup, Settings, is_near_miss, listed, nearest};
use varved_core::error::Remedy;
use varved_core::schema::Column;
use varved_core::schema::decimal::MAX_PRECISION;
use varved_core::schema::lineage::Alias;
use varved_core::schema::partition::Transform;
use varved_core::schema::retype::holds;
use varved_core::schema::{Kind, Schema};
use varved_core::{Error, Result};

use crate::table::state::TableState;

impl TableState {
    /// What the table stores for a config's settings, if it can go on with them.
    pub fn settings_after(&self, configured: &Settings) -> Result<Settings> {
        let stored = (self.own_entry > 0).then_some(&*self.settings);
        let next = configured.clone().reconciled_with(stored, &self.schema)?;
        // A derived table's columns follow its query, and are checked with that.
        if self.schema.is_defined() && next.sql.is_none() {
            let as_config_error = |error: Error| Error::config(&error).with_remedies(error.remedies().to_vec());
            self.check_against_columns(&next).map_err(as_config_error)?;
        }
        Ok(next)
    }

    /// Whether a table with these settings could take its next records, as far as the names in the settings go.
    pub fn check_next_records(&self, settings: &Settings, records: &ChangeBatch) -> Result<()> {
        if !self.schema.is_defined() {
            check_settings(settings, &self.schema, &records.schema, &records.excluded)?;
        }
        check_records(settings, &self.schema, records)
    }

    fn check_against_columns(&self, next: &Settings) -> Result<()> {
        next.check(None)?;
        for name in next.key.iter().filter(|name| !self.settings.key.contains(name)) {
            kind_of(&self.schema, "key", next.column_for(name).unwrap_or(name))?;
        }
        // `raw` is the remedy for a column that could not be stored, which the table then lacks.
        let may_lack_a_column = !self.side.dead_letters.is_empty() || self.settings.on_bad_record == OnBadRecord::Stop;
        if !may_lack_a_column {
            let added = next.raw.iter().filter(|name| !self.settings.raw.contains(name));
            check_raw(next, added, &names_in(&self.schema))?;
        }
        // The next record widens a column that is newly rolled up.
        let mut widened = Schema::clone(&self.schema);
        for column in widened.columns.iter_mut().filter(|column| column.kind.is_number()) {
            if next.rollup.contains_key(&column.name) && !self.schema.key.contains(&column.name) {
                column.kind = Kind::Double;
            }
        }
        check_types(next, &self.schema)?;
        check_rollup(next, &widened)?;
        check_ordering(next, &self.schema)
    }
}

/// Whether the columns that the settings name exist, and have types that suit those settings.
pub fn check_settings(settings: &Settings, old: &Schema, new: &Schema, excluded: &[String]) -> Result<()> {
    // A misspelled name would leave the real column in the clear. With `columns`, an excluded one need not be declared.
    if !old.is_defined() && !settings.is_matched {
        let columns = names_in(new);
        for (setting, name) in settings.private_names() {
            let mut sent = columns.iter().copied().chain(excluded.iter().map(String::as_str));
            let is_sent = sent.any(|column| settings.is_same_column(name, column));
            if !is_sent && (setting == "hash" || settings.columns.is_none()) {
                let advice =
                    "A column that is yet to come can be named once the table has rows, or kept out by `include`";
                return Err(no_column(setting, name, &columns).reworded(|message| format!("{message}. {advice}")));
            }
        }
    }
    if !old.is_defined() {
        check_chosen_names(settings, new, excluded)?;
    }
    let has_come_back = |alias: &&Alias| {
        settings.excludes(&alias.column)
            && new.index_of(&alias.column).is_some()
            && old.index_of(&alias.column).is_none()
    };
    if let Some(Alias { name, column, .. }) = new.lineage.aliases.iter().find(has_come_back) {
        return Err(Error::input(format!(
            "these records carry the excluded column `{column}` as `{name}`; add `{name}` to `exclude` too"
        )));
    }
    for field in settings.partition_fields() {
        let name = &field.column;
        let kind = kind_of(new, "partition_by", name)?;
        match &settings.time_folders {
            Some(time_folders) => time_folders.check(name, kind)?,
            None => field.check(kind)?,
        }
        let moves_rows = |was: &&Kind| match field.transform {
            Transform::Bucket(_) => !was.widens_in_place(kind),
            _ => **was == Kind::Boolean && kind != *was,
        };
        let old_kind = old.index_of(name).map(|index| &old.columns[index].kind);
        if let Some(was) = old_kind.filter(moves_rows) {
            return Err(Error::input(format!(
                "partition column `{name}` changed from {was} to {kind}; take it out of the partitioning with `varved alter`"
            )));
        }
    }
    check_rollup(settings, new)?;
    check_ordering(settings, new)
}

/// Whether these records would put a private column in the clear, or lack one that `raw` names. `table` has the columns
/// so far.
pub fn check_records(settings: &Settings, table: &Schema, records: &ChangeBatch) -> Result<()> {
    if !records.has_row_shape || (!settings.has_private_columns() && settings.raw.is_empty()) {
        return Ok(());
    }
    let stored = names_in(&records.schema);
    let sent: Vec<&str> = stored.iter().copied().chain(records.excluded.iter().map(String::as_str)).collect();
    let outside_key: Vec<&str> =
        sent.iter().copied().filter(|name| records.schema.key.iter().all(|key| key != name)).collect();
    for (setting, name) in settings.private_names() {
        settings.check_spelling(setting, name, if setting == "exclude" { &outside_key } else { &sent })?;
    }
    check_raw(settings, settings.raw.iter(), &[sent, names_in(table)].concat())
}

/// Whether a new table's first records have the columns that `include` and `types` name.
fn check_chosen_names(settings: &Settings, schema: &Schema, excluded: &[String]) -> Result<()> {
    let sent: Vec<&str> = names_in(schema).into_iter().chain(excluded.iter().map(String::as_str)).collect();
    let included = settings.include.iter().map(|name| ("include", name));
    for (setting, name) in included.chain(settings.types.keys().map(|name| ("types", name))) {
        let is_sent = sent.iter().any(|column| settings.is_same_column(name, column));
        if !is_sent && !is_of_another_table(settings, name, &sent) {
            return Err(no_column(setting, name, &sent));
        }
    }
    Ok(())
}

/// Whether the stored columns can come to have the types that `types` gives them, with no loss.
fn check_types(settings: &Settings, schema: &Schema) -> Result<()> {
    for Column { name, kind: stored, .. } in &schema.columns {
        let Some(wanted) = settings.type_of(name).filter(|wanted| !holds(wanted, stored)) else { continue };
        let convert = Remedy::new("alter", &["--type", &format!("{name}={wanted}")]);
        return Err(Error::input(format!(
            "`types` makes `{name}` {wanted}, but the table stores it as {stored}; first convert it with {convert}"
        ))
        .with_remedies([convert]));
    }
    Ok(())
}

fn check_raw<'a>(settings: &Settings, raw: impl Iterator<Item = &'a String>, columns: &[&str]) -> Result<()> {
    for name in raw {
        let is_known =
            columns.contains(&name.as_str()) || settings.renamed.contains_key(name) || settings.withholds(name, &[]);
        if !is_known && !is_of_another_table(settings, name, columns) {
            return Err(no_column("raw", name, columns));
        }
    }
    Ok(())
}

fn check_rollup(settings: &Settings, schema: &Schema) -> Result<()> {
    for (name, rollup) in &settings.rollup {
        if schema.index_of(name).is_none() && is_of_another_table(settings, name, &names_in(schema)) {
            continue;
        }
        let kind = kind_of(schema, "rollup", name)?;
        let cause = match rollup {
            _ if schema.key.contains(name) => "which is part of the key".into(),
            Rollup::Min | Rollup::Max if kind.is_nested() => "whose values have no order".into(),
            Rollup::Min | Rollup::Max => continue,
            Rollup::Sum if matches!(kind, Kind::Long | Kind::Decimal(MAX_PRECISION, _)) => continue,
            _ if *kind == Kind::Double => continue,
            _ => format!("but values of type {kind} cannot be added up in it"),
        };
        return Err(Error::input(format!("`rollup` names `{name}`, {cause}")));
    }
    Ok(())
}

fn check_ordering(settings: &Settings, schema: &Schema) -> Result<()> {
    for name in &settings.ordering_fields {
        if kind_of(schema, "ordering_field", name)?.is_nested() {
            return Err(Error::input(format!("`ordering_field` names `{name}`, whose values have no order")));
        }
    }
    Ok(())
}

/// Under a `topic_pattern`, a name that this table lacks may be another table's, unless it looks like a typo.
fn is_of_another_table(settings: &Settings, name: &str, columns: &[&str]) -> bool {
    let is_named = |column: &str| settings.rollup.contains_key(column) || settings.raw.iter().any(|raw| raw == column);
    let is_meant = |column: &&str| column.eq_ignore_ascii_case(name) || is_near_miss(name, column);
    settings.is_matched && !columns.iter().filter(|column| !is_named(column)).any(is_meant)
}

fn names_in(schema: &Schema) -> Vec<&str> {
    schema.columns.iter().filter(|column| !column.is_internal()).map(|column| column.name.as_str()).collect()
}

fn kind_of<'a>(schema: &'a Schema, setting: &str, name: &str) -> Result<&'a Kind> {
    let place = schema.index_of(name).ok_or_else(|| no_column(setting, name, &names_in(schema)))?;
    Ok(&schema.columns[place].kind)
}

fn no_column(setting: &str, name: &str, columns: &[&str]) -> Error {
    let nearest = nearest(name, columns.iter().copied()).unwrap_or_default();
    Error::input(format!(
        "`{setting}` names `{name}`, but the columns are {}; the nearest is `{nearest}`",
        listed(columns)
    ))
}

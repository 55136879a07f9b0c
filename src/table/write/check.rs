//! Checks a table's settings against its columns, before either is stored.

use crate::config::{Rollup, Settings};
use crate::error::{Error, Result};
use crate::schema::decimal::MAX_PRECISION;
use crate::schema::partition::Transform;
use crate::schema::{Kind, ROLLUP_COLUMN, Schema};

/// Whether the columns that the settings name exist, and are of types that serve.
pub fn check_settings(settings: &Settings, old: &Schema, new: &Schema, excluded: &[String]) -> Result<()> {
    let kind_in = |schema: &Schema, name: &str| schema.index_of(name).map(|at| schema.columns[at].kind.clone());
    let kind_of = |setting: &str, name: &str| {
        let names: Vec<&str> =
            new.columns.iter().map(|column| column.name.as_str()).filter(|name| *name != ROLLUP_COLUMN).collect();
        kind_in(new, name).ok_or_else(|| {
            Error::input(format!("`{setting}` names `{name}`, but the columns are {}", names.join(", ")))
        })
    };
    // A misspelled name would leave the real column in the clear. With `columns`, it need not be declared.
    if !old.is_defined() && !settings.is_matched {
        let unseen = settings.exclude.iter().filter(|name| !excluded.contains(name) && settings.columns.is_none());
        for (setting, name) in
            settings.hash.iter().map(|name| ("hash", name)).chain(unseen.map(|name| ("exclude", name)))
        {
            kind_of(setting, name)?;
        }
    }
    for field in settings.partition_fields() {
        let (name, kind) = (&field.column, kind_of("partition_by", &field.column)?);
        field.check(&kind)?;
        let moves_rows = |was: &Kind| match field.transform {
            Transform::Bucket(_) => !was.widens_in_place(&kind),
            _ => *was == Kind::Boolean && kind != *was,
        };
        if let Some(was) = kind_in(old, name).filter(moves_rows) {
            return Err(Error::input(format!(
                "partition column `{name}` changed from {was} to {kind}; take it out of the partitioning with `varved alter`"
            )));
        }
    }
    for (name, rollup) in
        settings.rollup.iter().filter(|(name, _)| !settings.is_matched || new.index_of(name).is_some())
    {
        let kind = kind_of("rollup", name)?;
        let cause = match rollup {
            _ if new.key.contains(name) => "which is part of the key".into(),
            Rollup::Min | Rollup::Max if kind.is_nested() => "whose values have no order".into(),
            Rollup::Min | Rollup::Max => continue,
            Rollup::Sum if matches!(kind, Kind::Long | Kind::Decimal(MAX_PRECISION, _)) => continue,
            _ if kind == Kind::Double => continue,
            _ => format!("but values of type {kind} cannot be added up in it"),
        };
        return Err(Error::input(format!("`rollup` names `{name}`, {cause}")));
    }
    match &settings.ordering_field {
        Some(name) if kind_of("ordering_field", name)?.is_nested() => {
            Err(Error::input(format!("`ordering_field` names `{name}`, whose values have no order")))
        }
        _ => Ok(()),
    }
}

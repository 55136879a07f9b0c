//! Which columns `exclude`, `include` and `hash` keep private, and the key that hashes them.

use aws_lc_rs::hmac;

use super::{Secret, Settings, is_near_miss, listed};
use crate::schema::Schema;
use crate::{Error, Result};

/// A short fingerprint of a hash key, which the ledger stores to notice when the key changes.
pub(super) fn digest(key: &Secret) -> String {
    // The message is not UTF-8, so no column's value has the same hash.
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key.expose().as_bytes()), b"\xffvarved");
    hex::encode(&tag.as_ref()[..8])
}

fn has_name(list: &[impl AsRef<str>], name: &str) -> bool {
    list.iter().any(|known| known.as_ref().eq_ignore_ascii_case(name))
}

impl Settings {
    /// Whether `exclude` or `include` keeps a column out of a table with this key.
    pub fn withholds(&self, column: &str, key: &[String]) -> bool {
        let is_included = self.include.is_empty()
            || has_name(key, column)
            || column.starts_with("_varved_")
            || self.include.iter().any(|name| self.is_same_column(name, column));
        !is_included || self.excludes(column)
    }

    /// Whether `exclude` names a column of the source, or of the table.
    pub fn excludes(&self, column: &str) -> bool {
        self.exclude.iter().any(|name| self.is_same_column(name, column))
    }

    /// Whether a column of the source, or of the table, is stored as a keyed hash.
    pub fn hashes(&self, column: &str) -> bool {
        self.hash.iter().any(|name| self.is_same_column(name, column))
    }

    pub fn has_private_columns(&self) -> bool {
        !self.exclude.is_empty() || !self.include.is_empty() || !self.hash.is_empty()
    }

    /// Whether two names mean one column: in any case, and before or after a rename.
    pub fn is_same_column(&self, a: &str, b: &str) -> bool {
        a.eq_ignore_ascii_case(b) || self.latest_name(a).eq_ignore_ascii_case(self.latest_name(b))
    }

    fn latest_name<'a>(&'a self, name: &'a str) -> &'a str {
        let rename = self.renamed.iter().find(|(source, _)| source.eq_ignore_ascii_case(name));
        rename.and_then(|(_, now)| now.as_deref()).unwrap_or(name)
    }

    /// Each name in `exclude` and `hash`, as a pair of the setting and the name.
    pub fn private_names(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let excluded = self.exclude.iter().map(|name| ("exclude", name.as_str()));
        excluded.chain(self.hash.iter().map(|name| ("hash", name.as_str())))
    }

    /// Refuses a private name that looks like a typo of one of these columns, which would then be stored in the clear.
    pub fn check_spelling(&self, setting: &str, name: &str, columns: &[&str]) -> Result<()> {
        if columns.iter().any(|column| self.is_same_column(name, column)) {
            return Ok(());
        }
        let is_in_the_clear = |column: &str| !self.excludes(column) && !self.hashes(column);
        let Some(meant) = columns.iter().find(|column| is_near_miss(name, column) && is_in_the_clear(column)) else {
            return Ok(());
        };
        let otherwise =
            if self.is_matched { "give this topic a [[table]] of its own without it" } else { "take it out" };
        Err(Error::input(format!(
            "`{setting}` names `{name}`, but the columns are {}, and `{meant}` would be stored in the clear; mend the name, or {otherwise}",
            listed(columns)
        )))
    }

    /// The key for `hash`: the config's, if it is the one that the table was written with, or the table's own.
    pub fn hash_key(&self, configured: Option<&Secret>) -> Result<Option<hmac::Key>> {
        if self.hash_key_digest.is_some() && self.hash_key_digest != configured.map(digest) {
            return Err(Error::config("the table hashes columns with a `hash_key`; give the config that holds it"));
        }
        let key = self.generated_hash_key.as_deref().or(configured.map(Secret::expose));
        Ok(key.map(|key| hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes())))
    }

    /// Checks `hash` and `hash_key` against those of a table, whose columns are `schema`.
    pub(super) fn reconcile_hash(&mut self, stored: &Self, schema: &Schema) -> Result<()> {
        if !schema.is_defined() {
            self.hashes_any_case = !self.hash.is_empty();
            let has_key = self.hash_key_digest.as_ref().is_some_and(|given| *given != digest(&"".into()));
            if self.hash.is_empty() || has_key {
                return Ok(());
            }
            return Err(Error::config(
                "`hash` needs a `hash_key` that is kept outside the warehouse, or anyone could test guesses against the hashes; set `hash_key = \"${HASH_KEY}\"`",
            ));
        }
        let lacks_one_of = |list: &[String], others: &[String]| others.iter().any(|name| !has_name(list, name));
        if lacks_one_of(&self.hash, &stored.hash) || lacks_one_of(&stored.hash, &self.hash) {
            return Err(Error::config(format!(
                "`hash` is {:?}, but the table was made with {:?}; put it back, or choose a new `name`",
                self.hash, stored.hash
            )));
        }
        let is_in_the_clear = |name: &&str| {
            !stored.hashes_any_case && has_name(&stored.hash, name) && !stored.hash.contains(&name.to_string())
        };
        if let Some(name) = schema.columns.iter().map(|column| column.name.as_str()).find(is_in_the_clear) {
            return Err(Error::config(format!(
                "the table holds `{name}` in the clear, since `hash` spelled it in another case; choose a new `name`, and delete this table"
            )));
        }
        self.hashes_any_case = !self.hash.is_empty();
        // A key that the ledger holds stays there until the config brings the same one.
        let own_digest = stored.generated_hash_key.as_deref().map(|key| digest(&key.into()));
        if self.hash_key_digest == stored.hash_key_digest {
            self.generated_hash_key = stored.generated_hash_key.clone();
        } else if own_digest.is_none() || self.hash_key_digest != own_digest {
            return Err(Error::config(
                "`hash_key` is not the one that the table was made with; put it back, or choose a new `name`",
            ));
        }
        Ok(())
    }

    /// Checks `exclude` against a table, whose columns are `schema`, and notes whether its files may hold a column that
    /// is now private.
    pub(super) fn reconcile_exclude(&mut self, stored: &Self, schema: &Schema) -> Result<()> {
        if let Some(key) = schema.key.iter().find(|key| self.excludes(key)) {
            return Err(Error::config(format!(
                "`exclude` names the key column `{key}`; take it out, or `hash` it in a table of a new `name`"
            )));
        }
        let columns: Vec<&str> = schema.columns.iter().map(|column| column.name.as_str()).collect();
        let others: Vec<&str> = columns.iter().copied().filter(|name| !has_name(&schema.key, name)).collect();
        for name in self.exclude.iter().filter(|name| !has_name(&stored.exclude, name)) {
            self.check_spelling("exclude", name, &others).map_err(Error::config)?;
        }

        // A slip in `include` would erase the column that was meant.
        for name in self.include.iter().filter(|name| !has_name(&columns, name)) {
            let is_meant = |column: &&&str| is_near_miss(name, column) && self.withholds(column, &schema.key);
            if let Some(meant) = others.iter().find(is_meant) {
                return Err(Error::config(format!(
                    "`include` names `{name}`, but the columns are {}, and `{meant}` would be erased; mend the name",
                    listed(&columns)
                )));
            }
        }
        let includes_less = !self.include.is_empty()
            && (stored.include.is_empty() || stored.include.iter().any(|name| !has_name(&self.include, name)));
        let is_new = |(_, name): (&str, &str)| !stored.excludes(name) && !stored.hashes(name);
        let table_exists = !stored.name.is_empty();
        self.is_purge_due = stored.is_purge_due
            || (table_exists && (includes_less || self.private_names().any(is_new)))
            || columns.iter().any(|column| self.withholds(column, &schema.key));
        Ok(())
    }
}

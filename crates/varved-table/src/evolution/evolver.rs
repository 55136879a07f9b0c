//! The table's schema after one more run of records.

use std::ops::RangeInclusive;
use std::sync::Arc;

use varved_core::Result;
use varved_core::changes::ChangeBatch;
use varved_core::config::Settings;
use varved_core::schema::lineage::Lineage;
use varved_core::schema::{Column, ColumnIndex, ColumnOrigin, Fill, Kind, Schema};

use super::names::under_table_names;
use super::{Span, keys, questions};

/// Works out what the source did to its columns, from the shape of one run of records.
///
/// Where the records leave a change open and nothing has answered it, a step fails with the question.
pub struct SchemaEvolver<'a> {
    pub(super) settings: &'a Settings,
    /// The table's schema, with the changes that have been found so far.
    pub schema: Schema,
    /// The position of the newest record before these.
    pub(super) furthest: Option<&'a str>,
    pub(super) span: &'a Span<'a>,
    /// Whether any rows come before these records.
    pub has_rows: bool,
    /// About how many rows come before these records, at least and at most.
    pub older_rows: RangeInclusive<u64>,
    /// The columns in which older rows are about to get a default.
    pub(super) filled: Vec<String>,
    /// The table's lineage before these records.
    former_lineage: Arc<Lineage>,
}

impl<'a> SchemaEvolver<'a> {
    pub fn new(settings: &'a Settings, table: &Schema, furthest: Option<&'a str>, span: &'a Span<'a>) -> Self {
        Self {
            settings,
            schema: table.clone(),
            furthest,
            span,
            has_rows: true,
            older_rows: 0..=0,
            filled: Vec::new(),
            former_lineage: table.lineage.clone(),
        }
    }

    /// Notes the columns that were renamed, added or dropped, and any new key.
    ///
    /// Returns the records with the columns that belong in the table, under its names and with its key. `None` if they
    /// say nothing of the table's columns.
    pub fn follow_columns(&mut self, part: &ChangeBatch) -> Result<Option<ChangeBatch>> {
        let mut named = self.named(part)?;
        if !named.schema.is_defined() || keys::is_given_up(&self.schema, &named.schema, self.span) {
            return Ok(None);
        }
        if part.schema.column_origin() == ColumnOrigin::DeclaredFields {
            self.follow_document_fields(&named.schema)?;
        }
        if named.schema.sent.is_some() && self.schema.lineage.newest.columns.is_empty() {
            self.start_lineage(&named.schema);
        }
        // Each round joins at least one more of the records' names to a stored column, or is the last.
        for _ in 0..part.schema.columns.len() {
            if !self.follow_renames(&named.schema)? {
                break;
            }
            named = self.named(part)?;
        }
        self.follow_key(&mut named)?;
        self.follow_presence(named).map(Some)
    }

    /// The records under the table's column names, as far as those are known.
    fn named(&self, part: &ChangeBatch) -> Result<ChangeBatch> {
        let mut named = part.clone().with_names(&under_table_names(&self.schema, part, self.span))?;
        // Neither a config's `columns` nor one document says what the source's other rows have.
        let is_one_document = part.schema.column_origin() == ColumnOrigin::OneDocument;
        if self.span.is_empty() || self.settings.columns.is_some() || is_one_document {
            Arc::make_mut(&mut named.schema).sent = None;
        }
        Ok(named)
    }

    /// Whether the table has seen a newer record than all of these.
    pub(super) fn is_older(&self) -> bool {
        self.span.precedes(self.furthest)
    }

    /// Widens the table's types for the records that [`Self::follow_columns`] gave. Returns the new schema.
    pub fn follow_types(mut self, incoming: &Schema) -> Result<Schema> {
        self.check_conversions(incoming)?;
        self.check_unapplied_types(incoming)?;
        let places = ColumnIndex::of(&self.schema.columns);
        for new in &incoming.columns {
            if let Some(place) = places.find(&new.name)
                && self.schema.columns[place].kind != new.kind
            {
                self.follow_scale(place, new);
                self.check_type(self.schema.columns[place].clone(), new, incoming)?;
            }
        }
        let mut grown = self.schema.grown_to(incoming, self.is_older())?;
        for column in grown.columns.iter_mut().filter(|column| self.filled.contains(&column.name)) {
            let fill = grown.lineage.fill(&column.name);
            if let Fill::Value(text) = fill {
                column.fit_to(text);
            }
            fill.array(column, 1).map_err(|_| questions::unusable_fill(column))?;
        }
        Ok(grown)
    }

    /// Fails if the source has gone back to a type that `alter --type` converts. Its new values must not be converted.
    fn check_conversions(&self, incoming: &Schema) -> Result<()> {
        let Some(sent) = incoming.sent.as_ref().filter(|_| !self.settings.conversions.is_empty()) else {
            return Ok(());
        };
        let before = self.former_lineage.newest.stored();
        for (name, column) in sent.stored() {
            let Some(conversion) = self.settings.conversion_of(name) else { continue };
            let had_followed =
                before.get(name).is_some_and(|before| before.converted_to.as_ref() == Some(&conversion.to));
            if had_followed && column.converted_to.is_none() && self.span.passes(self.furthest) {
                return Err(questions::type_changed_back(name, conversion));
            }
        }
        Ok(())
    }

    /// Fails if the values of a column that is stored as it is sent have come to mean something else, as when a count of
    /// milliseconds becomes one of microseconds. The column's own type does not show that.
    fn check_unapplied_types(&self, incoming: &Schema) -> Result<()> {
        let Some(sent) = incoming.sent.as_ref().filter(|_| self.settings.adoption.is_some()) else { return Ok(()) };
        let before = self.former_lineage.newest.stored();
        for (name, column) in sent.stored() {
            let Some(old) = before.get(name).filter(|old| old.unapplied_type != column.unapplied_type) else {
                continue;
            };
            let (Ok(stored), Ok(new)) = (self.schema.find(name), incoming.find(name)) else { continue };
            let is_chosen = stored.became_text
                || self.settings.raw.contains(&column.name)
                || self.settings.type_of(name).is_some()
                || self.settings.conversion_of(name).is_some();
            if !is_chosen && stored.widened(new, false).is_some() {
                return Err(questions::meaning_changed(stored, &old.unapplied_type, &column.unapplied_type));
            }
        }
        Ok(())
    }

    /// Cuts the scale of a decimal if the source has. The source then rounded its values, and sent no change for that.
    fn follow_scale(&mut self, place: usize, new: &Column) {
        let old = &self.schema.columns[place];
        let (Kind::Decimal(_, old_scale), Kind::Decimal(_, scale)) = (&old.kind, &new.kind) else { return };
        if scale >= old_scale || new.is_fitted || !self.span.passes(self.furthest) {
            return;
        }
        let former_scale = self.former_lineage.newest.stored().get(&*old.name).and_then(|sent| sent.scale);
        let had_more_places = old.is_fitted || former_scale > Some(*scale);
        let is_source_value = !self.schema.key.contains(&old.name) && !self.settings.rollup.contains_key(&old.name);
        if had_more_places
            && is_source_value
            && let Some(rounded) = old.rounded_to(new, new)
        {
            self.schema.columns[place] = rounded;
        }
    }

    /// Checks that a column can take the records' other type, or replaces the column if the operator has said so.
    fn check_type(&mut self, old: Column, new: &Column, incoming: &Schema) -> Result<()> {
        let is_key = self.schema.key.contains(&old.name);
        let Some(widened) = old.widened(new, self.is_older()) else {
            if is_key || !self.schema.lineage.answers.added.contains(&new.name) {
                return Err(questions::type_changed(self.settings, &self.schema, &old, new));
            }
            let declared = incoming.sent.as_ref().and_then(|sent| Some(sent.stored().get(&*new.name)?.fill.clone()));
            // The answer gave up the stored values, so it is no new question what older rows hold.
            let fill = declared.filter(Fill::is_value).unwrap_or_default();
            return self.replace_column(new, self.furthest.map(String::from), fill);
        };
        if widened.kind == Kind::String && old.kind != Kind::String {
            if is_key && !matches!(old.kind, Kind::Int | Kind::Long | Kind::Decimal(..) | Kind::Date) {
                return Err(questions::key_respelled(&old));
            }
            if self.settings.orders_by(&old.name) {
                return Err(questions::ordering_became_text(&old));
            }
        }
        Ok(())
    }
}

//! Which column of the source is which of the table, and the source's rows in the table's names and types.
//!
//! The connector decides which columns a table has, since it may leave some out on purpose. So a source column that no
//! record has brought is not compared, unless [`NewColumns`] says to take it.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions, new_null_array};
use futures::TryStreamExt;
use varved_cdc::{Records, RowDecoder};
use varved_core::changes::{ChangeBatch, NewNames, Op};
use varved_core::config::Settings;
use varved_core::error::{Doubt, Remedy};
use varved_core::schema::retype::{Excess, retype};
use varved_core::schema::{Column, Kind, Loss, ROW_ID_COLUMN, Schema, arrow_schema, conform, stored_name};
use varved_core::{Error, Result};
use varved_database::{BinaryText, Encoding, Hint, Selection, SourceColumn, SourceTable, SourceType};
use varved_table::rows::Reader;
use varved_table::table::Table;
use varved_table::table::state::TableState;
use varved_table::write::{RowHash, RowHasher};

use super::Audit;
use super::likeness::Likeness;

/// The hash of a source row that no stored row can equal, since it has a value that the table's type does not hold.
const MISFIT: RowHash = RowHash::MAX;

/// Which of the source's columns a table takes, beside those that it has. A table that has none takes all by default.
#[derive(Clone, Default)]
pub struct NewColumns {
    /// It takes all, provided that the source still has these. A new column could otherwise be one of them, renamed.
    pub beside: Option<Vec<String>>,
    /// For a staging table: the table that it reloads, whose columns it takes.
    pub like: Option<Arc<TableState>>,
}

pub(super) struct Mapping {
    pub selection: Selection,
    /// The table's schema, with any columns that it is to take.
    pub schema: Arc<Schema>,
    /// The columns that both sides have, in the table's names and types.
    pub compared: Vec<Column>,
    likenesses: Vec<Likeness>,
    /// The source's columns that the settings keep out.
    pub excluded: Vec<String>,
    /// The other columns that only one side has, each with the reason.
    pub skipped: Vec<String>,
    /// For each column of the source's key: the table's name for it, if it stores the values as they are.
    pub source_key: Vec<Option<String>>,
    decoder: RowDecoder,
    /// The table's name for each decoded column.
    names: NewNames,
    hasher: RowHasher,
}

/// Rows of the source, as the table would store them.
pub(super) struct SourceRows {
    /// A column keeps the source's type if the table's does not hold all its values. A row that no type can hold is refused.
    pub changes: ChangeBatch,
    /// The same values in the table's types, ready to compare.
    pub comparable: RecordBatch,
    pub hashes: Vec<RowHash>,
    /// The rows as the database gave them.
    pub records: Records,
}

/// A source column that is read.
struct Pair<'a> {
    place: usize,
    of: &'a SourceType,
    /// Its name once the decoder has applied `alter`'s renames.
    decoded_name: String,
    /// `None` for a column that the table is to take.
    stored: Option<&'a Column>,
    loss: Option<Loss>,
    hashed_kind: Option<&'a Kind>,
}

impl Mapping {
    /// `renamed` is a pair of a table's column and a source's, which are taken to be one.
    pub async fn new(
        audit: &Audit,
        state: &TableState,
        source: SourceTable,
        renamed: Option<(&str, &str)>,
    ) -> Result<Self> {
        let source = Arc::new(source);
        let settings = &state.settings;
        let key = if state.schema.is_defined() { state.schema.key.clone() } else { key_of_new_table(state, &source) };
        let mut pairs = Vec::new();
        let mut excluded = Vec::new();
        let mut skipped = Vec::new();
        for (place, column) in source.columns.iter().enumerate() {
            let name = stored_name(&column.name);
            let Some(decoded_name) = settings.column_for(&name) else { continue };
            let forced =
                renamed.filter(|(_, new)| *new == decoded_name).and_then(|(old, _)| state.schema.find(old).ok());
            let stored = forced.or_else(|| stored_column(state, &name));
            let is_key = key.iter().any(|key| key == stored.map_or(decoded_name, |stored| &stored.name));
            let known_to = audit.new_columns.like.as_deref().unwrap_or(state);
            let sent = known_to.schema.lineage.newest.columns.iter().find(|sent| sent.name == name);
            let loss = sent.and_then(|sent| sent.loss);
            let hashed_kind = sent.and_then(|sent| sent.hashed_kind.as_ref());
            let is_wanted = stored.is_some() || is_key || audit.new_columns.takes(state, &source, &name);
            match &column.of {
                _ if !is_key && settings.withholds(&name, &key) => excluded.push(name),
                _ if loss == Some(Loss::Masked) => {
                    skipped.push(format!("`{name}` is masked or cut short by the connector"))
                }
                None => skipped.push(format!("`{name}` is generated, or of a type that Debezium does not stream")),
                Some(_) if !is_wanted => skipped.push(format!("`{name}` has come in no record")),
                Some(SourceType::Bytes) if hashed_kind == Some(&Kind::String) => {
                    skipped.push(format!("`{name}` is hashed, which hides how the connector spells its bytes"));
                }
                Some(SourceType::Array(item))
                    if is_zoned(item) && stored.is_some_and(|stored| stored.kind == Kind::String) =>
                {
                    skipped.push(format!("`{name}` is a list of times that is stored as text"));
                }
                Some(of) => {
                    pairs.push(Pair { place, of, decoded_name: decoded_name.into(), stored, loss, hashed_kind })
                }
            }
        }
        let mut settings = Settings::clone(settings);
        let is_adopted = settings.adoption.is_some();
        let as_sent = pairs.iter().filter(|pair| {
            ((is_adopted || settings.columns.is_some()) && pair.is_time_as_number())
                || (is_adopted && pair.is_time_as_text())
        });
        let as_sent = Vec::from_iter(as_sent.map(|pair| stored_name(&source.columns[pair.place].name)));
        settings.raw.extend(as_sent);
        let settings = &settings;
        let mut encodings = Vec::new();
        for pair in &pairs {
            encodings.push((pair.place, encoding_of(audit, state, settings, &source.columns[pair.place], pair).await?));
        }
        let selection = Selection::new(source.clone(), encodings);
        let pair_of = |name: &String| pairs.iter().find(|pair| pair.name() == name);
        let mut source_names_of_key = Vec::new();
        for name in key.iter().filter(|name| *name != ROW_ID_COLUMN) {
            let pair = pair_of(name)
                .ok_or_else(|| Error::input(format!("the key column `{name}` cannot be read from {}", source.name)))?;
            source_names_of_key.push(stored_name(&source.columns[pair.place].name));
        }
        let decoder = RowDecoder::new(
            settings,
            &state.schema,
            audit.hash_key.as_ref(),
            audit.evaluate,
            selection.schema(),
            source_names_of_key,
        )?;
        let decoded = decoder.decode(&Records::default())?.schema;
        let mut schema = Schema { key, ..Schema::clone(&state.schema) };
        let mut compared = Vec::new();
        for pair in &pairs {
            let column = pair.stored.map_or_else(|| decoded.find(&pair.decoded_name), Ok)?;
            if pair.stored.is_none() {
                schema.columns.push(column.clone());
            }
            if audit.retyped_columns.contains(&stored_name(&source.columns[pair.place].name)) {
                require_related_types(column, decoded.find(&pair.decoded_name)?)?;
            }
            compared.push(column.clone());
        }
        if schema.is_keyless() && !state.schema.is_defined() {
            schema.columns.push(Column::new(ROW_ID_COLUMN, Kind::String));
        }
        let is_gone = |column: &&Column| {
            let is_mentioned = skipped.iter().any(|reason| reason.starts_with(&format!("`{}`", column.name)));
            !compared.contains(column)
                && !column.is_internal()
                && !settings.envelope_columns().contains(&column.name)
                && !schema.lineage.is_dropped(&column.name)
                && !is_mentioned
        };
        let gone = Vec::from_iter(
            schema.columns.iter().filter(is_gone).map(|column| format!("`{}` is not in the source", column.name)),
        );
        skipped.extend(gone);
        let as_it_is = |place: &usize| {
            let name = pairs.iter().find(|pair| pair.place == *place)?.name();
            (!settings.hashes(name) && settings.type_of(name).is_none()).then(|| name.into())
        };
        Ok(Self {
            likenesses: pairs.iter().map(|pair| Likeness::of(pair.of, pair.loss)).collect(),
            names: pairs.iter().map(|pair| (pair.decoded_name.clone(), Some(pair.name().into()))).collect(),
            source_key: source.key.iter().map(as_it_is).collect(),
            hasher: RowHasher::of_columns(
                compared.iter().map(|column| Column::new(&column.name, column.kind.clone())).collect(),
            ),
            schema: Arc::new(schema),
            selection,
            compared,
            excluded,
            skipped,
            decoder,
        })
    }

    pub fn source(&self) -> &SourceTable {
        &self.selection.table
    }

    /// The compared columns of some stored rows, in which alike values have one form.
    pub fn comparable(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let rows = conform(rows, &arrow_schema(&self.compared))?;
        let columns = rows.columns().iter().zip(&self.compared).zip(&self.likenesses);
        let arrays = columns.map(|((values, column), likeness)| likeness.normalise(values, &column.kind)).collect();
        batch_of(&self.compared, arrays, rows.num_rows())
    }

    pub fn hashes(&self, comparable: &RecordBatch) -> Result<Vec<RowHash>> {
        self.hasher.hashes(comparable)
    }

    /// Decodes rows of the source. This is all CPU work.
    pub fn source_rows(&self, records: Records) -> Result<SourceRows> {
        let decoded = self.decoder.decode(&records)?.with_names(&self.names)?;
        let mut misfits = Vec::from_iter((0..decoded.len()).filter(|&row| decoded.events[row].op == Op::Refused));
        let mut in_table_types = Vec::new();
        let mut columns = Vec::new();
        let mut arrays = Vec::new();
        for (stored, (sent, values)) in
            self.compared.iter().zip(decoded.schema.columns.iter().zip(decoded.rows.columns()))
        {
            let retyped = retype(values, &sent.kind, &stored.kind, Excess::Refuse)?;
            let fits = retyped.misfits.is_empty();
            if !fits && self.schema.key.contains(&stored.name) {
                return Err(key_does_not_fit(stored));
            }
            columns.push(if fits { stored.clone() } else { sent.clone() });
            arrays.push(if fits { retyped.values.clone() } else { values.clone() });
            misfits.extend(retyped.misfits);
            in_table_types.push(retyped.values);
        }
        let comparable = self.comparable(&batch_of(&self.compared, in_table_types, decoded.len())?)?;
        let mut hashes = self.hashes(&comparable)?;
        for row in misfits {
            hashes[row] = MISFIT;
        }
        if self.schema.is_keyless() {
            columns.push(Column::new(ROW_ID_COLUMN, Kind::String));
            arrays.push(new_null_array(&Kind::String.arrow(), decoded.len()));
        }
        let rows = batch_of(&columns, arrays, decoded.len())?;
        let schema = Schema { labels_key: self.schema.labels_key, ..Schema::new(columns, self.schema.key.clone()) };
        let changes = ChangeBatch::new(Arc::new(schema), true, decoded.events, rows, decoded.positions)?;
        Ok(SourceRows { changes, comparable, hashes, records })
    }
}

impl Pair<'_> {
    fn name(&self) -> &str {
        self.stored.map_or(&self.decoded_name, |stored| &stored.name)
    }

    /// Debezium sends a time with a zone as text, which Hudi's writer stored so.
    fn is_time_as_text(&self) -> bool {
        let is_text = |stored: &Column| stored.kind == Kind::String && !stored.became_text && !stored.is_fitted;
        is_zoned(self.of) && self.stored.is_some_and(is_text)
    }

    /// Debezium sends dates and times as numbers, which stay so in an integer column of `columns` or of an adopted table.
    fn is_time_as_number(&self) -> bool {
        let is_time = matches!(self.of, SourceType::Date | SourceType::Time { .. } | SourceType::Timestamp { .. });
        is_time && self.stored.is_some_and(|stored| matches!(stored.kind, Kind::Int | Kind::Long))
    }
}

fn is_zoned(of: &SourceType) -> bool {
    matches!(of, SourceType::TimeTz | SourceType::TimestampTz { .. })
}

impl NewColumns {
    fn takes(&self, state: &TableState, source: &SourceTable, name: &str) -> bool {
        let is_there = |known: &String| source.columns.iter().any(|column| stored_name(&column.name) == *known);
        let takes_all = self.beside.as_ref().is_some_and(|known| known.iter().all(is_there));
        if state.schema.is_defined() {
            // A column that the stream has stopped sending may have become private in the connector.
            return takes_all && state.schema.find(name).is_err();
        }
        let like = self.like.as_deref().filter(|like| like.schema.is_defined());
        takes_all || like.is_none_or(|like| stored_column(like, name).is_some())
    }
}

pub(super) fn batch_of(columns: &[Column], arrays: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(arrow_schema(columns), arrays, &options)?)
}

/// The column in which a table stores a source's column, after any renames on either side.
pub(crate) fn stored_column<'a>(state: &'a TableState, source_name: &str) -> Option<&'a Column> {
    let schema = &state.schema;
    let sent = schema.lineage.newest.columns.iter().find(|sent| sent.name == source_name);
    let name = sent.and_then(|sent| sent.stored_as.as_deref()).or(state.settings.column_for(source_name))?;
    schema.find(name).ok().filter(|column| !schema.lineage.is_dropped(&column.name))
}

fn key_of_new_table(state: &TableState, source: &SourceTable) -> Vec<String> {
    if !state.settings.key.is_empty() {
        return state.settings.key.clone();
    }
    if source.key.is_empty() {
        return vec![ROW_ID_COLUMN.into()];
    }
    source.key_columns().map(|column| stored_name(&column.name)).collect()
}

fn require_related_types(stored: &Column, sent: &Column) -> Result<()> {
    // A column of numbers can hold booleans, and one of timestamps dates, but no reader would take them for such.
    let has_other_meaning = matches!(sent.kind, Kind::Boolean | Kind::Date) && stored.kind != sent.kind;
    if stored.widened(sent, false).is_some() && !has_other_meaning {
        return Ok(());
    }
    let cause = format!("the source changed the column `{}` from {} to {}", stored.name, stored.kind, sent.kind);
    Err(Error::input(cause).with_doubt(Doubt::Shape))
}

fn key_does_not_fit(column: &Column) -> Error {
    let resync = Remedy::new("resync", &[]);
    Error::input(format!(
        "the source has values of the key column `{}` that are no {}; run {resync}",
        column.name, column.kind
    ))
    .with_remedies([resync])
    .with_doubt(Doubt::Shape)
}

async fn encoding_of(
    audit: &Audit,
    state: &TableState,
    settings: &Settings,
    column: &SourceColumn,
    pair: &Pair<'_>,
) -> Result<Encoding> {
    let name = stored_name(&column.name);
    let like = audit.new_columns.like.as_deref().and_then(|like| stored_column(like, &name));
    let is_chosen =
        settings.hashes(&name) || settings.type_of(&name).is_some() || settings.conversion_of(pair.name()).is_some();
    // The type of the table that is reloaded may be the very thing that the source has changed.
    let stored = pair.stored.or(like.filter(|_| *pair.of == SourceType::Flag)).filter(|_| !is_chosen);
    let mut hint = Hint {
        stored: pair.hashed_kind.or(stored.map(|column| &column.kind)),
        is_raw: settings.raw.contains(&name),
        became_text: pair.hashed_kind.is_some() || stored.is_some_and(|column| column.became_text || column.is_fitted),
        binary_text: BinaryText::default(),
    };
    if *pair.of == SourceType::Bytes
        && let Some(column) = pair.stored.filter(|column| column.kind == Kind::String)
    {
        hint.binary_text = binary_text_of(&audit.table, state, &column.name).await?;
    }
    Ok(Encoding::of(pair.of, hint))
}

/// How the stored values of a text column spell bytes.
async fn binary_text_of(table: &Table, state: &TableState, column: &str) -> Result<BinaryText> {
    let mut batches = Reader::narrow(table, &state.schema, |name| name == column, true)?.all_live(state);
    while let Some(batch) = batches.try_next().await? {
        let texts = batch.rows.column_by_name(column).into_iter().flat_map(|values| values.as_string::<i32>());
        let samples = Vec::from_iter(texts.flatten().filter(|text| !text.is_empty()));
        if !samples.is_empty() {
            return Ok(BinaryText::of_samples(&samples));
        }
    }
    Ok(BinaryText::default())
}

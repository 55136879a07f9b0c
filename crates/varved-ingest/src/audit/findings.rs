//! Reporting the differences that an audit has found, and repairing them.

use std::sync::Arc;

use arrow::array::{ArrayRef, ListBuilder, RecordBatch, StringArray, StringBuilder, UInt32Array, new_null_array};
use arrow::compute::{cast, interleave, take_record_batch};
use tokio::sync::mpsc;
use varved_core::Result;
use varved_core::changes::{ChangeBatch, Event, Op, REPAIRED};
use varved_core::key::KeyCodec;
use varved_core::schema::{Column, Kind, ROW_ID_COLUMN, Schema, arrow_schema, conform, meta};
use varved_database::Pace;
use varved_table::picked::Pick;
use varved_table::rows::SortedBatch;
use varved_table::table::state::TableState;
use varved_table::with_retries;
use varved_table::write::Writer;
use varved_table::write::position_after;
use varved_table::write::stored_row_bytes;

use super::UNTRACEABLE_ERASURE;
use super::mapping::{Mapping, SourceRows, batch_of};
use super::proof::Proof;
use super::{Audit, Audited, Repair};

/// The memory that judging a suspect takes, beside its rows.
const SUSPECT_BYTES: usize = 500;

/// Both sides' rows of some keys.
#[derive(Default)]
pub(super) struct Sides {
    /// With all the stored columns.
    pub stored: Vec<SortedBatch>,
    pub source: Vec<SourceRows>,
}

/// One key that differs, with where each side has its row among the [`Sides`].
pub(super) enum Difference {
    Missing(Pick),
    Extra(Pick),
    Changed { stored: Pick, source: Pick, columns: Vec<usize> },
}

impl Difference {
    fn name(&self) -> &'static str {
        match self {
            Self::Missing(_) => "missing",
            Self::Extra(_) => "extra",
            Self::Changed { .. } => "changed",
        }
    }

    fn source_row(&self) -> Option<Pick> {
        match self {
            Self::Missing(source) | Self::Changed { source, .. } => Some(*source),
            Self::Extra(_) => None,
        }
    }

    fn stored_row(&self) -> Option<Pick> {
        match self {
            Self::Extra(stored) | Self::Changed { stored, .. } => Some(*stored),
            Self::Missing(_) => None,
        }
    }
}

/// The columns that name a row in the report. Without a key, that takes all of them.
fn naming_columns(mapping: &Mapping) -> Vec<Column> {
    if mapping.schema.is_keyless() {
        return mapping.compared.clone();
    }
    mapping.schema.key.iter().filter_map(|name| mapping.schema.find(name).ok().cloned()).collect()
}

/// The columns of the report.
pub(super) fn columns(mapping: &Mapping) -> Vec<Column> {
    let mut columns = naming_columns(mapping);
    columns.push(Column::new("_difference", Kind::String));
    columns.push(Column::new("_columns", Kind::List(Box::new(Kind::String))));
    columns
}

pub(super) struct Findings<'a> {
    pub audit: &'a Audit,
    pub mapping: &'a Arc<Mapping>,
    proof: Proof,
    /// The position for rows that are known from the first reading alone.
    first_position: Option<String>,
    pub audited: &'a mut Audited,
    report: Option<&'a mpsc::Sender<RecordBatch>>,
    writer: Writer,
}

impl<'a> Findings<'a> {
    pub fn new(
        audit: &'a Audit,
        mapping: &'a Arc<Mapping>,
        before: &TableState,
        proof: Proof,
        audited: &'a mut Audited,
        report: Option<&'a mpsc::Sender<RecordBatch>>,
    ) -> Self {
        Self {
            audit,
            mapping,
            proof,
            first_position: position_after(before),
            audited,
            report,
            writer: Writer::for_batches(&audit.table),
        }
    }

    /// How many suspects may be judged together, and so repaired in one commit.
    pub fn most_at_once(&self, state: &TableState, pace: &Pace) -> usize {
        let suspect_bytes = SUSPECT_BYTES + 2 * stored_row_bytes(state) + 3 * pace.row_bytes();
        (self.audit.table.env().memory.batch_bytes() / 2 / suspect_bytes).max(1)
    }

    /// Counts, reports and repairs some differences. They were judged by `state`.
    pub async fn add(&mut self, state: &TableState, sides: &Sides, mut differences: Vec<Difference>) -> Result<()> {
        if differences.is_empty() {
            return Ok(());
        }
        let mut repairs = self.audit.repair != Repair::No;
        if let Proof::Lacking { why, is_drained } = self.proof {
            self.audited.unconfirmed += differences.len() as u64;
            self.audited.why_unconfirmed = Some(why.into());
            repairs &= !self.mapping.schema.is_keyless() || (self.audit.repair == Repair::Watched && is_drained);
            if !repairs {
                return Ok(());
            }
        }
        let hides_missing = state.has_untraceable_erasure();
        let shown =
            differences.iter().filter(|difference| !(hides_missing && matches!(difference, Difference::Missing(_))));
        let shown = Vec::from_iter(shown);
        let report = self.report.filter(|_| !shown.is_empty()).map(|_| self.report_of(sides, &shown)).transpose()?;
        if hides_missing && differences.iter().any(|difference| !matches!(difference, Difference::Changed { .. })) {
            self.audited.why_unrepaired.get_or_insert_with(|| UNTRACEABLE_ERASURE.into());
        }
        let count = |name: &str| differences.iter().filter(|difference| difference.name() == name).count() as u64;
        let counts = [count("missing"), count("extra"), count("changed")];
        if repairs {
            differences.retain(|difference| self.can_repair(sides, difference, hides_missing));
            let position =
                if self.mapping.can_read_again() { position_after(state) } else { self.first_position.clone() };
            let rows = self.rows_to_write(sides, &differences, position.as_deref())?;
            let writer = &mut self.writer;
            with_retries!(writer, writer.repair(state, &rows))?;
            self.audited.repaired += differences.len() as u64;
        }
        let Audited { missing, extra, changed, .. } = &mut *self.audited;
        for (total, count) in [missing, extra, changed].into_iter().zip(counts) {
            *total += count;
        }
        if let Some((sender, rows)) = self.report.zip(report) {
            // The audit goes on for its counts and repairs, even if nobody reads the rows any more.
            let _ = sender.send(rows).await;
        }
        Ok(())
    }

    fn can_repair(&mut self, sides: &Sides, difference: &Difference, hides_missing: bool) -> bool {
        // An extra row may be a missing one in another form, so deleting it would lose the row.
        if hides_missing && !matches!(difference, Difference::Changed { .. }) {
            return false;
        }
        let Some((batch, row)) = difference.source_row() else { return true };
        let event = &sides.source[batch].changes.events[row];
        let (Op::Refused, Some(note)) = (event.op, &event.note) else { return true };
        self.audited
            .why_unrepaired
            .get_or_insert_with(|| format!("a row of the source cannot be stored: {}", note.letter.reason));
        false
    }

    fn report_of(&self, sides: &Sides, differences: &[&Difference]) -> Result<RecordBatch> {
        let naming = arrow_schema(&naming_columns(self.mapping));
        let source = sides.source.iter().map(|rows| &rows.comparable);
        let batches = source.chain(sides.stored.iter().map(|rows| &rows.rows)).map(|rows| conform(rows, &naming));
        let batches = batches.collect::<Result<Vec<_>>>()?;
        let pick = |difference: &Difference| {
            let stored = difference.stored_row().map(|(batch, row)| (sides.source.len() + batch, row));
            stored.or(difference.source_row()).unwrap_or_default()
        };
        let picks = Vec::from_iter(differences.iter().copied().map(pick));
        let mut arrays = Vec::new();
        for column in 0..naming.fields().len() {
            arrays.push(interleave(&Vec::from_iter(batches.iter().map(|rows| rows.column(column).as_ref())), &picks)?);
        }
        let mut names = ListBuilder::new(StringBuilder::new());
        for difference in differences {
            names.append_option(match difference {
                Difference::Changed { columns, .. } => {
                    Some(columns.iter().map(|&at| Some(&self.mapping.compared[at].name)))
                }
                _ => None,
            });
        }
        arrays.push(Arc::new(StringArray::from_iter_values(differences.iter().map(|difference| difference.name()))));
        arrays.push(cast(&names.finish(), &Kind::List(Box::new(Kind::String)).arrow())?);
        batch_of(&columns(self.mapping), arrays, differences.len())
    }

    /// The upserts and deletes that remove some differences.
    fn rows_to_write(
        &self,
        sides: &Sides,
        differences: &[Difference],
        position: Option<&str>,
    ) -> Result<Vec<ChangeBatch>> {
        let mut of_source = vec![Vec::new(); sides.source.len()];
        let mut is_extra = Vec::from_iter(sides.stored.iter().map(|rows| vec![false; rows.len()]));
        for difference in differences {
            match (difference.source_row(), difference.stored_row()) {
                (Some((batch, row)), stored) => of_source[batch].push((row as u32, stored)),
                (None, Some((batch, row))) => is_extra[batch][row] = true,
                (None, None) => {}
            }
        }
        let mut parts = Vec::new();
        for (rows, wanted) in sides.source.iter().zip(of_source).filter(|(_, wanted)| !wanted.is_empty()) {
            let (columns, rows) = self.upserts(sides, &rows.changes, &wanted)?;
            parts.push(self.changes(columns, rows, Op::Upsert, position)?);
        }
        let schema = &self.mapping.schema;
        let key = Vec::from_iter(KeyCodec::new(schema)?.columns().map(|place| schema.columns[place].clone()));
        for (rows, is_extra) in sides.stored.iter().zip(is_extra).filter(|(_, is_extra)| is_extra.contains(&true)) {
            let keys = conform(&rows.filter(|row| is_extra[row])?.rows, &arrow_schema(&key))?;
            parts.push(self.changes(key.clone(), keys, Op::Delete, self.first_position.as_deref())?);
        }
        Ok(parts)
    }

    /// Some of a batch of source rows. The columns that were not compared keep the values of each one's stored row.
    fn upserts(
        &self,
        sides: &Sides,
        source: &ChangeBatch,
        wanted: &[(u32, Option<Pick>)],
    ) -> Result<(Vec<Column>, RecordBatch)> {
        let rows = take_record_batch(&source.rows, &UInt32Array::from_iter_values(wanted.iter().map(|(row, _)| *row)))?;
        let mut columns = source.schema.columns.clone();
        let mut arrays = rows.columns().to_vec();
        if let Some(place) = source.schema.index_of(ROW_ID_COLUMN) {
            arrays[place] = self.new_row_ids(wanted.len());
        }
        let schema = &self.mapping.schema;
        let picks = Vec::from_iter(wanted.iter().map(|(_, stored)| stored.unwrap_or((sides.stored.len(), 0))));
        for (place, column) in schema.columns.iter().enumerate() {
            if source.schema.index_of(&column.name).is_none() && !schema.lineage.is_dropped(&column.name) {
                let null = new_null_array(&column.kind.arrow(), 1);
                let stored = sides.stored.iter().map(|rows| rows.rows.column(meta::COUNT + place).as_ref());
                arrays.push(interleave(&Vec::from_iter(stored.chain([null.as_ref()])), &picks)?);
                columns.push(column.clone());
            }
        }
        let rows = batch_of(&columns, arrays, wanted.len())?;
        Ok((columns, rows))
    }

    /// Ids of the form that the decoder gives: a time, so that the rows go to the newest file group, and a number.
    fn new_row_ids(&self, count: usize) -> ArrayRef {
        let env = self.audit.table.env();
        let id = |_| format!("{:011x}{:016x}", self.audited.began_ms, env.random() as u64);
        Arc::new(StringArray::from_iter_values((0..count).map(id)))
    }

    fn changes(&self, columns: Vec<Column>, rows: RecordBatch, op: Op, position: Option<&str>) -> Result<ChangeBatch> {
        let table = &self.mapping.schema;
        let schema = Schema { labels_key: table.labels_key, ..Schema::new(columns, table.key.clone()) };
        let count = rows.num_rows();
        let events = vec![Event::new(REPAIRED, 0, op); count];
        ChangeBatch::new(Arc::new(schema), false, events, rows, std::iter::repeat_n(position, count).collect())
    }
}

//! Reads Debezium's `source` block: a change's position, its source table, and its place in a snapshot.

use std::sync::Arc;

use varved_core::changes::SnapshotMark;
use varved_core::changes::SourceName;
use varved_core::position::KAFKA_TIME_MARK;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::source_layout::{ChangingValue, SourceLayout};
use crate::encoding::{Decoded, Input, Node, Scalar};

#[rustfmt::skip]
pub(crate) const POSITION_FIELDS: [&str; 17] = [
    "ts_ms",
    "lsn",                                          // PostgreSQL
    "file", "pos", "row",                           // MySQL
    "commit_lsn", "change_lsn", "event_serial_no",  // SQL Server
    "commit_scn", "scn", "txSeq",                   // Oracle
    "snapshot",
    "name", "db", "schema", "table", "collection",  // The source table
];
// Indexes into `POSITION_FIELDS`. The fields after `SNAPSHOT` name the source table.
const TIME: usize = 0;
const FILE: usize = 2;
const SNAPSHOT: usize = 11;
const DATABASE: usize = 13;
const SCHEMA: usize = 14;
const TABLE: usize = 15;
/// The ranges of fields that can make up a place in the source's log. The first range whose first field is set is used.
/// An Oracle snapshot has an `scn` alone.
const PLACES: [std::ops::Range<usize>; 5] = [1..2, 2..5, 5..8, 8..11, 9..11];

/// Records of several source tables may alternate, and learning the layout of each would then only cost time.
const MAX_LAYOUTS_LEARNT: usize = 8;

/// For each field of a `source` block, which of [`POSITION_FIELDS`] it is.
pub(crate) fn roles(source: &Node) -> Vec<Option<usize>> {
    source.fields().iter().map(|field| POSITION_FIELDS.iter().position(|name| *name == field.name)).collect()
}

/// For each field of a flattened row, which of [`POSITION_FIELDS`] it is. `add.fields` adds them as `__lsn` or
/// `__source_lsn`. The list is empty if the row has none.
pub(crate) fn flattened_roles(row: &Node) -> Vec<Option<usize>> {
    let role = |name: &str| {
        // `__ts_ms` is the connector's time, and not the source's.
        let name = name.strip_prefix("__source_").or(name.strip_prefix("__").filter(|name| *name != "ts_ms"))?;
        POSITION_FIELDS.iter().position(|known| *known == name)
    };
    let roles: Vec<Option<usize>> = row.fields().iter().map(|field| role(&field.name)).collect();
    if roles.iter().any(Option::is_some) { roles } else { Vec::new() }
}

/// The position of the record that is being read. Its buffers are reused from record to record.
#[derive(Default)]
pub(crate) struct Position {
    fields: [String; SNAPSHOT],
    text: String,
    pub snapshot: Option<SnapshotMark>,
    /// The hashes of the parts of the source table's name, combined.
    pub source_table: u32,
    /// The first database, schema and table that a record has named.
    first_names: [Option<String>; 3],
    last_block: Option<LastBlock>,
    layouts_learnt: usize,
}

/// The layout of a recent `source` block, and what its constant fields say.
struct LastBlock {
    layout: SourceLayout,
    snapshot: Option<SnapshotMark>,
    source_table: u32,
}

impl Position {
    pub fn clear(&mut self) {
        self.text.clear();
        self.snapshot = None;
        self.source_table = 0;
    }

    /// `<place>@<time>`, unless both halves are empty.
    pub fn text(&self) -> Option<&str> {
        Some(self.text.as_str()).filter(|text| text.len() > 1)
    }

    /// The source table of the first record.
    pub fn source_name(&self) -> Option<Arc<SourceName>> {
        let name = |role: usize| self.first_names[role - DATABASE].as_ref();
        let table = format!("{}.{}", name(SCHEMA).or(name(DATABASE))?, name(TABLE)?);
        Some(Arc::new(SourceName { table, database: name(SCHEMA).and(name(DATABASE)).map(ToString::to_string) }))
    }

    /// Lets Kafka's timestamp stand in if the record has no position, and adds it to one that says nothing.
    pub fn fall_back_on(&mut self, timestamp_ms: Option<i64>) {
        let Some(timestamp_ms) = timestamp_ms else { return };
        match self.text() {
            None => self.text.clear(),
            Some("@0") if self.snapshot.is_some() => {}
            Some(_) => return,
        }
        self.text.push(KAFKA_TIME_MARK);
        self.text.push_str(itoa::Buffer::new().format(timestamp_ms));
    }

    /// Reads an envelope's `source` block. All blocks that one `Position` reads must have the same type.
    pub fn read_block(&mut self, input: &mut impl Input, source: &Node, roles: &[Option<usize>]) -> Decoded<()> {
        let start = input.mark();
        if let Some(last) = self.last_block.take() {
            let is_read = self.read_like(&last, input, source, roles);
            self.last_block = Some(last);
            if is_read {
                return Ok(());
            }
            input.rewind(start);
        }
        self.read(input, source, roles)?;
        if self.layouts_learnt < MAX_LAYOUTS_LEARNT && input.json().is_some() {
            self.layouts_learnt += 1;
            let end = input.mark();
            input.rewind(start);
            let is_constant = |name: &str, field: Option<usize>, value: &[u8]| match field.and_then(|at| roles[at]) {
                Some(role) => role >= SNAPSHOT,
                None => matches!(name, "version" | "connector") || value == b"null",
            };
            let Self { snapshot, source_table, .. } = *self;
            self.last_block = SourceLayout::learn(input, source, is_constant).map(|layout| LastBlock {
                layout,
                snapshot,
                source_table,
            });
            input.rewind(end);
        }
        Ok(())
    }

    /// Reads a block by the layout of the last. Returns false if the block has another layout, or is not valid.
    fn read_like(&mut self, last: &LastBlock, input: &mut impl Input, source: &Node, roles: &[Option<usize>]) -> bool {
        self.fields.iter_mut().for_each(String::clear);
        for ChangingValue { before, field } in &last.layout.values {
            if !input.skip_label(before) {
                return false;
            }
            let read = match *field {
                Some(at) => self.read_field(input, &source.fields()[at].node, roles[at]),
                None => input.skip(source),
            };
            if read.is_err() {
                return false;
            }
        }
        if !input.skip_label(&last.layout.end) {
            return false;
        }
        self.snapshot = last.snapshot;
        self.source_table = last.source_table;
        self.spell();
        true
    }

    /// Reads a `source` block or a flattened row, field by field.
    pub fn read(&mut self, input: &mut impl Input, source: &Node, roles: &[Option<usize>]) -> Decoded<()> {
        if input.is_null(source)? {
            return Ok(());
        }
        self.fields.iter_mut().for_each(String::clear);
        input.fields(source, |_| Ok(()), |input, at| self.read_field(input, &source.fields()[at].node, roles[at]))?;
        self.spell();
        Ok(())
    }

    #[inline(always)]
    fn read_field(&mut self, input: &mut impl Input, node: &Node, role: Option<usize>) -> Decoded<()> {
        let Some(role) = role else { return input.skip(node) };
        if input.is_null(node)? {
            return Ok(());
        }
        match input.scalar(node)? {
            scalar if role == SNAPSHOT => self.snapshot = snapshot_mark(scalar),
            Scalar::Text(name) if role > SNAPSHOT => {
                self.source_table ^= xxh3_64_with_seed(name.as_bytes(), role as u64) as u32;
                if (DATABASE..=TABLE).contains(&role) && !name.is_empty() {
                    self.first_names[role - DATABASE].get_or_insert_with(|| name.into());
                }
            }
            _ if role > SNAPSHOT => {}
            Scalar::Int(number) => self.fields[role].push_str(itoa::Buffer::new().format(number)),
            // Of a binlog's name, such as `mysql-bin.000002`, only the number counts.
            Scalar::Text(name) if role == FILE => self.fields[role].push_str(name.rsplit('.').next().unwrap_or(name)),
            Scalar::Text(text) | Scalar::Number(text) => self.fields[role].push_str(text),
            _ => {}
        }
        Ok(())
    }

    /// Makes the position's text from its fields.
    fn spell(&mut self) {
        let place = PLACES.into_iter().find(|place| !self.fields[place.start].is_empty()).unwrap_or(0..0);
        for (at, field) in self.fields[place].iter().enumerate() {
            if at > 0 {
                self.text.push(':');
            }
            self.text.push_str(field);
        }
        self.text.push('@');
        self.text.push_str(&self.fields[TIME]);
    }
}

fn snapshot_mark(snapshot: Scalar<'_>) -> Option<SnapshotMark> {
    match snapshot {
        Scalar::Text("first" | "first_in_data_collection") => Some(SnapshotMark::First),
        Scalar::Text("last" | "last_in_data_collection") => Some(SnapshotMark::Last),
        Scalar::Text("true") | Scalar::Boolean(true) => Some(SnapshotMark::Within),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::encoding::{JsonInput, Wire};
    use crate::format::debezium::declared::envelope_around;

    #[test]
    fn a_block_reads_the_same_whichever_block_came_before() {
        let usual =
            r#"{"version":"3","ts_ms":17,"snapshot":"false","table":"a","sequence":"[\"1\"]","lsn":5,"xmin":null}"#;
        let changes = [
            ("", ""),
            (":17", ":1790000000000"),
            (":17", ": 18 "),
            (":17", ":017"),
            (":5", ":null"),
            (":5", r#":"0/16B3748""#),
            (":5", ":{}"),
            ("false", "first"),
            (r#""a""#, r#""b""#),
            ("null", "7"),
            (r#","xmin":null"#, ""),
            (r#""lsn":5"#, r#""file":"bin.000002","pos":4,"row":0"#),
            (r#""lsn":5"#, r#""lsn":5,"lsn":6"#),
            ("}", ""),
            (usual, "null"),
            (usual, "{}"),
        ];
        let envelope = envelope_around(&Node::plain(Wire::Text));
        let source = &envelope.field("source").unwrap().node;
        let read = |position: &mut Position, block: &str| {
            let mut input = JsonInput::new(block.as_bytes()).unwrap();
            position.clear();
            position.read_block(&mut input, source, &roles(source)).map_err(|error| error.to_string())?;
            Ok::<_, String>((position.text.clone(), position.snapshot, position.source_table, input.mark()))
        };
        assert_eq!(read(&mut Position::default(), usual).unwrap().0, "5@17");
        let blocks = changes.map(|(old, new)| usual.replace(old, new));
        for before in &blocks {
            for block in &blocks {
                let mut position = Position::default();
                let _ = read(&mut position, before);
                assert_eq!(read(&mut position, block), read(&mut Position::default(), block), "{before} {block}");
            }
        }
    }
}

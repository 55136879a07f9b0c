//! A random history of the source database. It has few keys, so that most statements collide.

use std::collections::{BTreeMap, BTreeSet};

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use super::scenario::Kind;

const KEYS: i64 = 8;
const FEWEST_STATEMENTS: usize = 30;
const MOST_STATEMENTS: usize = 150;
/// The `n` of a delete under the default replica identity, which sends only the key.
pub const DUMMY: i64 = 0;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Row {
    /// What an ordered table orders by, and what a rollup sums.
    pub n: i64,
    /// What some tables are partitioned by.
    pub region: String,
    /// A TOAST value, which no two writes share.
    pub body: String,
}

pub type Rows = BTreeMap<i64, Row>;

#[derive(Debug)]
pub enum Change {
    Insert {
        id: i64,
        row: Row,
    },
    Update {
        id: i64,
        row: Row,
    },
    /// An update that leaves `body` as it is, so that its record has a placeholder.
    UpdateAroundBody {
        id: i64,
        row: Row,
    },
    /// An update of the key, which leaves `body` as it is too.
    UpdateKey {
        from: i64,
        to: i64,
        row: Row,
    },
    /// `n` matters only to an ordered table.
    Delete {
        id: i64,
        n: i64,
    },
    Truncate,
    /// An update whose record cannot be stored.
    Bad {
        id: i64,
    },
}

pub struct Statement {
    pub table: &'static str,
    pub lsn: i64,
    pub change: Change,
}

pub type Transaction = Vec<Statement>;

struct Database<'a> {
    random: &'a mut StdRng,
    kind: Kind,
    tables: BTreeMap<&'static str, Rows>,
    has_truncates: bool,
    /// The keys of an ordered table whose delete had a real `n`. Their next change is an update, which may lose to it.
    deleted_by_version: BTreeSet<i64>,
    lsn: i64,
}

pub fn draw(random: &mut StdRng, kind: Kind) -> Vec<Transaction> {
    let has_truncates = match kind {
        Kind::Plain => false,
        Kind::Truncated | Kind::Rollup => true,
        Kind::Ordered | Kind::Group => random.random(),
    };
    let statements = random.random_range(FEWEST_STATEMENTS..=MOST_STATEMENTS);
    let mut database = Database {
        random,
        kind,
        tables: BTreeMap::new(),
        has_truncates,
        deleted_by_version: BTreeSet::new(),
        lsn: 1000,
    };
    let mut history: Vec<Transaction> = Vec::new();
    while history.iter().flatten().count() < statements {
        history.push(database.transaction());
    }
    history
}

impl Database<'_> {
    fn transaction(&mut self) -> Transaction {
        let most_changes = if self.kind == Kind::Group { 4 } else { 1 };
        let mut statements = Vec::new();
        for _ in 0..self.random.random_range(1..=most_changes) {
            let table = *self.kind.tables().choose(self.random).unwrap();
            for change in self.next_changes(table) {
                self.lsn += 10;
                change.apply_to(self.tables.entry(table).or_default());
                statements.push(Statement { table, lsn: self.lsn, change });
            }
        }
        statements
    }

    fn next_changes(&mut self, table: &'static str) -> Vec<Change> {
        if self.has_truncates && self.random.random_ratio(1, 15) {
            self.deleted_by_version.clear();
            return vec![Change::Truncate];
        }
        let id = self.random.random_range(0..KEYS);
        let other_id = self.random.random_range(0..KEYS);
        let row = self.new_row();
        let rows = self.tables.entry(table).or_default();
        let Some(old) = rows.get(&id) else {
            let is_late = self.deleted_by_version.remove(&id);
            return vec![if is_late { Change::Update { id, row } } else { Change::Insert { id, row } }];
        };
        let has_toast = matches!(self.kind, Kind::Plain | Kind::Truncated | Kind::Group);
        let same_body = Row { body: old.body.clone(), ..row.clone() };
        match self.random.random_range(0..10) {
            // A whole row follows each bad record. Otherwise the key's later placeholders would be dead letters too.
            0 => vec![Change::Bad { id }, Change::Update { id, row }],
            1 if self.kind == Kind::Ordered => {
                self.deleted_by_version.insert(id);
                vec![Change::Delete { id, n: row.n }]
            }
            1..3 => vec![Change::Delete { id, n: DUMMY }],
            3..6 if has_toast && !rows.contains_key(&other_id) => {
                vec![Change::UpdateKey { from: id, to: other_id, row: same_body }]
            }
            3..8 if has_toast => vec![Change::UpdateAroundBody { id, row: same_body }],
            _ => vec![Change::Update { id, row }],
        }
    }

    fn new_row(&mut self) -> Row {
        // `n` rises slowly under much noise, so that an ordered table sees wins, ties and losses.
        let n = self.lsn / 100 + self.random.random_range(0..4);
        let region = ["north", "south"].choose(self.random).unwrap().to_string();
        Row { n, region, body: format!("body {}", self.lsn) }
    }
}

impl Change {
    /// Does to the rows what the statement does in the source.
    pub fn apply_to(&self, rows: &mut Rows) {
        match self {
            Self::Insert { id, row } | Self::Update { id, row } | Self::UpdateAroundBody { id, row } => {
                rows.insert(*id, row.clone());
            }
            Self::UpdateKey { from, to, row } => {
                rows.remove(from);
                rows.insert(*to, row.clone());
            }
            Self::Delete { id, .. } => _ = rows.remove(id),
            Self::Truncate => rows.clear(),
            Self::Bad { .. } => {}
        }
    }
}

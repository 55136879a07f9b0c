//! A random history of the source database. It has few keys, so that most statements collide.

use std::collections::BTreeMap;

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use super::scenario::Kind;

const KEYS: i64 = 8;
const STATEMENTS: usize = 40;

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
    ChangeKey {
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
    lsn: i64,
}

pub fn draw(random: &mut StdRng, kind: Kind) -> Vec<Transaction> {
    let mut database = Database { random, kind, tables: BTreeMap::new(), lsn: 1000 };
    let mut history: Vec<Transaction> = Vec::new();
    while history.iter().flatten().count() < STATEMENTS {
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
        let has_truncates = matches!(self.kind, Kind::Truncated | Kind::Rollup);
        if has_truncates && self.random.random_ratio(1, 15) {
            return vec![Change::Truncate];
        }
        let id = self.random.random_range(0..KEYS);
        let other_id = self.random.random_range(0..KEYS);
        let row = self.new_row();
        let rows = self.tables.entry(table).or_default();
        let Some(old) = rows.get(&id) else {
            // An ordered table takes a create for a new row, whatever its `n`. Only an update can come too late.
            return vec![if self.kind == Kind::Ordered {
                Change::Update { id, row }
            } else {
                Change::Insert { id, row }
            }];
        };
        let has_toast = matches!(self.kind, Kind::Plain | Kind::Truncated | Kind::Group);
        let same_body = Row { body: old.body.clone(), ..row.clone() };
        match self.random.random_range(0..10) {
            // A whole row follows each bad record. Otherwise the key's later placeholders would be dead letters too.
            0 => vec![Change::Bad { id }, Change::Update { id, row }],
            1..3 => vec![Change::Delete { id, n: row.n }],
            3..6 if has_toast && !rows.contains_key(&other_id) => {
                vec![Change::ChangeKey { from: id, to: other_id, row: same_body }]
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
            Self::ChangeKey { from, to, row } => {
                rows.remove(from);
                rows.insert(*to, row.clone());
            }
            Self::Delete { id, .. } => _ = rows.remove(id),
            Self::Truncate => rows.clear(),
            Self::Bad { .. } => {}
        }
    }
}

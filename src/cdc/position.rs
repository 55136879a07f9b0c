//! Reads a change's position out of Debezium's `source` block.

use super::wire::{Decoded, Input, Node, Scalar};

/// The time, then PostgreSQL's, MySQL's, SQL Server's and Oracle's fields.
pub const POSITION_FIELDS: [&str; 11] =
    ["ts_ms", "lsn", "file", "pos", "row", "commit_lsn", "change_lsn", "event_serial_no", "commit_scn", "scn", "txSeq"];
const TIME: usize = 0;
const FILE: usize = 2;
/// The first of these whose first field is set makes the place. An Oracle snapshot has an `scn` alone.
const PLACES: [std::ops::Range<usize>; 5] = [1..2, 2..5, 5..8, 8..11, 9..11];

/// For each field of a `source` block, which of [`POSITION_FIELDS`] it is.
pub fn roles(source: &Node) -> Vec<Option<usize>> {
    source.fields().iter().map(|field| POSITION_FIELDS.iter().position(|name| *name == field.name)).collect()
}

/// Its buffers serve one message after another.
#[derive(Default)]
pub struct Position {
    fields: [String; POSITION_FIELDS.len()],
    text: String,
}

impl Position {
    pub fn clear(&mut self) {
        self.text.clear();
    }

    pub fn text(&self) -> Option<&str> {
        Some(self.text.as_str()).filter(|text| text.len() > 1)
    }

    pub fn read(&mut self, input: &mut impl Input, source: &Node, roles: &[Option<usize>]) -> Decoded<()> {
        if input.is_null(source)? {
            return Ok(());
        }
        self.fields.iter_mut().for_each(String::clear);
        input.fields(
            source,
            |_| Ok(()),
            |input, at| {
                let node = &source.fields()[at].node;
                let Some(role) = roles[at] else { return input.skip(node) };
                if input.is_null(node)? {
                    return Ok(());
                }
                match input.scalar(node)? {
                    Scalar::Int(number) => self.fields[role].push_str(itoa::Buffer::new().format(number)),
                    Scalar::Text(name) if role == FILE => {
                        self.fields[role].push_str(name.rsplit('.').next().unwrap_or(name))
                    }
                    Scalar::Text(text) | Scalar::Number(text) => self.fields[role].push_str(text),
                    _ => {}
                }
                Ok(())
            },
        )?;

        let place = PLACES.into_iter().find(|place| !self.fields[place.start].is_empty()).unwrap_or(0..0);
        for (at, field) in self.fields[place].iter().enumerate() {
            self.text.extend((at > 0).then_some(':'));
            self.text.push_str(field);
        }
        self.text.push('@');
        self.text.push_str(&self.fields[TIME]);
        Ok(())
    }
}

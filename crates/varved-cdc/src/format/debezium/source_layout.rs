//! The layout of the last `source` block in JSON, by which the next one is read with few comparisons.
//!
//! The block is a third of a narrow message, and most of it is the same in every message of a table:
//!
//! ```text
//! {"version":"3.7.1.Final","connector":"postgresql","name":"shop","ts_ms":1790000000000,"db":"shop","lsn":26605584}
//! └──────────────────────────── compared as one text ────────────────────┘             └── and this ──┘
//! ```
//!
//! A block that differs anywhere else is read field by field, and becomes the new layout.

use crate::encoding::{Input, Label, Node, Wire};

/// A block as constant texts, with a value that may change after each but the last.
pub(super) struct SourceLayout {
    pub values: Vec<ChangingValue>,
    pub end: Label,
}

pub(super) struct ChangingValue {
    /// All the text since the value before.
    pub before: Label,
    /// Its index among the fields of the block's type, if the type has it.
    pub field: Option<usize>,
}

impl SourceLayout {
    /// Reads a block for its layout. `None` unless it is a JSON object.
    ///
    /// `is_constant` says of a field's name and index, and of its value as it is written, whether the next block is
    /// taken to have the same value.
    pub fn learn(
        input: &mut impl Input,
        source: &Node,
        is_constant: impl Fn(&str, Option<usize>, &[u8]) -> bool,
    ) -> Option<Self> {
        input.json().filter(|_| matches!(source.wire, Wire::Struct(_)))?;
        let mut values = Vec::new();
        let mut text_start = input.mark();
        let walked = input.entries(|input, name| {
            let value_start = input.mark();
            input.skip(source)?;
            let json = input.json().unwrap_or_default();
            let field = source.fields().iter().position(|field| field.name == name);
            if !is_constant(name, field, &json[value_start..input.mark()]) {
                values.push(ChangingValue { before: Label::new(&json[text_start..value_start]), field });
                text_start = input.mark();
            }
            Ok(())
        });
        walked.ok()?;
        Some(Self { values, end: Label::new(&input.json()?[text_start..input.mark()]) })
    }
}

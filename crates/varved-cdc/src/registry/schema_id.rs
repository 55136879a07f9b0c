//! How a record names its schema: in a header, or in a prefix of a zero byte and the id.

use varved_core::config::RegistryKind;

use crate::encoding::{DecodeError, Decoded};
use crate::records::{Record, Side};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum SchemaId {
    Confluent(u32),
    ConfluentGuid(u128),
    ApicurioGlobal(u64),
    ApicurioContent(u64),
}

impl SchemaId {
    /// The id and the datum, if the key or value is framed as Avro. A header takes precedence over a prefix.
    #[inline]
    pub fn find<'a>(kind: RegistryKind, side: Side, record: &Record<'a>) -> Decoded<Option<(Self, &'a [u8])>> {
        let (bytes, [guid, global, content]) = match side {
            Side::Key => (record.key, ["__key_schema_id", "apicurio.key.globalId", "apicurio.key.contentId"]),
            Side::Value => (record.value, ["__value_schema_id", "apicurio.value.globalId", "apicurio.value.contentId"]),
        };
        let Some(bytes) = bytes else { return Ok(None) };
        let big_endian = |bytes: &[u8]| bytes.iter().fold(0u128, |number, &byte| number << 8 | u128::from(byte));
        let id = match (record.header(guid), record.header(global), record.header(content)) {
            (Some([1, guid @ ..]), ..) if guid.len() == 16 => Self::ConfluentGuid(big_endian(guid)),
            (Some([0, id @ ..]), ..) if id.len() == 4 => Self::Confluent(big_endian(id) as u32),
            (None, Some(id), _) if matches!(id.len(), 4 | 8) => Self::ApicurioGlobal(big_endian(id) as u64),
            (None, None, Some(id)) if matches!(id.len(), 4 | 8) => Self::ApicurioContent(big_endian(id) as u64),
            (None, None, None) => {
                let Some(framed) = bytes.strip_prefix(&[0]) else { return Ok(None) };
                let width = if kind == RegistryKind::Apicurio2 { 8 } else { 4 };
                let (id, datum) =
                    framed.split_at_checked(width).ok_or_else(|| DecodeError::new("it ends within its schema's id"))?;
                let id = match kind {
                    RegistryKind::Confluent => Self::Confluent(big_endian(id) as u32),
                    RegistryKind::Apicurio2 => Self::ApicurioGlobal(big_endian(id) as u64),
                    RegistryKind::Apicurio3 => Self::ApicurioContent(big_endian(id) as u64),
                };
                return Ok(Some((id, datum)));
            }
            _ => return Err(DecodeError::new("the header that names its schema is malformed")),
        };
        Ok(Some((id, bytes)))
    }

    /// The schema's path under the registry's URL.
    pub(super) fn path(self) -> String {
        match self {
            Self::Confluent(id) => format!("schemas/ids/{id}"),
            Self::ConfluentGuid(guid) => format!("schemas/guids/{}", uuid::Uuid::from_u128(guid)),
            Self::ApicurioGlobal(id) => format!("ids/globalIds/{id}"),
            Self::ApicurioContent(id) => format!("ids/contentIds/{id}"),
        }
    }
}

//! Text that a JSON message is expected to go on with, such as a field's name.

/// Most labels are short, and then one comparison of two numbers finds them, where comparing bytes takes a call.
#[derive(Debug, Clone)]
pub(crate) struct Label {
    bytes: Box<[u8]>,
    /// The first 16 bytes, and a mask of those among them that the label has.
    head: u128,
    mask: u128,
}

const HEAD_BYTES: usize = size_of::<u128>();

impl Label {
    pub fn new(bytes: &[u8]) -> Self {
        let mut head = [0; HEAD_BYTES];
        let mut mask = [0; HEAD_BYTES];
        let length = bytes.len().min(HEAD_BYTES);
        head[..length].copy_from_slice(&bytes[..length]);
        mask[..length].fill(u8::MAX);
        Self { bytes: bytes.into(), head: u128::from_le_bytes(head), mask: u128::from_le_bytes(mask) }
    }

    /// What follows the label, if the input starts with it.
    #[inline(always)]
    pub fn strip_from<'a>(&self, input: &'a [u8]) -> Option<&'a [u8]> {
        match input.first_chunk() {
            Some(head) if self.bytes.len() <= HEAD_BYTES => {
                (u128::from_le_bytes(*head) & self.mask == self.head).then(|| &input[self.bytes.len()..])
            }
            _ => input.strip_prefix(&*self.bytes),
        }
    }
}

//! Working with Hudi's own writer: taking its tables over, handing them back, and letting Spark compact.

mod adopt;
mod hand_back;
pub(crate) mod spark;

pub use adopt::{AdoptOptions, Adopted, adopt};
pub use hand_back::{HandedBack, hand_back, plan_hand_back};

//! A downstream job: prints a table's changes as they are committed.
//!
//!     cargo run --release --example follow -- lake/shop_public_orders [SINCE]
//!
//! Each pull gives a tab-separated line for each changed key, and then `cursor INSTANT`. Pass the last cursor as
//! `SINCE` to carry on from there. A real job stores the cursor in one transaction with its results.

use std::error::Error;
use std::io::{self, BufWriter, Write};
use std::time::Duration;

use futures::TryStreamExt;
use varved::arrow::array::RecordBatch;
use varved::arrow::util::display::{ArrayFormatter, FormatOptions};
use varved::{Instant, Table};

const POLL_INTERVAL: Duration = Duration::from_millis(10);

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let location = arguments.next().ok_or("usage: follow TABLE [SINCE]")?;
    let mut cursor = match arguments.next() {
        Some(since) => since.parse::<Instant>()?,
        None => Instant::EARLIEST,
    };

    let table = Table::open(&location).await?;
    let mut out = BufWriter::new(io::stdout());
    loop {
        let mut pull = table.pull(cursor, None).await?;
        while let Some(batch) = pull.rows.try_next().await? {
            print_rows(&mut out, &batch)?;
        }
        if pull.until > cursor {
            cursor = pull.until;
            writeln!(out, "cursor {cursor}")?;
            out.flush()?;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// The columns are `_change` (`upsert` or `delete`), `_hoodie_commit_time`, and then the table's own.
fn print_rows(out: &mut impl Write, batch: &RecordBatch) -> Result<(), Box<dyn Error>> {
    let options = FormatOptions::default();
    let mut columns = Vec::new();
    for column in batch.columns() {
        columns.push(ArrayFormatter::try_new(column.as_ref(), &options)?);
    }
    for row in 0..batch.num_rows() {
        for (number, column) in columns.iter().enumerate() {
            let separator = if number == 0 { "" } else { "\t" };
            write!(out, "{separator}{}", column.value(row))?;
        }
        writeln!(out)?;
    }
    Ok(())
}

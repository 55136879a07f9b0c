//! The command line. Each command is a thin file over the library.
//!
//! Data goes to stdout, and everything else to stderr. Exit 0 is success, 1 a failure, 2 a wrong command line or config.

mod adopt;
mod alter;
mod answer;
mod clean;
mod cluster;
mod compact;
mod completions;
mod consumers;
mod dead_letters;
mod demo;
mod erase;
mod examples;
mod export;
mod files;
mod hand_back;
mod health;
mod ingest;
mod ledger;
mod locate;
mod log;
mod output;
mod progress;
mod pull;
mod read;
mod redirect;
mod restore;
mod run;
mod savepoint;
mod seek;
mod sql;
mod timeline;
mod trim;
mod upsert;
mod validate;
mod verify;

use std::process::ExitCode;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::{Error, ErrorKind, Result, Table};
use log::LogFormat;
use trim::Trim;

/// The threads that wait for a disk or for Kafka's answers, however many tables there are.
const BLOCKING_THREADS: usize = 24;

/// Turns Debezium change streams in Kafka into Apache Hudi tables.
#[derive(Parser)]
#[command(name = "varved", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// How to write the log on stderr. VARVED_LOG=varved=debug adds a line for each commit
    #[arg(long, global = true, env = "VARVED_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    #[arg(ignore_case = true, display_order = 100)]
    log_format: LogFormat,
}

#[derive(Subcommand)]
enum Command {
    /// Show it all working on an embedded broker, with nothing else installed
    Demo(demo::Demo),
    /// Run the daemon
    Run(run::Run),
    /// Feed the tables from files of saved records, in the shape of `kcat -J`
    Ingest(ingest::Ingest),
    /// Check a config, and that its brokers, topics and storage answer
    Validate(validate::Validate),
    /// Ask a running daemon whether it is alive, and exit 0 if so
    Health(health::Health),
    /// Write the rows of Parquet, CSV or JSON Lines files, also while the daemon runs
    Upsert(upsert::Upsert),
    /// Print a table's rows
    Read(read::Read),
    /// Print what changed between two instants, as one row for each key
    Pull(pull::Pull),
    /// Query the tables of a warehouse, and plain files, in SQL
    Sql(sql::Sql),
    /// List, reset or delete the named consumers of a table's pulls
    #[command(subcommand)]
    Consumers(consumers::Consumers),
    /// List a table's commits, compactions and cleans
    Timeline(timeline::Timeline),
    /// List a table's live file slices
    Files(files::Files),
    /// Find the file, commit and Kafka offset of one row
    Locate(locate::Locate),
    /// Fold every slice's logs into Parquet
    Compact(compact::Compact),
    /// Delete the files that the history no longer needs, as the daemon does by itself
    Clean(clean::Clean),
    /// Lay the rows out by some columns, so that filters on those skip files
    Cluster(cluster::Cluster),
    /// Rename, reorder or drop columns, or change the partitioning
    Alter(alter::Alter),
    /// Keep a state of a table, list those kept, or delete one
    #[command(subcommand)]
    Savepoint(savepoint::Savepoint),
    /// Bring back the rows of a savepoint or an instant, as a new commit
    Restore(restore::Restore),
    /// Copy a snapshot into a table of its own
    Export(export::Export),
    /// Move a live table to other storage, or bring it back
    #[command(subcommand)]
    Redirect(redirect::Redirect),
    /// Show where a table's ledger is, or move it between its store and PostgreSQL
    #[command(subcommand)]
    Ledger(ledger::Ledger),
    /// Take over a table that Hudi wrote
    Adopt(adopt::Adopt),
    /// Leave a table ready for Spark's writer
    HandBack(hand_back::HandBack),
    /// Remove rows and their keys from every file, history included
    Erase(erase::Erase),
    /// Check every file and row of a table
    Verify(verify::Verify),
    /// Mend what `verify` finds, as far as the ledger allows
    Repair(verify::Repair),
    /// Skip or rewind a table's Kafka offsets
    Seek(seek::Seek),
    /// Answer what a stopped table asks, where its messages cannot show what the source holds
    Answer(answer::Answer),
    /// List or replay the records that a table refused
    #[command(subcommand)]
    DeadLetters(dead_letters::DeadLetters),
    /// Print the script that lets a shell complete commands and flags
    Completions(completions::Completions),
}

#[derive(Args)]
struct TableArgument {
    /// The table's folder or URL: `<warehouse>/<name>`
    table: String,
}

impl TableArgument {
    async fn open(&self) -> Result<Table> {
        Table::open(&self.table).await
    }
}

/// Every command and flag, with its help.
fn command() -> clap::Command {
    examples::add_to(Cli::command())
}

/// Runs the command that the process was started with.
pub fn main(trim: Trim) -> ExitCode {
    let Cli { command, log_format } =
        Cli::from_arg_matches(&command().get_matches()).unwrap_or_else(|error| error.exit());
    log_format.start(if matches!(command, Command::Demo(_)) { "warn" } else { "info" });

    // These threads only wait and pass things on. The cores' work is done by `Cpu`'s.
    let workers = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2).min(4));
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .max_blocking_threads(BLOCKING_THREADS)
        .enable_all()
        .build();
    let result = runtime.map_err(Error::internal).and_then(|runtime| {
        let result = runtime.block_on(command.run(trim));
        runtime.shutdown_background();
        result
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log_format.end_with(&error);
            ExitCode::from(if error.kind() == ErrorKind::Config { 2 } else { 1 })
        }
    }
}

impl Command {
    async fn run(self, trim: Trim) -> Result<()> {
        match self {
            Self::Demo(command) => command.run().await,
            Self::Run(command) => command.run(trim).await,
            Self::Ingest(command) => command.run(trim).await,
            Self::Validate(command) => command.run().await,
            Self::Health(command) => command.run().await,
            Self::Upsert(command) => command.run().await,
            Self::Read(command) => command.run().await,
            Self::Pull(command) => command.run().await,
            Self::Sql(command) => command.run(trim).await,
            Self::Timeline(command) => command.run().await,
            Self::Files(command) => command.run().await,
            Self::Locate(command) => command.run().await,
            Self::Compact(command) => command.run().await,
            Self::Consumers(command) => command.run().await,
            Self::Clean(command) => command.run().await,
            Self::Cluster(command) => command.run().await,
            Self::Alter(command) => command.run().await,
            Self::Savepoint(command) => command.run().await,
            Self::Restore(command) => command.run().await,
            Self::Export(command) => command.run().await,
            Self::Redirect(command) => command.run().await,
            Self::Ledger(command) => command.run().await,
            Self::Adopt(command) => command.run().await,
            Self::HandBack(command) => command.run().await,
            Self::Erase(command) => command.run().await,
            Self::Verify(command) => command.run().await,
            Self::Repair(command) => command.run().await,
            Self::Seek(command) => command.run().await,
            Self::Answer(command) => command.run().await,
            Self::DeadLetters(command) => command.run().await,
            Self::Completions(command) => command.run(),
        }
    }
}

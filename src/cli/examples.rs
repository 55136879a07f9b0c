//! The examples at the end of each `--help`.

use clap::Command;

/// What it does, and what follows `varved`.
type Example = (&'static str, &'static str);

const FIRST_STEPS: &[Example] = &[
    ("See it work, with nothing else installed", "demo"),
    ("Keep tables up with their topics", "run --config varved.toml"),
    ("Print one", "read lake/orders"),
];

/// A command shows those that start with its name.
#[rustfmt::skip]
const EXAMPLES: &[Example] = &[
    ("Keep the table, to try other commands on it", "demo --dir demo"),
    ("As a service. SIGHUP reloads the tables, and SIGTERM stops it", "run --config varved.toml --log-format json"),
    ("As a scheduled job", "run --config varved.toml --until-caught-up"),
    ("Load what `kcat -C -J -e` saved", "ingest --config varved.toml records.jsonl.gz"),
    ("Check the file and its servers", "validate --config varved.toml"),
    ("Check the file alone", "validate --config varved.toml --offline"),
    ("Is the daemon on this machine alive?", "health"),
    ("Is it ready?", "health http://127.0.0.1:8480/readyz"),
    ("Make a table from a file", "upsert lake/rates rates.csv --key currency,day"),
    ("Delete a file's keys", "upsert lake/orders cancelled.parquet --delete"),
    ("Some rows", "read lake/orders --where \"region = 'eu' and total >= 100\""),
    ("An earlier state, into a file", "read lake/orders --as-of 2026-03-01T12:00:00Z --output orders.parquet"),
    ("Every row, and the --since of the next pull", "pull lake/orders --since earliest --format jsonl"),
    ("Each new commit, from where `billing` left off", "pull lake/orders --consumer billing --follow --format jsonl"),
    ("One query", "sql --warehouse lake \"SELECT region, sum(total) FROM orders GROUP BY region\""),
    ("From a file, into a file", "sql --warehouse lake --file report.sql --output report.csv"),
    ("A prompt", "sql --warehouse lake"),
    ("See where each stands", "consumers list lake/orders"),
    ("Skip all that one has not pulled", "consumers reset lake/orders billing --to latest"),
    ("Forget one", "consumers delete lake/orders billing"),
    ("Each commit, with its Kafka offsets", "timeline lake/orders --format jsonl"),
    ("The slices that a filter opens", "files lake/orders --where \"region = 'eu'\""),
    ("By a key of one column", "locate lake/orders 7"),
    ("By a key of two", "locate lake/order_items order_id:7,line:2"),
    ("Bring read-optimized readers up to date", "compact lake/orders"),
    ("List what keeping six hours of history would delete", "clean lake/orders --retain 6h --dry-run"),
    ("For filters on either column", "cluster lake/orders --by customer_id,created_at --z-order"),
    ("Rename one column and drop another", "alter lake/orders --rename note=remark --drop legacy_code"),
    ("Change the partitioning", "alter lake/orders --partition-by \"region,day(created_at)\""),
    ("Keep the present state", "savepoint create lake/orders before-migration"),
    ("See those kept", "savepoint list lake/orders"),
    ("Let one go", "savepoint delete lake/orders before-migration"),
    ("Undo all since a savepoint", "restore lake/orders --to before-migration"),
    ("Go back in time, and read the later records again", "restore lake/orders --to 2026-03-01T12:00:00Z --rewind"),
    ("Back up a savepoint", "export lake/orders s3://backup/orders --as-of before-migration"),
    ("Move a table to S3", "redirect start lake/orders s3://lake/orders"),
    ("See how far it is", "redirect status lake/orders"),
    ("Give it up", "redirect cancel lake/orders"),
    ("Bring the table back", "redirect drop lake/orders"),
    ("See where it is", "ledger show lake/orders"),
    ("Move it to PostgreSQL, with the password in PGPASSWORD", "ledger move lake/orders --to postgresql://varved@db/lake"),
    ("See what would change", "adopt s3://lake/orders --dry-run"),
    ("Take it over, once Hudi's writers have stopped", "adopt s3://lake/orders"),
    ("Once the table is out of the daemon's config", "hand-back s3://lake/orders"),
    ("Forget two customers", "erase lake/customers --key 7 12"),
    ("Exit 1 on a fault", "verify lake/orders"),
    ("See what can be mended", "repair lake/orders --dry-run"),
    ("Go on from these offsets in two partitions", "seek lake/orders --to 0:1500,1:1320"),
    ("Read the whole topic again", "seek lake/orders --earliest"),
    ("The new snapshot is of the whole table, so delete the rows that it lacks", "answer lake/orders --snapshot whole"),
    ("A null over a large value is a value that the update left alone", "answer lake/orders --large-nulls unchanged"),
    ("See why records were refused", "dead-letters list lake/orders"),
    ("Try them again with mended settings", "dead-letters replay lake/orders --config varved.toml"),
    ("For bash, once that folder exists", "completions bash > ~/.local/share/bash-completion/completions/varved"),
    ("For zsh, in a folder of $fpath", "completions zsh > ~/.zfunc/_varved"),
    ("For fish", "completions fish > ~/.config/fish/completions/varved.fish"),
];

pub fn add_to(root: Command) -> Command {
    add_below(root, "").after_help(text(FIRST_STEPS.iter()) + "\n\n`varved <COMMAND> --help` has more.")
}

/// `path` is the names down to this command, each with a space after it.
fn add_below(command: Command, path: &str) -> Command {
    command.mut_subcommands(|inner| {
        let path = format!("{path}{} ", inner.get_name());
        let own = EXAMPLES.iter().filter(|(_, line)| format!("{line} ").starts_with(&path));
        add_below(inner, &path).after_help(text(own))
    })
}

fn text<'a>(examples: impl Iterator<Item = &'a Example>) -> String {
    examples.fold("Examples:".into(), |text, (what, line)| format!("{text}\n  # {what}\n  varved {line}"))
}

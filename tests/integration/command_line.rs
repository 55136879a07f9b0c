//! The command line's manners: help, completions, the health probe, logs, closed pipes and terminals.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::{Broker, Lake, Monitor, Outcome, Server, Topic, binary};

/// How clap ends every refusal.
const WRONG_USAGE: &str = "For more information, try '--help'";

/// Each command's `--help`, by its words. The root's are none.
pub fn helps() -> BTreeMap<String, String> {
    let (lake, mut helps, mut unseen) = (Lake::new(""), BTreeMap::new(), vec![String::new()]);
    while let Some(command) = unseen.pop() {
        let help = lake.run(&format!("{command} --help")).ok();
        let heading = if command.is_empty() { "Start:" } else { "Commands:" };
        let section = help.lines().skip_while(|line| *line != heading);
        let listed =
            section.take_while(|line| !["Options:", "Arguments:"].contains(line)).filter(|line| line.starts_with("  "));
        let names = listed.filter_map(|line| line.split_whitespace().next()).filter(|name| *name != "help");
        unseen.extend(names.map(|name| format!("{command} {name}").trim().to_string()));
        helps.insert(command, help);
    }
    assert!(helps.contains_key("read") && helps.contains_key("dead-letters replay"), "{:?}", helps.keys());
    helps
}

/// Runs a script in the lake's folder, which is also its home.
fn bash(lake: &Lake, script: &str) -> Outcome {
    let binary = binary();
    let binaries = binary.parent().unwrap();
    let path = format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap());
    let mut bash = Command::new("bash");
    bash.args(["--norc", "-c", script]).current_dir(lake.path("")).env_clear();
    bash.env("PATH", path).env("HOME", lake.path("")).output().unwrap().into()
}

fn lake() -> Lake {
    let lake = Lake::new("");
    lake.ingest(Topic::new("id:int64").upsert(json!([1])).upsert(json!([2]))).ok();
    lake
}

/// Each is run where it finds no table, no config and no temporary folder, so it ends soon after it is parsed.
#[test]
fn every_command_has_examples_and_they_parse() {
    let (lake, server) = (Lake::new(""), Server::start(|_, _| (200, "ok".into())));
    bash(&lake, "rm varved.toml; mkdir -p .local/share/bash-completion/completions .zfunc .config/fish/completions")
        .ok();
    assert!(bash(&lake, "varved cluster lake/orders").stderr.contains(WRONG_USAGE));
    for (command, help) in helps() {
        let examples = help.split_once("Examples:").map_or("", |(_, examples)| examples);
        let examples = Vec::from_iter(examples.lines().map(str::trim).filter(|line| line.starts_with("varved ")));
        assert!(!examples.is_empty(), "`{command}` has no example");
        for example in examples {
            assert!(example.starts_with(&format!("varved {command}")), "{example} is no example of `{command}`");
            let local = example.replace("s3://", "bucket/").replace("postgresql://varved@db/lake", "store");
            let local = local.replace("postgresql://reader@db/shop", "source");
            let local = local.replace("http://127.0.0.1:8480", "$VARVED_HTTP__LISTEN");
            assert!(!local.contains("://"), "{example} would leave the test");
            let outcome = bash(&lake, &format!("export TMPDIR=absent VARVED_HTTP__LISTEN={}; {local}", server.url));
            let is_error = outcome.stderr.starts_with("error: ") || outcome.stderr.contains(r#""level":"ERROR""#);
            let is_parsed = is_error && !outcome.stderr.contains(WRONG_USAGE);
            assert!(outcome.code == Some(0) || is_parsed, "{example}: {}", outcome.stderr);
        }
    }
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let lake = Lake::new("");
    for (typed, offered) in [
        ("dead", "dead-letters"),
        ("hand-back --dry", "--dry-run"),
        ("dead-letters rep", "replay"),
        ("dead-letters replay --con", "--config"),
        ("read --format par", "parquet"),
    ] {
        let script = format!(
            "source <(varved completions bash); COMP_WORDS=(varved {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
             _varved varved \"${{COMP_WORDS[-1]}}\" \"${{COMP_WORDS[-2]}}\"; echo \"${{COMPREPLY[@]}}\""
        );
        assert_eq!(bash(&lake, &script).ok().trim(), offered, "after `{typed}`");
    }
    for shell in ["zsh", "fish", "elvish", "powershell"] {
        assert!(lake.run(&format!("completions {shell}")).ok().contains("until-caught-up"), "{shell}");
    }
}

#[test]
fn health_passes_only_on_a_success() {
    let lake = Lake::new("");
    let server = Server::start(|path, _| match path {
        "/healthz" => (200, "ok\n".into()),
        "/moved" => (302, String::new()),
        _ => (503, "Kafka does not answer\n".into()),
    });
    let address = server.url.trim_start_matches("http://");
    assert_eq!(lake.run(&format!("health {address}")).ok(), "ok\n");
    // The image sets this, so that the daemon listens on every interface.
    let everywhere = address.replace("127.0.0.1", "0.0.0.0");
    assert_eq!(bash(&lake, &format!("VARVED_HTTP__LISTEN={everywhere} varved health")).ok(), "ok\n");
    let proxy = Server::start(|_, _| (502, String::new()));
    assert_eq!(bash(&lake, &format!("http_proxy={} varved health {address}", proxy.url)).ok(), "ok\n");

    lake.run(&format!("health {}/readyz", server.url)).fails(1, &["/readyz answers 503: Kafka does not answer"]);
    lake.run(&format!("health {}/moved", server.url)).fails(1, &["302"]);
    let with_login = lake.run(&format!("health http://me:SECRET@{address}/readyz"));
    assert!(with_login.code == Some(1) && !with_login.stderr.contains("SECRET"), "{}", with_login.stderr);
    assert_eq!(lake.run(&format!("health ftp://{address}")).code, Some(2));
}

#[test]
fn health_gives_up_on_a_server_that_hangs() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    Lake::new("").run(&format!("health {}", silent.local_addr().unwrap())).fails(1, &["does not answer", "timed out"]);
}

/// Each line's level and message.
#[track_caller]
fn json_log(text: &str) -> Vec<String> {
    let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).expect(line));
    let lines = lines.inspect(|line| assert!(line["timestamp"].is_string(), "{line}"));
    lines.map(|line| format!("{} {}", line["level"].as_str().unwrap(), line["message"].as_str().unwrap())).collect()
}

#[test]
fn a_daemon_logs_json_and_answers_the_probe() {
    let (broker, mut topic) = (Broker::with_topics(&["t"]), Topic::new("id:int64"));
    let lake = Lake::new(&broker.config(&format!("commit_interval = \"50ms\"\n{}", Monitor::CONFIG)));
    broker.send(topic.upsert(json!([1])));
    let script = r#"
        VARVED_LOG=varved=debug varved run --config varved.toml --log-format json 2>log &
        until grep -qs committed log || ((SECONDS > 100)); do sleep 0.05; done
        varved health "$(grep -o 'http://[0-9.:]*' log)"
        kill $! && wait $!"#;
    assert_eq!(bash(&lake, script).ok(), "ok\n");
    let log = json_log(&lake.log());
    assert!(log.iter().any(|line| line.starts_with("DEBUG") && line.contains("committed")), "{log:?}");
    assert!(log.contains(&"INFO committing what is buffered, then stopping".into()), "{log:?}");
}

#[test]
fn notes_and_the_last_error_are_json_too_under_any_filter() {
    let lake = lake();
    let sound = bash(&lake, "VARVED_LOG=off VARVED_LOG_FORMAT=JSON varved verify lake/t");
    assert_eq!((sound.code, json_log(&sound.stderr)), (Some(0), vec!["INFO lake/t is sound".into()]));
    let failed = bash(&lake, "VARVED_LOG=off varved --log-format json locate lake/t 3");
    assert_eq!(
        (failed.code, json_log(&failed.stderr)),
        (Some(1), vec!["ERROR lake/t has no row with the key 3".into()])
    );
    assert_eq!(
        bash(&lake, "VARVED_LOG_FORMAT=json varved verify lake/t --log-format text").stderr,
        "lake/t is sound\n"
    );
}

fn closed_pipe() -> Stdio {
    std::io::pipe().unwrap().1.into()
}

#[test]
fn a_closed_stdout_ends_a_command_quietly() {
    let lake = lake();
    for line in [
        "--help",
        "completions bash",
        "read lake/t",
        "read lake/t --format parquet",
        "pull lake/t --since earliest",
        "pull lake/t --since earliest --follow",
        "timeline lake/t --format jsonl",
        "ledger show lake/t",
        "sql --warehouse lake VALUES(1)",
    ] {
        let outcome =
            Outcome::from(lake.command(&Vec::from_iter(line.split(' '))).stdout(closed_pipe()).output().unwrap());
        assert_eq!((outcome.code, outcome.stderr.as_str()), (Some(0), ""), "{line}");
    }
}

#[test]
fn a_closed_stderr_changes_neither_the_work_nor_the_exit_code() {
    let lake = lake();
    for (id, format) in [(3, "text"), (4, "json")] {
        lake.write("more.csv", format!("id\n{id}\n"));
        for (line, code) in [
            ("upsert lake/t more.csv", 0),
            ("ingest --config varved.toml records.jsonl", 0),
            ("compact lake/t", 0),
            ("read nowhere", 1),
            ("read", 2),
        ] {
            let mut command = lake.command(&Vec::from_iter(line.split(' ')));
            command.env("VARVED_LOG_FORMAT", format).env("VARVED_LOG", "debug").stderr(closed_pipe());
            assert_eq!(command.status().unwrap().code(), Some(code), "{line}, in {format}");
        }
    }
    assert_eq!(lake.rows(), json!([[1], [2], [3], [4]]));
}

/// util-linux's `script` gives the command a terminal.
#[cfg(target_os = "linux")]
#[test]
fn progress_shows_only_at_a_terminal_and_is_wiped() {
    const WIPE_LINE: &str = "\x1b[2K";
    let lake = lake();
    lake.write("more.csv", "id\n3\n");
    for (line, progress, left) in [
        ("upsert lake/t more.csv", " rows", "wrote 1 row(s)\r\n"),
        ("verify lake/t", "verifying", "lake/t is sound\r\n"),
        ("read lake/t --format csv", "reading", "id\r\n1\r\n2\r\n3\r\n"),
    ] {
        let screen = bash(&lake, &format!("TERM=xterm script -qec 'varved {line}' /dev/null")).ok();
        let (wiped, rest) = screen.rsplit_once(WIPE_LINE).expect(&screen);
        assert!(wiped.contains(progress) && (rest == left || rest.is_empty() && wiped.contains(left)), "{screen:?}");
        let piped = bash(&lake, &format!("TERM=xterm varved {line} 2>&1")).ok();
        assert_eq!(piped, left.replace('\r', ""));
    }
}

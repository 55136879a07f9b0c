//! The reference pages name what the code takes, no more and no less, and every link leads somewhere.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use regex::Regex;
use serde_json::{Value, json};
use varved::Config;

use crate::command_line::helps;
use crate::support::{files_in, fixture};

type Names = BTreeSet<String>;

fn page(path: &str) -> String {
    std::fs::read_to_string(fixture("..").join(path)).unwrap()
}

/// What the pattern's first group matches.
fn all(pattern: &str, text: &str) -> Names {
    Regex::new(pattern).unwrap().captures_iter(text).map(|found| found[1].into()).collect()
}

/// The rows of the tables whose first column has this title: each with its heading, its first cell, and its whole text.
fn rows<'a>(page: &'a str, title: &str) -> Vec<(&'a str, &'a str, &'a str)> {
    let (mut rows, mut heading, mut is_inside) = (Vec::new(), "", false);
    for line in page.lines() {
        heading = line.strip_prefix("## ").unwrap_or(heading);
        match line.strip_prefix("| ").and_then(|row| row.split(" | ").next()) {
            Some(first) if is_inside => rows.push((heading, first, line)),
            Some(first) => is_inside = first == title,
            None => is_inside &= line.starts_with("|-"),
        }
    }
    rows
}

#[track_caller]
fn assert_same(what: &str, code: &Names, manual: &Names) {
    let (missing, extra) = (Vec::from_iter(code.difference(manual)), Vec::from_iter(manual.difference(code)));
    assert!(missing.is_empty() && extra.is_empty(), "{what}: the manual lacks {missing:?}, and the code {extra:?}");
}

/// The keys at and below a path. serde lists a section's keys when it meets an unknown one.
fn config_keys(path: &[&str]) -> Names {
    let nest = |inner: Value, key: &&str| json!({*key: if *key == "table" { json!([inner]) } else { inner }});
    let refusal = serde_json::from_value::<Config>(path.iter().rev().fold(json!({"?": 0}), nest)).unwrap_err();
    match refusal.to_string().strip_prefix("unknown field `?`") {
        Some(known) => all(r"`(\w+)`", known).iter().flat_map(|key| config_keys(&[path, &[key]].concat())).collect(),
        None => Names::from([path.join(".")]),
    }
}

#[test]
fn the_config_reference_has_exactly_the_keys_of_the_code() {
    let mut documented = Names::new();
    for (heading, first, _) in rows(&page("docs/reference/config.md"), "Key") {
        let section = all(r"^`\[+([\w.]+)\]", heading).pop_first().map_or(String::new(), |name| name + ".");
        documented.extend(all(r"`(\w+)`", first).iter().map(|key| format!("{section}{key}")));
        documented.extend(all(r"`\[([\w.]+)\]`", first));
    }
    assert_same("keys", &config_keys(&[]), &documented);
}

#[test]
fn the_command_reference_has_exactly_the_commands_and_flags_of_the_code() {
    let (page, flags) = (page("docs/reference/commands.md"), |text| all(r"(--[a-z][a-z-]*)", text));
    let shared = |heading| -> Names {
        rows(&page, "Flag").iter().filter(|row| row.0 == heading).flat_map(|row| flags(row.1)).collect()
    };
    let mut documented = BTreeMap::from([(String::new(), shared("Every command"))]);
    for (_, first, row) in rows(&page, "Command") {
        let command = all(r"^`([a-z-]+(?: [a-z][a-z-]*)?)", first).pop_first().expect(row);
        let own = documented.entry(command).or_insert_with(|| &shared("Every command") - &flags("--version"));
        own.extend(flags(row));
        own.extend(flags("--warehouse").into_iter().filter(|_| first.contains("TABLE")));
        own.extend(shared("Output").into_iter().filter(|_| first.contains("[OUTPUT]")));
    }

    let mut helps = helps();
    helps.retain(|command, help| command.is_empty() || !help.contains("\nCommands:\n"));
    assert_same("commands", &helps.keys().cloned().collect(), &documented.keys().cloned().collect());
    for (command, help) in &helps {
        assert_same(&format!("varved {command}"), &all(r"(?m)^  (?:-\w,|   ) (--[a-z-]+)", help), &documented[command]);
    }
    let short = helps.values().flat_map(|help| all(r"(?m)^  (-\w, --[a-z-]+)", help)).collect();
    assert_same("short flags", &short, &all(r"`(-\w, --[a-z-]+)`", &page.replace("` for `", ", ")));
}

fn prose(path: &Path) -> String {
    Regex::new(r"(?s)```.*?```").unwrap().replace_all(&std::fs::read_to_string(path).unwrap(), "").into()
}

/// As GitHub makes them from the headings.
fn anchors(path: &Path) -> Names {
    let is_kept = |letter: &char| letter.is_alphanumeric() || "-_".contains(*letter);
    let anchor = |heading: &String| heading.to_lowercase().replace(' ', "-").chars().filter(is_kept).collect();
    all(r"(?m)^#+ (.*)$", &prose(path)).iter().map(anchor).collect()
}

fn pages_in(folder: &str) -> impl Iterator<Item = PathBuf> {
    files_in(&fixture("..").join(folder)).into_iter().filter(|path| path.extension().is_some_and(|it| it == "md"))
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let (mut links, mut broken) = (0, Vec::new());
    for page in ["docs", "tests", "benches"].into_iter().flat_map(pages_in).chain([fixture("../README.md")]) {
        for link in all(r"\]\(([^):]+)\)", &prose(&page)) {
            let (file, anchor) = link.split_once('#').unwrap_or((&link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists() || !(anchor.is_empty() || anchors(&target).contains(anchor)) {
                broken.push(format!("{link} in {}", page.display()));
            }
            links += 1;
        }
    }
    assert!(links > 0 && broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_readme_lists_every_page() {
    let docs = fixture("..").join("docs");
    let pages = pages_in("docs").map(|path| path.strip_prefix(&docs).unwrap().to_str().unwrap().into()).collect();
    assert_same("pages", &pages, &all(r"(?m)^\| \[.*?\]\(docs/(.*?)\)", &page("README.md")));
}

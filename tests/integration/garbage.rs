//! Seeded property tests of the decoders and the log reader: real input with random damage never makes them panic, and a
//! damaged record changes no other.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::sync::Arc;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use varved_cdc::{Decoder, Records, Registry};
use varved_core::changes::{ChangeBatch, Op};
use varved_core::config::Settings;
use varved_core::schema::text::write_json_object;
use varved_ingest::source::SavedRecord;
use varved_table::hudi::log::{BlockReader, block_length};

use crate::support::{Lake, files_in, fixture};

fn damage(random: &mut StdRng, bytes: &mut Vec<u8>) {
    const SPLINTERS: [&[u8]; 10] = [
        b"null",
        b"\"",
        b"\\u",
        b"{",
        b"[",
        b"1e999",
        b"-",
        b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
        b"\0",
        b"99999999999999999999",
    ];
    for _ in 0..random.random_range(1..4) {
        if bytes.is_empty() {
            return;
        }
        // A JSON message's payload is its last part.
        let from = if random.random_bool(0.7) { bytes.len().saturating_sub(900) } else { 0 };
        let at = random.random_range(from..bytes.len());
        let to = bytes.len().min(at + random.random_range(0..12));
        match random.random_range(0..10) {
            0 => bytes.truncate(at),
            1..5 => bytes[at] = random.random(),
            _ => drop(bytes.splice(at..to, SPLINTERS[random.random_range(0..SPLINTERS.len())].iter().copied())),
        }
    }
}

fn recorded(stream: &str, topic_ending: &str) -> Vec<SavedRecord> {
    let file = std::fs::File::open(fixture(&format!("streams/{stream}/records.jsonl.gz"))).unwrap();
    let records = BufReader::new(flate2::read::GzDecoder::new(file))
        .lines()
        .map(|line| SavedRecord::parse(line.unwrap().as_bytes()).unwrap());
    records.filter(|record| record.topic.ends_with(topic_ending)).take(500).collect()
}

/// Leaves out the zeros at the end of each decimal, since a plain `numeric` has the scale that its neighbours need.
fn without_padding(json: &str) -> String {
    let is_decimal = |text: &str| text.contains('.') && text.parse::<f64>().is_ok();
    let trim = |text| if is_decimal(text) { str::trim_end_matches(text, '0').trim_end_matches('.') } else { text };
    json.split('"').map(trim).collect::<Vec<_>>().join("\"")
}

/// What each record was decoded to.
fn decode(decoder: &Decoder, saved: &[SavedRecord]) -> Vec<(Op, String)> {
    let mut records = Records::default();
    saved.iter().for_each(|one| records.push(one.as_record()));
    let spell = |part: &ChangeBatch, row: usize| {
        let mut text = part.record_keys.value(row).to_string();
        if part.events[row].op == Op::Upsert {
            write_json_object(&mut text, &part.schema.columns, part.rows.columns(), row);
        }
        (part.events[row].op, without_padding(&text))
    };
    decoder.decode(&records).unwrap().iter().flat_map(|part| (0..part.len()).map(move |row| spell(part, row))).collect()
}

#[test]
fn a_damaged_record_changes_no_other() {
    let registry = Registry::new(&serde_json::from_str(r#"{"url": "http://127.0.0.1:1"}"#).unwrap()).unwrap();
    for file in files_in(&fixture("streams/pg-avro/schemas")) {
        registry.preload(
            file.file_stem().unwrap().to_str().unwrap().parse().unwrap(),
            &std::fs::read_to_string(&file).unwrap(),
        );
    }
    let decoder = Decoder::new(Arc::new(Settings::default()), None, Some(Arc::new(registry))).unwrap();
    for (stream, topic) in [
        ("pg-types", "samples"),
        ("pg-toast", "lists"),
        ("mysql-shop", "orders"),
        ("pg-flat", "orders"),
        ("pg-avro", "orders"),
    ] {
        let (records, mut outcomes) = (recorded(stream, topic), BTreeMap::new());
        for seed in 0..400 {
            let mut random = StdRng::seed_from_u64(seed);
            let mut three = records[random.random_range(0..records.len() - 3)..][..3].to_vec();
            let before = decode(&decoder, &three);
            let SavedRecord { key, value, .. } = &mut three[1];
            damage(&mut random, value.as_mut().filter(|_| seed % 5 > 0).or(key.as_mut()).unwrap());
            let after = decode(&decoder, &three);
            assert_eq!((after.len(), &after[0], &after[2]), (3, &before[0], &before[2]), "{stream}, seed {seed}");
            *outcomes.entry(after[1].0 == Op::Refused).or_insert(0) += 1;
        }
        assert_eq!(outcomes.len(), 2, "{stream}: some damage is refused, and some leaves a valid record");
    }
}

#[test]
fn a_damaged_log_block_is_an_error_or_a_block() {
    let lake = Lake::new("");
    lake.write(
        "varved.toml",
        "warehouse = \"lake\"\n[[table]]\ntopic_pattern = \".*\"\ncommit_records = 20\ncompact_after_commits = 0",
    );
    lake.run(&format!("ingest --config varved.toml {}", fixture("streams/pg-types/records.jsonl.gz").display())).ok();
    let mut blocks = Vec::new();
    for file in files_in(&lake.path("lake")).iter().filter(|file| file.to_str().unwrap().contains(".log.")) {
        let mut log = std::fs::read(file).unwrap();
        while !log.is_empty() {
            blocks.push(log.drain(..block_length(&log).unwrap()).collect::<Vec<u8>>());
        }
    }
    let (mut reader, mut refused) = (BlockReader::default(), 0);
    for seed in 0..1500 {
        let mut random = StdRng::seed_from_u64(seed);
        let whole = &blocks[random.random_range(0..blocks.len())];
        let mut block = whole.clone();
        damage(&mut random, &mut block);
        refused += usize::from(reader.decode(&block.into()).is_err());
        assert!(reader.decode(&whole.clone().into()).is_ok(), "seed {seed}: damage must not outlast its block");
    }
    assert!(refused > 750);
}

//! The input is a key, a zero byte and a value. It is decoded by its own schema, by `columns`, and for a private table.

#![no_main]

use std::sync::{Arc, LazyLock};

use varved_cdc::{Decoder, Record, Records};
use varved_core::config::Settings;

const COLUMNS: &str = "id bigint, region string, total decimal(10,2), day date, at timestamp, tags array<string>, m map<string,struct<a: double>>";

static DECODERS: LazyLock<[Decoder; 3]> = LazyLock::new(|| {
    let declared = Settings {
        columns: Some(COLUMNS.into()),
        partition_by: vec!["region".into()],
        ordering_field: Some("at".into()),
        ..Settings::default()
    };
    let private = Settings {
        exclude: vec!["name".into()],
        hash: vec!["email".into()],
        generated_hash_key: Some("k".into()),
        ..Settings::default()
    };
    [Settings::default(), declared, private].map(|settings| Decoder::new(Arc::new(settings), None, None).unwrap())
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut parts = input.splitn(2, |&byte| byte == 0);
    let (key, value, mut records) = (parts.next(), parts.next(), Records::default());
    // The second record takes the path for a schema that is already known.
    for offset in 0..2 {
        let headers = [("__debezium.oldkey".into(), key.unwrap_or_default().into())];
        records.push(Record { offset, key, value, headers: &headers, ..Record::default() });
    }
    for decoder in DECODERS.iter() {
        assert_eq!(decoder.decode(&records).unwrap().iter().map(|part| part.len()).sum::<usize>(), 2);
    }
});

//! The input is an Avro schema, a zero byte and a datum.

#![no_main]

use std::sync::{Arc, LazyLock};

use varved_cdc::{Decoder, Record, Records, Registry};
use varved_core::config::Settings;

static DECODER: LazyLock<(Arc<Registry>, Decoder)> = LazyLock::new(|| {
    // It is never asked: each schema is put in its cache.
    let registry = Arc::new(Registry::new(&serde_json::from_str(r#"{"url": "http://127.0.0.1:1"}"#).unwrap()).unwrap());
    let settings = Settings { key: vec!["id".into()], ..Settings::default() };
    (registry.clone(), Decoder::new(Arc::new(settings), None, Some(registry)).unwrap())
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut parts, (registry, decoder)) = (input.splitn(2, |&byte| byte == 0), &*DECODER);
    registry.preload(1, &String::from_utf8_lossy(parts.next().unwrap_or_default()));
    let mut records = Records::default();
    let value = [&[0, 0, 0, 0, 1], parts.next().unwrap_or_default()].concat();
    records.push(Record { value: Some(&value), ..Record::default() });
    assert_eq!(decoder.decode(&records).unwrap().iter().map(|part| part.len()).sum::<usize>(), 1);
});

//! Where a client can get an endpoint's rows, best first.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::{Map, Value, json};
use varved_core::Result;
use varved_core::config::{Config, FlightConfig};
use varved_table::read::{Part, Scan};

/// Flight's name for the server that the client is talking to.
const THIS_SERVER: &str = "arrow-flight-reuse-connection://?";
/// The storage options that a client needs too. No secret is among them.
const SHARED_OPTIONS: [&str; 2] = ["endpoint", "region"];

pub struct Locations {
    pub lease: Duration,
    presigns: bool,
    options: Map<String, Value>,
    topology: BTreeMap<String, String>,
    server: String,
}

/// An S3 option from the config, under any of its spellings, or else from the environment.
fn storage_option(config: &Config, name: &str) -> Option<String> {
    let is_spelling = |key: &str| key.to_lowercase().trim_start_matches("aws_").trim_end_matches("_url") == name;
    match config.storage.iter().find(|(key, _)| is_spelling(key)) {
        Some((_, value)) => Some(value.expose().to_string()),
        None => std::env::var(format!("AWS_{}", name.to_uppercase())).ok(),
    }
}

impl Locations {
    pub fn new(config: &Config, flight: &FlightConfig, own_url: Option<&String>) -> Self {
        let mut options = Map::new();
        if config.warehouse.starts_with("s3") {
            for name in SHARED_OPTIONS {
                // A URL with `@` may hold a password.
                if let Some(value) = storage_option(config, name)
                    && !value.contains('@')
                {
                    options.insert(name.into(), value.into());
                }
            }
        }
        Self {
            lease: flight.lease(),
            presigns: flight.presign,
            options,
            topology: flight.topology.clone(),
            server: flight.advertise.as_ref().or(own_url).map_or(THIS_SERVER, String::as_str).into(),
        }
    }

    /// A part has locations only if it is exactly one Parquet file's rows. To Flight, no locations mean this server.
    pub async fn of_part(&self, scan: &Scan, part: &Part) -> Result<Vec<String>> {
        let Part::Slice(_, files) = part else { return Ok(Vec::new()) };
        let [file] = &files[..] else { return Ok(Vec::new()) };
        if scan.selection.since.is_some() || !file.is_base() || file.instant < scan.state.schema_since {
            return Ok(Vec::new());
        }
        let storage = scan.table.storage();
        let url = storage.url(file.path())?;
        let signed = if self.presigns { storage.presign(file.path(), self.lease).await? } else { None };
        let described = self.data_uri(scan, json!({"format": "parquet", "location": url.as_str()}));
        Ok(vec![described, signed.unwrap_or(url).into(), self.server.clone()])
    }

    pub fn of_table(&self, scan: &Scan) -> Result<Vec<String>> {
        let url = scan.table.storage().url("")?;
        let instant = scan.until();
        let table = json!({
            "format": "hudi",
            "location": url.as_str(),
            "instant": instant,
            "options": {"as.of.instant": instant},
        });
        Ok(vec![self.data_uri(scan, table), self.server.clone()])
    }

    /// Completes a description of where the rows are, and encodes it as an RFC 2397 `data:` URI.
    fn data_uri(&self, scan: &Scan, mut description: Value) -> String {
        description["options"]["columns"] = scan.columns(false).into_iter().map(|column| column.name).collect();
        for (name, value) in &self.options {
            description["options"][name] = value.clone();
        }
        description["topology"] = json!(self.topology);
        format!("data:application/json;base64,{}", BASE64.encode(description.to_string()))
    }
}

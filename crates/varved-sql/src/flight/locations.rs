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

impl Locations {
    pub fn new(config: &Config, flight: &FlightConfig, own_url: Option<&String>) -> Self {
        let option = |name: &str| {
            let configured = config
                .storage
                .iter()
                .find(|(key, _)| key.to_lowercase().trim_start_matches("aws_").trim_end_matches("_url") == name);
            let value = configured.map(|(_, value)| value.expose().to_string());
            let value = value.or_else(|| std::env::var(format!("AWS_{}", name.to_uppercase())).ok());
            // A URL may hold a password.
            Some((
                name.to_string(),
                value.filter(|value| config.warehouse.starts_with("s3") && !value.contains('@'))?.into(),
            ))
        };
        Self {
            lease: flight.lease(),
            presigns: flight.presign,
            options: SHARED_OPTIONS.into_iter().filter_map(option).collect(),
            topology: flight.topology.clone(),
            server: flight.advertise.as_ref().or(own_url).map_or(THIS_SERVER, String::as_str).into(),
        }
    }

    /// None, which means this server, unless the part is exactly one Parquet file's rows.
    pub async fn of_part(&self, scan: &Scan, part: &Part) -> Result<Vec<String>> {
        let Part::Slice(_, files) = part else { return Ok(Vec::new()) };
        let [file] = &files[..] else { return Ok(Vec::new()) };
        if scan.selection.since.is_some() || !file.is_base() || file.instant < scan.state.schema_since {
            return Ok(Vec::new());
        }
        let storage = scan.table.storage();
        let url = storage.url(file.path())?;
        let signed = if self.presigns { storage.presign(file.path(), self.lease).await? } else { None };
        let described = self.described(scan, json!({"format": "parquet", "location": url.as_str()}));
        Ok(vec![described, signed.unwrap_or(url).into(), self.server.clone()])
    }

    pub fn of_table(&self, scan: &Scan) -> Result<Vec<String>> {
        let (url, instant) = (scan.table.storage().url("")?, scan.until());
        let table = json!({"format": "hudi", "location": url.as_str(), "instant": instant, "options": {"as.of.instant": instant}});
        Ok(vec![self.described(scan, table), self.server.clone()])
    }

    /// As an RFC 2397 URI.
    fn described(&self, scan: &Scan, mut description: Value) -> String {
        description["options"]["columns"] = scan.columns(false).into_iter().map(|column| column.name).collect();
        for (name, value) in &self.options {
            description["options"][name] = value.clone();
        }
        description["topology"] = json!(self.topology);
        format!("data:application/json;base64,{}", BASE64.encode(description.to_string()))
    }
}

//! Fetches a schema from Confluent's registry. A schema with references is asked for again, with those put in place.

use serde_json::Value;
use varved_core::{Error, Result};

use super::{Registry, Request, no_such_schema};
use crate::encoding::{DecodeError, Decoded, Node, avro_schema};

impl Registry {
    pub(super) async fn fetch_from_confluent(&self, Request { id, subject }: &Request) -> Result<Decoded<Node>> {
        // A topic's name has only characters that a URL allows.
        let mut path = match subject {
            Some(subject) => format!("{}?subject={subject}", id.path()),
            None => id.path(),
        };
        let mut is_resolved = false;
        loop {
            let Some(body) = self.get(&path).await? else { return Ok(Err(no_such_schema(&id.path()))) };
            let reply: Value = serde_json::from_str(&body)
                .map_err(|_| Error::unavailable(format!("{} does not answer with JSON", self.url)))?;
            if !is_resolved && reply["references"].as_array().is_some_and(|references| !references.is_empty()) {
                path += if subject.is_some() { "&format=resolved" } else { "?format=resolved" };
                is_resolved = true;
                continue;
            }
            return match (reply["schema"].as_str(), reply["schemaType"].as_str().unwrap_or("AVRO")) {
                (Some(schema), "AVRO") => Ok(avro_schema::parse(schema)),
                (Some(_), other) => Ok(Err(DecodeError::new(format!("its schema is {other}, and only Avro is read")))),
                (None, _) => Err(Error::unavailable(format!(
                    "{} does not answer as Confluent's registry does; set `registry.kind`",
                    self.url
                ))),
            };
        }
    }
}

//! Schema registries, and how a message names its schema in each.
//!
//! Only the registry's own word that it has no such schema makes a dead letter. Any other failure is waited out, even a
//! 404, which a proxy or a wrong path gives too.

mod apicurio;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lru::LruCache;
use reqwest::{StatusCode, Url};
use serde_json::Value;
use tokio::time::Instant;
use varved_core::config::{RegistryConfig, RegistryKind};
use varved_core::env::{Backoff, Env, lock};
use varved_core::error::with_causes;
use varved_core::{Error, Result};

use crate::encoding::{DecodeError, Decoded, Node, avro_schema};
use crate::format::debezium::framing::Side;
use crate::records::{Record, Records};

/// Far more than one chunk of records can name.
const CACHED_SCHEMAS: usize = 100_000;
/// A schema that was absent is asked for again after this long.
const ABSENCE_HOLDS: Duration = Duration::from_secs(10);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SchemaId {
    Confluent(u32),
    ConfluentGuid(u128),
    ApicurioGlobal(u64),
    ApicurioContent(u64),
}

impl SchemaId {
    /// The id and the datum, if the key or value is framed as Avro. A header comes first, and then a prefix.
    #[inline]
    pub fn find<'a>(kind: RegistryKind, side: Side, record: &Record<'a>) -> Decoded<Option<(Self, &'a [u8])>> {
        let (bytes, [guid, global, content]) = match side {
            Side::Key => (record.key, ["__key_schema_id", "apicurio.key.globalId", "apicurio.key.contentId"]),
            Side::Value => (record.value, ["__value_schema_id", "apicurio.value.globalId", "apicurio.value.contentId"]),
        };
        let Some(bytes) = bytes else { return Ok(None) };
        let number = |bytes: &[u8]| bytes.iter().fold(0u128, |number, &byte| number << 8 | u128::from(byte));
        let id = match (record.header(guid), record.header(global), record.header(content)) {
            (Some([1, guid @ ..]), ..) if guid.len() == 16 => Self::ConfluentGuid(number(guid)),
            (Some([0, id @ ..]), ..) if id.len() == 4 => Self::Confluent(number(id) as u32),
            (None, Some(id), _) if matches!(id.len(), 4 | 8) => Self::ApicurioGlobal(number(id) as u64),
            (None, None, Some(id)) if matches!(id.len(), 4 | 8) => Self::ApicurioContent(number(id) as u64),
            (None, None, None) => {
                let Some(framed) = bytes.strip_prefix(&[0]) else { return Ok(None) };
                let width = if kind == RegistryKind::Apicurio2 { 8 } else { 4 };
                let (id, datum) =
                    framed.split_at_checked(width).ok_or_else(|| DecodeError::new("it ends within its schema's id"))?;
                let id = match kind {
                    RegistryKind::Confluent => Self::Confluent(number(id) as u32),
                    RegistryKind::Apicurio2 => Self::ApicurioGlobal(number(id) as u64),
                    RegistryKind::Apicurio3 => Self::ApicurioContent(number(id) as u64),
                };
                return Ok(Some((id, datum)));
            }
            _ => return Err(DecodeError::new("the header that names its schema is malformed")),
        };
        Ok(Some((id, bytes)))
    }

    fn path(self) -> String {
        match self {
            Self::Confluent(id) => format!("schemas/ids/{id}"),
            Self::ConfluentGuid(guid) => format!("schemas/guids/{}", uuid::Uuid::from_u128(guid)),
            Self::ApicurioGlobal(id) => format!("ids/globalIds/{id}"),
            Self::ApicurioContent(id) => format!("ids/contentIds/{id}"),
        }
    }
}

pub struct Registry {
    kind: RegistryKind,
    client: reqwest::Client,
    /// It has no password.
    url: String,
    login: Option<(String, Option<String>)>,
    schemas: Mutex<LruCache<Request, Answer>>,
}

/// A schema to ask the registry for.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Request {
    id: SchemaId,
    /// Each of Confluent's contexts counts its ids from 1, and the registry finds the context by the subject.
    subject: Option<String>,
}

impl Request {
    fn new(id: SchemaId, topic: &str, side: Side) -> Self {
        let ending = if side == Side::Key { "key" } else { "value" };
        let has_subject = matches!(id, SchemaId::Confluent(_)) && !topic.is_empty();
        Self { id, subject: has_subject.then(|| format!("{topic}-{ending}")) }
    }
}

/// What the registry said of a schema, and when.
type Answer = (Decoded<Arc<Node>>, Instant);

/// A client that trusts the system's certificates, and those in a file.
pub fn http_client(ca_file: Option<&str>) -> Result<reqwest::Client> {
    let mut builder = reqwest::Client::builder().timeout(REQUEST_TIMEOUT);
    if let Some(path) = ca_file {
        let bad = |cause: &dyn std::fmt::Display| Error::config(format!("cannot use the `ca_file` {path}: {cause}"));
        let certificates = reqwest::Certificate::from_pem_bundle(&std::fs::read(path).map_err(|error| bad(&error))?)
            .map_err(|error| bad(&error))?;
        if certificates.is_empty() {
            return Err(bad(&"it holds no PEM certificate"));
        }
        builder = builder.tls_certs_merge(certificates);
    }
    builder.build().map_err(|error| Error::config(format!("cannot set up HTTP: {}", with_causes(&error))))
}

impl Registry {
    pub fn new(config: &RegistryConfig) -> Result<Self> {
        let url = Url::parse(config.url.expose()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url = url.ok_or_else(|| Error::config("`registry.url` is no http:// or https:// URL"))?;
        let unescape = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
        let username =
            config.username.clone().or_else(|| Some(unescape(url.username())).filter(|name| !name.is_empty()));
        let password =
            config.password.as_ref().map(|secret| secret.expose().to_string()).or_else(|| url.password().map(unescape));
        if username.is_none() && password.is_some() {
            return Err(Error::config("`registry.password` has no use without `registry.username`"));
        }
        let _ = (url.set_username(""), url.set_password(None));
        Ok(Self {
            kind: config.kind,
            client: http_client(config.ca_file.as_deref())?,
            url: url.as_str().trim_end_matches('/').into(),
            login: username.map(|name| (name, password)),
            schemas: Mutex::new(LruCache::unbounded()),
        })
    }

    pub fn kind(&self) -> RegistryKind {
        self.kind
    }

    /// A schema that [`Self::fetch_for`] has asked for.
    pub(super) fn schema(&self, id: SchemaId, topic: &str, side: Side) -> Decoded<Arc<Node>> {
        let known = lock(&self.schemas).get(&Request::new(id, topic, side)).map(|(schema, _)| schema.clone());
        known.unwrap_or_else(|| Err(DecodeError::new(format!("its schema, {}, was not fetched", id.path()))))
    }

    /// Returns once the registry has answered for every schema that these records of a topic name.
    pub(super) async fn fetch_for(&self, env: &Env, topic: &str, records: &Records) {
        let mut distinct = BTreeSet::new();
        for record in records.iter() {
            for side in [Side::Key, Side::Value] {
                if let Ok(Some((id, _))) = SchemaId::find(self.kind, side, &record) {
                    distinct.insert((id, side));
                }
            }
        }
        for (id, side) in distinct {
            let request = Request::new(id, topic, side);
            let mut backoff = Backoff::default();
            while !lock(&self.schemas)
                .get(&request)
                .is_some_and(|(schema, asked)| schema.is_ok() || asked.elapsed() < ABSENCE_HOLDS)
            {
                match self.fetch(&request).await {
                    Ok(schema) => self.remember(request.clone(), schema.map(Arc::new)),
                    Err(error) => {
                        tracing::warn!("waiting for the schema registry: {error}");
                        backoff.wait(env).await;
                    }
                }
            }
        }
    }

    /// Gives a decoder that has no topic a schema without asking for it, for tests and fuzzing.
    pub fn preload(&self, id: u32, avro_schema: &str) {
        self.remember(
            Request { id: SchemaId::Confluent(id), subject: None },
            avro_schema::parse(avro_schema).map(Arc::new),
        );
    }

    fn remember(&self, request: Request, schema: Decoded<Arc<Node>>) {
        let mut schemas = lock(&self.schemas);
        schemas.put(request, (schema, Instant::now()));
        if schemas.len() > CACHED_SCHEMAS {
            schemas.pop_lru();
        }
    }

    /// Checks that it is the registry that answers, and accepts the login.
    pub async fn check(&self) -> Result<()> {
        let id =
            if self.kind == RegistryKind::Confluent { SchemaId::Confluent(1) } else { SchemaId::ApicurioGlobal(1) };
        self.fetch(&Request { id, subject: None }).await.map(drop)
    }

    async fn fetch(&self, request: &Request) -> Result<Decoded<Node>> {
        match request.id {
            SchemaId::Confluent(_) | SchemaId::ConfluentGuid(_) => self.fetch_from_confluent(request).await,
            SchemaId::ApicurioGlobal(_) | SchemaId::ApicurioContent(_) => self.fetch_from_apicurio(request.id).await,
        }
    }

    async fn fetch_from_confluent(&self, Request { id, subject }: &Request) -> Result<Decoded<Node>> {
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

    /// `None` if the registry says that there is no such thing.
    async fn get(&self, path: &str) -> Result<Option<String>> {
        let url = format!("{}/{path}", self.url);
        let mut request = self.client.get(&url);
        if let Some((username, password)) = &self.login {
            request = request.basic_auth(username, password.as_ref());
        }
        let failed = |error: reqwest::Error| {
            Error::unavailable(format!("cannot reach {url}: {}", with_causes(&error.without_url())))
        };
        let response = request.send().await.map_err(failed)?;
        let (status, body) = (response.status(), response.text().await.map_err(failed)?);
        match status {
            StatusCode::OK => Ok(Some(body)),
            StatusCode::NOT_FOUND if is_registrys_absence(&body) => Ok(None),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(Error::unavailable(format!(
                "{url} answers {status}; check `registry.username` and `registry.password`"
            ))),
            _ => Err(Error::unavailable(format!("{url} answers {status}; check `registry.url`"))),
        }
    }
}

fn no_such_schema(path: &str) -> DecodeError {
    DecodeError::new(format!("the registry has no schema at {path}"))
}

/// Whether the body of a 404 is a registry's word that it lacks a schema. Both kinds answer a wrong path in other words.
fn is_registrys_absence(body: &str) -> bool {
    /// For a subject, a version and a schema.
    const CONFLUENT: [i64; 3] = [40401, 40402, 40403];
    const APICURIO: [&str; 3] = ["ArtifactNotFoundException", "VersionNotFoundException", "ContentNotFoundException"];
    let error: Value = serde_json::from_str(body).unwrap_or_default();
    CONFLUENT.iter().any(|code| error["error_code"] == *code) || APICURIO.iter().any(|name| error["name"] == *name)
}

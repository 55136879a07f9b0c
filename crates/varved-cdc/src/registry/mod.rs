//! A client for schema registries, which caches every answer.
//!
//! Only the registry's own answer that it has no such schema makes a dead letter. Any other failure is waited out, even
//! a 404, which a proxy or a wrong path gives too.

mod apicurio;
mod confluent;
mod schema_id;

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
use crate::records::{Records, Side};
pub(crate) use schema_id::SchemaId;

/// Far more than one chunk of records can name.
const CACHED_SCHEMAS: usize = 100_000;
/// A schema that was absent or unusable is asked for again after this long.
const RETRY_FAILED_AFTER: Duration = Duration::from_secs(10);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

/// A schema registry, which all tables share.
pub struct Registry {
    kind: RegistryKind,
    client: reqwest::Client,
    /// The URL without its login, so that errors can quote it.
    url: String,
    login: Option<Login>,
    schemas: Mutex<LruCache<Request, Answer>>,
}

struct Login {
    username: String,
    password: Option<String>,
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
struct Answer {
    schema: Decoded<Arc<Node>>,
    received_at: Instant,
}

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
        // These fail only for a URL without a host, which HTTP does not allow.
        let _ = url.set_username("");
        let _ = url.set_password(None);
        Ok(Self {
            kind: config.kind,
            client: http_client(config.ca_file.as_deref())?,
            url: url.as_str().trim_end_matches('/').into(),
            login: username.map(|username| Login { username, password }),
            schemas: Mutex::new(LruCache::unbounded()),
        })
    }

    pub(crate) fn kind(&self) -> RegistryKind {
        self.kind
    }

    /// A schema that [`Self::fetch_for`] has asked for.
    pub(crate) fn schema(&self, id: SchemaId, topic: &str, side: Side) -> Decoded<Arc<Node>> {
        let known = lock(&self.schemas).get(&Request::new(id, topic, side)).map(|answer| answer.schema.clone());
        known.unwrap_or_else(|| Err(DecodeError::new(format!("its schema, {}, was not fetched", id.path()))))
    }

    /// Returns once the registry has answered for every schema that these records of a topic name.
    pub(crate) async fn fetch_for(&self, env: &Env, topic: &str, records: &Records) {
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
            while !self.has_answer(&request) {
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

    fn has_answer(&self, request: &Request) -> bool {
        let mut schemas = lock(&self.schemas);
        schemas
            .get(request)
            .is_some_and(|answer| answer.schema.is_ok() || answer.received_at.elapsed() < RETRY_FAILED_AFTER)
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
        schemas.put(request, Answer { schema, received_at: Instant::now() });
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

    /// The outer error is an outage to wait out. The inner one makes dead letters of the schema's records.
    async fn fetch(&self, request: &Request) -> Result<Decoded<Node>> {
        match request.id {
            SchemaId::Confluent(_) | SchemaId::ConfluentGuid(_) => self.fetch_from_confluent(request).await,
            SchemaId::ApicurioGlobal(_) | SchemaId::ApicurioContent(_) => self.fetch_from_apicurio(request.id).await,
        }
    }

    /// `None` if the registry says that there is no such thing.
    async fn get(&self, path: &str) -> Result<Option<String>> {
        let url = format!("{}/{path}", self.url);
        let mut request = self.client.get(&url);
        if let Some(Login { username, password }) = &self.login {
            request = request.basic_auth(username, password.as_ref());
        }
        let failed = |error: reqwest::Error| {
            Error::unavailable(format!("cannot reach {url}: {}", with_causes(&error.without_url())))
        };
        let response = request.send().await.map_err(failed)?;
        let status = response.status();
        let body = response.text().await.map_err(failed)?;
        match status {
            StatusCode::OK => Ok(Some(body)),
            StatusCode::NOT_FOUND if reports_missing_schema(&body) => Ok(None),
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

/// Whether the body of a 404 is a registry's report that it lacks a schema. A wrong path gives another body.
fn reports_missing_schema(body: &str) -> bool {
    /// For a subject, a version and a schema.
    const CONFLUENT: [i64; 3] = [40401, 40402, 40403];
    const APICURIO: [&str; 3] = ["ArtifactNotFoundException", "VersionNotFoundException", "ContentNotFoundException"];
    let error: Value = serde_json::from_str(body).unwrap_or_default();
    CONFLUENT.iter().any(|code| error["error_code"] == *code) || APICURIO.iter().any(|name| error["name"] == *name)
}

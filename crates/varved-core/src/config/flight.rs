//! The config's `[flight]`: where the Arrow Flight server listens, and who may use it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use serde::Deserialize;

use super::http::listen_address;
use super::{Secret, Span, deserializers, reject_first};
use crate::Result;

/// The longest that S3 lets a presigned URL live.
const LONGEST_LEASE: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FlightConfig {
    listen: String,
    #[serde(rename = "token", deserialize_with = "deserializers::secrets")]
    pub tokens: Vec<Secret>,
    allow_anonymous: bool,
    pub tls_cert: Option<String>,
    pub tls_key: Option<String>,
    pub advertise: Option<String>,
    pub presign: bool,
    lease: Option<Span>,
    query_timeout: Option<Span>,
    pub topology: BTreeMap<String, String>,
}

impl FlightConfig {
    pub fn address(&self) -> Result<SocketAddr> {
        listen_address(&self.listen, "flight", 8815)
    }

    /// How long a Flight endpoint stays valid.
    pub fn lease(&self) -> Duration {
        self.lease.map_or(Duration::from_secs(15 * 60), |span| span.0)
    }

    /// How long a query may work. The time that its client takes to read does not count.
    pub fn query_timeout(&self) -> Duration {
        self.query_timeout.map_or(Duration::from_secs(60), |span| span.0)
    }

    pub(super) fn check(&self) -> Result<()> {
        reject_first(&[
            (
                !self.address()?.ip().is_loopback() && self.tokens.is_empty() && !self.allow_anonymous,
                "`flight.listen` lets other machines read every table; set a `token`, or `allow_anonymous = true`",
            ),
            (
                self.allow_anonymous && !self.tokens.is_empty(),
                "`flight.allow_anonymous` and `token` are both set; keep one",
            ),
            (
                !self.tokens.iter().all(Secret::is_valid_token),
                "a `flight.token` must be ASCII without spaces, and not empty",
            ),
            (self.tls_cert.is_some() != self.tls_key.is_some(), "`flight.tls_cert` and `tls_key` need each other"),
            (
                self.advertise.as_ref().is_some_and(|url| !url.starts_with("grpc") || url::Url::parse(url).is_err()),
                "`flight.advertise` must be a URL such as \"grpc+tls://lake.example.com:8815\"",
            ),
            (!(Duration::from_secs(1)..=LONGEST_LEASE).contains(&self.lease()), "`flight.lease` must be from 1s to 7d"),
            (self.query_timeout().is_zero(), "`flight.query_timeout` must be longer than zero"),
        ])
    }
}

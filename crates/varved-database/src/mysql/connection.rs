//! Connecting to MySQL. A URL takes `ssl-mode` and `ssl-ca`, as the `mysql` client does.

use std::path::PathBuf;
use std::time::Duration;

use mysql_async::{Conn, DriverError, OptsBuilder, SslOpts};
use percent_encoding::percent_decode_str;
use tokio::time::timeout;
use url::Url;
use varved_core::{Error, Result};

use super::{MySql, failure};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const KEEPALIVE: Duration = Duration::from_secs(30);
const DEFAULT_PORT: u16 = 3306;

/// Debezium sends a `timestamp` in UTC, and a `char` without its padding.
/// A sort looks only at the start of a long key unless told otherwise, and a locked table must not hold up the others.
const SESSION: [&str; 4] = [
    "SET NAMES utf8mb4",
    "SET max_sort_length = 32768, sort_buffer_size = 4194304, lock_wait_timeout = 10",
    "SET time_zone = '+00:00', sql_mode = '', autocommit = 1",
    "SET SESSION TRANSACTION READ ONLY",
];

impl MySql {
    pub async fn connect(text: &str) -> Result<Self> {
        let url = Url::parse(text).map_err(|_| Error::config("the source's URL cannot be parsed"))?;
        let host = url.host_str().ok_or_else(|| Error::config("the source's URL has no host"))?;
        let port = url.port().unwrap_or(DEFAULT_PORT);
        let shown_url = format!("{}://{}@{host}:{port}{}", url.scheme(), url.username(), url.path());
        let decoded = |part: &str| {
            Some(percent_decode_str(part).decode_utf8_lossy().into_owned()).filter(|part| !part.is_empty())
        };
        let options = OptsBuilder::default()
            .ip_or_hostname(host.trim_matches(['[', ']']))
            .tcp_port(port)
            .prefer_socket(false)
            .tcp_keepalive(Some(KEEPALIVE))
            .user(decoded(url.username()))
            .pass(url.password().and_then(decoded).or_else(|| std::env::var("MYSQL_PWD").ok()))
            .db_name(decoded(url.path().trim_start_matches('/')))
            .init(SESSION.into());
        let tls = Tls::of(&url)?;
        let connect = async {
            match Conn::new(options.clone().ssl_opts(tls.options)).await {
                Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer)) if tls.is_optional => {
                    Conn::new(options).await
                }
                connected => connected,
            }
        };
        let connected = timeout(CONNECT_TIMEOUT, connect).await;
        let connected = connected.map_err(|_| Error::unavailable(format!("the source {shown_url} does not answer")))?;
        Ok(Self { connection: connected.map_err(|error| failure(&shown_url, error))?, shown_url })
    }
}

struct Tls {
    options: Option<SslOpts>,
    /// Whether a server that has no TLS will do.
    is_optional: bool,
}

impl Tls {
    fn of(url: &Url) -> Result<Self> {
        let mut mode = None;
        let mut root_file = None;
        for (name, value) in url.query_pairs() {
            match name.to_lowercase().replace(['-', '_'], "").as_str() {
                "sslmode" => mode = Some(value.to_lowercase().replace('-', "_")),
                "sslca" => root_file = Some(PathBuf::from(&*value)),
                _ => {
                    return Err(Error::config(format!(
                        "the source's URL has `{name}`, but MySQL's takes only `ssl-mode` and `ssl-ca`"
                    )));
                }
            }
        }
        let mode = mode.unwrap_or_else(|| if root_file.is_some() { "verify_ca" } else { "preferred" }.into());
        let verifying = || {
            let roots = match root_file {
                Some(file) => vec![file.into()],
                None => {
                    rustls_native_certs::load_native_certs().certs.iter().map(|root| root.to_vec().into()).collect()
                }
            };
            SslOpts::default().with_disable_built_in_roots(true).with_root_certs(roots)
        };
        let options = match mode.as_str() {
            "disabled" => None,
            "preferred" | "required" => {
                Some(SslOpts::default().with_danger_accept_invalid_certs(true).with_danger_skip_domain_validation(true))
            }
            "verify_ca" => Some(verifying().with_danger_skip_domain_validation(true)),
            "verify_identity" => Some(verifying()),
            _ => {
                return Err(Error::config(
                    "`ssl-mode` must be disabled, preferred, required, verify_ca or verify_identity",
                ));
            }
        };
        Ok(Self { options, is_optional: mode == "preferred" })
    }
}

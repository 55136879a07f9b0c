//! `varved health` probes a running daemon, for container images that have no curl.

use std::time::Duration;

use clap::Args;
use url::{Host, Url};
use varved_core::error::with_causes;

use super::ConfigFile;
use super::output::print_line;
use crate::{Error, Result};

/// Shorter than the image's health check allows, so that Docker records the reason for a failure.
const TIMEOUT: Duration = Duration::from_secs(4);
const DEFAULT_ADDRESS: &str = "127.0.0.1:8480";
const SHOWN_LETTERS: usize = 200;

#[derive(Args)]
pub struct Health {
    /// The daemon's `[http] listen` address, or a URL. The path defaults to /healthz [default: the config's, or 127.0.0.1:8480]
    #[arg(env = "VARVED_HTTP__LISTEN", value_parser = probe_url)]
    url: Option<Url>,
    #[command(flatten)]
    config: ConfigFile,
}

fn probe_url(text: &str) -> Result<Url, &'static str> {
    const WRONG: &str = "give an address such as 127.0.0.1:8480, or an http:// or https:// URL";
    let whole = if text.contains("://") { text.into() } else { format!("http://{text}") };
    let mut url = Url::parse(&whole).ok().filter(|url| matches!(url.scheme(), "http" | "https")).ok_or(WRONG)?;
    // A daemon that listens on every interface is asked on loopback.
    let loopback = match url.host() {
        Some(Host::Ipv4(address)) if address.is_unspecified() => Some("127.0.0.1"),
        Some(Host::Ipv6(address)) if address.is_unspecified() => Some("[::1]"),
        _ => None,
    };
    if loopback.is_some() {
        url.set_host(loopback).map_err(|_| WRONG)?;
    }
    if url.path() == "/" {
        url.set_path("/healthz");
    }
    Ok(url)
}

impl Health {
    fn url(&self) -> Result<Url> {
        if let Some(url) = &self.url {
            return Ok(url.clone());
        }
        let address = match self.config.load()? {
            Some(config) => {
                config.http.ok_or_else(|| Error::config("the config has no `[http]` to ask"))?.address()?.to_string()
            }
            None => DEFAULT_ADDRESS.into(),
        };
        probe_url(&address).map_err(Error::config)
    }

    pub async fn run(self) -> Result<()> {
        let url = self.url()?;
        let place = format!("{}{}", url.origin().ascii_serialization(), url.path());
        let failed = |error: reqwest::Error| {
            Error::unavailable(format!("{place} does not answer: {}", with_causes(&error.without_url())))
        };
        let mut client =
            reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).timeout(TIMEOUT);
        if url.scheme() == "http" {
            // Loading the system's certificates takes longer than the probe, and fails where there are none.
            client = client.tls_certs_only([]);
        }
        let mut reply = client.build().map_err(failed)?.get(url).send().await.map_err(failed)?;
        let start = reply.chunk().await.map_err(failed)?.unwrap_or_default();
        let answer: String =
            String::from_utf8_lossy(&start).chars().filter(|letter| !letter.is_control()).take(SHOWN_LETTERS).collect();
        if !reply.status().is_success() {
            return Err(Error::unavailable(format!("{place} answers {}: {answer}", reply.status().as_u16())));
        }
        print_line(answer)
    }
}

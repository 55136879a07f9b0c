//! The config's `[http]`: where the status server listens, and who may use it.

use std::net::SocketAddr;

use serde::Deserialize;

use super::{Secret, deserializers};
use crate::{Error, Result};

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HttpConfig {
    listen: String,
    #[serde(default, rename = "token", deserialize_with = "deserializers::secrets")]
    pub tokens: Vec<Secret>,
    #[serde(default)]
    allow_anonymous: bool,
}

impl HttpConfig {
    pub fn address(&self) -> Result<SocketAddr> {
        listen_address(&self.listen, "http", 8480)
    }

    pub fn check(&self) -> Result<()> {
        if !self.address()?.ip().is_loopback() && self.tokens.is_empty() && !self.allow_anonymous {
            return Err(Error::config(
                "`http.listen` lets other machines read the status; set a `token` (or VARVED_HTTP__TOKEN), or `allow_anonymous = true`",
            ));
        }
        if self.allow_anonymous && !self.tokens.is_empty() {
            return Err(Error::config("`http.allow_anonymous` and `token` are both set; keep one"));
        }
        if !self.tokens.iter().all(Secret::is_valid_token) {
            return Err(Error::config("an `http.token` must be ASCII without spaces, and not empty"));
        }
        Ok(())
    }
}

pub(super) fn listen_address(text: &str, section: &str, usual_port: u16) -> Result<SocketAddr> {
    text.replace("localhost:", "127.0.0.1:").parse().map_err(|_| {
        Error::config(format!("`{section}.listen` must be an address and a port, such as \"127.0.0.1:{usual_port}\""))
    })
}

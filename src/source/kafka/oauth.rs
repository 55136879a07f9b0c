//! Tokens for SASL/OAUTHBEARER: from a file that something else keeps fresh, or by OAuth 2's client-credentials grant.

use std::sync::Arc;
use std::time::Duration;

use rdkafka::consumer::BaseConsumer;
use serde::Deserialize;

use super::native;
use crate::cdc::http_client;
use crate::config::OauthConfig;
use crate::env::{Backoff, Env};
use crate::error::{Error, Result, with_causes};

/// For a token that does not say. It is renewed at half of this.
const ASSUMED_LIFE: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
struct Token {
    access_token: String,
    expires_in: Option<u32>,
}

pub fn check(config: &OauthConfig) -> Result<()> {
    match (&config.token_file, &config.token_url, &config.client_id, &config.client_secret) {
        (Some(_), None, None, None) if config.scope.is_none() && config.ca_file.is_none() => Ok(()),
        (None, Some(_), Some(_), Some(_)) => http_client(config.ca_file.as_deref()).map(drop),
        _ => Err(Error::config(
            "`[kafka.oauth]` takes either `token_file` alone, or `token_url`, `client_id` and `client_secret`",
        )),
    }
}

/// Gives the clients a new token, and returns how long until they need the next.
pub async fn renew(config: &OauthConfig, env: &Env, clients: &[Arc<BaseConsumer>]) -> Result<Duration> {
    let token = fetch(config).await?;
    let life = token.expires_in.map_or(ASSUMED_LIFE, |seconds| Duration::from_secs(seconds.max(1).into()));
    let expires_ms = env.clock.now_ms() + life.as_millis() as i64;
    let text = token.access_token.trim();
    if text.is_empty() || !clients.iter().all(|client| native::set_token(client, text, expires_ms)) {
        return Err(Error::input("the OAuth token is empty, or has characters that a bearer token cannot"));
    }
    Ok(life / 2)
}

pub async fn keep_renewing(config: OauthConfig, env: Arc<Env>, clients: Vec<Arc<BaseConsumer>>, mut wait: Duration) {
    loop {
        tokio::time::sleep(wait).await;
        let mut backoff = Backoff::default();
        wait = loop {
            match renew(&config, &env, &clients).await {
                Ok(wait) => break wait,
                Err(error) => tracing::warn!("waiting for a new OAuth token: {error}"),
            }
            backoff.wait(&env).await;
        };
    }
}

async fn fetch(config: &OauthConfig) -> Result<Token> {
    let (Some(url), Some(id), Some(secret)) = (&config.token_url, &config.client_id, &config.client_secret) else {
        let path = config.token_file.as_deref().unwrap_or_default();
        let text = tokio::fs::read_to_string(path)
            .await
            .map_err(|error| Error::input(format!("cannot read the `token_file` {path}: {error}")))?;
        return Ok(Token { access_token: text, expires_in: None });
    };
    let fields =
        [("grant_type", "client_credentials")].into_iter().chain(config.scope.as_deref().map(|scope| ("scope", scope)));
    let form = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
    let request = http_client(config.ca_file.as_deref())?.post(url.expose()).basic_auth(id, Some(secret.expose()));
    let request = request.header("content-type", "application/x-www-form-urlencoded").body(form);
    let failed = |error: reqwest::Error| {
        Error::unavailable(format!("`kafka.oauth.token_url` gives no token: {}", with_causes(&error.without_url())))
    };
    let body = request
        .send()
        .await
        .and_then(reqwest::Response::error_for_status)
        .map_err(failed)?
        .bytes()
        .await
        .map_err(failed)?;
    serde_json::from_slice(&body)
        .map_err(|_| Error::unavailable("`kafka.oauth.token_url` answers without an `access_token`"))
}

//! Who may read the status. A token comes as a bearer token, or from a browser as the password of any user.

use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use varved_core::config::Secret;

use super::Server;

/// Makes a browser ask for the password, and then send it with the page's own requests.
const CHALLENGE: &str = "Basic realm=\"varved\", charset=\"UTF-8\"";

/// If the config has a token, refuses the requests that do not give it.
pub(super) async fn require(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let given = request.headers().get(header::AUTHORIZATION).and_then(token_in);
    if server.has_login() && !given.is_some_and(|given| is_known(&server.tokens, &given)) {
        let advice = "give the config's `http.token` as the password, or send `Authorization: Bearer <token>`\n";
        return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, CHALLENGE)], advice).into_response();
    }
    let mut response = next.run(request).await;
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

fn token_in(authorization: &HeaderValue) -> Option<String> {
    let (scheme, value) = authorization.to_str().ok()?.split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(value.trim().into()),
        "basic" => {
            let login = String::from_utf8(STANDARD.decode(value.trim()).ok()?).ok()?;
            let (_user, password) = login.split_once(':')?;
            Some(password.into())
        }
        _ => None,
    }
}

fn is_known(tokens: &[Secret], given: &str) -> bool {
    tokens.iter().any(|token| verify_slices_are_equal(token.expose().as_bytes(), given.as_bytes()).is_ok())
}

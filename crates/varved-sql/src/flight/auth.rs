//! Who may call. A token comes as a bearer token, or as the password of any user, which is all that some tools can
//! send.

use aws_lc_rs::constant_time::verify_slices_are_equal;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use tonic::metadata::MetadataMap;
use tonic::{Request, Status};
use varved_core::config::Secret;

pub const HEADER: &str = "authorization";

pub fn token_in(headers: &MetadataMap) -> Option<String> {
    let (scheme, value) = headers.get(HEADER)?.to_str().ok()?.split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(value.trim().into()),
        "basic" => {
            let login = STANDARD_NO_PAD.decode(value.trim().trim_end_matches('=')).ok()?;
            Some(str::from_utf8(&login).ok()?.split_once(':')?.1.into())
        }
        _ => None,
    }
}

pub fn admit(tokens: &[Secret], request: Request<()>) -> Result<Request<()>, Status> {
    if tokens.is_empty() {
        return Ok(request);
    }
    let is_known = |given: &str| {
        tokens.iter().any(|token| verify_slices_are_equal(token.expose().as_bytes(), given.as_bytes()).is_ok())
    };
    match token_in(request.metadata()) {
        Some(given) if is_known(&given) => Ok(request),
        Some(_) => Err(Status::unauthenticated("the token is wrong")),
        None => Err(Status::unauthenticated("send the header `authorization: Bearer <token>`")),
    }
}

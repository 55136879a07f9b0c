//! Logging in as a role of AWS, which STS lets another login assume for a while.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use object_store::aws::{AwsAuthorizer, AwsCredential, AwsCredentialProvider};
use object_store::client::{HttpClient, HttpConnector, HttpRequest, ReqwestConnector};
use object_store::{ClientOptions, CredentialProvider};
use reqwest::Method;
use reqwest::header::{CONTENT_TYPE, HeaderValue};
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::time::Instant;
use url::form_urlencoded;
use varved_core::error::with_causes;
use varved_core::{Error, Result};

/// A session is renewed this long before it ends, so that whatever it has signed is still good on arrival.
const RENEWAL_MARGIN: Duration = Duration::from_secs(300);
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// The regions whose hosts do not end in `amazonaws.com`, by the start of their names.
const OTHER_DOMAINS: [(&str, &str); 6] = [
    ("cn-", "amazonaws.com.cn"),
    ("eusc-", "amazonaws.eu"),
    ("us-iso-", "c2s.ic.gov"),
    ("us-isob-", "sc2s.sgov.gov"),
    ("us-isof-", "csp.hci.ic.gov"),
    ("eu-isoe-", "cloud.adc-e.uk"),
];

/// The URL at which AWS offers a service in a region.
pub fn aws_endpoint(service: &str, region: &str) -> String {
    let other = OTHER_DOMAINS.iter().find(|(start, _)| region.starts_with(start));
    format!("https://{service}.{region}.{}", other.map_or("amazonaws.com", |(_, domain)| domain))
}

/// A role, as a profile names it.
#[derive(Debug, Clone)]
pub(super) struct Role {
    pub arn: String,
    pub session_name: String,
    pub external_id: Option<String>,
    pub duration: Duration,
}

/// The credentials of a role, which are fetched on first use and renewed in time.
#[derive(Debug)]
pub(super) struct AssumedRole {
    role: Role,
    /// The login that may assume the role.
    source: AwsCredentialProvider,
    region: String,
    endpoint: String,
    client: HttpClient,
    session: Mutex<Option<Session>>,
}

#[derive(Debug)]
struct Session {
    credential: Arc<AwsCredential>,
    ends: Instant,
}

/// The parts of STS's answers that count, whether it grants the role or not.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Answer {
    assume_role_result: Option<Granted>,
    error: Refusal,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Granted {
    credentials: Keys,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Keys {
    access_key_id: String,
    secret_access_key: String,
    session_token: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Refusal {
    code: String,
    message: String,
}

impl AssumedRole {
    pub fn new(role: Role, source: AwsCredentialProvider, region: &str, endpoint: Option<&str>) -> Result<Self> {
        let endpoint = endpoint.map_or_else(|| aws_endpoint("sts", region), String::from);
        let options = ClientOptions::new().with_allow_http(endpoint.starts_with("http://")).with_timeout(CALL_TIMEOUT);
        let client = ReqwestConnector::default().connect(&options).map_err(Error::config)?;
        Ok(Self { role, source, region: region.into(), endpoint, client, session: Mutex::default() })
    }

    async fn assume(&self) -> Result<Session> {
        let failed = |error: &dyn std::error::Error| Error::unavailable(with_causes(error));
        let source = self.source.get_credential().await.map_err(|error| failed(&error))?;
        let mut request = HttpRequest::new(self.form().into());
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.endpoint.parse().map_err(Error::config)?;
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/x-www-form-urlencoded"));
        AwsAuthorizer::new(&source, "sts", &self.region)
            .try_authorize(&mut request, None)
            .map_err(|error| failed(&error))?;

        let ends = Instant::now() + self.role.duration;
        let response = self.client.execute(request).await.map_err(|error| failed(&error))?;
        let status = response.status();
        let xml = response.into_body().bytes().await.map_err(|error| failed(&error))?;
        let Answer { assume_role_result, error } = quick_xml::de::from_reader(&xml[..]).unwrap_or_default();
        let refused = || Error::input(format!("status {status}, {}: {:.500}", error.code, error.message));
        let Keys { access_key_id, secret_access_key, session_token } =
            assume_role_result.ok_or_else(refused)?.credentials;
        let credential =
            AwsCredential { key_id: access_key_id, secret_key: secret_access_key, token: Some(session_token) };
        Ok(Session { credential: Arc::new(credential), ends })
    }

    fn form(&self) -> String {
        let Role { arn, session_name, external_id, duration } = &self.role;
        form_urlencoded::Serializer::new(String::new())
            .extend_pairs([
                ("Action", "AssumeRole"),
                ("Version", "2011-06-15"),
                ("RoleArn", arn),
                ("RoleSessionName", session_name),
            ])
            .append_pair("DurationSeconds", &duration.as_secs().to_string())
            .extend_pairs(external_id.iter().map(|id| ("ExternalId", id)))
            .finish()
    }
}

#[async_trait]
impl CredentialProvider for AssumedRole {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut session = self.session.lock().await;
        if let Some(current) = session.as_ref().filter(|current| Instant::now() + RENEWAL_MARGIN < current.ends) {
            return Ok(current.credential.clone());
        }
        let failed = |error: Error| {
            let cause = format!("cannot assume the role {} at {}: {error}", self.role.arn, self.endpoint);
            object_store::Error::Generic { store: "STS", source: cause.into() }
        };
        match self.assume().await.map_err(failed) {
            Ok(renewed) => Ok(session.insert(renewed).credential.clone()),
            // A session that could not be renewed serves until it ends, and the next call tries again.
            Err(error) => {
                let unexpired = session.as_ref().filter(|current| Instant::now() + CALL_TIMEOUT < current.ends);
                unexpired.map(|current| current.credential.clone()).ok_or(error)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use object_store::StaticCredentialProvider;

    use super::*;

    #[tokio::test]
    async fn a_session_that_cannot_be_renewed_serves_until_it_ends() {
        let keys = |id: &str| AwsCredential { key_id: id.into(), secret_key: "secret".into(), token: None };
        let role = Role { arn: "arn".into(), session_name: "s".into(), external_id: None, duration: RENEWAL_MARGIN };
        let source = Arc::new(StaticCredentialProvider::new(keys("own")));
        let assumed = AssumedRole::new(role, source, "north", Some("http://127.0.0.1/ no URL")).unwrap();
        let ending_in = |left| Some(Session { credential: Arc::new(keys("assumed")), ends: Instant::now() + left });

        *assumed.session.lock().await = ending_in(RENEWAL_MARGIN);
        assert_eq!(assumed.get_credential().await.unwrap().key_id, "assumed");
        *assumed.session.lock().await = ending_in(Duration::ZERO);
        assert!(assumed.get_credential().await.unwrap_err().to_string().contains("cannot assume the role arn"));
    }
}

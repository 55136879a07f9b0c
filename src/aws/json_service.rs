//! Calls to an AWS service that speaks JSON: a signed `POST /`, whose `X-Amz-Target` header names the call.

use std::time::Duration;

use object_store::ClientOptions;
use object_store::aws::{AwsAuthorizer, AwsCredentialProvider};
use object_store::client::{HttpClient, HttpConnector, HttpRequest, ReqwestConnector};
use reqwest::header::{CONTENT_TYPE, HeaderValue};
use reqwest::{Method, StatusCode};
use serde_json::Value;
use url::Url;
use varved_core::error::with_causes;
use varved_core::{Error, ErrorKind, Result};
use varved_table::storage::aws_endpoint;

use super::{Login, no_login};

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_MESSAGE_CHARS: usize = 500;

pub struct JsonService {
    /// The service's name in signatures and in its hosts.
    name: &'static str,
    /// What comes before a call's name in `X-Amz-Target`.
    target_prefix: &'static str,
    region: String,
    endpoint: Url,
    credentials: AwsCredentialProvider,
    client: HttpClient,
}

/// What a service that has answered made of a call.
#[must_use]
pub enum Outcome {
    Answered(Value),
    /// `exception` is AWS's name for the cause, such as `EntityNotFoundException`.
    Refused {
        exception: String,
        error: Error,
    },
}

impl Outcome {
    pub fn answer(self) -> Result<Value> {
        match self {
            Self::Answered(answer) => Ok(answer),
            Self::Refused { error, .. } => Err(error),
        }
    }

    /// Returns `None` for this exception, which the caller expects.
    pub fn unless(self, expected: &str) -> Result<Option<Value>> {
        match self {
            Self::Refused { exception, .. } if exception == expected => Ok(None),
            outcome => outcome.answer().map(Some),
        }
    }
}

impl JsonService {
    /// Without an `endpoint`, it takes the one that AWS's own clients would.
    pub fn glue(login: Login, endpoint: Option<&str>) -> Result<Self> {
        let name = "glue";
        let Login { credentials, region } = login;
        let endpoint = endpoint.map_or_else(|| default_endpoint(name, &region), String::from);
        let is_bare = |url: &Url| {
            matches!(url.scheme(), "http" | "https") && url.username().is_empty() && url.password().is_none()
        };
        let endpoint = Url::parse(&endpoint).ok().filter(is_bare).ok_or_else(|| {
            Error::config("`endpoint` must be a URL such as \"https://glue.eu-west-1.amazonaws.com\", with no login")
        })?;
        let options = ClientOptions::new().with_allow_http(endpoint.scheme() == "http").with_timeout(CALL_TIMEOUT);
        let client = ReqwestConnector::default().connect(&options).map_err(Error::config)?;
        Ok(Self { name, target_prefix: "AWSGlue", region, endpoint, credentials, client })
    }

    pub fn endpoint(&self) -> &str {
        self.endpoint.as_str().trim_end_matches('/')
    }

    /// Makes a call once. It fails only if no answer comes.
    pub async fn call(&self, call: &str, body: Value) -> Result<Outcome> {
        let failed = |error: &dyn std::error::Error| {
            Error::unavailable(format!("{} does not answer `{call}`: {}", self.endpoint(), with_causes(error)))
        };
        let request = self.signed_request(call, &body).await?;
        let response = self.client.execute(request).await.map_err(|error| failed(&error))?;
        let status = response.status();
        let bytes = response.into_body().bytes().await.map_err(|error| failed(&error))?;
        match serde_json::from_slice::<Value>(&bytes) {
            Ok(answer) if status.is_success() && answer.is_object() => Ok(Outcome::Answered(answer)),
            _ if status.is_success() && bytes.is_empty() => Ok(Outcome::Answered(Value::Null)),
            answer => Ok(self.refusal(call, status, &answer.unwrap_or_default())),
        }
    }

    async fn signed_request(&self, call: &str, body: &Value) -> Result<HttpRequest> {
        let credential = self.credentials.get_credential().await.map_err(no_login)?;
        let target = HeaderValue::try_from(format!("{}.{call}", self.target_prefix)).map_err(Error::internal)?;
        let mut request = HttpRequest::new(body.to_string().into());
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.endpoint.as_str().parse().map_err(Error::config)?;
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/x-amz-json-1.1"));
        request.headers_mut().insert("x-amz-target", target);
        AwsAuthorizer::new(&credential, self.name, &self.region).try_authorize(&mut request, None).map_err(no_login)?;
        Ok(request)
    }

    /// AWS answers most failures with status 400, so only the exception's name tells whether another try may help.
    fn refusal(&self, call: &str, status: StatusCode, answer: &Value) -> Outcome {
        // The name may have a namespace before it and a URL after it: `aws.glue#ThrottlingException:http://…`.
        let spelled = answer["__type"].as_str().unwrap_or_default();
        let qualified = spelled.split_once(':').map_or(spelled, |(name, _)| name);
        let exception = qualified.rsplit_once('#').map_or(qualified, |(_, name)| name);
        let kind = match exception {
            "ConcurrentModificationException" | "AlreadyExistsException" | "EntityNotFoundException" => {
                ErrorKind::Conflict
            }
            "ThrottlingException"
            | "OperationTimeoutException"
            | "ResourceNotReadyException"
            | "ExpiredTokenException" => ErrorKind::Unavailable,
            _ if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => ErrorKind::Unavailable,
            _ => ErrorKind::Input,
        };
        let message = answer["Message"].as_str().or(answer["message"].as_str());
        let reason = match message {
            None if exception.is_empty() => format!("status {status}, and no answer of AWS's"),
            message => {
                format!("{exception}: {}", message.unwrap_or_default()).chars().take(MAX_MESSAGE_CHARS).collect()
            }
        };
        let error = Error::new(kind, format!("{} refused `{call}`: {reason}", self.endpoint()));
        Outcome::Refused { exception: exception.into(), error }
    }
}

fn default_endpoint(service: &str, region: &str) -> String {
    let variables = [format!("AWS_ENDPOINT_URL_{}", service.to_ascii_uppercase()), "AWS_ENDPOINT_URL".into()];
    if let Some(url) = variables.iter().filter_map(|name| std::env::var(name).ok()).find(|url| !url.is_empty()) {
        return url;
    }
    aws_endpoint(service, region)
}

//! From a path or URL to a store.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::AmazonS3Builder;
use object_store::aws::{AmazonS3ConfigKey, AwsCredentialProvider};
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::signer::Signer;
use object_store::{ObjectStore, RetryConfig};
use url::Url;
use varved_core::config::Secret;
use varved_core::{Error, Result};

use super::aws_role::AssumedRole;
use super::options::S3Options;
use super::options::{for_azure, for_google, for_s3};
use super::{Storage, local};

/// The region that `object_store` assumes too.
const DEFAULT_REGION: &str = "us-east-1";

impl Storage {
    /// Opens a folder, or an `s3://`, `gs://` or `az://` URL. The options override the environment.
    pub fn open(location: &str, options: &BTreeMap<String, Secret>) -> Result<Self> {
        let bad =
            |cause: &dyn std::fmt::Display| Error::config(format!("cannot use the location `{location}`: {cause}"));
        if !location.contains("://") {
            return Self::on_disk(location, location.as_ref(), options);
        }
        let url = Url::parse(location).map_err(|error| bad(&error))?;
        let store = match url.scheme() {
            "file" => {
                return Self::on_disk(location, &url.to_file_path().map_err(|()| bad(&"it names a host"))?, options);
            }
            "s3" | "s3a" => s3_builder(for_s3(options)?)?.with_url(location).build().map(store_and_signer),
            "gs" => {
                let mut builder = GoogleCloudStorageBuilder::new().with_url(location).with_retry(retries());
                for (key, value) in for_google(options)? {
                    builder = builder.with_config(key, value);
                }
                builder.build().map(store_and_signer)
            }
            "az" | "abfs" | "abfss" => {
                let mut builder = MicrosoftAzureBuilder::new().with_url(location).with_retry(retries());
                for (key, value) in for_azure(options)? {
                    builder = builder.with_config(key, value);
                }
                builder.build().map(store_and_signer)
            }
            _ => return Err(bad(&"give a folder, or an s3://, gs:// or az:// URL")),
        };
        let root = Path::from_url_path(url.path()).map_err(|error| bad(&error))?;
        let (store, signer) = store.map_err(|error| bad(&error))?;
        Ok(Self { root, signer: Some(signer), options: Arc::new(options.clone()), ..Self::new(store, location) })
    }

    /// Opens another location. It shares this one's client if both are in one bucket, and this one's options if both
    /// are in the same kind of store.
    pub fn elsewhere(&self, location: &str) -> Result<Self> {
        if !self.is_local()
            && let Ok(here) = self.url("")
            && let Ok(there) = Url::parse(location)
            && here.scheme() == there.scheme()
            && here.authority() == there.authority()
        {
            let root = Path::from_url_path(there.path()).map_err(Error::config)?;
            return Ok(Self { root, location: location.into(), ..self.clone() });
        }
        let scheme = |location: &str| location.split_once("://").map(|(scheme, _)| scheme.to_string());
        let options = if scheme(&self.location) == scheme(location) { &*self.options } else { &BTreeMap::new() };
        Ok(Self::open(location, options)?.with_metrics(self.metrics.clone()))
    }

    fn on_disk(location: &str, path: &std::path::Path, options: &BTreeMap<String, Secret>) -> Result<Self> {
        if let Some(name) = options.keys().next() {
            return Err(Error::config(format!(
                "`storage.{name}` has no use with the local folder `{location}`; remove it"
            )));
        }
        let bad = |cause: &dyn std::fmt::Display| Error::config(format!("cannot use the folder `{location}`: {cause}"));
        let folder = local::absolute(path).map_err(|error| bad(&error))?;
        let root = Path::from_absolute_path(&folder).map_err(|error| bad(&error))?;
        let store = Arc::new(LocalFileSystem::new().with_fsync(true));
        Ok(Self { root, local_folder: Some(Arc::new(folder)), ..Self::new(store, location) })
    }
}

fn store_and_signer(store: impl ObjectStore + Signer) -> (Arc<dyn ObjectStore>, Arc<dyn Signer>) {
    let store = Arc::new(store);
    (store.clone(), store)
}

/// Retries are short, so that an outage soon shows in the log, and a put cannot land long after it was given up.
fn retries() -> RetryConfig {
    RetryConfig { max_retries: 3, retry_timeout: Duration::from_secs(30), ..Default::default() }
}

fn s3_builder(S3Options { options, roles }: S3Options) -> Result<AmazonS3Builder> {
    let mut builder = AmazonS3Builder::new().with_retry(retries());
    for (key, value) in &options {
        builder = builder.with_config(*key, value);
    }
    let region = region_in(&options).unwrap_or(DEFAULT_REGION);
    // MinIO and its like serve STS at their one endpoint. An endpoint of Amazon's, as for FIPS or a VPC, serves only S3.
    let general = options.get(&AmazonS3ConfigKey::Endpoint).filter(|endpoint| !endpoint.contains(".amazonaws."));
    let sts = options.get(&AmazonS3ConfigKey::StsEndpoint).or(general);
    for role in roles {
        let assumed = AssumedRole::new(role, credentials_of(builder.clone())?, region, sts.map(String::as_str))?;
        builder = builder.with_credentials(Arc::new(assumed));
    }
    Ok(builder)
}

fn region_in(options: &HashMap<AmazonS3ConfigKey, String>) -> Option<&str> {
    options.get(&AmazonS3ConfigKey::Region).or(options.get(&AmazonS3ConfigKey::DefaultRegion)).map(String::as_str)
}

fn credentials_of(builder: AmazonS3Builder) -> Result<AwsCredentialProvider> {
    // `object_store` hands out credentials only from a store. This one is never sent a request.
    let store = builder.with_bucket_name("unused").build();
    Ok(store.map_err(|error| Error::config(format!("cannot log in to AWS: {error}")))?.credentials().clone())
}

/// The login that S3 would be opened with, for AWS's other services.
pub struct AwsLogin {
    pub credentials: AwsCredentialProvider,
    /// The region of the options, the environment or the profile, if one of them has one.
    pub region: Option<String>,
}

impl AwsLogin {
    /// `options` are as for a folder in S3. `region` overrides theirs. Nothing is fetched yet.
    pub fn new(options: &BTreeMap<String, Secret>, region: Option<&str>) -> Result<Self> {
        let mut s3 = for_s3(options)?;
        s3.options.extend(region.map(|region| (AmazonS3ConfigKey::Region, region.into())));
        let region = region_in(&s3.options).map(String::from);
        Ok(Self { credentials: credentials_of(s3_builder(s3)?)?, region })
    }
}

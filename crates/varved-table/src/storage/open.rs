//! From a path or URL to a store.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::signer::Signer;
use object_store::{ObjectStore, RetryConfig};
use url::Url;
use varved_core::config::Secret;
use varved_core::{Error, Result};

use super::options::{for_azure, for_google, for_s3};
use super::{Storage, local};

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
            "s3" | "s3a" => {
                let builder = AmazonS3Builder::new().with_url(location).with_retry(retries());
                for_s3(options)?
                    .into_iter()
                    .fold(builder, |builder, (key, value)| builder.with_config(key, value))
                    .build()
                    .map(shared)
            }
            "gs" => {
                let builder = GoogleCloudStorageBuilder::new().with_url(location).with_retry(retries());
                for_google(options)?
                    .into_iter()
                    .fold(builder, |builder, (key, value)| builder.with_config(key, value))
                    .build()
                    .map(shared)
            }
            "az" | "abfs" | "abfss" => {
                let builder = MicrosoftAzureBuilder::new().with_url(location).with_retry(retries());
                for_azure(options)?
                    .into_iter()
                    .fold(builder, |builder, (key, value)| builder.with_config(key, value))
                    .build()
                    .map(shared)
            }
            _ => return Err(bad(&"give a folder, or an s3://, gs:// or az:// URL")),
        };
        let root = Path::from_url_path(url.path()).map_err(|error| bad(&error))?;
        let (store, signer) = store.map_err(|error| bad(&error))?;
        Ok(Self { root, signer: Some(signer), options: Arc::new(options.clone()), ..Self::new(store, location) })
    }

    /// Opens another place. This one's options serve if both are in the same kind of store.
    pub fn elsewhere(&self, location: &str) -> Result<Self> {
        let scheme = |location: &str| location.split_once("://").map(|(scheme, _)| scheme.to_string());
        match (self.url(""), Url::parse(location)) {
            (Ok(here), Ok(there))
                if !self.is_local() && here.scheme() == there.scheme() && here.authority() == there.authority() =>
            {
                let root = Path::from_url_path(there.path()).map_err(Error::config)?;
                Ok(Self { root, location: location.into(), ..self.clone() })
            }
            _ if scheme(&self.location) == scheme(location) => Self::open(location, &self.options),
            _ => Self::open(location, &BTreeMap::new()),
        }
        .map(|there| there.with_metrics(self.metrics.clone()))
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

fn shared(store: impl ObjectStore + Signer) -> (Arc<dyn ObjectStore>, Arc<dyn Signer>) {
    let store = Arc::new(store);
    (store.clone(), store)
}

/// Short, so that an outage soon shows in the log, and so that a put cannot land long after it was given up.
fn retries() -> RetryConfig {
    RetryConfig { max_retries: 3, retry_timeout: Duration::from_secs(30), ..Default::default() }
}

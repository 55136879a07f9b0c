//! The config's `[hive]`: the metastore in which tables are registered.

use serde::Deserialize;
use url::Url;

use super::deserializers;
use crate::{Error, Result};

const DEFAULT_PORT: u16 = 9083;

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HiveConfig {
    /// The metastore's servers, with commas between them.
    #[serde(deserialize_with = "deserializers::joined")]
    uri: String,
    database: Option<String>,
}

impl HiveConfig {
    /// Each server as `host:port`. There is at least one.
    pub fn addresses(&self) -> Result<Vec<String>> {
        let address = |uri: &str| {
            let url = Url::parse(uri.trim()).ok().filter(|url| url.scheme() == "thrift")?;
            let has_login = !url.username().is_empty() || url.password().is_some();
            let is_bare = !has_login && matches!(url.path(), "" | "/") && url.query().is_none();
            if !is_bare {
                return None;
            }
            Some(format!("{}:{}", url.host_str()?, url.port().unwrap_or(DEFAULT_PORT)))
        };
        self.uri.split(',').map(address).collect::<Option<_>>().ok_or_else(|| {
            Error::config("`hive.uri` must be such as \"thrift://metastore:9083\", or a list of those, with no login")
        })
    }

    /// The database's name in lower case, as the metastore keeps it.
    pub fn database(&self) -> String {
        self.database.as_deref().unwrap_or("default").to_ascii_lowercase()
    }

    pub(super) fn check(&self) -> Result<()> {
        let database = self.database();
        if database.is_empty() || !database.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
            return Err(Error::config("`hive.database` must be a name of letters, digits and `_`"));
        }
        self.addresses().map(drop)
    }
}

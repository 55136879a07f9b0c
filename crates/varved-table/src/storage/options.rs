//! A store's options, from the config and from the environment.
//!
//! The config wins. To replace the variable of the same name is not enough for that, since `object_store` ranks some
//! options above others: `AWS_ENDPOINT_URL_S3` beats `endpoint`, and a key in the environment beats a role in the
//! config.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::str::FromStr;

use object_store::ClientConfigKey::AllowHttp;
use object_store::aws::AmazonS3ConfigKey as S3;
use object_store::azure::AzureConfigKey as Azure;
use object_store::gcp::GoogleConfigKey as Google;
use varved_core::config::Secret;
use varved_core::{Error, Result};

use super::aws_profile::Profile;
use super::aws_role::Role;

type Options<K> = HashMap<K, String>;

/// The options of each way to log in.
const S3_LOGINS: &[&[S3]] = &[
    &[S3::AccessKeyId, S3::SecretAccessKey, S3::Token],
    &[S3::WebIdentityTokenFile, S3::RoleArn],
    &[S3::ContainerCredentialsRelativeUri],
    &[S3::ContainerCredentialsFullUri, S3::ContainerAuthorizationTokenFile],
    &[S3::SkipSignature],
];
const AZURE_LOGINS: &[&[Azure]] = &[
    &[
        Azure::FabricTokenServiceUrl,
        Azure::FabricWorkloadHost,
        Azure::FabricSessionToken,
        Azure::FabricClusterIdentifier,
    ],
    &[Azure::Token],
    &[Azure::AccessKey],
    &[Azure::FederatedTokenFile],
    &[Azure::ClientSecret],
    &[Azure::SasKey],
    &[Azure::UseAzureCli],
    &[Azure::ObjectId, Azure::MsiResourceId],
    &[Azure::SkipSignature],
];
const GOOGLE_LOGINS: &[&[Google]] = &[
    &[Google::ServiceAccount],
    &[Google::ServiceAccountKey],
    &[Google::ApplicationCredentials],
    &[Google::BearerToken],
    &[Google::SkipSignature],
];

pub(super) struct S3Options {
    pub options: Options<S3>,
    /// The roles that are assumed in turn, starting from the login of `options`.
    pub roles: Vec<Role>,
}

pub(super) fn for_s3(config: &BTreeMap<String, Secret>) -> Result<S3Options> {
    let mut sources = Sources::<S3>::read(config, "AWS_")?;
    sources.prefer_given_login(S3_LOGINS);
    sources.overrule(S3::Endpoint, S3::S3Endpoint);
    sources.overrule(S3::DefaultRegion, S3::Region);
    // A session's token is only good with that session's key.
    sources.overrule(S3::SecretAccessKey, S3::Token);
    let is_login_given = S3_LOGINS.iter().any(|login| sets_any(&sources.given, login));
    let mut options = sources.merged();

    let has_login = is_login_given || sets_any(&options, &[S3::AccessKeyId, S3::SecretAccessKey, S3::SkipSignature]);
    let roles = if has_login { Vec::new() } else { add_profile(&mut options)? };
    allow_given_http(&mut options, &[S3::S3Endpoint, S3::Endpoint], S3::Client(AllowHttp), config);
    Ok(S3Options { options, roles })
}

/// As in Amazon's own tools, a profile comes before the role of the container or of the machine. Returns the roles
/// that it assumes.
fn add_profile(options: &mut Options<S3>) -> Result<Vec<Role>> {
    let named = Profile::named_in_environment();
    if named.is_none() && options.contains_key(&S3::WebIdentityTokenFile) {
        return Ok(Vec::new());
    }
    let Some(profile) = Profile::read(named.as_deref())? else { return Ok(Vec::new()) };
    let Some(login) = profile.login()? else {
        let has_other_login = S3_LOGINS.iter().any(|login| sets_any(options, login));
        return if named.is_none() || has_other_login { Ok(Vec::new()) } else { Err(profile.unusable("has no keys")) };
    };
    if let Some(own) = login.options {
        options.retain(|key, _| !S3_LOGINS.iter().any(|login| login.contains(key)));
        options.extend(own);
    }
    if !sets_any(options, &[S3::Region, S3::DefaultRegion])
        && let Some(region) = profile.get("region")
    {
        options.insert(S3::Region, region.into());
    }
    if !sets_any(options, &[S3::Endpoint, S3::S3Endpoint])
        && let Some(url) = profile.endpoint()?
    {
        options.insert(S3::Endpoint, url.into());
    }
    Ok(login.roles)
}

pub(super) fn for_azure(config: &BTreeMap<String, Secret>) -> Result<Options<Azure>> {
    let mut sources = Sources::<Azure>::read(config, "AZURE_")?;
    if let Ok(url) = std::env::var("IDENTITY_ENDPOINT") {
        sources.inherited.insert(Azure::MsiEndpoint, url);
    }
    sources.prefer_given_login(AZURE_LOGINS);
    if AZURE_LOGINS.iter().any(|login| sets_any(&sources.given, login)) {
        sources.inherited.remove(&Azure::CredentialType);
    }
    sources.overrule(Azure::Endpoint, Azure::UseEmulator);
    sources.overrule(Azure::UseFabricEndpoint, Azure::Endpoint);
    let mut options = sources.merged();
    allow_given_http(&mut options, &[Azure::Endpoint], Azure::Client(AllowHttp), config);
    Ok(options)
}

pub(super) fn for_google(config: &BTreeMap<String, Secret>) -> Result<Options<Google>> {
    let mut sources = Sources::<Google>::read(config, "GOOGLE_")?;
    if let Ok(path) = std::env::var("SERVICE_ACCOUNT") {
        sources.inherited.entry(Google::ServiceAccount).or_insert(path);
    }
    sources.prefer_given_login(GOOGLE_LOGINS);
    let mut options = sources.merged();
    allow_given_http(&mut options, &[Google::BaseUrl], Google::Client(AllowHttp), config);
    Ok(options)
}

struct Sources<K> {
    /// The options from the config, or from the library's caller.
    given: Options<K>,
    /// The options from the environment.
    inherited: Options<K>,
}

impl<K: FromStr + Eq + Hash + Copy> Sources<K> {
    fn read(config: &BTreeMap<String, Secret>, prefix: &str) -> Result<Self> {
        let mut given = Options::new();
        for (name, value) in config {
            let unknown = |_| Error::config(format!("`storage.{name}` is no option of this kind of store"));
            given.insert(name.parse().map_err(unknown)?, value.expose().into());
        }
        let mut inherited = Options::new();
        // Sorted, so that of two names for one option the same always wins.
        for (name, value) in BTreeMap::from_iter(std::env::vars_os()) {
            if let Some(name) = name.to_str()
                && let Some(value) = value.to_str()
                && name.starts_with(prefix)
                && !value.is_empty()
                && let Ok(key) = name.to_ascii_lowercase().parse()
            {
                inherited.insert(key, value.into());
            }
        }
        Ok(Self { given, inherited })
    }

    /// Ignores the variable for `rival` if the config sets `option`.
    fn overrule(&mut self, option: K, rival: K) {
        if sets_any(&self.given, &[option]) {
            self.inherited.remove(&rival);
        }
    }

    /// If the config chooses a way to log in, the environment can complete it, but cannot choose another.
    fn prefer_given_login(&mut self, logins: &[&[K]]) {
        let (chosen, others): (Vec<&[K]>, Vec<&[K]>) = logins.iter().partition(|login| sets_any(&self.given, login));
        if !chosen.is_empty() {
            self.inherited.retain(|key, _| !others.iter().any(|login| login.contains(key)));
        }
    }

    fn merged(self) -> Options<K> {
        self.inherited.into_iter().chain(self.given).collect()
    }
}

/// Whether any of these options is set. A switch that is off counts as not set.
fn sets_any<K: Eq + Hash>(options: &Options<K>, keys: &[K]) -> bool {
    let is_off = |value: &str| ["0", "false", "off", "no", "n"].iter().any(|off| value.eq_ignore_ascii_case(off));
    keys.iter().filter_map(|key| options.get(key)).any(|value| !is_off(value))
}

/// Allows plain HTTP if the endpoint starts with `http://`, unless the config sets `allow_http` itself. The first of
/// `endpoints` that is set counts.
fn allow_given_http<K: Eq + Hash>(
    options: &mut Options<K>,
    endpoints: &[K],
    allow_http: K,
    config: &BTreeMap<String, Secret>,
) {
    let is_plain = endpoints.iter().find_map(|key| options.get(key)).is_some_and(|url| url.starts_with("http://"));
    if is_plain && !config.keys().any(|name| name.ends_with("allow_http")) {
        options.insert(allow_http, "true".into());
    }
}

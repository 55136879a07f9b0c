//! The profiles of `~/.aws/credentials` and `~/.aws/config`, which `object_store` does not read.
//!
//! A profile is either used or refused with an error. Ignoring it would mean acting with the machine's role, perhaps in
//! another account.

use std::collections::BTreeMap;
use std::io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use object_store::aws::AmazonS3ConfigKey as S3;
use varved_core::{Error, Result, text_file};

use super::aws_role::Role;

/// The settings of logins that only Amazon's own tools can perform.
const UNSUPPORTED: [&str; 5] = ["mfa_serial", "sso_session", "sso_start_url", "credential_process", "login_session"];

/// How long a role's session lasts, unless its profile says otherwise. It is the most that one role may give another.
const SESSION_SECONDS: u64 = 3600;
/// The sessions that STS grants.
const ALLOWED_SECONDS: RangeInclusive<u64> = 900..=43_200;

/// How a profile logs in.
#[derive(Default)]
pub(super) struct Login {
    /// The options of the first login. `None` for the role of the container or of the machine.
    pub options: Option<Vec<(S3, String)>>,
    /// The roles that are then assumed, each by the one before it.
    pub roles: Vec<Role>,
}

pub(super) struct Profile {
    name: String,
    values: BTreeMap<String, String>,
}

impl Profile {
    pub fn named_in_environment() -> Option<String> {
        variable("AWS_PROFILE").or_else(|| variable("AWS_DEFAULT_PROFILE"))
    }

    /// The profile of this name, which must exist, or else the default one, which need not.
    pub fn read(named: Option<&str>) -> Result<Option<Self>> {
        let name = named.unwrap_or("default");
        let mut profile = Self { name: name.into(), values: BTreeMap::new() };
        // Where both files set a value, the second wins.
        for (path_variable, file) in [("AWS_CONFIG_FILE", "config"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")] {
            let in_home = || Some(std::env::home_dir()?.join(".aws").join(file));
            let Some(path) = variable(path_variable).map(PathBuf::from).or_else(in_home) else { continue };
            match text_file::read(&path) {
                Ok(bytes) => profile.add(&String::from_utf8_lossy(&bytes)),
                Err(error) if matches!(error.kind(), NotFound | NotADirectory) => {}
                // A sandbox may hide the whole home folder, whether or not it has such a file.
                Err(error) if error.kind() == PermissionDenied && named.is_none() && !path.exists() => {}
                Err(error) => return Err(Error::config(format!("cannot read {}: {error}", path.display()))),
            }
        }
        if !profile.values.is_empty() {
            return Ok(Some(profile));
        }
        if named.is_none() {
            return Ok(None);
        }
        Err(Error::config(format!("the AWS profile `{name}` is in neither ~/.aws/credentials nor ~/.aws/config")))
    }

    /// Takes the values under `[name]` or `[profile name]`.
    fn add(&mut self, text: &str) {
        let mut is_inside = false;
        for line in text.lines().map(str::trim) {
            if let Some((section, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
                is_inside = section.strip_prefix("profile ").unwrap_or(section).trim().trim_matches('"') == self.name;
            } else if is_inside
                && !line.starts_with(['#', ';'])
                && let Some((name, value)) = line.split_once('=')
            {
                self.values.insert(name.trim().to_ascii_lowercase(), value.trim().into());
            }
        }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// `None` if the profile says nothing of a login.
    pub fn login(&self) -> Result<Option<Login>> {
        self.login_for(&mut Vec::new())
    }

    /// `dependents` are the profiles that log in through this one.
    fn login_for(&self, dependents: &mut Vec<String>) -> Result<Option<Login>> {
        // As in Amazon's own tools, a source that has keys ends the chain, even if it has a role too.
        let ends_chain = !dependents.is_empty() && self.get("aws_access_key_id").is_some();
        let Some(arn) = self.get("role_arn").filter(|_| !ends_chain && self.get("web_identity_token_file").is_none())
        else {
            return Ok(self.own_login()?.map(|options| Login { options: Some(options), roles: Vec::new() }));
        };
        self.require_supported()?;
        if dependents.contains(&self.name) {
            return Err(self.unusable("is its own source, by `source_profile`, and has no keys"));
        }
        dependents.push(self.name.clone());
        let mut login = match (self.get("source_profile"), self.get("credential_source")) {
            (Some(name), None) => {
                let source = Self::read(Some(name))?.map(|source| source.login_for(dependents)).transpose()?;
                source.flatten().ok_or_else(|| self.unusable(&format!("has the source `{name}`, which has no keys")))?
            }
            (None, Some("Ec2InstanceMetadata" | "EcsContainer")) => Login::default(),
            // Keys in the environment come before any profile, so here there are none.
            (None, Some("Environment")) => return Err(self.unusable("takes keys from the environment, which has none")),
            _ => {
                return Err(
                    self.unusable("has a `role_arn`, and needs either a `source_profile` or a `credential_source`")
                );
            }
        };
        login.roles.push(self.role(arn)?);
        Ok(Some(login))
    }

    fn role(&self, arn: &str) -> Result<Role> {
        let seconds = self.get("duration_seconds").map_or(Some(SESSION_SECONDS), |text| text.parse().ok());
        let seconds = seconds.filter(|seconds| ALLOWED_SECONDS.contains(seconds));
        Ok(Role {
            arn: arn.into(),
            session_name: self.get("role_session_name").unwrap_or("varved").into(),
            external_id: self.get("external_id").map(String::from),
            duration: Duration::from_secs(
                seconds.ok_or_else(|| self.unusable("has a `duration_seconds` outside 900 to 43200"))?,
            ),
        })
    }

    fn require_supported(&self) -> Result<()> {
        // A profile with keys may name a device for other tools, which only a role would ask for.
        let is_needed = |setting: &str| setting != "mfa_serial" || self.get("role_arn").is_some();
        match UNSUPPORTED.into_iter().find(|setting| self.get(setting).is_some() && is_needed(setting)) {
            Some(setting) => Err(self.unusable(&format!("logs in by `{setting}`, which varved cannot do"))),
            None => Ok(()),
        }
    }

    /// The options of the profile's keys or of its web identity, if it has either.
    fn own_login(&self) -> Result<Option<Vec<(S3, String)>>> {
        let names: &[(&str, S3)] = if self.get("web_identity_token_file").and(self.get("role_arn")).is_some() {
            &[
                ("web_identity_token_file", S3::WebIdentityTokenFile),
                ("role_arn", S3::RoleArn),
                ("role_session_name", S3::RoleSessionName),
            ]
        } else {
            self.require_supported()?;
            &[
                ("aws_access_key_id", S3::AccessKeyId),
                ("aws_secret_access_key", S3::SecretAccessKey),
                ("aws_session_token", S3::Token),
            ]
        };
        let options: Vec<_> = names.iter().filter_map(|(name, key)| Some((*key, self.get(name)?.into()))).collect();
        let has_only_a_token = options.iter().all(|(key, _)| *key == S3::Token);
        if has_only_a_token { Ok(None) } else { Ok(Some(options)) }
    }

    pub fn endpoint(&self) -> Result<Option<&str>> {
        if self.get("services").is_some() {
            return Err(Error::config(format!(
                "the AWS profile `{}` takes its endpoints from `services`, which varved does not read; set AWS_ENDPOINT_URL",
                self.name
            )));
        }
        Ok(self.get("endpoint_url"))
    }

    /// The error for a profile that varved cannot log in with.
    pub fn unusable(&self, cause: &str) -> Error {
        let name = &self.name;
        Error::config(format!(
            "the AWS profile `{name}` {cause}; set the variables that `aws configure export-credentials --profile {name} \
             --format env` prints, or for the machine's role unset AWS_PROFILE and set AWS_CONFIG_FILE=/dev/null"
        ))
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

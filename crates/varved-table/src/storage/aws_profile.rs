//! The profiles of `~/.aws/credentials` and `~/.aws/config`, which `object_store` does not read.
//!
//! A profile is either used or refused with an error. Ignoring it would mean acting with the machine's role, perhaps in
//! another account.

use std::collections::BTreeMap;
use std::io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
use std::path::PathBuf;

use object_store::aws::AmazonS3ConfigKey as S3;
use varved_core::{Error, Result, text_file};

/// The settings of logins that only Amazon's own tools can perform.
const UNSUPPORTED: [&str; 5] = ["role_arn", "sso_session", "sso_start_url", "credential_process", "login_session"];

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
        Err(Error::config(format!(
            "AWS_PROFILE names the profile `{name}`, which is in neither ~/.aws/credentials nor ~/.aws/config"
        )))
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

    /// The options that log in as the profile. `None` if it says nothing of a login.
    pub fn login(&self) -> Result<Option<Vec<(S3, String)>>> {
        let names: &[(&str, S3)] = if self.get("web_identity_token_file").and(self.get("role_arn")).is_some() {
            &[
                ("web_identity_token_file", S3::WebIdentityTokenFile),
                ("role_arn", S3::RoleArn),
                ("role_session_name", S3::RoleSessionName),
            ]
        } else if let Some(setting) = UNSUPPORTED.iter().find(|setting| self.get(setting).is_some()) {
            return Err(self.unusable(&format!("logs in by `{setting}`, which varved cannot do")));
        } else {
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

//! Which endpoint and which login reach the store, when the config, the environment and a profile all name one.

use serde_json::json;

use crate::support::{Lake, Outcome, Server, Topic};

/// A store that refuses everything, and a stand-in for every other server, which nothing may reach.
struct Setup {
    lake: Lake,
    store: Server,
    elsewhere: Server,
}

impl Setup {
    fn new() -> Self {
        let refusing = || Server::start(|_, _| (403, String::new()));
        let lake = Lake::new("");
        lake.write("records.jsonl", Topic::new("id:int64").upsert(json!([1])).lines());
        std::fs::create_dir(lake.path(".aws")).unwrap();
        Self { lake, store: refusing(), elsewhere: refusing() }
    }

    fn ingest(&self, warehouse: &str, storage: &str, variables: &[(&str, &str)]) -> Outcome {
        let storage = format!("endpoint = \"{}\"\n{storage}", self.store.url);
        self.lake.write(
            "varved.toml",
            format!("warehouse = \"{warehouse}\"\n[storage]\n{storage}\n[[table]]\ntopic = \"t\""),
        );
        let mut command = self.lake.command(&["ingest", "--config", "varved.toml", "records.jsonl"]);
        command.env("HOME", self.lake.path("")).envs(variables.iter().copied());
        command.env("AWS_METADATA_ENDPOINT", &self.elsewhere.url).env("AZURE_MSI_ENDPOINT", &self.elsewhere.url);
        let outcome = command.output().unwrap().into();
        assert_eq!(*self.elsewhere.requests.lock().unwrap(), Vec::<String>::new());
        outcome
    }

    fn request(&self, warehouse: &str, storage: &str, variables: &[(&str, &str)]) -> String {
        let outcome = self.ingest(warehouse, storage, variables);
        let mut requests = std::mem::take(&mut *self.store.requests.lock().unwrap());
        requests.pop().unwrap_or_else(|| panic!("{}", outcome.stderr))
    }
}

const S3: &str = "s3://bucket/lake";

#[test]
fn the_config_beats_every_variable() {
    let setup = Setup::new();
    let storage = "default_region = \"here\"\naccess_key_id = \"ours\"\nsecret_access_key = \"b\"";
    let variables = [
        ("AWS_ENDPOINT_URL_S3", setup.elsewhere.url.as_str()),
        ("AWS_REGION", "there"),
        ("AWS_SESSION_TOKEN", "theirs"),
        ("AWS_SKIP_SIGNATURE", "true"),
        ("AWS_PROFILE", "absent"),
    ];
    let request = setup.request(S3, storage, &variables);
    assert!(
        request.contains("Credential=ours/") && request.contains("/here/s3/") && !request.contains("theirs"),
        "{request}"
    );

    let request = setup.request(S3, "access_key_id = \"ours\"", &[("AWS_SECRET_ACCESS_KEY", "b")]);
    assert!(request.contains("Credential=ours/"), "the environment may complete a login: {request}");

    let variables = [
        ("AZURE_STORAGE_TOKEN", "theirs"),
        ("AZURE_STORAGE_USE_EMULATOR", "true"),
        ("AZURITE_BLOB_STORAGE_URL", setup.elsewhere.url.as_str()),
    ];
    let request = setup.request("az://container/lake", "account_name = \"ours\"\naccess_key = \"a2V5\"", &variables);
    assert!(request.contains("SharedKey ours:"), "{request}");
}

#[test]
fn a_profile_is_used_or_refused() {
    let setup = Setup::new();
    let keys = |name: &str| format!("[{name}]\r\naws_access_key_id = key-of-{name}\r\naws_secret_access_key=b\r\n");
    setup.lake.write(".aws/credentials", keys("default") + "# a comment\n" + &keys("work") + &keys("role"));
    setup.lake.write(
        ".aws/config",
        "[profile work]\nregion = north\n[profile role]\nrole_arn = x\n[profile sso]\nsso_session = x\n[profile bare]\nregion = x",
    );
    assert!(setup.request(S3, "", &[]).contains("Credential=key-of-default/"));
    let request = setup.request(S3, "", &[("AWS_PROFILE", "work")]);
    assert!(request.contains("Credential=key-of-work/") && request.contains("/north/s3/"), "{request}");
    let variables = [("AWS_PROFILE", "sso"), ("AWS_ACCESS_KEY_ID", "exported"), ("AWS_SECRET_ACCESS_KEY", "b")];
    assert!(setup.request(S3, "", &variables).contains("Credential=exported/"));

    for (profile, cause) in
        [("role", "source_profile"), ("sso", "sso_session"), ("bare", "no keys"), ("absent", "neither")]
    {
        setup.ingest(S3, "", &[("AWS_PROFILE", profile)]).fails(2, &[profile, cause]);
    }
}

#[test]
fn a_profile_assumes_its_roles_in_turn() {
    let sts = Server::answering(|request, number| {
        if request.contains("RoleArn=denied") {
            return (
                403,
                "<ErrorResponse><Error><Code>AccessDenied</Code><Message>not trusted</Message></Error></ErrorResponse>"
                    .into(),
            );
        }
        let keys = format!(
            "<AccessKeyId>key-{number}</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>token-{number}</SessionToken>"
        );
        (
            200,
            format!(
                "<AssumeRoleResponse><AssumeRoleResult><Credentials>{keys}</Credentials></AssumeRoleResult></AssumeRoleResponse>"
            ),
        )
    });
    let setup = Setup::new();
    setup.lake.write(".aws/credentials", "[base]\naws_access_key_id = own\naws_secret_access_key = b");
    let role = |name: &str, source: &str, more: &str| {
        format!("[profile {name}]\nrole_arn = {name}\nsource_profile = {source}\n{more}\n")
    };
    let profiles = [
        role("first", "base", ""),
        role("second", "first", "external_id = a b\nregion = north"),
        role("denied", "base", ""),
        role("circle", "circle", ""),
        role("device", "base", "mfa_serial = x"),
    ];
    setup.lake.write(".aws/config", profiles.concat());
    let variables = |profile| [("AWS_PROFILE", profile), ("AWS_ENDPOINT_URL_STS", sts.url.as_str())];

    let request = setup.request(S3, "", &variables("second"));
    assert!(request.contains("Credential=key-1/") && request.contains("x-amz-security-token: token-1"), "{request}");
    let asked = sts.requests.lock().unwrap().clone();
    let has_all = |request: &str, words: &[&str]| words.iter().all(|word| request.contains(word));
    assert!(has_all(&asked[0], &["Credential=own/", "/north/sts/", "Action=AssumeRole", "RoleArn=first"]), "{asked:?}");
    assert!(has_all(&asked[1], &["Credential=key-0/", "token-0", "RoleArn=second", "ExternalId=a+b"]), "{asked:?}");
    assert_eq!(asked.len(), 2, "a session is used until it nearly ends");

    setup
        .ingest(S3, "", &variables("denied"))
        .fails(1, &["cannot assume the role denied", "AccessDenied: not trusted"]);
    setup.ingest(S3, "", &variables("circle")).fails(2, &["circle", "its own source"]);
    setup.ingest(S3, "", &variables("device")).fails(2, &["device", "mfa_serial"]);
}

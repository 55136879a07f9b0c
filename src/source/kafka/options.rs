//! librdkafka's settings: our defaults, the user's, and those that the guarantees rest on.

use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::BaseConsumer;
use rdkafka::error::KafkaError;

use crate::config::KafkaConfig;
use crate::error::{Error, Result};

/// Each with the reason why it cannot be another.
const PINNED: [(&str, &str, &str); 7] = [
    ("isolation.level", "read_committed", "aborted transactions must stay out of the table"),
    ("auto.offset.reset", "error", "a gap must stop its table; `varved seek` goes past one"),
    ("enable.auto.commit", "false", "offsets are committed with the rows"),
    ("enable.auto.offset.store", "false", "offsets are committed with the rows"),
    ("enable.partition.eof", "true", "the end of a partition must be seen"),
    ("check.crcs", "true", "a corrupt batch must stop its table"),
    ("allow.auto.create.topics", "false", "varved makes no topics"),
];

/// The client that reads records, with this much memory for what it fetches ahead.
pub fn consumer(config: &KafkaConfig, prefetch_bytes: usize) -> Result<BaseConsumer> {
    let mut client = client_config(config, prefetch_bytes)?;
    create(client.set("group.id", config.group.as_deref().unwrap_or("varved")))
}

/// The client that copies stored offsets to the group. While a commit waits for a coordinator, which may be for ever,
/// librdkafka starts no partition of the client that made it.
pub fn reporter(config: &KafkaConfig) -> Result<BaseConsumer> {
    consumer(config, 0)
}

/// The client that asks about topics. On the consumer's connection, each question would wait behind a fetch.
pub fn inquirer(config: &KafkaConfig) -> Result<BaseConsumer> {
    create(&client_config(config, 0)?)
}

/// Checks the settings without connecting.
pub fn check(config: &KafkaConfig) -> Result<()> {
    client_config(config, 0)?.create_native_config().map(drop).map_err(explain)
}

fn client_config(config: &KafkaConfig, prefetch_bytes: usize) -> Result<ClientConfig> {
    let mut client = ClientConfig::new();
    // The queue's limit counts values alone, and one fetch, which may grow thirtyfold when it is unpacked, overshoots it.
    let fetch_bytes = (prefetch_bytes / 16).clamp(64 << 10, 16 << 20).to_string();
    client
        .set("client.id", "varved")
        .set("queued.max.messages.kbytes", (prefetch_bytes / 2 / 1024).clamp(256, 256 << 10).to_string())
        .set("queued.min.messages", (prefetch_bytes / 1024).clamp(1000, 500_000).to_string())
        .set("fetch.max.bytes", &fetch_bytes)
        .set("message.max.bytes", &fetch_bytes)
        .set("fetch.queue.backoff.ms", "5")
        .set("fetch.wait.max.ms", "250")
        .set("reconnect.backoff.max.ms", "2000")
        .set("socket.keepalive.enable", "true")
        .set("ssl.ca.location", "probe");
    if config.options.contains_key("message.max.bytes") {
        // librdkafka wants the one no smaller than the other, and sees to that itself.
        client.remove("fetch.max.bytes");
    }
    if config.options.contains_key("ssl.ca.pem") {
        client.remove("ssl.ca.location");
    }
    if config.options.contains_key("debug") {
        client.set_log_level(RDKafkaLogLevel::Debug);
    }
    if config.oauth.is_some() {
        client.set("security.protocol", "sasl_ssl").set("sasl.mechanism", "OAUTHBEARER");
    }
    for (name, value) in &config.options {
        let refusal = match name.as_str() {
            "group.id" => Some("set `kafka.group`"),
            "bootstrap.servers" | "metadata.broker.list" => Some("set `kafka.brokers`"),
            _ => PINNED
                .iter()
                .find(|(pinned, to, _)| pinned == name && !to.eq_ignore_ascii_case(value.expose()))
                .map(|(.., why)| *why),
        };
        if let Some(why) = refusal {
            return Err(Error::config(format!("`kafka.options` cannot set `{name}`: {why}")));
        }
        client.set(if name == "sasl.mechanisms" { "sasl.mechanism" } else { name }, value.expose());
    }
    for (name, value, _) in PINNED {
        client.set(name, value);
    }
    client.set("bootstrap.servers", &config.brokers);
    check_login(config, &client).map(|()| client)
}

/// librdkafka would take these, and then never log in.
fn check_login(config: &KafkaConfig, client: &ClientConfig) -> Result<()> {
    let is =
        |name: &str, test: fn(&str) -> bool| client.get(name).is_some_and(|value| test(&value.to_ascii_lowercase()));
    if !is("security.protocol", |protocol| protocol.starts_with("sasl_"))
        && client.config_map().keys().any(|name| name.starts_with("sasl."))
    {
        return Err(Error::config(
            "SASL's settings have no use unless `kafka.options` sets `security.protocol` to sasl_ssl or sasl_plaintext",
        ));
    }
    let has_tokens = config.oauth.is_some() || is("enable.sasl.oauthbearer.unsecure.jwt", |value| value == "true");
    if is("sasl.mechanism", |mechanism| mechanism == "oauthbearer") != has_tokens {
        return Err(Error::config("the `sasl.mechanism` OAUTHBEARER and a `[kafka.oauth]` section need each other"));
    }
    Ok(())
}

fn create(client: &ClientConfig) -> Result<BaseConsumer> {
    client.create().map_err(explain)
}

/// The error's own text ends in the value, which may be a password.
fn explain(error: KafkaError) -> Error {
    Error::config(match error {
        KafkaError::ClientConfig(_, why, name, _) => format!("`kafka.options` cannot set `{name}`: {why}"),
        KafkaError::Nul(_) => "a Kafka setting holds a zero byte".into(),
        other => format!("the Kafka settings do not work together: {other}"),
    })
}

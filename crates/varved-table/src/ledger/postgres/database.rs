//! The connection to one database, which all of a process's tables share, and which is made again whenever it is lost.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures::future;
use tokio::sync::broadcast;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{AsyncMessage, Client, Config, Row};
use tokio_postgres_rustls::MakeRustlsConnect;
use url::Url;
use varved_core::env::{Env, lock};
use varved_core::error::with_causes;
use varved_core::{Error, ErrorKind, Result};

use super::{cell, text, tls};
use crate::storage::Storage;

/// Each migration is run once, in order. Add to the end, and never change one.
const MIGRATIONS: [&str; 1] = [include_str!("1.sql")];
const TIMEOUT: Duration = Duration::from_secs(30);
/// A server may be set to fail a race instead of waiting, or to acknowledge a commit before it is on disk. Both are set
/// for each transaction, since a pooler such as PgBouncer may run each on another of the server's connections.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; \
                     SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'";

static OPEN: Mutex<BTreeMap<DatabaseKey, Weak<Database>>> = Mutex::new(BTreeMap::new());

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct DatabaseKey {
    /// Each `Env` has its own connections, since a connection stays with the threads that made it.
    env_address: usize,
    url: String,
}

pub struct Database {
    /// The URL, without a password.
    pub url: String,
    config: Config,
    tls: MakeRustlsConnect,
    connection: tokio::sync::Mutex<Option<Arc<Connection>>>,
    /// Carries the id of each ledger that has a new entry. An empty id says that notifications may have been missed.
    notifications: broadcast::Sender<String>,
}

struct Connection {
    client: Client,
    /// Held while a transaction is handed to the client, so that no other transaction's statements get in between.
    sending: Mutex<()>,
    _driver: JoinSet<()>,
}

impl Connection {
    /// Runs a statement in a transaction of its own, in one round trip.
    async fn transact(
        &self,
        sql: &str,
        parameters: &[(&(dyn ToSql + Sync), Type)],
    ) -> Result<Vec<Row>, tokio_postgres::Error> {
        let client = &self.client;
        // The client sends a request when its future is first polled, so one poll sends all three in order. After a
        // failure, `COMMIT` rolls back.
        let mut requests = pin!(future::join3(
            client.batch_execute(BEGIN),
            client.query_typed(sql, parameters),
            client.batch_execute("COMMIT")
        ));
        let transaction = std::future::poll_fn(|context| {
            let _sending = lock(&self.sending);
            requests.as_mut().poll(context)
        });
        let (begun, rows, committed) = transaction.await;
        begun?;
        let rows = rows?;
        committed.map(|()| rows)
    }
}

fn parsed(url: &str) -> Result<Url> {
    let url = Url::parse(url).ok().filter(|url| ["postgres", "postgresql"].contains(&url.scheme()));
    url.ok_or_else(|| Error::config("a ledger's URL must look like postgresql://user@host:5432/database"))
}

/// Takes a parameter out of a URL. The others keep their spelling.
fn take_parameter(url: &mut Url, name: &str) -> Option<String> {
    let query = url.query()?.to_string();
    let value = |pair: &str| {
        let encoded = pair.strip_prefix(name)?.strip_prefix('=')?;
        Some(percent_encoding::percent_decode_str(encoded).decode_utf8_lossy().into_owned())
    };
    let others: Vec<&str> = query.split('&').filter(|pair| value(pair).is_none()).collect();
    url.set_query(Some(&*others.join("&")).filter(|query| !query.is_empty()));
    query.split('&').find_map(value)
}

pub fn without_password(url: &str) -> Result<String> {
    let mut url = parsed(url)?;
    take_parameter(&mut url, "password");
    // This fails only for a URL that has no host, and so no password.
    let _ = url.set_password(None);
    Ok(url.into())
}

/// How to connect to the server of a URL, as libpq would. The password is the URL's, or else `PGPASSWORD`.
pub fn postgres_client_config(url: &str) -> Result<(Config, MakeRustlsConnect)> {
    let shown = without_password(url)?;
    let mut url = parsed(url)?;
    let (mode, tls) = tls::connector(take_parameter(&mut url, "sslmode"), take_parameter(&mut url, "sslrootcert"))?;
    let mut config: Config =
        url.as_str().parse().map_err(|error| Error::config(format!("cannot use {shown}: {}", with_causes(&error))))?;
    if config.get_password().is_none()
        && let Ok(password) = std::env::var("PGPASSWORD")
    {
        config.password(password);
    }
    config.ssl_mode(mode).application_name("varved").keepalives_idle(TIMEOUT);
    Ok((config, tls))
}

impl Database {
    /// Returns the shared handle of a database, which connects when it is first used.
    ///
    /// The password is the one in `Env::ledger_url`, or else `PGPASSWORD`.
    pub fn at(url: &str, env: &Env) -> Result<Arc<Self>> {
        let mut open = lock(&OPEN);
        let key = DatabaseKey { env_address: std::ptr::from_ref(env).addr(), url: without_password(url)? };
        if let Some(database) = open.get(&key).and_then(Weak::upgrade) {
            return Ok(database);
        }
        let given = env.ledger_url.get().filter(|given| without_password(given).is_ok_and(|bare| bare == key.url));
        let (config, tls) = postgres_client_config(given.map_or(url, String::as_str))?;
        let database = Arc::new(Self {
            url: key.url.clone(),
            config,
            tls,
            connection: Default::default(),
            notifications: broadcast::Sender::new(256),
        });
        open.retain(|_, database| database.strong_count() > 0);
        open.insert(key, Arc::downgrade(&database));
        Ok(database)
    }

    pub(super) fn subscribe(&self) -> broadcast::Receiver<String> {
        self.notifications.subscribe()
    }

    /// Logs in, and makes the tables if there are none.
    pub async fn check(&self) -> Result<()> {
        self.query("SELECT 1", &[]).await.map(drop)
    }

    /// Writes a file unless it exists, on a store that may have no create-only put. Rivals all write the same bytes.
    pub(crate) async fn create_file(&self, storage: &Storage, path: &str, bytes: &[u8]) -> Result<()> {
        let url = storage.url(path)?.to_string();
        let ours = text(bytes)?;
        let run = async |sql: &str, other: &str| {
            self.query(sql, &[(&url, Type::TEXT), (&ours, Type::TEXT), (&other, Type::TEXT)]).await
        };
        // A file that was written before we found it missing has been deleted, so its place is free again.
        let written = run("SELECT content FROM varved_pointers WHERE url = $1 AND is_written", "").await?;
        if storage.get(path).await?.is_some() {
            return Ok(());
        }
        let propose = "INSERT INTO varved_pointers AS old VALUES ($1, $2, false) \
                       ON CONFLICT (url) DO UPDATE SET content = $2, is_written = false WHERE old.content = $3";
        run(propose, written.first().map_or(Ok(""), |row| cell(row, 0))?).await?;
        for row in run("SELECT content FROM varved_pointers WHERE url = $1", "").await? {
            storage.put(path, cell::<String>(&row, 0)?).await?;
            run("UPDATE varved_pointers SET is_written = true WHERE (url, content) = ($1, $3)", cell(&row, 0)?).await?;
        }
        Ok(())
    }

    /// Runs a statement, which must be safe to repeat: it is sent again if its connection is lost.
    pub(super) async fn query(&self, sql: &str, parameters: &[(&(dyn ToSql + Sync), Type)]) -> Result<Vec<Row>> {
        let mut tries = 0;
        loop {
            let connection = self.connected().await?;
            match self.with_timeout(connection.transact(sql, parameters)).await {
                Err(error) if error.is_transient() => {
                    self.connection.lock().await.take_if(|current| Arc::ptr_eq(current, &connection));
                    tries += 1;
                    if tries == 2 {
                        return Err(error);
                    }
                }
                answer => return answer,
            }
        }
    }

    /// Gives a call its timeout, and says of its error whether another try can help.
    async fn with_timeout<T>(&self, call: impl Future<Output = Result<T, tokio_postgres::Error>>) -> Result<T> {
        let Ok(answer) = timeout(TIMEOUT, call).await else {
            return Err(Error::unavailable(format!("the ledger at {} does not answer", self.url)));
        };
        answer.map_err(|error| {
            let cause = error.as_db_error().map_or_else(|| with_causes(&error), |error| error.message().into());
            // The classes of a wrong login, database or schema, and of a missing right.
            let is_refused =
                error.code().is_some_and(|code| matches!(code.code().get(..2), Some("28" | "3D" | "3F" | "42")));
            // The client tells its own failures apart by their text alone.
            let is_set_up_wrong = is_refused
                || ["password missing", "certificate", "support TLS"].iter().any(|words| cause.contains(words));
            let hint = if cause.contains("password") { "; commands take the password from PGPASSWORD" } else { "" };
            let kind = if is_set_up_wrong { ErrorKind::Input } else { ErrorKind::Unavailable };
            Error::new(kind, format!("the ledger at {}: {cause}{hint}", self.url))
        })
    }

    async fn connected(&self) -> Result<Arc<Connection>> {
        let mut current = self.connection.lock().await;
        if let Some(connection) = current.as_ref().filter(|connection| !connection.client.is_closed()) {
            return Ok(connection.clone());
        }
        let (client, mut wire) = self.with_timeout(self.config.connect(self.tls.clone())).await?;
        let mut driver = JoinSet::new();
        let notifications = self.notifications.clone();
        // A send fails when nobody is subscribed, which does no harm.
        driver.spawn(async move {
            while let Some(Ok(message)) = std::future::poll_fn(|context| wire.poll_message(context)).await {
                if let AsyncMessage::Notification(notice) = message {
                    let _ = notifications.send(notice.payload().into());
                }
            }
            let _ = notifications.send(String::new());
        });
        self.with_timeout(client.batch_execute("LISTEN varved")).await?;
        self.migrate(&client).await?;
        Ok(current.insert(Arc::new(Connection { client, sending: Mutex::default(), _driver: driver })).clone())
    }

    /// Runs the migrations that the database lacks. If it lacks none, this needs no right to write.
    async fn migrate(&self, client: &Client) -> Result<()> {
        let number = async |sql: &str| {
            let rows = self.with_timeout(client.query_typed(sql, &[])).await?;
            rows.first().map_or(Ok(0), |row| cell::<i32>(row, 0).map(|number| number as usize))
        };
        let version = async || match number("SELECT 1 WHERE to_regclass('varved_migrations') IS NOT NULL").await? {
            0 => Ok(0),
            _ => number("SELECT coalesce(max(version), 0) FROM varved_migrations").await,
        };
        let found = version().await?;
        if found > MIGRATIONS.len() {
            return Err(Error::input(format!(
                "the ledger at {} has version {found}, from a newer varved; upgrade this one",
                self.url
            )));
        }
        if found < MIGRATIONS.len() {
            self.with_timeout(client.batch_execute(BEGIN)).await?;
            let prepare = "SELECT pg_advisory_xact_lock(hashtext('varved')); \
                           CREATE TABLE IF NOT EXISTS varved_migrations (version integer PRIMARY KEY)";
            self.with_timeout(client.batch_execute(prepare)).await?;
            for (sql, number) in MIGRATIONS.iter().zip(1..).skip(version().await?) {
                let migration = format!("{sql}; INSERT INTO varved_migrations VALUES ({number})");
                self.with_timeout(client.batch_execute(&migration)).await?;
            }
            self.with_timeout(client.batch_execute("COMMIT")).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_a_password_is_recorded() {
        for url in
            ["postgresql://me:p%40ss@db/lake?sslmode=require", "postgresql://me@db/lake?password=x&sslmode=require"]
        {
            assert_eq!(without_password(url).unwrap(), "postgresql://me@db/lake?sslmode=require");
        }
        assert!(!without_password("mysql://me:secret@db").unwrap_err().to_string().contains("secret"));
    }
}

//! The metastore's calls, within one database. The field numbers are those of Hive's `hive_metastore.thrift`.
//!
//! A call that gets no answer is sent again, to the next server, so each must be safe to repeat. None deletes data.

use std::io;
use std::time::Duration;

use varved_core::config::HiveConfig;
use varved_core::{Error, Result};

use super::connection::{Connection, Reply};
use super::wire::{Struct, Value};

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_MESSAGE_CHARS: usize = 500;
/// The type of `TApplicationException` for a method that the server lacks.
const UNKNOWN_METHOD: Value = Value::I32(1);
/// Keeps the metastore from listing the table's files, and from storing a size that query planners would believe.
const NO_STATISTICS: &str = "DO_NOT_UPDATE_STATS";

pub struct Client {
    addresses: Vec<String>,
    database: String,
    /// The server that answered last.
    current: usize,
    connection: Option<Connection>,
}

/// Why a server that answered did not do as it was asked.
pub struct Rejection {
    cause: Cause,
    error: Error,
}

#[derive(PartialEq, Eq)]
enum Cause {
    /// An exception that the method declares, by its number in `throws`.
    Exception(i16),
    UnknownMethod,
    Other,
}

/// The reply's struct, whose field 0 is the result.
type Answer = Result<Struct, Rejection>;

impl From<Rejection> for Error {
    fn from(rejection: Rejection) -> Self {
        rejection.error
    }
}

impl Client {
    pub fn new(config: &HiveConfig) -> Result<Self> {
        Ok(Self { addresses: config.addresses()?, database: config.database(), current: 0, connection: None })
    }

    pub fn database(&self) -> &str {
        &self.database
    }

    pub fn address(&self) -> &str {
        &self.addresses[self.current]
    }

    /// False after a call that no server answered.
    pub fn is_connected(&self) -> bool {
        self.connection.is_some()
    }

    /// True once for each connection that the server has closed while it was idle.
    pub fn has_lost_connection(&mut self) -> bool {
        self.connection.take_if(|connection| connection.is_closed()).is_some()
    }

    /// This is also the probe of whether the metastore works.
    pub async fn has_database(&mut self) -> Result<bool> {
        let arguments = Struct::default().with(1, self.database());
        Ok(allowing_exception(1, self.call_within("get_database", &arguments, PROBE_TIMEOUT).await?)?.is_some())
    }

    pub async fn create_database(&mut self) -> Result<()> {
        let database = Struct::default().with(1, self.database()).with(2, "Made by varved");
        allowing_exception(1, self.call("create_database", Struct::default().with(1, database)).await?).map(drop)
    }

    pub async fn table(&mut self, name: &str) -> Result<Option<Struct>> {
        // Hive 4 has only the first of these calls, and Hive before 2.3 only the second.
        match self.call("get_table_req", Struct::default().with(1, self.request_for(name))).await? {
            Err(rejection) if rejection.cause == Cause::UnknownMethod => {
                Ok(allowing_exception(2, self.call("get_table", self.request_for(name)).await?)?
                    .map(|reply| reply.child(0).clone()))
            }
            answer => Ok(allowing_exception(2, answer)?.map(|reply| reply.child(0).child(1).clone())),
        }
    }

    pub async fn create_table(&mut self, table: Struct) -> Result<()> {
        let arguments = Struct::default().with(1, table.with_parameter(9, NO_STATISTICS, "true"));
        let created = allowing_exception(1, self.call("create_table", arguments).await?)?;
        created.map(drop).ok_or_else(|| Error::conflict("it has been created meanwhile"))
    }

    pub async fn alter_table(&mut self, name: &str, table: Struct) -> Result<Result<(), Rejection>> {
        let context = Struct::default().with_parameter(1, NO_STATISTICS, "true");
        let arguments = self.request_for(name).with(3, table).with(4, context);
        Ok(self.call("alter_table_with_environment_context", arguments).await?.map(drop))
    }

    pub async fn drop_table(&mut self, name: &str) -> Result<()> {
        let deletes_data = false;
        allowing_exception(1, self.call("drop_table", self.request_for(name).with(3, deletes_data)).await?).map(drop)
    }

    pub async fn partition_names(&mut self, table: &str) -> Result<Vec<String>> {
        let all = Value::I16(-1);
        let reply = self.call("get_partition_names", self.request_for(table).with(3, all)).await??;
        Ok(reply.texts(0).map(String::from).collect())
    }

    pub async fn partitions(&mut self, table: &str, names: &[String]) -> Result<Vec<Struct>> {
        let reply =
            self.call("get_partitions_by_names", self.request_for(table).with(3, Value::texts(names))).await??;
        Ok(reply.children(0).cloned().collect())
    }

    pub async fn add_partitions(&mut self, table: &str, partitions: Vec<Struct>) -> Result<Result<(), Rejection>> {
        let if_absent = true;
        let needs_result = false;
        let request =
            self.request_for(table).with(3, Value::structs(partitions)).with(4, if_absent).with(5, needs_result);
        Ok(self.call("add_partitions_req", Struct::default().with(1, request)).await?.map(drop))
    }

    pub async fn alter_partitions(&mut self, table: &str, partitions: Vec<Struct>) -> Result<()> {
        self.call("alter_partitions", self.request_for(table).with(3, Value::structs(partitions))).await??;
        Ok(())
    }

    pub async fn drop_partitions(&mut self, table: &str, names: &[String]) -> Result<()> {
        let deletes_data = false;
        let if_present = true;
        let needs_result = false;
        let which = Struct::default().with(1, Value::texts(names));
        let request =
            self.request_for(table).with(3, which).with(4, deletes_data).with(5, if_present).with(8, needs_result);
        self.call("drop_partitions_req", Struct::default().with(1, request)).await??;
        Ok(())
    }

    /// A request with the two fields that most begin with: the database and the table.
    fn request_for(&self, table: &str) -> Struct {
        Struct::default().with(1, self.database()).with(2, table)
    }

    async fn call(&mut self, method: &str, arguments: Struct) -> Result<Answer> {
        self.call_within(method, &arguments, CALL_TIMEOUT).await
    }

    /// Tries each server in turn, and fails if none answers within the limit.
    async fn call_within(&mut self, method: &str, arguments: &Struct, limit: Duration) -> Result<Answer> {
        let mut failures = Vec::new();
        while failures.len() < self.addresses.len() {
            let was_open = self.is_connected();
            match self.exchange(method, arguments, limit).await {
                Ok(reply) => return Ok(answer(method, reply)),
                // Only this connection may be at fault: a proxy cuts idle ones.
                Err(error) if was_open && error.kind() != io::ErrorKind::TimedOut => {}
                Err(error) => {
                    failures.push(format!("thrift://{}: {error}", self.address()));
                    self.current = (self.current + 1) % self.addresses.len();
                }
            }
        }
        Err(Error::unavailable(format!(
            "the Hive metastore does not answer `{method}` at {}",
            failures.join("; nor at ")
        )))
    }

    async fn exchange(&mut self, method: &str, arguments: &Struct, limit: Duration) -> io::Result<Reply> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => Connection::open(self.address()).await?,
        };
        let reply = connection.call(method, arguments, limit).await?;
        self.connection = Some(connection);
        Ok(reply)
    }
}

impl Rejection {
    /// Whether `alter_table` raised an `InvalidOperationException`.
    pub fn is_invalid_operation(&self) -> bool {
        self.cause == Cause::Exception(1)
    }
}

fn answer(method: &str, reply: Reply) -> Answer {
    let rejection = |cause, exception: &Struct| {
        let reason: String = exception.text(1).chars().take(MAX_MESSAGE_CHARS).collect();
        // A metastore reports a failure of its own database in the same way as a wrong request.
        let mut error = Error::unavailable(format!("the Hive metastore refused `{method}`: {reason}"));
        if method.contains("partition") {
            error = error.quoting_values(format!("the Hive metastore refused `{method}`, and its own log says why"));
        }
        Err(Rejection { cause, error })
    };
    match reply {
        Reply::Failed(failure) if failure.get(2) == Some(&UNKNOWN_METHOD) => rejection(Cause::UnknownMethod, &failure),
        Reply::Failed(failure) => rejection(Cause::Other, &failure),
        Reply::Returned(body) => match body.last_id() {
            None if method.starts_with("get_") => rejection(Cause::Other, &body.with(1, "its reply is empty")),
            None | Some(0) => Ok(body),
            Some(id) => rejection(Cause::Exception(id), body.child(id)),
        },
    }
}

/// Returns `None` for the exception of this number, which says that the object is missing, or is there already.
fn allowing_exception(exception: i16, answer: Answer) -> Result<Option<Struct>> {
    match answer {
        Err(rejection) if rejection.cause == Cause::Exception(exception) => Ok(None),
        answer => Ok(Some(answer?)),
    }
}

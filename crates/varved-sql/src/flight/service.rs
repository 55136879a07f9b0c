//! Flight's gRPC calls. The work is done in our own error type, which each call converts to a status at its end.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use arrow::ipc::writer::IpcWriteOptions;
use arrow_flight::decode::FlightRecordBatchStream;
use arrow_flight::error::FlightError;
use arrow_flight::flight_service_server::FlightService;
use arrow_flight::sql::{
    ActionCreatePreparedStatementRequest, ActionCreatePreparedStatementResult, Any, Command,
    DoPutPreparedStatementResult, ProstMessageExt,
};
use arrow_flight::{
    Action, ActionType, Criteria, Empty, FlightData, FlightDescriptor, FlightEndpoint, FlightInfo, HandshakeRequest,
    HandshakeResponse, IpcMessage, PollInfo, PutResult, SchemaAsIpc, SchemaResult,
};
use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt, future};
use prost::Message;
use tonic::{Request, Response, Status, Streaming};
use varved_core::{Error, Result};

use super::sql::Query;
use super::streams::{Answer, Streams};
use super::tables::Tables;
use super::ticket::Ticket;
use super::{auth, catalog, session, to_status};
use crate::query::Engine;

const PREPARE: &str = "CreatePreparedStatement";
const CLOSE: &str = "ClosePreparedStatement";
const SET_OPTIONS: &str = "SetSessionOptions";
const GET_OPTIONS: &str = "GetSessionOptions";
const CLOSE_SESSION: &str = "CloseSession";
const MAX_PARAMETER_BYTES: usize = 1 << 20;

type Reply<T> = Result<Response<T>, Status>;
type Items<T> = BoxStream<'static, Result<T, Status>>;

pub struct Service {
    pub engine: Arc<Engine>,
    pub tables: Arc<Tables>,
    pub streams: Arc<Streams>,
    pub query_timeout: Duration,
}

fn items<T: Send + 'static>(items: Vec<T>) -> Response<Items<T>> {
    Response::new(stream::iter(items).map(Ok).boxed())
}

fn read_only() -> Status {
    Status::permission_denied("this server is read-only")
}

fn command_in(bytes: &[u8]) -> Option<Command> {
    Command::try_from(Any::decode(bytes).ok()?).ok()
}

fn ipc(schema: &Schema) -> Result<Bytes> {
    Ok(IpcMessage::try_from(SchemaAsIpc::new(schema, &IpcWriteOptions::default()))?.0)
}

async fn read_parameters(first: FlightData, rest: Streaming<FlightData>) -> Result<Vec<RecordBatch>> {
    let mut bytes = 0;
    let limited = stream::iter([Ok(first)]).chain(rest).map(move |message| {
        bytes += message.as_ref().map_or(0, Message::encoded_len);
        if bytes > MAX_PARAMETER_BYTES {
            return Err(Status::invalid_argument("the parameters are larger than 1 MiB"));
        }
        message
    });
    let messages = limited.try_filter(|message| future::ready(!message.data_header.is_empty()));
    let batches = FlightRecordBatchStream::new_from_flight_data(messages.map_err(FlightError::from));
    batches.try_collect().await.map_err(Error::input)
}

/// Gives the client a new handle for its prepared statement, which holds these parameters.
fn bind(handle: &[u8], parameters: &[RecordBatch]) -> Result<PutResult> {
    let handle = Query::from_handle(handle)?.bound(parameters)?.handle()?;
    let bound = DoPutPreparedStatementResult { prepared_statement_handle: Some(handle.into()) };
    Ok(PutResult { app_metadata: bound.encode_to_vec().into() })
}

impl Service {
    /// The schema of a command's answer, and the ticket for it.
    async fn plan(&self, bytes: &Bytes) -> Result<(SchemaRef, arrow_flight::Ticket)> {
        let unknown = || Error::input("a command must be one of Flight SQL's; a table goes by a path");
        let query = match command_in(bytes).ok_or_else(unknown)? {
            Command::CommandStatementQuery(asked) => Query::new(asked.query),
            Command::CommandPreparedStatementQuery(asked) => Query::from_handle(&asked.prepared_statement_handle)?,
            other => {
                let schema = catalog::answer(&self.engine, other).await?.schema();
                return Ok((schema, arrow_flight::Ticket::new(bytes.clone())));
            }
        };
        Ok((query.plan(&self.engine).await?.schema, Ticket::Sql(query).encode()?))
    }

    async fn list(&self) -> Result<Vec<FlightInfo>> {
        let mut infos = Vec::new();
        for name in self.engine.table_names().await? {
            match self.tables.listed(name.clone()).await {
                Err(error) if !error.is_transient() => tracing::warn!("Flight does not list {name}: {error}"),
                listed => infos.push(listed?),
            }
        }
        Ok(infos)
    }

    async fn info(&self, descriptor: FlightDescriptor) -> Result<FlightInfo> {
        if descriptor.cmd.is_empty() {
            return self.tables.info(descriptor.path).await;
        }
        let (schema, ticket) = self.plan(&descriptor.cmd).await?;
        let info = FlightInfo { schema: ipc(&schema)?, ..FlightInfo::new() }.with_descriptor(descriptor);
        Ok(info.with_endpoint(FlightEndpoint::new().with_ticket(ticket)))
    }

    async fn schema(&self, descriptor: FlightDescriptor) -> Result<SchemaResult> {
        let FlightDescriptor { cmd, path, .. } = descriptor;
        let schema = if cmd.is_empty() { self.tables.schema(&path).await? } else { self.plan(&cmd).await?.0 };
        Ok(SchemaResult { schema: ipc(&schema)? })
    }

    async fn answer(&self, ticket: &[u8]) -> Result<Answer> {
        if let Some(command) = command_in(ticket).filter(|command| !matches!(command, Command::Unknown(_))) {
            let rows = catalog::answer(&self.engine, command).await?;
            return Ok(Answer::of(rows.schema(), stream::iter([Ok(rows)]).boxed()));
        }
        match Ticket::decode(ticket)? {
            Ticket::Rows { table, selection, at, part } => self.tables.rows(&table, selection, at, part).await,
            Ticket::Hot { table } => self.tables.hot(&table).await,
            Ticket::Subscribe { table, since } => self.tables.subscription(&table, since).await,
            Ticket::Sql(query) => query.answer(&self.engine, self.query_timeout).await,
        }
    }

    async fn prepare(&self, body: &[u8]) -> Result<Vec<u8>> {
        let asked = Any::decode(body).ok().and_then(|any| any.unpack::<ActionCreatePreparedStatementRequest>().ok()?);
        let query = Query::new(asked.ok_or_else(|| Error::input("the action holds no statement"))?.query);
        let planned = query.plan(&self.engine).await?;
        let prepared = ActionCreatePreparedStatementResult {
            prepared_statement_handle: query.handle()?.into(),
            dataset_schema: ipc(&planned.schema)?,
            parameter_schema: ipc(&planned.parameter_schema()?)?,
        };
        Ok(prepared.as_any().encode_to_vec())
    }
}

#[async_trait]
impl FlightService for Service {
    type HandshakeStream = Items<HandshakeResponse>;
    type ListFlightsStream = Items<FlightInfo>;
    type DoGetStream = Items<FlightData>;
    type DoPutStream = Items<PutResult>;
    type DoExchangeStream = Items<FlightData>;
    type DoActionStream = Items<arrow_flight::Result>;
    type ListActionsStream = Items<ActionType>;

    /// A client that logs in with a password expects a bearer token back.
    async fn handshake(&self, request: Request<Streaming<HandshakeRequest>>) -> Reply<Self::HandshakeStream> {
        let mut reply = items(vec![HandshakeResponse::default()]);
        if let Some(header) =
            auth::token_in(request.metadata()).and_then(|token| format!("Bearer {token}").parse().ok())
        {
            reply.metadata_mut().insert(auth::HEADER, header);
        }
        Ok(reply)
    }

    async fn list_flights(&self, _request: Request<Criteria>) -> Reply<Self::ListFlightsStream> {
        self.list().await.map(items).map_err(to_status)
    }

    async fn get_flight_info(&self, request: Request<FlightDescriptor>) -> Reply<FlightInfo> {
        self.info(request.into_inner()).await.map(Response::new).map_err(to_status)
    }

    async fn poll_flight_info(&self, request: Request<FlightDescriptor>) -> Reply<PollInfo> {
        Ok(self.get_flight_info(request).await?.map(|info| PollInfo::new().with_info(info)))
    }

    async fn get_schema(&self, request: Request<FlightDescriptor>) -> Reply<SchemaResult> {
        self.schema(request.into_inner()).await.map(Response::new).map_err(to_status)
    }

    async fn do_get(&self, request: Request<arrow_flight::Ticket>) -> Reply<Self::DoGetStream> {
        let answer = self.answer(&request.get_ref().ticket).await.map_err(to_status)?;
        Ok(self.streams.clone().send(answer).into())
    }

    /// A client may put only the parameters of a prepared statement.
    async fn do_put(&self, request: Request<Streaming<FlightData>>) -> Reply<Self::DoPutStream> {
        let mut rest = request.into_inner();
        let first = rest.message().await?.ok_or_else(read_only)?;
        let command = first.flight_descriptor.as_ref().and_then(|descriptor| command_in(&descriptor.cmd));
        let Some(Command::CommandPreparedStatementQuery(asked)) = command else { return Err(read_only()) };
        let rows = read_parameters(first, rest).await.map_err(to_status)?;
        let bound = bind(&asked.prepared_statement_handle, &rows).map_err(to_status)?;
        Ok(items(vec![bound]))
    }

    async fn do_exchange(&self, _request: Request<Streaming<FlightData>>) -> Reply<Self::DoExchangeStream> {
        Err(read_only())
    }

    async fn do_action(&self, request: Request<Action>) -> Reply<Self::DoActionStream> {
        let Action { r#type, body } = request.into_inner();
        let result = match r#type.as_str() {
            PREPARE => self.prepare(&body).await.map_err(to_status)?,
            CLOSE => return Ok(items(Vec::new())),
            SET_OPTIONS => session::set_options(&body).map_err(to_status)?,
            GET_OPTIONS => session::options(),
            CLOSE_SESSION => session::close(),
            _ => {
                return Err(Status::unimplemented(
                    "this server has no such action; ListActions names those that it has",
                ));
            }
        };
        Ok(items(vec![arrow_flight::Result::new(result)]))
    }

    async fn list_actions(&self, _request: Request<Empty>) -> Reply<Self::ListActionsStream> {
        let actions = [
            (PREPARE, "Prepares a query"),
            (CLOSE, "Does nothing, since the server keeps no statement"),
            (SET_OPTIONS, "Accepts the one catalog and the one schema"),
            (GET_OPTIONS, "Names the catalog and the schema"),
            (CLOSE_SESSION, "Does nothing, since the server keeps no session"),
        ];
        Ok(items(actions.map(|(name, does)| ActionType { r#type: name.into(), description: does.into() }).into()))
    }
}

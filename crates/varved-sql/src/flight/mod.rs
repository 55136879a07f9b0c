//! Arrow Flight and Flight SQL, on one port. The server only reads, and all of it runs on the query engine's threads.
//!
//! `service` dispatches the calls: descriptors that are paths to `tables`, and commands to `sql` and `catalog`. They
//! hand out a `ticket` for each endpoint, with `locations` where storage can serve it, and `streams` sends the rows.

mod auth;
mod catalog;
mod locations;
mod service;
mod session;
mod sql;
mod sql_info;
mod streams;
mod tables;
mod ticket;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use arrow_flight::flight_service_server::FlightServiceServer;
use futures::{StreamExt, stream};
use tokio_util::sync::CancellationToken;
use tonic::transport::{Identity, Server, ServerTlsConfig};
use tonic::{Code, Status};
use varved_core::config::{Config, FlightConfig};
use varved_core::error::{Cause, with_causes};
use varved_core::{Error, ErrorKind, Result};

use crate::listener::Listener;
use crate::query::Engine;
use locations::Locations;
use service::Service;
use streams::Streams;
use tables::Tables;
pub use tables::UncommittedRows;

/// Frees the streams of a client that has vanished.
const KEEPALIVE: Duration = Duration::from_secs(10);
/// The pings keep a live client from being this silent, even while it waits for a query.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// A server with the config's certificate, if it names one. Fails if the certificate cannot be used.
pub fn builder(flight: &FlightConfig) -> Result<Server> {
    let server = Server::builder().http2_keepalive_interval(Some(KEEPALIVE));
    let Some((cert, key)) = flight.tls_cert.as_ref().zip(flight.tls_key.as_ref()) else { return Ok(server) };
    let read =
        |path: &String| std::fs::read(path).map_err(|error| Error::config(format!("cannot read {path}: {error}")));
    let tls = ServerTlsConfig::new().identity(Identity::from_pem(read(cert)?, read(key)?));
    server.tls_config(tls).map_err(|error| {
        Error::config(format!(
            "`flight.tls_cert` and `tls_key` must be a certificate and its key, in PEM: {}",
            with_causes(&error)
        ))
    })
}

/// Starts the server, and returns once it listens. It serves until `stop` is cancelled.
pub fn serve(
    config: &Config,
    flight: &FlightConfig,
    engine: &Arc<Engine>,
    unstored: Arc<dyn UncommittedRows>,
    stop: CancellationToken,
) -> Result<()> {
    let _runtime_guard = engine.threads.enter();
    let wanted = flight.address()?;
    let failed = |error| Error::input(format!("cannot listen on {wanted} for Flight: {error}"));
    let listener = Listener::bind(wanted, IDLE_TIMEOUT).map_err(failed)?;
    let address = listener.local_addr().map_err(failed)?;
    let accept = |mut listener: Listener| async { Some((Ok::<_, Infallible>(listener.accept().await), listener)) };
    let incoming = stream::unfold(listener, accept).boxed();
    let url = format!("{}://{address}", if flight.tls_cert.is_some() { "grpc+tls" } else { "grpc" });
    if !address.ip().is_loopback() && !flight.tokens.is_empty() && flight.tls_cert.is_none() {
        tracing::warn!("Flight has no `tls_cert`, so its token crosses the network in the clear");
    }
    let own_url = if address.ip().is_unspecified() { None } else { Some(&url) };
    let locations = Locations::new(config, flight, own_url);
    let service = Service {
        engine: engine.clone(),
        tables: Arc::new(Tables::new(engine.clone(), unstored, locations)),
        streams: Arc::new(Streams::new(engine.memory_bytes, stop.clone())),
        query_timeout: flight.query_timeout(),
    };
    let tokens = flight.tokens.clone();
    let service = FlightServiceServer::with_interceptor(service, move |request| auth::admit(&tokens, request));
    let serving = builder(flight)?.serve_with_incoming_shutdown(service, incoming, stop.cancelled_owned());
    tracing::info!("serving Flight at {url}");
    engine.threads.spawn(async {
        if let Err(error) = serving.await {
            tracing::error!("Flight has stopped: {}", with_causes(&error));
        }
    });
    Ok(())
}

fn to_status(error: Error) -> Status {
    let code = match error.kind() {
        _ if error.cause() == Some(Cause::NoSuchTable) => Code::NotFound,
        ErrorKind::Config | ErrorKind::Input => Code::InvalidArgument,
        ErrorKind::Unavailable | ErrorKind::Conflict => Code::Unavailable,
        ErrorKind::Expired => Code::OutOfRange,
        ErrorKind::Damaged => Code::DataLoss,
        _ => Code::Internal,
    };
    // The message travels in a header, and clients drop a long one.
    Status::new(code, error.to_string().chars().take(1000).collect::<String>())
}

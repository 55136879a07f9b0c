//! One socket to one server, with a time limit on all that it does.
//!
//! Unframed Thrift does not say how long a reply is, so the decoder reads from the socket itself, on a blocking thread.
//! Dropping the connection shuts the socket, which frees that thread.

use std::io::{self, BufReader, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use thrift::protocol::TMessageType;
use tokio::time::timeout;

use super::wire::{self, Struct};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Connection {
    socket: Arc<TcpStream>,
    sequence: i32,
}

pub enum Reply {
    /// The result in field 0, or one of the exceptions that the method declares.
    Returned(Struct),
    /// Thrift's own `TApplicationException`.
    Failed(Struct),
}

impl Connection {
    pub async fn open(address: &str) -> io::Result<Self> {
        let connecting = timeout(CONNECT_TIMEOUT, tokio::net::TcpStream::connect(address));
        let socket = connecting.await.map_err(|_| timed_out(CONNECT_TIMEOUT))??.into_std()?;
        socket.set_nonblocking(false)?;
        socket.set_nodelay(true)?;
        Ok(Self { socket: Arc::new(socket), sequence: 0 })
    }

    /// After an error, or if the future is dropped, the connection is of no more use.
    pub async fn call(&mut self, method: &str, arguments: &Struct, limit: Duration) -> io::Result<Reply> {
        self.sequence = self.sequence.wrapping_add(1);
        let request = wire::encode_call(method, self.sequence, arguments).map_err(io::Error::other)?;
        let socket = self.socket.clone();
        let exchange = tokio::task::spawn_blocking(move || {
            (&*socket).write_all(&request)?;
            wire::decode(BufReader::new(&*socket)).map_err(unreadable)
        });
        let (head, body) = timeout(limit, exchange).await.map_err(|_| timed_out(limit))???;
        match head.message_type {
            TMessageType::Exception => Ok(Reply::Failed(body)),
            TMessageType::Reply if head.name == method && head.sequence_number == self.sequence => {
                Ok(Reply::Returned(body))
            }
            _ => Err(io::Error::other("its reply is to another call")),
        }
    }

    /// Whether the server has closed it since the last call. This sends nothing.
    pub fn is_closed(&self) -> bool {
        let peeked = self.socket.set_nonblocking(true).and_then(|()| self.socket.peek(&mut [0]));
        let is_quiet = peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        self.socket.set_nonblocking(false).is_err() || !is_quiet
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

fn timed_out(limit: Duration) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {} s", limit.as_secs()))
}

fn unreadable(error: thrift::Error) -> io::Error {
    const HINT: &str = "varved speaks unframed binary Thrift, without SASL or TLS";
    io::Error::other(match error {
        thrift::Error::Transport(error) => format!("it hung up ({}); {HINT}", error.message),
        thrift::Error::Protocol(error) => format!("its reply cannot be read ({}); {HINT}", error.message),
        other => format!("its reply cannot be read ({other}); {HINT}"),
    })
}

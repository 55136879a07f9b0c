//! A TCP listener whose clients cannot use up the process's open files, or keep each other out.
//!
//! Each connection takes a file, and ingestion needs files too. So a listener has a cap. Merely to stop accepting at
//! the cap would let idle clients shut out a health check, so a newcomer takes the place of the most idle connection.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::task::AtomicWaker;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, Interval, MissedTickBehavior};
use varved_core::env::lock;

/// A listener may take one in this many of the files that the process may open.
const FILES_PER_CONNECTION: usize = 8;
const MIN_CONNECTIONS: usize = 4;
const MAX_CONNECTIONS: usize = 1024;
/// How long a new connection may take to send its first byte.
const FIRST_BYTE_TIMEOUT: Duration = Duration::from_secs(10);
const TIMEOUT_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a server may take to drop a connection that was closed for a newcomer, and the pause after a failed accept.
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const BACKLOG: u32 = 1024;

pub struct Listener {
    socket: TcpListener,
    idle_timeout: Duration,
    cap: usize,
    permits: Arc<Semaphore>,
    connections: Vec<Weak<Activity>>,
    timeout_checks: Interval,
}

/// An accepted connection. Once the listener has closed it, reads and writes fail, which makes its server drop it.
pub struct Connection {
    stream: TcpStream,
    activity: Arc<Activity>,
    _permit: OwnedSemaphorePermit,
}

struct Activity {
    /// When the connection was accepted, or a byte last went either way.
    last_at: Mutex<Instant>,
    has_sent: AtomicBool,
    is_closed: AtomicBool,
    reader: AtomicWaker,
    writer: AtomicWaker,
}

impl Listener {
    /// Connections on which no byte has moved for `idle_timeout` are closed. It must be called within a tokio runtime.
    pub fn bind(address: SocketAddr, idle_timeout: Duration) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let cap = (open_file_limit()? / FILES_PER_CONNECTION).clamp(MIN_CONNECTIONS, MAX_CONNECTIONS);
        let mut timeout_checks = tokio::time::interval(TIMEOUT_CHECK_INTERVAL);
        timeout_checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            socket: socket.listen(BACKLOG)?,
            idle_timeout,
            cap,
            permits: Arc::new(Semaphore::new(cap)),
            connections: Vec::new(),
            timeout_checks,
        })
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Waits for the next client. Timeouts take effect during this call, so a server keeps calling it.
    pub async fn accept(&mut self) -> Connection {
        let stream = self.next_stream().await;
        // This fails only on a connection that is already broken, which its first read will show.
        let _ = stream.set_nodelay(true);
        let permit = self.make_room().await;
        let activity = Arc::new(Activity {
            last_at: Mutex::new(Instant::now()),
            has_sent: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            reader: AtomicWaker::new(),
            writer: AtomicWaker::new(),
        });
        self.connections.retain(|connection| connection.strong_count() > 0);
        self.connections.push(Arc::downgrade(&activity));
        Connection { stream, activity, _permit: permit }
    }

    async fn next_stream(&mut self) -> TcpStream {
        loop {
            tokio::select! {
                _ = self.timeout_checks.tick() => self.close_timed_out(),
                accepted = self.socket.accept() => match accepted {
                    Ok((stream, _)) => return stream,
                    Err(error) => {
                        tracing::debug!("cannot accept a connection: {error}");
                        tokio::time::sleep(RETRY_PAUSE).await;
                    }
                },
            }
        }
    }

    fn open_connections(&self) -> Vec<Arc<Activity>> {
        let live = self.connections.iter().filter_map(Weak::upgrade);
        live.filter(|connection| !connection.is_closed.load(Ordering::SeqCst)).collect()
    }

    fn close_timed_out(&self) {
        for connection in self.open_connections() {
            let timeout = if connection.has_sent() { self.idle_timeout } else { FIRST_BYTE_TIMEOUT };
            if connection.last_at().elapsed() > timeout {
                connection.close();
            }
        }
    }

    async fn make_room(&self) -> OwnedSemaphorePermit {
        loop {
            if self.permits.available_permits() == 0 {
                self.close_most_idle();
            }
            if let Ok(Ok(permit)) = tokio::time::timeout(RETRY_PAUSE, self.permits.clone().acquire_owned()).await {
                return permit;
            }
        }
    }

    /// Where many connections have never sent a byte, the oldest of those goes, so that they push out no real client.
    /// Where few are silent, those may just be new.
    fn close_most_idle(&self) {
        let mut candidates = self.open_connections();
        let silent = candidates.iter().filter(|connection| !connection.has_sent()).count();
        if silent > self.cap / 4 {
            candidates.retain(|connection| !connection.has_sent());
        }
        if let Some(most_idle) = candidates.iter().min_by_key(|connection| connection.last_at()) {
            most_idle.close();
        }
    }
}

#[expect(unsafe_code, reason = "the standard library cannot read a limit")]
fn open_file_limit() -> io::Result<usize> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the call writes one `rlimit`, to a live one.
    if unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(usize::try_from(limit.rlim_cur).unwrap_or(usize::MAX))
}

impl Activity {
    fn last_at(&self) -> Instant {
        *lock(&self.last_at)
    }

    fn has_sent(&self) -> bool {
        self.has_sent.load(Ordering::Relaxed)
    }

    fn touch(&self) {
        *lock(&self.last_at) = Instant::now();
    }

    fn close(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
        self.reader.wake();
        self.writer.wake();
    }

    /// Fails if the listener has closed the connection, and otherwise has the task woken once it does.
    fn require_open(&self, waker: &AtomicWaker, context: &Context<'_>) -> io::Result<()> {
        waker.register(context.waker());
        if self.is_closed.load(Ordering::SeqCst) { Err(io::ErrorKind::TimedOut.into()) } else { Ok(()) }
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.activity.require_open(&self.activity.reader, context)?;
        let filled_before = buffer.filled().len();
        let read = Pin::new(&mut self.stream).poll_read(context, buffer);
        if buffer.filled().len() > filled_before {
            self.activity.has_sent.store(true, Ordering::Relaxed);
            self.activity.touch();
        }
        read
    }
}

impl AsyncWrite for Connection {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[io::IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.activity.require_open(&self.activity.writer, context)?;
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        if written.is_ready() {
            self.activity.touch();
        }
        written
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

impl tonic::transport::server::Connected for Connection {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}

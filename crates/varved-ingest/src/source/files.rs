//! The source behind `varved ingest`, which reads files of saved records in order, on a thread of its own.
//!
//! The files may mix topics. At a topic's first record, the thread offers that topic to the daemon and waits for its
//! table to subscribe. From then on it sends the topic's records to that table in chunks.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use flate2::bufread::MultiGzDecoder;
use tokio::sync::{mpsc, oneshot};
use varved_cdc::{MAX_RECORD_BYTES, Records};
use varved_core::config::Config;
use varved_core::config::HEARTBEAT_PREFIX;
use varved_core::env::{Env, lock};
use varved_core::{Error, Result};
use varved_table::ledger::{Offsets, SourceState};
use varved_table::write::TopicInfo;

use super::{Message, Outbox, SavedRecord, Source, Subscription, Topic, chunk_bytes, subscription};
use crate::sheet::utf8_reader;

/// Room for the largest record with its quotes escaped, and for one that is too large to become a dead letter.
const MAX_LINE_BYTES: usize = 4 * MAX_RECORD_BYTES;

pub struct Files {
    topics: mpsc::Receiver<Result<Arc<dyn Topic>>>,
}

impl Files {
    /// Starts reading the files. `-` is the standard input.
    pub fn open(config: Arc<Config>, env: &Env, paths: Vec<PathBuf>) -> Result<Self> {
        for path in paths.iter().filter(|path| !is_stdin(path)) {
            std::fs::metadata(path)
                .map_err(|error| Error::input(format!("cannot read {}: {error}", path.display())))?;
        }
        let (new_topics, topics) = mpsc::channel(1);
        let reader = Reader { config, source_bytes: env.memory.source_bytes(), new_topics, feeds: BTreeMap::new() };
        std::thread::Builder::new()
            .name("varved-files".into())
            .spawn(move || reader.run(&paths))
            .map_err(Error::internal)?;
        Ok(Self { topics })
    }
}

#[async_trait]
impl Source for Files {
    async fn next_topic(&mut self) -> Result<Option<Arc<dyn Topic>>> {
        self.topics.recv().await.transpose()
    }
}

struct SavedTopic {
    name: String,
    /// Sends the reading thread the feed to the table. The first subscription takes it, since files are read only once.
    subscriber: Mutex<Option<oneshot::Sender<TopicFeed>>>,
}

#[async_trait]
impl Topic for SavedTopic {
    fn name(&self) -> &str {
        &self.name
    }

    fn can_rewind(&self) -> bool {
        false
    }

    async fn subscribe(&self, source_state: &SourceState) -> Result<Subscription> {
        let subscriber = lock(&self.subscriber)
            .take()
            .ok_or_else(|| Error::input("its offsets were moved meanwhile; run `ingest` again"))?;
        let (outbox, subscription) = subscription(TopicInfo { seeks: source_state.seeks, ..TopicInfo::default() });
        let next_offsets = source_state.offsets.clone();
        let feed = TopicFeed { outbox, chunk: Records::default(), next_offsets, gaps: BTreeMap::new() };
        subscriber.send(feed).map_err(|_| Error::internal("the reader of the files has ended"))?;
        Ok(subscription)
    }
}

struct Reader {
    config: Arc<Config>,
    source_bytes: usize,
    new_topics: mpsc::Sender<Result<Arc<dyn Topic>>>,
    /// `None` for a topic that no table reads.
    feeds: BTreeMap<String, Option<TopicFeed>>,
}

/// The records of one topic on their way to its table.
struct TopicFeed {
    outbox: Outbox,
    /// The records that have not been sent yet.
    chunk: Records,
    next_offsets: Offsets,
    /// By partition, the ranges of offsets that the files have skipped, in order.
    gaps: BTreeMap<i32, Vec<Range<i64>>>,
}

impl Reader {
    /// The records before a bad line are committed, so the same command continues from there once the line is mended.
    fn run(mut self, paths: &[PathBuf]) {
        let result = paths.iter().try_for_each(|path| self.read_file(path));
        for topic in self.config.tables.iter().flat_map(|table| &table.topic) {
            if !self.feeds.contains_key(topic) {
                tracing::warn!("no record of the topic {topic} was read");
            }
        }
        for mut feed in self.feeds.into_values().flatten() {
            feed.flush();
            let last = if result.is_ok() { Message::End } else { Message::Interrupted };
            // Sending fails only if the table has stopped, and then the table has reported why.
            let _ = feed.outbox.messages.blocking_send(last);
        }
        if let Err(error) = result {
            let _ = self.new_topics.blocking_send(Err(error));
        }
    }

    fn read_file(&mut self, path: &Path) -> Result<()> {
        let name = if is_stdin(path) { "the standard input".into() } else { path.display().to_string() };
        let mut input = open(path).map_err(|error| Error::input(format!("cannot read {name}: {error}")))?;
        let mut line = Vec::new();
        for number in 1u64.. {
            let at_line = |error: Error| error.within(format!("{name} line {number}"));
            line.clear();
            let length = input
                .by_ref()
                .take(MAX_LINE_BYTES as u64)
                .read_until(b'\n', &mut line)
                .map_err(|error| at_line(Error::input(error)))?;
            if length == 0 || self.new_topics.is_closed() {
                break;
            }
            self.read_line(&line).map_err(at_line)?;
            // The next read of a pipe may block for long, so the records so far must not wait for it.
            if input.buffer().is_empty() {
                self.feeds.values_mut().flatten().for_each(TopicFeed::flush);
            }
        }
        Ok(())
    }

    fn read_line(&mut self, line: &[u8]) -> Result<()> {
        if line.len() == MAX_LINE_BYTES {
            return Err(Error::input(format!("it is longer than {} MiB", MAX_LINE_BYTES >> 20)));
        }
        // Files that were joined with `cat` have byte order marks in the middle, which `utf8_reader` leaves.
        let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
        if text.is_empty() {
            return Ok(());
        }
        let record = SavedRecord::parse(text)?;
        if !self.feeds.contains_key(&record.topic) {
            let feed = self.start(&record.topic);
            self.feeds.insert(record.topic.clone(), feed);
        }
        let chunk_bytes = chunk_bytes(self.source_bytes, self.feeds.len());
        match self.feeds.get_mut(&record.topic) {
            Some(Some(feed)) => feed.push(record, chunk_bytes),
            _ => Ok(()),
        }
    }

    /// Offers a topic to the daemon, and waits until its table is open.
    fn start(&self, topic: &str) -> Option<TopicFeed> {
        if !self.config.reads(topic) && !topic.starts_with(HEARTBEAT_PREFIX) {
            tracing::info!("passing over the topic {topic}, which no table reads");
            return None;
        }
        let (subscriber, subscribed) = oneshot::channel();
        let topic = SavedTopic { name: topic.into(), subscriber: Mutex::new(Some(subscriber)) };
        self.new_topics.blocking_send(Ok(Arc::new(topic))).ok()?;
        subscribed.blocking_recv().ok()
    }
}

impl TopicFeed {
    fn push(&mut self, record: SavedRecord, chunk_bytes: usize) -> Result<()> {
        let SavedRecord { ref topic, partition, offset, .. } = record;
        let next = self.next_offsets.entry(partition).or_default();
        let gaps = self.gaps.entry(partition).or_default();
        if offset < *next {
            // A repeated record is harmless. A record from a gap is new, but comes too late to be applied in order.
            let nearest_gap = gaps.get(gaps.partition_point(|gap| gap.end <= offset));
            if nearest_gap.is_some_and(|gap| gap.contains(&offset)) {
                let place = format!("offset {offset} of {topic} partition {partition}");
                return Err(Error::input(format!(
                    "{place} comes after offset {}; put the records in order, and `varved seek` back to it",
                    *next - 1
                )));
            }
            return Ok(());
        }
        if offset > *next {
            gaps.push(*next..offset);
        }
        *next = offset + 1;
        self.chunk.push(record.as_record());
        if self.chunk.bytes() >= chunk_bytes {
            self.flush();
        }
        Ok(())
    }

    fn flush(&mut self) {
        if !self.chunk.is_empty() {
            let _ = self.outbox.messages.blocking_send(Message::Records(std::mem::take(&mut self.chunk)));
        }
    }
}

fn is_stdin(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// Recognises gzip by its first bytes and not by the file's name, so that it works through a pipe too.
fn open(path: &Path) -> io::Result<BufReader<impl Read>> {
    const BUFFER_BYTES: usize = 1 << 20;
    let raw: Box<dyn Read> = if is_stdin(path) { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut raw = BufReader::with_capacity(BUFFER_BYTES, raw);
    let is_gzip = raw.fill_buf()?.starts_with(&[0x1f, 0x8b]);
    let bytes: Box<dyn Read> = if is_gzip { Box::new(MultiGzDecoder::new(raw)) } else { Box::new(raw) };
    Ok(BufReader::with_capacity(BUFFER_BYTES, utf8_reader(bytes)))
}

//! Shows the progress of long work on stderr. Bars and spinners are drawn only at a terminal, and leave nothing behind.

use std::sync::Mutex;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle, WeakProgressBar};
use varved_core::env::lock;

use super::log::note;

const TICK: Duration = Duration::from_millis(100);

/// The bar that is on the screen.
static SHOWN: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

/// A progress bar or a spinner, which is cleared from the screen when it is dropped.
pub struct Bar {
    bar: ProgressBar,
    unit: &'static str,
}

impl Bar {
    /// Makes a bar for work whose size will be known, counted in `unit`.
    pub fn new(unit: &'static str) -> Self {
        Self::drawn(&format!("{{spinner}} {{msg:8}} {{wide_bar}} {{human_pos}}/{{human_len}} {unit}"), unit)
    }

    pub fn spinner(doing: &str) -> Self {
        Self::drawn(&format!("{{spinner}} {doing} {{elapsed}} {{msg}}"), "")
    }

    fn drawn(template: &str, unit: &'static str) -> Self {
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_spinner());
        let bar = ProgressBar::new(0).with_style(style);
        if !bar.is_hidden() {
            *lock(&SHOWN) = Some(bar.downgrade());
            bar.tick();
            bar.enable_steady_tick(TICK);
        }
        Self { bar, unit }
    }

    pub fn is_hidden(&self) -> bool {
        self.bar.is_hidden()
    }

    /// Moves the bar. Without a terminal, prints a line at each thousand and at the end of each stage instead.
    pub fn show(&self, stage: &'static str, done: usize, of: usize) {
        if self.is_hidden() && (done == of || done.is_multiple_of(1000)) {
            note!("{stage}: {done} of {of} {}", self.unit);
        }
        self.set(stage, done as u64, of as u64);
    }

    pub fn set(&self, stage: &'static str, done: u64, of: u64) {
        self.bar.set_message(stage);
        self.bar.set_length(of);
        self.bar.set_position(done);
    }

    pub fn length(&self) -> u64 {
        self.bar.length().unwrap_or(0)
    }

    /// Adds to the count of rows that a spinner shows.
    pub fn add_rows(&self, rows: usize) {
        self.bar.inc(rows as u64);
        self.bar.set_message(format!("({} rows)", indicatif::HumanCount(self.bar.position())));
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

/// Shows a spinner until the work is done.
pub async fn with_spinner<T>(doing: &str, work: impl Future<Output = T>) -> T {
    let _spinner = Bar::spinner(doing);
    work.await
}

/// Takes the bar off the screen while something else is written there.
pub fn suspended(write: impl FnOnce()) {
    let shown = lock(&SHOWN).as_ref().and_then(WeakProgressBar::upgrade);
    match shown {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

//! The `varved` command.

use std::process::ExitCode;

/// It serves librdkafka too, so that one allocator holds all freed memory.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    varved::cli::main(trim)
}

fn trim(at_once: bool) {
    /// `mi_option_purge_delay`, which the bindings do not name.
    const PURGE_DELAY_MS: libmimalloc_sys::mi_option_t = 15;
    // With huge pages, the next touch of any byte that was given back would take 2 MiB again.
    #[cfg(target_os = "linux")]
    // SAFETY: it takes no pointer.
    unsafe {
        libc::prctl(libc::PR_SET_THP_DISABLE, 1usize, 0usize, 0usize, 0usize);
    }
    // SAFETY: both may be called from any thread. Others read the delay as one word, and either value is valid.
    unsafe {
        libmimalloc_sys::mi_collect(true);
        libmimalloc_sys::mi_option_set(PURGE_DELAY_MS, if at_once { 0 } else { 1000 });
    }
}

//! The `varved` command.

use std::process::ExitCode;

/// It serves librdkafka too, so that one allocator holds all freed memory.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    varved::cli::main(trim)
}

fn trim() {
    // With huge pages, the next touch of any byte that was given back would take 2 MiB again.
    #[cfg(target_os = "linux")]
    // SAFETY: it takes no pointer.
    unsafe {
        libc::prctl(libc::PR_SET_THP_DISABLE, 1usize, 0usize, 0usize, 0usize);
    }
    // SAFETY: it may be called from any thread, at any time.
    unsafe { libmimalloc_sys::mi_collect(true) }
}

//! The `varved` command.

use std::process::ExitCode;

/// It serves librdkafka too, so that one allocator holds all freed memory.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    // SAFETY: it may be called from any thread, at any time.
    varved::cli::main(|| unsafe { libmimalloc_sys::mi_collect(true) })
}

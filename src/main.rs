//! The `varved` command.

use std::process::ExitCode;

/// mimalloc serves librdkafka too, so that one allocator holds all freed memory.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The loader calls this before Rust's runtime starts.
#[used]
#[cfg_attr(target_os = "linux", unsafe(link_section = ".init_array"))]
#[cfg_attr(target_os = "macos", unsafe(link_section = "__DATA,__mod_init_func"))]
static BEFORE_RUNTIME: extern "C" fn() = keep_closed_stdout_unwritable;

/// Rust's runtime replaces a closed stdout with `/dev/null`, and `pull` would then advance its consumer past rows that
/// nobody got. This opens a folder as stdout instead, which refuses every write.
extern "C" fn keep_closed_stdout_unwritable() {
    // SAFETY: the only pointer is a string constant, and no other thread runs yet.
    unsafe {
        if libc::fcntl(libc::STDOUT_FILENO, libc::F_GETFD) != -1 {
            return;
        }
        let folder = libc::open(c"/".as_ptr(), libc::O_RDONLY);
        if folder != libc::STDOUT_FILENO {
            libc::dup2(folder, libc::STDOUT_FILENO);
            libc::close(folder);
        }
    }
}

fn main() -> ExitCode {
    varved::cli::main(trim)
}

/// Makes mimalloc return freed memory to the kernel at once, or after its usual second.
fn trim(at_once: bool) {
    /// `mi_option_purge_delay`, which the bindings do not name.
    const PURGE_DELAY_MS: libmimalloc_sys::mi_option_t = 15;
    // With huge pages, the next touch of any byte that was given back would take 2 MiB again.
    #[cfg(target_os = "linux")]
    // SAFETY: this call takes no pointer.
    unsafe {
        libc::prctl(libc::PR_SET_THP_DISABLE, 1usize, 0usize, 0usize, 0usize);
    }
    // SAFETY: both functions may be called from any thread. Other threads read the delay as one word, and either value
    // is valid.
    unsafe {
        libmimalloc_sys::mi_collect(true);
        libmimalloc_sys::mi_option_set(PURGE_DELAY_MS, if at_once { 0 } else { 1000 });
    }
}

//! The `varved` command.

mod allocator;

use std::process::ExitCode;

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
    varved::cli::main(allocator::trim)
}

//! The program's allocator: mimalloc, with a pool of large buffers in front of it.
//!
//! Near its memory budget the process gives freed memory back to the kernel at once, and each page of a new buffer then
//! costs a fault. But writing and merging files frees buffers of a few sizes, and soon asks for them again. So while the
//! process trims, it keeps the large buffers that it freed last, up to a bound.

use std::alloc::{GlobalAlloc, Layout};
use std::ops::RangeInclusive;
use std::sync::Mutex;

use mimalloc::MiMalloc;
use varved::cli::Trimming;
use varved_core::env::lock;

/// mimalloc serves librdkafka too, so that one allocator holds all freed memory.
#[global_allocator]
static ALLOCATOR: PoolingAllocator = PoolingAllocator;
static POOL: Mutex<Pool> =
    Mutex::new(Pool { buffers: [Buffer { address: 0, bytes: 0 }; SLOTS], count: 0, max_bytes: 0 });

const POOLED_SIZES: RangeInclusive<usize> = 64 << 10..=16 << 20;
/// Every pooled buffer has this alignment, which is the greatest that Arrow asks for.
const ALIGNMENT: usize = 128;
const SLOTS: usize = 256;

struct PoolingAllocator;

/// Freed buffers, oldest first. It cannot allocate, since it is used under the allocator's lock.
struct Pool {
    buffers: [Buffer; SLOTS],
    count: usize,
    max_bytes: usize,
}

#[derive(Clone, Copy)]
struct Buffer {
    address: usize,
    bytes: usize,
}

impl Pool {
    /// Takes the newest buffer of this size, which is the likeliest to be in the CPU's cache.
    fn take(&mut self, bytes: usize) -> Option<Buffer> {
        let index = self.buffers[..self.count].iter().rposition(|buffer| buffer.bytes == bytes)?;
        Some(self.remove(index))
    }

    fn remove(&mut self, index: usize) -> Buffer {
        let buffer = self.buffers[index];
        self.buffers.copy_within(index + 1..self.count, index);
        self.count -= 1;
        buffer
    }

    fn add(&mut self, buffer: Buffer) {
        self.buffers[self.count] = buffer;
        self.count += 1;
        self.free_excess();
    }

    /// Frees the oldest buffers, until the rest are within the bound and leave a slot empty.
    fn free_excess(&mut self) {
        let mut bytes: usize = self.buffers[..self.count].iter().map(|buffer| buffer.bytes).sum();
        while bytes > self.max_bytes || self.count == SLOTS {
            let oldest = self.remove(0);
            bytes -= oldest.bytes;
            // SAFETY: mimalloc allocated the buffer, and only the pool has known of it since it was freed.
            unsafe { libmimalloc_sys::mi_free(std::ptr::with_exposed_provenance_mut(oldest.address)) };
        }
    }
}

/// The size of the pooled buffer that serves a layout, if one does. There are four sizes to each doubling.
#[inline]
fn pooled_size(layout: Layout) -> Option<usize> {
    let is_pooled = POOLED_SIZES.contains(&layout.size()) && layout.align() <= ALIGNMENT;
    is_pooled.then(|| layout.size().next_multiple_of(layout.size().next_power_of_two() / 8))
}

// SAFETY: every buffer comes from mimalloc, is at least as large and as aligned as its layout, and is either in the pool
// or with one owner. A layout has the same pooled size when it is allocated and when it is freed.
unsafe impl GlobalAlloc for PoolingAllocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller gives a layout that is not empty.
        let Some(bytes) = pooled_size(layout) else { return unsafe { MiMalloc.alloc(layout) } };
        if let Some(buffer) = lock(&POOL).take(bytes) {
            return std::ptr::with_exposed_provenance_mut(buffer.address);
        }
        // SAFETY: the alignment is a power of two.
        unsafe { libmimalloc_sys::mi_malloc_aligned(bytes, ALIGNMENT).cast() }
    }

    #[inline]
    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        match pooled_size(layout) {
            Some(bytes) => lock(&POOL).add(Buffer { address: start.expose_provenance(), bytes }),
            // SAFETY: the caller gives a buffer of this allocator's, which it no longer uses.
            None => unsafe { MiMalloc.dealloc(start, layout) },
        }
    }

    #[inline]
    unsafe fn realloc(&self, start: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller gives a live buffer with its layout, and a size that is valid for that alignment.
        unsafe {
            let new_layout = Layout::from_size_align_unchecked(new_size, layout.align());
            match (pooled_size(layout), pooled_size(new_layout)) {
                (None, None) => MiMalloc.realloc(start, layout, new_size),
                (old, new) if old == new => start,
                _ => {
                    let moved = self.alloc(new_layout);
                    if !moved.is_null() {
                        moved.copy_from_nonoverlapping(start, layout.size().min(new_size));
                        self.dealloc(start, layout);
                    }
                    moved
                }
            }
        }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller gives a layout that is not empty, and a pooled size is at least the layout's.
        unsafe {
            let Some(bytes) = pooled_size(layout) else { return MiMalloc.alloc_zeroed(layout) };
            let Some(buffer) = lock(&POOL).take(bytes) else {
                return libmimalloc_sys::mi_zalloc_aligned(bytes, ALIGNMENT).cast();
            };
            let start: *mut u8 = std::ptr::with_exposed_provenance_mut(buffer.address);
            start.write_bytes(0, layout.size());
            start
        }
    }
}

/// Makes mimalloc return freed memory to the kernel at once, or after its usual second.
pub fn trim(trimming: Trimming) {
    /// `mi_option_purge_delay`, which the bindings do not name.
    const PURGE_DELAY_MS: libmimalloc_sys::mi_option_t = 15;
    let (delay_ms, pool_bytes) = match trimming {
        Trimming::Off => (1000, 0),
        Trimming::AtOnce { pool_bytes } => (0, pool_bytes),
    };
    let mut pool = lock(&POOL);
    pool.max_bytes = pool_bytes;
    pool.free_excess();
    drop(pool);
    // With huge pages, the first touch of any byte takes 2 MiB, also after the byte was given back.
    #[cfg(target_os = "linux")]
    // SAFETY: this call takes no pointer.
    unsafe {
        libc::prctl(libc::PR_SET_THP_DISABLE, 1usize, 0usize, 0usize, 0usize);
    }
    // SAFETY: both functions may be called from any thread. Other threads read the delay as one word, and either value
    // is valid.
    unsafe {
        libmimalloc_sys::mi_collect(true);
        libmimalloc_sys::mi_option_set(PURGE_DELAY_MS, delay_ms);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This test's own vectors go through the allocator.
    #[test]
    fn a_pooled_buffer_comes_back_zeroed_and_grows_whole() {
        trim(Trimming::AtOnce { pool_bytes: 1 << 20 });
        let dirty = std::hint::black_box(vec![7u8; 300_000]);
        let address = dirty.as_ptr().addr();
        drop(dirty);
        let mut reused = std::hint::black_box(vec![0u8; 310_000]);
        assert_eq!(reused.as_ptr().addr(), address);
        assert!(reused.iter().all(|&byte| byte == 0));

        reused[..3].copy_from_slice(b"abc");
        for length in [320_000, 900_000, 20 << 20, 70_000, 3] {
            reused.resize(length, 1);
            reused.shrink_to_fit();
            assert_eq!(reused[..3], *b"abc");
        }
        let pool = lock(&POOL);
        let pooled_bytes: usize = pool.buffers[..pool.count].iter().map(|buffer| buffer.bytes).sum();
        drop(pool);
        assert!((1..=1 << 20).contains(&pooled_bytes));
    }
}

//! Counts the heap's bytes, which shows a leak long before the resident size does.
//!
//! The library's pools of buffers take up to some 30 MiB, as the greatest burst so far demands, and
//! would hide a small leak. Their memory is asked for zeroed, so that is left to the resident size.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

struct Counting(AtomicUsize);

#[global_allocator]
static HEAP: Counting = Counting(AtomicUsize::new(0));

pub fn bytes() -> u64 {
    HEAP.0.load(Relaxed) as u64
}

/// With a last byte that says whether the block is counted.
fn marked(layout: Layout) -> Option<Layout> {
    Layout::from_size_align(layout.size() + 1, layout.align()).ok()
}

// SAFETY: each block is the system's, and one byte longer than its user knows.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the size is not 0.
        let start = marked(layout).map_or(std::ptr::null_mut(), |it| unsafe { System.alloc(it) });
        if !start.is_null() {
            self.0.fetch_add(layout.size(), Relaxed);
            // SAFETY: it is the block's last byte.
            unsafe { start.add(layout.size()).write(1) };
        }
        start
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the size is not 0.
        marked(layout).map_or(std::ptr::null_mut(), |it| unsafe { System.alloc_zeroed(it) })
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the block came from one of the two above, with this layout.
        unsafe {
            self.0.fetch_sub(layout.size() * usize::from(start.add(layout.size()).read()), Relaxed);
            System.dealloc(start, marked(layout).unwrap_unchecked());
        }
    }
}

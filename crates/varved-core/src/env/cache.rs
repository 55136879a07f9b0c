//! A cache with a bound in bytes.

use std::any::Any;
use std::sync::{Arc, Mutex};

use lru::LruCache;

use super::lock;

/// Holds values of any type by name, and drops the least recently used.
pub struct Cache {
    limit_bytes: usize,
    inner: Mutex<Inner>,
}

struct Inner {
    entries: LruCache<String, Entry>,
    bytes: usize,
}

struct Entry {
    value: Arc<dyn Any + Send + Sync>,
    bytes: usize,
}

impl Cache {
    pub fn new(limit_bytes: usize) -> Self {
        Self { limit_bytes, inner: Mutex::new(Inner { entries: LruCache::unbounded(), bytes: 0 }) }
    }

    pub fn bytes(&self) -> usize {
        lock(&self.inner).bytes
    }

    pub fn get<T: Any + Send + Sync>(&self, name: &str) -> Option<Arc<T>> {
        lock(&self.inner).entries.get(name)?.value.clone().downcast().ok()
    }

    pub fn insert<T: Any + Send + Sync>(&self, name: String, value: Arc<T>, bytes: usize) {
        const ENTRY_BYTES: usize = 200;
        let bytes = bytes + name.len() + ENTRY_BYTES;
        let mut inner = lock(&self.inner);
        inner.bytes += bytes;
        if let Some(replaced) = inner.entries.put(name, Entry { value, bytes }) {
            inner.bytes -= replaced.bytes;
        }
        while inner.bytes > self.limit_bytes
            && let Some((_, evicted)) = inner.entries.pop_lru()
        {
            inner.bytes -= evicted.bytes;
        }
    }

    pub fn remove(&self, name: &str) {
        let mut inner = lock(&self.inner);
        if let Some(removed) = inner.entries.pop(name) {
            inner.bytes -= removed.bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drops_the_least_recently_used() {
        let cache = Cache::new(2500);
        cache.insert("a".into(), Arc::new(1), 1000);
        cache.insert("b".into(), Arc::new(2), 1000);
        assert_eq!(cache.get("a"), Some(Arc::new(1)));
        cache.insert("c".into(), Arc::new(3), 1000);
        assert_eq!([cache.get("a"), cache.get("b"), cache.get("c")], [Some(Arc::new(1)), None, Some(Arc::new(3))]);
    }
}

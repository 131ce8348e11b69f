//! The request that a page is written for. Erasing a request's pages also bars those that are still only in memory.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use super::names::{PageName, Tag};
use crate::request::Provenance;

/// A request whose pages may go to disk.
pub struct Source {
    pub(super) key: Tag,
    pub(super) response: Tag,
    pub(super) declines_storage: bool,
    /// The name before its first page.
    pub root: PageName,
    is_erased: AtomicBool,
}

impl Source {
    pub fn is_erased(&self) -> bool {
        self.is_erased.load(Ordering::SeqCst)
    }
}

/// What a page in memory needs in order to be written.
#[derive(Clone)]
pub struct Label {
    pub name: PageName,
    /// The last request that had the page's tokens and may be written.
    pub source: Arc<Source>,
    pub used: SystemTime,
}

/// Every source that a job or a label still holds.
#[derive(Default)]
pub struct Sources(Vec<Weak<Source>>);

impl Sources {
    pub fn add(&mut self, provenance: &Provenance, root: PageName) -> Arc<Source> {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|source| source.strong_count() > 0);
            // The spare room keeps the next sweep as far off as this one was long.
            self.0.reserve(self.0.len());
        }
        let source = Arc::new(Source {
            key: Tag::of(provenance.key.as_deref()),
            response: Tag::of(provenance.response.as_deref()),
            declines_storage: provenance.declines_storage,
            root,
            is_erased: AtomicBool::new(false),
        });
        self.0.push(Arc::downgrade(&source));
        source
    }

    pub fn keys(&self) -> impl Iterator<Item = Tag> {
        self.live().map(|source| source.key)
    }

    pub fn erase_where(&self, is_erased: impl Fn(&Source) -> bool) {
        for source in self.live().filter(|source| is_erased(source)) {
            source.is_erased.store(true, Ordering::SeqCst);
        }
    }

    fn live(&self) -> impl Iterator<Item = Arc<Source>> {
        self.0.iter().filter_map(Weak::upgrade).filter(|source| !source.is_erased())
    }
}

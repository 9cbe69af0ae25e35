//! How a send labels a message, and how a receive picks one.

use unisono_uapi::{Context, Rank, Tag};

/// The wildcard: any source, or any tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Any;

/// Whom a receive accepts: a [`Rank`], a `u32` or [`Any`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source(pub Option<Rank>);

/// A message's tag and context. A bare [`Tag`] or `u64` is in context 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// The context.
    pub context: Context,
    /// The tag.
    pub tag: Tag,
}

/// Which labels a receive accepts: whatever makes a [`Label`], or [`Any`] tag of one context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter {
    /// The context.
    pub context: Context,
    /// The tag, or `None` for any.
    pub tag: Option<Tag>,
}

impl Label {
    /// `tag` in `context`.
    #[inline]
    pub fn new(context: impl Into<Context>, tag: impl Into<Tag>) -> Self {
        Self { context: context.into(), tag: tag.into() }
    }
}

impl Any {
    /// Any tag in `context`.
    #[inline]
    pub fn within(self, context: impl Into<Context>) -> Filter {
        Filter { context: context.into(), tag: None }
    }
}

macro_rules! conversions {
    ($($from:ty => $to:ty: |$value:pat_param| $body:expr;)*) => {$(
        impl From<$from> for $to {
            #[inline]
            fn from($value: $from) -> Self {
                $body
            }
        }
    )*};
}

conversions! {
    Rank => Source: |rank| Source(Some(rank));
    u32 => Source: |rank| Source(Some(Rank(rank)));
    Any => Source: |_| Source(None);
    Tag => Label: |tag| Label::new(0, tag);
    u64 => Label: |tag| Label::new(0, tag);
    Label => Filter: |label| Filter { context: label.context, tag: Some(label.tag) };
    Tag => Filter: |tag| Label::from(tag).into();
    u64 => Filter: |tag| Label::from(tag).into();
    Any => Filter: |any| any.within(0);
}

/// What is known of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// Its sender.
    pub source: Rank,
    /// Its tag.
    pub tag: Tag,
    /// Its length in bytes.
    pub bytes: usize,
}

impl Status {
    /// Its length in elements of `T`.
    #[inline]
    pub fn count<T>(&self) -> usize {
        self.bytes / size_of::<T>()
    }
}

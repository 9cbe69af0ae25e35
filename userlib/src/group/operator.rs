//! What reductions combine with.

use crate::Plain;
use crate::collective::Rule;
use std::any::TypeId;
use std::marker::PhantomData;
use std::sync::Arc;
use unisono_drivers::module::overlay::Kernel;
use unisono_uapi::group::{Element, Op};

/// A type that a module can overlay: the integers of 8 to 64 bits, `f32` and `f64`.
pub trait Number: Plain + PartialOrd + sealed::Number {}

pub(super) mod sealed {
    pub trait Number {
        const ELEMENT: super::Element;

        fn negated(self) -> Self;
    }
}

macro_rules! numbers {
    ($($element:ident: $type:ty, $negate:ident;)*) => {
        $(impl Number for $type {}

        impl sealed::Number for $type {
            const ELEMENT: Element = Element::$element;

            fn negated(self) -> Self {
                #[allow(unused_imports, reason = "only floats use it")]
                use std::ops::Neg;
                self.$negate()
            }
        })*

        /// What `T` is, if it is a number.
        #[inline(always)]
        pub(super) fn element_of<T: 'static>() -> Option<Element> {
            $(if TypeId::of::<T>() == TypeId::of::<$type>() {
                return Some(Element::$element);
            })*
            None
        }
    };
}

numbers! {
    I8: i8, wrapping_neg; I16: i16, wrapping_neg; I32: i32, wrapping_neg; I64: i64, wrapping_neg;
    U8: u8, wrapping_neg; U16: u16, wrapping_neg; U32: u32, wrapping_neg; U64: u64, wrapping_neg;
    F32: f32, neg; F64: f64, neg;
}

/// An operator on slices of `T`: an [`Op`], which a module can apply, or the program's own.
///
/// Members are combined in one binary tree over their ranks, so an operator need not commute, and
/// one that rounds gives the same bits on every member and in every run.
#[derive(Clone, Debug)]
pub struct Operator<T> {
    pub(super) rule: Rule,
    pub(super) element: Option<Element>,
    slices_of: PhantomData<T>,
}

impl<T> Operator<T> {
    #[inline(always)]
    fn of_module(op: Op, element: Element) -> Self {
        Self {
            rule: Rule::Module(op, Kernel::new(op, element)),
            element: Some(element),
            slices_of: PhantomData,
        }
    }
}

impl<T: Number> From<Op> for Operator<T> {
    #[inline(always)]
    fn from(op: Op) -> Self {
        Self::of_module(op, T::ELEMENT)
    }
}

impl<T: Clone> From<&Operator<T>> for Operator<T> {
    #[inline]
    fn from(operator: &Self) -> Self {
        operator.clone()
    }
}

impl<T: Plain> Operator<T> {
    /// The operator that `combine` is, which is given the lower ranks' element first.
    ///
    /// It runs only within calls that this thread makes to the endpoint. If it panics or uses the
    /// endpoint, the process aborts.
    pub fn new(combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        const { assert!(size_of::<T>() > 0, "elements must have a size") };
        let on_bytes = move |left: &[u8], right: &mut [u8]| {
            let read = |bytes: &[u8]| T::read_from_bytes(bytes).unwrap_or(T::new_zeroed());
            for (left, right) in
                left.chunks_exact(size_of::<T>()).zip(right.chunks_exact_mut(size_of::<T>()))
            {
                right.copy_from_slice(combine(read(left), read(right)).as_bytes());
            }
        };
        let rule = Rule::Custom(Arc::new(on_bytes), size_of::<T>());
        Self { rule, element: element_of::<T>(), slices_of: PhantomData }
    }

    /// Replaces each element of `right` by its combination with that of `left`.
    ///
    /// # Panics
    /// If they differ in length, or are not whole elements.
    pub fn apply(&self, left: &[T], right: &mut [T]) {
        let len = size_of_val(left);
        assert!(left.len() == right.len() && len.is_multiple_of(self.rule.unit()));
        let out = right.as_mut_ptr().cast();
        // SAFETY: both are slices of this length, and a mutable one overlaps no other.
        unsafe { self.rule.apply(out, left.as_ptr().cast(), out, len) };
    }
}

impl Operator<u8> {
    /// `op` on the bytes of `element`s, for a caller that learns the type at run time.
    #[inline]
    pub fn on_bytes(op: Op, element: Element) -> Self {
        Self::of_module(op, element)
    }

    /// Like [`new`](Self::new), on whole elements of `element_bytes`, or of 1 if that is 0.
    /// `combine` leaves its result in the second slice. The library's own slices are aligned to 8.
    pub fn custom_on_bytes(
        element_bytes: usize,
        combine: impl Fn(&[u8], &mut [u8]) + Send + Sync + 'static,
    ) -> Self {
        Self {
            rule: Rule::Custom(Arc::new(combine), element_bytes.max(1)),
            element: None,
            slices_of: PhantomData,
        }
    }
}

//! The predefined datatypes. Those of Fortran have the sizes that gfortran gives them.

use crate::abi;

/// What the bytes mean, which decides the operators and the external form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Signed,
    Unsigned,
    Logical,
    Byte,
    /// No operator applies.
    Opaque,
    /// IEEE 754 numbers: one, or a complex number's two.
    Float(usize),
    /// The same for C's `long double`.
    LongDouble(usize),
    /// A value and an index.
    Pair(abi::Datatype, abi::Datatype),
}

#[derive(Debug)]
pub struct Predefined {
    pub handle: abi::Datatype,
    pub name: &'static str,
    pub kind: Kind,
    /// 0 for a pair.
    pub size: usize,
    /// Its size in the representation "external32".
    pub external_size: usize,
}

impl PartialEq for Predefined {
    fn eq(&self, other: &Self) -> bool {
        self.handle == other.handle
    }
}

impl Predefined {
    /// The numbers in one element.
    pub fn parts(&self) -> usize {
        if let Kind::Float(parts) | Kind::LongDouble(parts) = self.kind { parts } else { 1 }
    }

    /// The distance between two elements of an array.
    #[inline]
    pub fn extent(&self) -> usize {
        let size_of = |half| Self::find(half).map_or(0, |half| half.size);
        match self.kind {
            Kind::Pair(value, index) => 2 * size_of(value).max(size_of(index)),
            _ => self.size,
        }
    }

    pub fn alignment(&self) -> usize {
        self.size / self.parts()
    }

    pub fn find(handle: abi::Datatype) -> Option<&'static Self> {
        ALL.iter().find(|it| it.handle == handle)
    }
}

macro_rules! types {
    ($($kind:expr => $($name:ident $size:literal $(as $external:literal)?),*;)*) => {
        use Kind::*;
        use abi::*;

        /// A pair comes after its halves.
        pub static ALL: &[Predefined] = &[$($(Predefined {
            handle: $name,
            name: stringify!($name),
            kind: $kind,
            size: $size,
            external_size: [$($external,)? $size][0],
        },)*)*];
    };
}

types! {
    Signed => SIGNED_CHAR 1, SHORT 2, INT 4, LONG 8 as 4, LONG_LONG 8, AINT 8, COUNT 8, OFFSET 8;
    Signed => INT8_T 1, INT16_T 2, INT32_T 4, INT64_T 8;
    Signed => INTEGER 4, INTEGER1 1, INTEGER2 2, INTEGER4 4, INTEGER8 8, INTEGER16 16;
    Unsigned => UNSIGNED_CHAR 1, UNSIGNED_SHORT 2, UNSIGNED 4, UNSIGNED_LONG 8 as 4;
    Unsigned => UNSIGNED_LONG_LONG 8, UINT8_T 1, UINT16_T 2, UINT32_T 4, UINT64_T 8;
    // The standard allows no operator on characters, but programs count on them.
    if std::ffi::c_char::MIN == 0 { Unsigned } else { Signed } => CHAR 1, CHARACTER 1;
    Logical => C_BOOL 1, CXX_BOOL 1;
    Logical => LOGICAL 4, LOGICAL1 1, LOGICAL2 2, LOGICAL4 4, LOGICAL8 8, LOGICAL16 16;
    Byte => BYTE 1;
    Opaque => PACKED 1, WCHAR 4 as 2;
    Float(1) => FLOAT 4, DOUBLE 8, REAL 4, DOUBLE_PRECISION 8, REAL2 2, REAL4 4, REAL8 8, REAL16 16;
    Float(2) => C_FLOAT_COMPLEX 8, CXX_FLOAT_COMPLEX 8, C_DOUBLE_COMPLEX 16, CXX_DOUBLE_COMPLEX 16;
    Float(2) => COMPLEX 8, DOUBLE_COMPLEX 16, COMPLEX4 4, COMPLEX8 8, COMPLEX16 16, COMPLEX32 32;
    LongDouble(1) => LONG_DOUBLE 16;
    LongDouble(2) => C_LONG_DOUBLE_COMPLEX 32, CXX_LONG_DOUBLE_COMPLEX 32;
    Pair(FLOAT, INT) => FLOAT_INT 0;
    Pair(DOUBLE, INT) => DOUBLE_INT 0;
    Pair(LONG, INT) => LONG_INT 0;
    Pair(INT, INT) => TWO_INT 0;
    Pair(SHORT, INT) => SHORT_INT 0;
    Pair(LONG_DOUBLE, INT) => LONG_DOUBLE_INT 0;
    Pair(REAL, REAL) => TWO_REAL 0;
    Pair(DOUBLE_PRECISION, DOUBLE_PRECISION) => TWO_DOUBLE_PRECISION 0;
    Pair(INTEGER, INTEGER) => TWO_INTEGER 0;
}

//! From an `MPI_Op` and a datatype to an operator on packed bytes.

use crate::args::{Address, conversions};
use crate::buffer::{Buffer, scratch};
use crate::datatype::Type;
use crate::datatype::predefined::{Kind, Predefined};
use crate::entry::{self, IN_OPERATOR};
use crate::error::Result;
use crate::state::{lookup, mpi};
use crate::{abi, handler};
use std::ffi::c_int;
use std::rc::Rc;
use unisono::group::{Element, Op, Operator};
use unisono::segment::raw::Kernel;

/// A program's function gets about so many bytes at a time, if they must be unpacked for it.
const BATCH_BYTES: usize = 32 << 10;
/// No C type needs more.
const ALIGNMENT: usize = 16;
/// An item of a larger extent is taken for a slice of an array, and not for a struct.
const LARGEST_STRUCT: usize = 1 << 20;

unsafe extern "C" {
    pub safe fn unisono_mpi_kernel(op: abi::Op, datatype: abi::Datatype) -> Option<Kernel>;
}

#[derive(Clone, Copy)]
pub enum Function {
    Small(abi::UserFunction),
    Large(abi::UserFunctionC),
}

fn required<F>(function: Option<F>) -> Result<F> {
    let Some(function) = function else { fail!(ERR_ARG, "the function is null") };
    Ok(function)
}

conversions! {
    [Option<abi::UserFunction> => Function] |raw| required(raw).map(Function::Small);
    [Option<abi::UserFunctionC> => Function] |raw| required(raw).map(Function::Large);
}

/// An operator that the program made.
#[derive(Clone, Copy)]
pub struct Custom {
    pub function: Function,
    pub commutes: bool,
}

#[inline(always)]
pub fn builtin(op: abi::Op) -> Option<Op> {
    Some(match op {
        abi::SUM => Op::Sum,
        abi::MIN => Op::Min,
        abi::MAX => Op::Max,
        abi::PROD => Op::Product,
        abi::BAND => Op::And,
        abi::BOR => Op::Or,
        abi::BXOR => Op::Xor,
        abi::LAND => Op::LogicalAnd,
        abi::LOR => Op::LogicalOr,
        abi::LXOR => Op::LogicalXor,
        abi::MINLOC => Op::MinAt,
        abi::MAXLOC => Op::MaxAt,
        _ => return None,
    })
}

/// The module's name for a type's numbers, if it has one.
#[inline(always)]
pub fn element_of(unit: &Predefined) -> Option<Element> {
    use Element::*;
    let by_size = |elements: [Element; 4]| elements.get(unit.size.ilog2() as usize).copied();
    match (unit.kind, unit.size) {
        (Kind::Signed, _) => by_size([I8, I16, I32, I64]),
        (Kind::Unsigned | Kind::Logical | Kind::Byte, _) => by_size([U8, U16, U32, U64]),
        (Kind::Float(1), 4) | (Kind::Float(2), 8) => Some(F32),
        (Kind::Float(1), 8) | (Kind::Float(2), 16) => Some(F64),
        _ => None,
    }
}

/// What the module should apply `op` to, if the standard allows it and the module can.
#[inline(always)]
pub fn module_element(op: Op, unit: &Predefined) -> Option<Element> {
    let is_bitwise = matches!(op, Op::And | Op::Or | Op::Xor);
    let is_allowed = match (unit.kind, op) {
        (Kind::Pair(value, abi::INT | abi::INTEGER), Op::MinAt | Op::MaxAt) => {
            return element_of(Predefined::find(value)?);
        }
        (_, Op::MinAt | Op::MaxAt) => false,
        (Kind::Signed | Kind::Unsigned, _) => true,
        // Logical operators on bytes are common in programs, though the standard has none.
        (Kind::Logical | Kind::Byte, Op::LogicalAnd | Op::LogicalOr | Op::LogicalXor) => true,
        (Kind::Float(1), Op::Min | Op::Max | Op::Product) | (Kind::Float(_), Op::Sum) => true,
        (kind, _) => kind == Kind::Byte && is_bitwise,
    };
    if is_bitwise && is_allowed && unit.size > 8 {
        Some(Element::U64)
    } else {
        element_of(unit).filter(|_| is_allowed)
    }
}

/// An operator, and the form in which it takes a datatype's items.
pub struct Reduction {
    pub operator: Operator<u8>,
    datatype: Rc<Type>,
    /// The items are C structs with padding, which travels with them.
    is_padded: bool,
}

impl Reduction {
    #[inline(always)]
    pub fn new(op: abi::Op, datatype: Rc<Type>) -> Result<Self> {
        match (builtin(op), datatype.map.unit) {
            (Some(op), Some(unit))
                if !matches!(unit.kind, Kind::Pair(..))
                    && let Some(element) = module_element(op, unit) =>
            {
                Ok(Self { operator: Operator::on_bytes(op, element), datatype, is_padded: false })
            }
            _ => Self::new_slowly(op, datatype),
        }
    }

    #[inline(never)]
    fn new_slowly(handle: abi::Op, datatype: Rc<Type>) -> Result<Self> {
        let is_one_sided = matches!(handle, abi::REPLACE | abi::NO_OP);
        ensure!(!is_one_sided, ERR_OP, "the operator is only for one-sided communication");
        let Some(op) = builtin(handle) else {
            let function = mpi().operators.borrow().get(handle)?.function;
            let caller = Caller { function, datatype: datatype.clone() };
            let combine = move |left: &[u8], right: &mut [u8]| caller.combine(left, right);
            let operator = Operator::custom_on_bytes(datatype.map.size(), combine);
            return Ok(Self { operator, datatype, is_padded: false });
        };
        let Some(unit) = datatype.map.unit else {
            ensure!(
                datatype.map.size() == 0,
                ERR_OP,
                "a predefined operator needs elements of one type"
            );
            return Self::new(abi::BOR, lookup(abi::BYTE)?).map(|empty| Self { datatype, ..empty });
        };
        let is_padded = datatype.is_padded()?;
        let operator = match (module_element(op, unit), unisono_mpi_kernel(handle, unit.handle)) {
            (Some(element), _) => Operator::on_bytes(op, element),
            (None, Some(kernel)) => {
                Operator::custom_on_bytes(unit.extent(), move |left, right| {
                    // SAFETY: both have that length, in whole elements.
                    unsafe { kernel(left.as_ptr(), right.as_mut_ptr(), left.len()) }
                })
            }
            (None, None) => {
                fail!(ERR_OP, "the operator {op:?} does not apply to MPI_{}", unit.name)
            }
        };
        Ok(Self { operator, datatype, is_padded })
    }

    /// The bytes that the operator takes for an item.
    pub fn item_bytes(&self) -> usize {
        if self.is_padded { self.datatype.map.extent() as usize } else { self.datatype.map.size() }
    }

    /// `count` items at `address`, as the operator takes them.
    #[inline(always)]
    pub fn operands(&self, address: Address, count: usize) -> Result<Buffer> {
        match self.is_padded {
            false => Buffer::new(address, count, self.datatype.clone()),
            true => {
                Buffer::new(address, count.saturating_mul(self.item_bytes()), lookup(abi::BYTE)?)
            }
        }
    }
}

/// Calls a program's function, which wants its operands laid out by the datatype.
struct Caller {
    function: Function,
    datatype: Rc<Type>,
}

// SAFETY: a group calls and drops its operators only within the program's calls, so under the lock.
unsafe impl Send for Caller {}
// SAFETY: as above.
unsafe impl Sync for Caller {}

impl Caller {
    fn combine(&self, left: &[u8], right: &mut [u8]) {
        let was_inside = entry::is(IN_OPERATOR);
        entry::set(IN_OPERATOR, true);
        if let Err(failure) = self.with_handle(|handle| self.combine_as(handle, left, right)) {
            handler::abort(failure.0.code, &format!("in a reduction: {}", failure.0.cause));
        }
        entry::set(IN_OPERATOR, was_inside);
    }

    /// Lends the datatype's handle, or a new one if the program has freed that meanwhile.
    fn with_handle(&self, work: impl FnOnce(abi::Datatype) -> Result) -> Result {
        if self.datatype.handle.get() != abi::DATATYPE_NULL {
            return work(self.datatype.handle.get());
        }
        let handle = self.datatype.publish_copy()?;
        work(handle).and(mpi().types.borrow_mut().remove(handle).map(drop))
    }

    fn combine_as(&self, handle: abi::Datatype, left: &[u8], right: &mut [u8]) -> Result {
        let (map, size) = (&self.datatype.map, self.datatype.map.size().max(1));
        let is_aligned =
            (left.as_ptr().addr() | right.as_ptr().addr()).is_multiple_of(map.alignment.max(1));
        if let Some(offset) = map.layout.run_of(usize::MAX).filter(|_| is_aligned) {
            let batch = size.saturating_mul(c_int::MAX as usize);
            for (left, right) in left.chunks(batch).zip(right.chunks_mut(batch)) {
                let origins = [left.as_ptr().cast_mut(), right.as_mut_ptr()]
                    .map(|it| it.wrapping_offset(-offset));
                self.call(origins, left.len() / size, handle);
            }
            return Ok(());
        }
        let count = (BATCH_BYTES / size.max(map.extent().unsigned_abs()))
            .clamp(1, (left.len() / size).max(1));
        let items = map.contiguous(count)?;
        let (mut span, bounds) = (items.true_bounds.clone(), items.bounds());
        // The function may assign an item as a struct, with the fields that the datatype leaves out.
        let is_struct = bounds.start <= span.start && span.end <= bounds.end;
        if is_struct && map.extent().unsigned_abs() <= LARGEST_STRUCT {
            span = bounds;
        }
        let mut rooms = [scratch(span.len() + ALIGNMENT)?, scratch(span.len() + ALIGNMENT)?];
        let origins = rooms.each_mut().map(|room| {
            let origin = room.as_mut_ptr().wrapping_offset(-span.start);
            origin.wrapping_add(origin.addr().wrapping_neg() % ALIGNMENT)
        });
        for (left, right) in left.chunks(count * size).zip(right.chunks_mut(count * size)) {
            let laid_out =
                |origin| Buffer::new(Address(origin), left.len() / size, self.datatype.clone());
            laid_out(origins[0])?.unpack(left);
            laid_out(origins[1])?.unpack(right);
            self.call(origins, left.len() / size, handle);
            laid_out(origins[1])?.pack_into(right);
        }
        Ok(())
    }

    fn call(&self, [left, right]: [*mut u8; 2], count: usize, mut handle: abi::Datatype) {
        // SAFETY: the program gave it as an operator, and both origins lead to `count` items.
        unsafe {
            match self.function {
                Function::Small(it) => {
                    it(left.cast(), right.cast(), &mut (count as c_int), &mut handle)
                }
                Function::Large(it) => {
                    it(left.cast(), right.cast(), &mut (count as i64), &mut handle)
                }
            }
        }
    }
}

//! From an `MPI_Op` and a datatype to a segment's update.

use crate::abi;
use crate::collective::operator::{builtin, module_element, unisono_mpi_kernel};
use crate::datatype::predefined::Predefined;
use crate::error::Result;
use unisono::segment::raw::{Kernel, Rule, Update};

/// A foreign update's number is its operator's handle above its datatype's.
const HANDLE_BITS: u32 = 12;

/// The rule, if the operator applies to the type.
#[inline(always)]
pub fn find_rule(op: abi::Op, unit: &Predefined) -> Option<Rule> {
    let update = match op {
        abi::REPLACE => Update::Replace,
        abi::NO_OP => Update::Read,
        _ => match builtin(op).map(|op| (op, module_element(op, unit)))? {
            (op, Some(element)) => Update::Overlay(op, element),
            (_, None) => {
                unisono_mpi_kernel(op, unit.handle)?;
                Update::Foreign((op.0 << HANDLE_BITS | unit.handle.0) as u32)
            }
        },
    };
    Some(Rule { update, unit: unit.extent() as u8 })
}

pub fn rule_of(op: abi::Op, unit: &Predefined) -> Result<Rule> {
    match (find_rule(op, unit), builtin(op)) {
        (Some(rule), _) => Ok(rule),
        (_, Some(_)) => fail!(ERR_OP, "the operator {op:?} does not apply to MPI_{}", unit.name),
        (_, None) => fail!(ERR_OP, "a window takes only the predefined operators"),
    }
}

/// The keeper thread calls it too, so it uses none of the library's state.
pub fn kernel_of(number: u32, unit: usize) -> Option<Kernel> {
    let (op, datatype) = (number >> HANDLE_BITS, number % (1 << HANDLE_BITS));
    let datatype =
        Predefined::find(abi::Datatype(datatype as usize)).filter(|it| it.extent() == unit)?;
    unisono_mpi_kernel(abi::Op(op as usize), datatype.handle)
}

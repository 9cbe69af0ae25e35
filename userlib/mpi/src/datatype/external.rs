//! The representation "external32": big-endian, with sizes that the standard fixes.

use super::predefined::{Kind, Predefined};
use super::signature::Signature;

unsafe extern "C" {
    /// Turns a `long double` into an IEEE binary128 in place, or back.
    fn unisono_mpi_convert_long_double(number: *mut u8, is_export: bool);
}

pub fn external_size(signature: &Signature) -> usize {
    let mut size = 0;
    signature.for_each_run(&mut |element, count| size += element.external_size * count);
    size
}

/// Converts one number. An integer that is narrower outside keeps its low bytes.
fn convert(kind: Kind, from: &[u8], to: &mut [u8], is_export: bool) {
    let is_negative = !is_export && kind == Kind::Signed && from[0] & 0x80 != 0;
    let mut number = [if is_negative { 0xff } else { 0 }; 16];
    number[..from.len()].copy_from_slice(from);
    if !is_export {
        number[..from.len()].reverse();
    }
    if let Kind::LongDouble(_) = kind {
        // SAFETY: it reads and writes 16 bytes.
        unsafe { unisono_mpi_convert_long_double(number.as_mut_ptr(), is_export) };
    }
    to.copy_from_slice(&number[..to.len()]);
    if is_export {
        to.reverse();
    }
}

const _: () = assert!(cfg!(target_endian = "little"));

/// Converts packed data with this signature to the external form, or from it.
pub fn translate(signature: &Signature, mut from: &[u8], mut to: &mut [u8], is_export: bool) {
    signature.for_each_run(&mut |element: &Predefined, count| {
        let (own, external) = (element.size, element.external_size);
        let (read, written) = if is_export { (own, external) } else { (external, own) };
        let inputs = from.split_off(..read * count).expect("sized by the signature");
        let outputs = to.split_off_mut(..written * count).expect("sized by the signature");
        let parts = element.parts();
        for (from, to) in inputs.chunks(read / parts).zip(outputs.chunks_mut(written / parts)) {
            convert(element.kind, from, to, is_export);
        }
    });
}

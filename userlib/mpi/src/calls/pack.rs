//! Packing and unpacking. Packed data is a message's bytes, with no header.

use super::prelude::*;
use crate::buffer::scratch;
use crate::datatype::external::{external_size, translate};

/// The next `len` bytes of a packed buffer, past which `position` then is.
fn advance<'a>(
    start: Address,
    Count(size): Count,
    position: Number<'_>,
    len: usize,
) -> Result<&'a mut [u8]> {
    let at = position.get();
    ensure!(
        (at as usize) <= size,
        ERR_ARG,
        "the position {at} is outside a buffer of {size} bytes"
    );
    let (at, left) = (at as usize, size - at as usize);
    ensure!(
        len <= left,
        ERR_TRUNCATE,
        "{len} bytes are needed, and the packed buffer has {left} left"
    );
    let memory = Buffer::new(start, at + len, lookup(abi::BYTE)?)?.memory();
    position.set(at + len);
    // SAFETY: the program lends its buffer for the call. One that it calls const is only read.
    Ok(unsafe { std::slice::from_raw_parts_mut(memory.start.add(at), len) })
}

pub fn pack(data: Buffer, packed: Address, size: Count, position: Number<'_>, _: Comm) -> Result {
    advance(packed, size, position, data.bytes).map(|room| data.pack_into(room))
}

pub fn unpack(packed: Address, size: Count, position: Number<'_>, data: Buffer, _: Comm) -> Result {
    advance(packed, size, position, data.bytes).map(|bytes| data.unpack(bytes))
}

pub fn pack_size(Count(count): Count, datatype: Rc<Type>, _: Comm, size: Number<'_>) -> Result {
    size.set(count.checked_mul(datatype.map.size()));
    let fits = size.get() != abi::UNDEFINED.into();
    ensure!(fits, ERR_VALUE_TOO_LARGE, "the size of {count} such items does not fit the result");
    Ok(())
}

/// The size of one item outside.
fn check_external(name: &CStr, datatype: &Type) -> Result<usize> {
    ensure!(name == c"external32", ERR_UNSUPPORTED_DATAREP, "{name:?} is not \"external32\"");
    Ok(external_size(&datatype.map.signature))
}

pub fn pack_external(
    name: &CStr,
    data: Buffer,
    packed: Address,
    size: Count,
    position: Number<'_>,
) -> Result {
    let room =
        advance(packed, size, position, check_external(name, &data.datatype)? * data.count())?;
    translate(&data.datatype.map.signature.repeated(data.count()), &data.pack()?, room, true);
    Ok(())
}

pub fn unpack_external(
    name: &CStr,
    packed: Address,
    size: Count,
    position: Number<'_>,
    data: Buffer,
) -> Result {
    let bytes =
        advance(packed, size, position, check_external(name, &data.datatype)? * data.count())?;
    let mut own = scratch(data.bytes)?;
    translate(&data.datatype.map.signature.repeated(data.count()), bytes, &mut own, false);
    data.unpack(&own);
    Ok(())
}

pub fn pack_external_size(
    name: &CStr,
    Count(count): Count,
    datatype: Rc<Type>,
    size: Number<'_>,
) -> Result {
    size.set(count.checked_mul(check_external(name, &datatype)?));
    Ok(())
}

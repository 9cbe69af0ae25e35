//! Reading and writing statuses.

use super::prelude::*;

type StatusPlace<'a> = Out<'a, abi::Status>;

fn change(place: StatusPlace<'_>, edit: impl FnOnce(&mut abi::Status)) -> Result {
    let mut status = place.get();
    edit(&mut status);
    give(place, status)
}

macro_rules! fields {
    ($($field:ident: $get:ident, $set:ident;)*) => {$(
        pub fn $get(status: abi::Status, out: Out<'_, c_int>) -> Result {
            give(out, status.$field)
        }

        pub fn $set(place: StatusPlace<'_>, value: c_int) -> Result {
            change(place, |status| status.$field = value)
        }
    )*};
}

fields! {
    source: status_get_source, status_set_source;
    tag: status_get_tag, status_set_tag;
    error: status_get_error, status_set_error;
    is_cancelled: test_cancelled, status_set_cancelled;
}

pub fn get_count(status: abi::Status, datatype: Rc<Type>, out: Number<'_>) -> Result {
    let (bytes, size) = (status.bytes as usize, datatype.map.size());
    out.set(bytes.is_multiple_of(size).then(|| bytes / size.max(1)));
    Ok(())
}

pub fn get_elements(status: abi::Status, datatype: Rc<Type>, out: Number<'_>) -> Result {
    out.set(datatype.map.signature.elements_in(status.bytes as usize));
    Ok(())
}

pub fn status_set_elements(
    place: StatusPlace<'_>,
    datatype: Rc<Type>,
    Count(elements): Count,
) -> Result {
    change(place, |status| status.bytes = datatype.map.signature.bytes_of(elements) as u64)
}

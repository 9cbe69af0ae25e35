//! Asking about datatypes, and ending them.

use super::prelude::*;
use super::type_constructors::TypeOut;
use crate::datatype::predefined::{self, Kind};
use std::cell::RefCell;

pub fn type_commit(handle: TypeOut<'_>) -> Result {
    lookup::<_, Type>(handle.get()).map(|datatype| datatype.commit())
}

pub fn type_free(handle: TypeOut<'_>) -> Result {
    let datatype: Rc<Type> = lookup(handle.get())?;
    ensure!(!datatype.is_permanent(), ERR_TYPE, "the datatype is predefined");
    datatype.attributes.clear(handle.get().0)?;
    mpi().types.borrow_mut().remove(handle.get())?;
    datatype.handle.set(abi::DATATYPE_NULL);
    give(handle, abi::DATATYPE_NULL)
}

pub fn type_size(datatype: Rc<Type>, size: Number<'_>) -> Result {
    size.set(datatype.map.size());
    Ok(())
}

pub fn type_get_extent(datatype: Rc<Type>, start: Out<'_, i64>, extent: Out<'_, i64>) -> Result {
    give(start, datatype.map.lower_bound as i64).and(give(extent, datatype.map.extent() as i64))
}

pub fn type_get_true_extent(
    datatype: Rc<Type>,
    start: Out<'_, i64>,
    extent: Out<'_, i64>,
) -> Result {
    let bounds = &datatype.map.true_bounds;
    give(start, bounds.start as i64).and(give(extent, (bounds.end - bounds.start) as i64))
}

pub fn type_match_size(class: c_int, size: c_int, out: TypeOut<'_>) -> Result {
    let stem = match class {
        abi::TYPECLASS_INTEGER => "INTEGER",
        abi::TYPECLASS_REAL => "REAL",
        abi::TYPECLASS_COMPLEX => "COMPLEX",
        abi::TYPECLASS_LOGICAL => "LOGICAL",
        _ => fail!(ERR_ARG, "{class} is no type class"),
    };
    let name = format!("{stem}{size}");
    let Some(found) = predefined::ALL.iter().find(|it| it.name == name) else {
        fail!(ERR_ARG, "there is no MPI_{name}");
    };
    give(out, found.handle)
}

pub fn type_get_value_index(value: Rc<Type>, index: Rc<Type>, out: TypeOut<'_>) -> Result {
    let kind = Kind::Pair(value.handle.get(), index.handle.get());
    let pair = predefined::ALL.iter().find(|it| it.kind == kind);
    give(out, pair.map_or(abi::DATATYPE_NULL, |pair| pair.handle))
}

pub fn type_get_envelope_c(
    datatype: Rc<Type>,
    integers: Number<'_>,
    addresses: Number<'_>,
    large_counts: Number<'_>,
    types: Number<'_>,
    combiner: Out<'_, c_int>,
) -> Result {
    let recipe = &datatype.recipe;
    integers.set(recipe.integers.len());
    addresses.set(recipe.addresses.len());
    large_counts.set(recipe.large_counts.len());
    types.set(recipe.types.len());
    give(combiner, recipe.combiner)
}

fn check_small(datatype: &Type) -> Result {
    let is_small = datatype.recipe.large_counts.is_empty();
    ensure!(is_small, ERR_TYPE, "a large-count call made the datatype, so ask by the _c form");
    Ok(())
}

pub fn type_get_envelope(
    datatype: Rc<Type>,
    integers: Number<'_>,
    addresses: Number<'_>,
    types: Number<'_>,
    combiner: Out<'_, c_int>,
) -> Result {
    check_small(&datatype)?;
    type_get_envelope_c(datatype, integers, addresses, Number::Large(&0.into()), types, combiner)
}

#[expect(clippy::too_many_arguments)]
pub fn type_get_contents_c(
    datatype: Rc<Type>,
    Count(most_integers): Count,
    Count(most_addresses): Count,
    Count(most_large_counts): Count,
    Count(most_types): Count,
    integers: Array<c_int>,
    addresses: Array<i64>,
    large_counts: Array<i64>,
    types: Array<abi::Datatype>,
) -> Result {
    let recipe = &datatype.recipe;
    ensure!(recipe.combiner != abi::COMBINER_NAMED, ERR_TYPE, "a named datatype has no contents");
    let fits = recipe.integers.len() <= most_integers
        && recipe.addresses.len() <= most_addresses
        && recipe.large_counts.len() <= most_large_counts
        && recipe.types.len() <= most_types;
    ensure!(fits, ERR_ARG, "an array is shorter than MPI_Type_get_envelope says");
    integers.write(most_integers, &recipe.integers)?;
    addresses.write(most_addresses, &recipe.addresses)?;
    large_counts.write(most_large_counts, &recipe.large_counts)?;
    types.places(recipe.types.len())?.iter().zip(&recipe.types).try_for_each(|(out, old)| {
        give(out, if old.is_permanent() { old.handle.get() } else { old.publish_copy()? })
    })
}

pub fn type_get_contents(
    datatype: Rc<Type>,
    most_integers: Count,
    most_addresses: Count,
    most_types: Count,
    integers: Array<c_int>,
    addresses: Array<i64>,
    types: Array<abi::Datatype>,
) -> Result {
    check_small(&datatype)?;
    type_get_contents_c(
        datatype,
        most_integers,
        most_addresses,
        Count(0),
        most_types,
        integers,
        addresses,
        addresses,
        types,
    )
}

pub fn write_name(name: &[u8], text: Array<c_char>, len: Out<'_, c_int>) -> Result {
    give(len, text.write_text(abi::MAX_OBJECT_NAME as usize, name)?)
}

pub fn set_name(name: &RefCell<Vec<u8>>, text: &CStr) -> Result {
    name.replace(text.to_bytes().trim_ascii_end().into());
    Ok(())
}

pub fn type_get_name(handle: abi::Datatype, text: Array<c_char>, len: Out<'_, c_int>) -> Result {
    match handle {
        abi::DATATYPE_NULL => write_name(b"MPI_DATATYPE_NULL", text, len),
        _ => write_name(&lookup::<_, Type>(handle)?.name.borrow(), text, len),
    }
}

pub fn type_set_name(datatype: Rc<Type>, text: &CStr) -> Result {
    set_name(&datatype.name, text)
}

pub fn get_address(Address(location): Address, out: Out<'_, i64>) -> Result {
    give(out, location.expose_provenance() as i64)
}

pub fn aint_add(base: isize, displacement: isize) -> isize {
    base.wrapping_add(displacement)
}

pub fn aint_diff(first: isize, second: isize) -> isize {
    first.wrapping_sub(second)
}

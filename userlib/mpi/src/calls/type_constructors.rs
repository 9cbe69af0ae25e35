//! Making datatypes from blocks.

use super::prelude::*;
use crate::args::{Arg, count};
use crate::datatype::{Map, Recipe, fit};

pub type TypeOut<'a> = Out<'a, abi::Datatype>;

/// A constructor's argument that comes as an `int`, an `MPI_Aint` or an `MPI_Count`. The recipe
/// keeps each kind in a list of its own.
#[derive(Clone, Copy)]
pub struct Noted<T> {
    value: T,
    list: fn(&mut Recipe, i64),
}

macro_rules! noted {
    ($($raw:ty => |$recipe:ident, $value:ident| $push:expr;)*) => {$(
        impl Arg<$raw> for Noted<i64> {
            unsafe fn from_c(raw: $raw) -> Result<Self> {
                Ok(Self { value: raw as i64, list: |$recipe, $value| $push })
            }
        }

        impl Arg<*const $raw> for Noted<Numbers> {
            unsafe fn from_c(raw: *const $raw) -> Result<Self> {
                // SAFETY: the caller's promise.
                Ok(Self { value: unsafe { Arg::from_c(raw) }?, list: |$recipe, $value| $push })
            }
        }
    )*};
}

noted! {
    c_int => |recipe, value| recipe.integers.push(value as c_int);
    isize => |recipe, value| recipe.addresses.push(value);
    i64 => |recipe, value| recipe.large_counts.push(value);
}

pub type One = Noted<i64>;
pub type Many = Noted<Numbers>;

/// Each of these notes an argument, so they must be called in the arguments' order.
impl Recipe {
    pub fn of(combiner: c_int, types: &[Rc<Type>]) -> Self {
        Self { combiner, types: types.into(), ..Self::default() }
    }

    pub fn one(&mut self, One { value, list }: One) -> i64 {
        list(self, value);
        value
    }

    pub fn many(&mut self, Many { value, list }: Many, len: usize) -> Result<Vec<i64>> {
        value.read(len).inspect(|values| values.iter().for_each(|&value| list(self, value)))
    }

    pub fn publish(self, map: Map, out: TypeOut<'_>) -> Result {
        give(out, Type::new(map, Rc::new(self), false).publish()?)
    }
}

/// A displacement of `steps` times `unit` bytes.
pub fn distance(steps: i64, unit: isize) -> Result<isize> {
    fit(steps as i128 * unit as i128)
}

fn block(old: &Type, len: i64) -> Result<Map> {
    ensure!(len >= 0, ERR_ARG, "the block length {len} is negative");
    old.map.contiguous(len as usize)
}

/// The bytes that one step of a constructor's strides or displacements stands for.
fn unit(combiner: c_int, old: &Type) -> isize {
    let is_in_items = [abi::COMBINER_VECTOR, abi::COMBINER_INDEXED, abi::COMBINER_INDEXED_BLOCK];
    if is_in_items.contains(&combiner) { old.map.extent() } else { 1 }
}

pub fn type_contiguous(len: One, old: Rc<Type>, out: TypeOut<'_>) -> Result {
    let mut recipe = Recipe::of(abi::COMBINER_CONTIGUOUS, std::slice::from_ref(&old));
    let map = old.map.contiguous(count(recipe.one(len))?)?;
    recipe.publish(map, out)
}

fn vector(combiner: c_int, numbers: [One; 3], old: Rc<Type>, out: TypeOut<'_>) -> Result {
    let mut recipe = Recipe::of(combiner, std::slice::from_ref(&old));
    let [blocks, len, stride] = numbers.map(|number| recipe.one(number));
    let map =
        block(&old, len)?.repeated(count(blocks)?, distance(stride, unit(combiner, &old))?)?;
    recipe.publish(map, out)
}

pub fn type_vector(blocks: One, len: One, stride: One, old: Rc<Type>, out: TypeOut<'_>) -> Result {
    vector(abi::COMBINER_VECTOR, [blocks, len, stride], old, out)
}

pub fn type_create_hvector(
    blocks: One,
    len: One,
    stride: One,
    old: Rc<Type>,
    out: TypeOut<'_>,
) -> Result {
    vector(abi::COMBINER_HVECTOR, [blocks, len, stride], old, out)
}

/// The length of every block, or of each.
pub enum Lengths {
    Same(One),
    Each(Many),
}

/// Blocks at displacements: of the recipe's one type, or each of its own.
fn indexed(
    mut recipe: Recipe,
    blocks: One,
    lens: Lengths,
    places: Many,
    out: TypeOut<'_>,
) -> Result {
    let blocks = count(recipe.one(blocks))?;
    let lens = match lens {
        Lengths::Same(len) => vec![recipe.one(len)],
        Lengths::Each(lens) => recipe.many(lens, blocks)?,
    };
    let places = recipe.many(places, blocks)?;
    let parts = places.iter().zip(lens.iter().cycle()).zip(recipe.types.iter().cycle());
    let parts = parts.map(|((&place, &len), old)| {
        block(old, len)?.shifted(distance(place, unit(recipe.combiner, old))?)
    });
    let map = Map::joined(parts.collect::<Result<_>>()?)?;
    let map = if recipe.combiner == abi::COMBINER_STRUCT { map.padded()? } else { map };
    recipe.publish(map, out)
}

macro_rules! indexed {
    ($($name:ident: $combiner:ident, $lengths:ident($kind:ty);)*) => {$(
        pub fn $name(blocks: One, lens: $kind, places: Many, old: Rc<Type>, out: TypeOut<'_>) -> Result {
            indexed(Recipe::of(abi::$combiner, &[old]), blocks, Lengths::$lengths(lens), places, out)
        }
    )*};
}

indexed! {
    type_indexed: COMBINER_INDEXED, Each(Many);
    type_create_hindexed: COMBINER_HINDEXED, Each(Many);
    type_create_indexed_block: COMBINER_INDEXED_BLOCK, Same(One);
    type_create_hindexed_block: COMBINER_HINDEXED_BLOCK, Same(One);
}

pub fn type_create_struct(
    blocks: One,
    lens: Many,
    places: Many,
    types: Array<abi::Datatype>,
    out: TypeOut<'_>,
) -> Result {
    let types = types.read(count(blocks.value)?)?.into_iter().map(lookup);
    let recipe = Recipe::of(abi::COMBINER_STRUCT, &types.collect::<Result<Vec<_>>>()?);
    indexed(recipe, blocks, Lengths::Each(lens), places, out)
}

pub fn type_create_resized(
    old: Rc<Type>,
    lower_bound: One,
    extent: One,
    out: TypeOut<'_>,
) -> Result {
    let mut recipe = Recipe::of(abi::COMBINER_RESIZED, std::slice::from_ref(&old));
    let map =
        old.map.clone().resized(recipe.one(lower_bound) as isize, recipe.one(extent) as isize)?;
    recipe.publish(map, out)
}

pub fn type_dup(old: Rc<Type>, out: TypeOut<'_>) -> Result {
    let recipe = Recipe::of(abi::COMBINER_DUP, std::slice::from_ref(&old));
    let new = Type::new(old.map.clone(), Rc::new(recipe), old.is_committed.get());
    out.set(abi::DATATYPE_NULL);
    old.attributes.copy_to(old.handle.get().0, &new.attributes)?;
    give(out, new.publish()?)
}

/// Each of Fortran's kinds, with its decimal precision and range.
const INTEGERS: [(abi::Datatype, c_int, c_int); 5] = [
    (abi::INTEGER1, 0, 2),
    (abi::INTEGER2, 0, 4),
    (abi::INTEGER4, 0, 9),
    (abi::INTEGER8, 0, 18),
    (abi::INTEGER16, 0, 38),
];
const REALS: [(abi::Datatype, c_int, c_int); 3] =
    [(abi::REAL4, 6, 37), (abi::REAL8, 15, 307), (abi::REAL16, 33, 4931)];
const COMPLEXES: [(abi::Datatype, c_int, c_int); 3] =
    [(abi::COMPLEX8, 6, 37), (abi::COMPLEX16, 15, 307), (abi::COMPLEX32, 33, 4931)];

fn fortran_type(
    combiner: c_int,
    kinds: &[(abi::Datatype, c_int, c_int)],
    [precision, range]: [c_int; 2],
    out: TypeOut<'_>,
) -> Result {
    let key = [combiner, precision, range];
    if let Some(&made) = mpi().fortran_types.borrow().get(&key) {
        return give(out, made);
    }
    let is_asked = precision != abi::UNDEFINED || range != abi::UNDEFINED;
    let Some(kind) = kinds.iter().find(|kind| is_asked && precision <= kind.1 && range <= kind.2)
    else {
        fail!(ERR_ARG, "no Fortran type has that precision and range");
    };
    let integers = if combiner == abi::COMBINER_F90_INTEGER { &key[2..] } else { &key[1..] };
    let recipe = Recipe { integers: integers.into(), ..Recipe::of(combiner, &[]) };
    let made =
        Type::new(lookup::<_, Type>(kind.0)?.map.clone(), Rc::new(recipe), true).publish()?;
    mpi().fortran_types.borrow_mut().insert(key, made);
    give(out, made)
}

pub fn type_create_f90_integer(range: c_int, out: TypeOut<'_>) -> Result {
    fortran_type(abi::COMBINER_F90_INTEGER, &INTEGERS, [abi::UNDEFINED, range], out)
}

pub fn type_create_f90_real(precision: c_int, range: c_int, out: TypeOut<'_>) -> Result {
    fortran_type(abi::COMBINER_F90_REAL, &REALS, [precision, range], out)
}

pub fn type_create_f90_complex(precision: c_int, range: c_int, out: TypeOut<'_>) -> Result {
    fortran_type(abi::COMBINER_F90_COMPLEX, &COMPLEXES, [precision, range], out)
}

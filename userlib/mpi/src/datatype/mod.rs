//! Datatypes.

pub mod external;
mod layout;
mod map;
pub mod predefined;
mod signature;

pub use map::{Map, fit};

use crate::abi;
use crate::attributes::Attributes;
use crate::error::Result;
use crate::handles::Table;
use crate::state::{lookup, mpi};
use predefined::Kind;
use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::num::NonZeroU16;
use std::rc::Rc;

pub struct Type {
    pub map: Map,
    pub is_committed: Cell<bool>,
    /// The size, if it is committed and small, and its items lie back to back from their address.
    pub plain_size: Cell<Option<NonZeroU16>>,
    pub handle: Cell<abi::Datatype>,
    pub recipe: Rc<Recipe>,
    pub name: RefCell<Vec<u8>>,
    pub attributes: Attributes,
}

/// The call that made a datatype, as `MPI_Type_get_contents` gives it back.
#[derive(Default)]
pub struct Recipe {
    pub combiner: c_int,
    pub integers: Vec<c_int>,
    pub addresses: Vec<i64>,
    pub large_counts: Vec<i64>,
    pub types: Vec<Rc<Type>>,
}

impl Type {
    pub fn new(map: Map, recipe: Rc<Recipe>, is_committed: bool) -> Rc<Self> {
        let datatype = Rc::new(Self {
            map,
            is_committed: Cell::new(false),
            plain_size: Cell::new(None),
            handle: Cell::new(abi::DATATYPE_NULL),
            recipe,
            name: RefCell::default(),
            attributes: Attributes::default(),
        });
        if is_committed {
            datatype.commit();
        }
        datatype
    }

    pub fn commit(&self) {
        let is_plain = self.map.layout.run_of(usize::MAX) == Some(0);
        self.plain_size
            .set(self.map.size().try_into().ok().filter(|_| is_plain).and_then(NonZeroU16::new));
        self.is_committed.set(true);
    }

    /// Whether its elements are C structs with padding. An operator takes those with their padding,
    /// so it fails unless they form a plain array.
    #[inline]
    pub fn is_padded(&self) -> Result<bool> {
        let Some(unit) = self.map.unit.filter(|unit| matches!(unit.kind, Kind::Pair(..))) else {
            return Ok(false);
        };
        let element = &lookup::<_, Self>(unit.handle)?.map;
        let is_padded = element.size() != unit.extent();
        let array = element.contiguous(self.map.size() / element.size())?;
        let is_usable = !is_padded || array.layout == self.map.layout;
        ensure!(is_usable, ERR_OP, "MPI_{} can be reduced only in plain arrays", unit.name);
        Ok(is_padded)
    }

    /// Whether it lasts until the end, and the program must not free it.
    pub fn is_permanent(&self) -> bool {
        use abi::*;
        matches!(
            self.recipe.combiner,
            COMBINER_NAMED | COMBINER_F90_INTEGER | COMBINER_F90_REAL | COMBINER_F90_COMPLEX
        )
    }

    pub fn publish(self: &Rc<Self>) -> Result<abi::Datatype> {
        mpi().types.borrow_mut().insert(self.clone()).inspect(|&handle| self.handle.set(handle))
    }

    /// A type like it with a handle of its own, and no name or attributes.
    pub fn publish_copy(&self) -> Result<abi::Datatype> {
        Self::new(self.map.clone(), self.recipe.clone(), self.is_committed.get()).publish()
    }
}

pub fn predefine(table: &mut Table<abi::Datatype, Rc<Type>>) {
    let named = Rc::new(Recipe { combiner: abi::COMBINER_NAMED, ..Recipe::default() });
    for predefined in predefined::ALL {
        let half = |handle| &table.find(handle).expect("halves come first").map;
        let mut map = match predefined.kind {
            Kind::Pair(value, index) => {
                Map::pair(half(value), half(index)).ok().expect("it is small")
            }
            _ => Map::of_element(predefined),
        };
        map.unit = Some(predefined);
        let datatype = Type::new(map, named.clone(), true);
        datatype.handle.set(predefined.handle);
        datatype.name.replace(format!("MPI_{}", predefined.name.replace("TWO_", "2")).into());
        table.predefine(predefined.handle, datatype);
    }
}

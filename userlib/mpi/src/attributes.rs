//! The values that a program hangs on communicators, datatypes and windows.

use crate::args::{Address, Callback};
use crate::error::{Result, from_callback};
use crate::state::mpi;
use crate::{abi, threads};
use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::rc::Rc;

type CopyFunction =
    unsafe extern "C" fn(usize, c_int, *mut u8, *mut u8, *mut *mut u8, *mut c_int) -> c_int;
type DeleteFunction = unsafe extern "C" fn(usize, c_int, *mut u8, *mut u8) -> c_int;

/// A key. It keeps its number while attributes have it, even once the program has freed it.
pub struct Key {
    pub number: Cell<c_int>,
    /// The [kind](abi::Handle::KIND) of object that it is for.
    pub kind: usize,
    pub copy: Callback,
    pub delete: Callback,
    pub state: Address,
    pub is_freed: Cell<bool>,
}

impl Key {
    pub fn find<H: abi::Handle>(number: c_int) -> Result<Rc<Self>> {
        let key = mpi().keys.borrow().get(abi::Keyval(number as usize))?.clone();
        ensure!(key.kind == H::KIND, ERR_KEYVAL, "the key is not for a {}", H::NOUN);
        Ok(key)
    }

    /// Gives the number back if the key is freed and this was its last use.
    pub fn let_go(self: Rc<Self>) -> Result {
        // One is the table's.
        if self.is_freed.get() && Rc::strong_count(&self) == 2 {
            mpi().keys.borrow_mut().remove(abi::Keyval(self.number.get() as usize))?;
        }
        Ok(())
    }

    /// The value that a duplicate of `owner` gets, if any.
    fn copy_value(&self, owner: usize, value: Address) -> Result<Option<Address>> {
        // SAFETY: the program gave it as a copy function.
        let Some(copy) = (unsafe { self.copy.get::<CopyFunction>() }) else {
            return Ok((self.copy.address() == abi::COMM_DUP_FN).then_some(value));
        };
        let (number, state) = (self.number.get(), self.state.0);
        let (mut new, mut is_copied) = (std::ptr::null_mut(), 0);
        // SAFETY: as above.
        let call = || unsafe { copy(owner, number, state, value.0, &mut new, &mut is_copied) };
        from_callback(threads::outside(call), "attribute copy function")?;
        Ok((is_copied != 0).then_some(Address(new)))
    }

    fn delete_value(&self, owner: usize, value: Address) -> Result {
        // SAFETY: the program gave it as a delete function.
        let Some(delete) = (unsafe { self.delete.get::<DeleteFunction>() }) else { return Ok(()) };
        let (number, state) = (self.number.get(), self.state.0);
        // SAFETY: as above.
        let call = || unsafe { delete(owner, number, value.0, state) };
        from_callback(threads::outside(call), "attribute delete function")
    }
}

/// An object's attributes, oldest first. `owner` is its handle, for the callbacks.
#[derive(Default)]
pub struct Attributes(RefCell<Vec<(Rc<Key>, Address)>>);

impl Attributes {
    pub fn get(&self, key: &Rc<Key>) -> Option<Address> {
        self.0.borrow().iter().find(|(known, _)| Rc::ptr_eq(known, key)).map(|&(_, value)| value)
    }

    pub fn set(&self, owner: usize, key: Rc<Key>, value: Address) -> Result {
        self.delete(owner, key.clone())?;
        self.0.borrow_mut().push((key, value));
        Ok(())
    }

    /// If the callback fails, the attribute stays.
    pub fn delete(&self, owner: usize, key: Rc<Key>) -> Result {
        if let Some(value) = self.get(&key) {
            key.delete_value(owner, value)?;
            self.0.borrow_mut().retain(|(known, _)| !Rc::ptr_eq(known, &key));
        }
        key.let_go()
    }

    /// Deletes them all, newest first, and any that the callbacks add.
    pub fn clear(&self, owner: usize) -> Result {
        let newest = || self.0.borrow().last().map(|(key, _)| key.clone());
        std::iter::from_fn(newest).try_for_each(|key| self.delete(owner, key))
    }

    pub fn copy_to(&self, owner: usize, duplicate: &Self) -> Result {
        let keys: Vec<_> = self.0.borrow().iter().map(|(key, _)| key.clone()).collect();
        for key in keys {
            // An earlier callback may have deleted it.
            let Some(value) = self.get(&key) else { continue };
            if let Some(copy) = key.copy_value(owner, value)? {
                duplicate.0.borrow_mut().push((key, copy));
            }
        }
        Ok(())
    }
}

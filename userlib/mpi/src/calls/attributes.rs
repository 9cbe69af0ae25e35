//! Attributes of communicators, datatypes and windows.

use super::errors::LAST_USED_CODE;
use super::prelude::*;
use crate::args::Callback;
use crate::attributes::Key;
use crate::window::Window;
use std::sync::OnceLock;

fn create_key<H: Handle>(
    copy: Callback,
    delete: Callback,
    out: Out<'_, c_int>,
    state: Address,
) -> Result {
    let (number, is_freed) = Default::default();
    let key = Rc::new(Key { number, kind: H::KIND, copy, delete, state, is_freed });
    key.number.set(mpi().keys.borrow_mut().insert(key.clone())?.0 as c_int);
    give(out, key.number.get())
}

fn free_key<H: Handle>(number: Out<'_, c_int>) -> Result {
    let key = Key::find::<H>(number.get())?;
    key.is_freed.set(true);
    key.let_go()?;
    give(number, abi::KEYVAL_INVALID)
}

/// A predefined attribute's value if it has one, or `None` if the key is not predefined.
fn predefined(key: c_int) -> Option<Option<*const c_int>> {
    static SIZE: OnceLock<c_int> = OnceLock::new();
    static APPLICATION: OnceLock<Option<c_int>> = OnceLock::new();
    let application = || std::env::var("UNISONO_APPNUM").ok()?.parse().ok();
    Some(match crate::dialect::standard_key(key) {
        abi::TAG_UB => Some(&c_int::MAX),
        abi::IO => Some(&abi::ANY_SOURCE),
        abi::HOST => Some(&abi::PROC_NULL),
        abi::WTIME_IS_GLOBAL => Some(&0),
        abi::LASTUSEDCODE => Some(LAST_USED_CODE.as_ptr()),
        abi::UNIVERSE_SIZE => Some(SIZE.get_or_init(|| mpi().endpoint().size() as c_int)),
        abi::APPNUM => APPLICATION.get_or_init(application).as_ref().map(std::ptr::from_ref),
        _ => return None,
    })
}

/// The same for a window, whose base is given itself, and not through a pointer.
fn predefined_of_window(window: &Window, key: c_int) -> Option<Option<*const c_int>> {
    let facts = &window.facts;
    Some(Some(match key {
        abi::WIN_BASE => facts.base.0.cast(),
        abi::WIN_SIZE => (&raw const facts.size).cast(),
        abi::WIN_DISP_UNIT => &facts.unit,
        abi::WIN_CREATE_FLAVOR => &facts.flavor,
        abi::WIN_MODEL => &abi::WIN_UNIFIED,
        _ => return None,
    }))
}

macro_rules! attributes_of {
    ($handle:ty, $object:ty, $predefined:expr; $create:ident, $free:ident, $set:ident, $get:ident, $delete:ident) => {
        pub fn $create(
            copy: Callback,
            delete: Callback,
            out: Out<'_, c_int>,
            state: Address,
        ) -> Result {
            create_key::<$handle>(copy, delete, out, state)
        }

        pub fn $free(number: Out<'_, c_int>) -> Result {
            free_key::<$handle>(number)
        }

        pub fn $set(owner: Rc<$object>, key: c_int, value: Address) -> Result {
            owner.attributes.set(owner.handle.get().0, Key::find::<$handle>(key)?, value)
        }

        pub fn $get(
            owner: Rc<$object>,
            key: c_int,
            out: Out<'_, Address>,
            flag: Flag<'_>,
        ) -> Result {
            let predefined: fn(&$object, c_int) -> Option<Option<*const c_int>> = $predefined;
            let value = match predefined(&owner, key) {
                Some(value) => value.map(|number| Address(number.cast_mut().cast())),
                None => owner.attributes.get(&Key::find::<$handle>(key)?),
            };
            value.inspect(|&value| out.set(value));
            give(flag, value.is_some())
        }

        pub fn $delete(owner: Rc<$object>, key: c_int) -> Result {
            owner.attributes.delete(owner.handle.get().0, Key::find::<$handle>(key)?)
        }
    };
}

attributes_of!(abi::Comm, Communicator, |_, key| predefined(key);
    comm_create_keyval, comm_free_keyval, comm_set_attr, comm_get_attr, comm_delete_attr);
attributes_of!(abi::Datatype, Type, |_, _| None;
    type_create_keyval, type_free_keyval, type_set_attr, type_get_attr, type_delete_attr);
attributes_of!(abi::Win, Window, predefined_of_window;
    win_create_keyval, win_free_keyval, win_set_attr, win_get_attr, win_delete_attr);

//! Error codes and handlers.

use super::prelude::*;
use crate::args::Callback;
use crate::handler::{Added, CODES, Codes, Handler};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

/// The attribute `MPI_LASTUSEDCODE`: the highest class. It changes under the lock of `CODES`.
pub static LAST_USED_CODE: AtomicI32 = AtomicI32::new(abi::ERR_LASTCODE);

pub fn error_class(code: c_int, class: Out<'_, c_int>) -> Result {
    give(class, CODES.lock().class_of(code)?)
}

pub fn error_string(code: c_int, text: Array<c_char>, len: Out<'_, c_int>) -> Result {
    let Some(words) = CODES.lock().text_of(code) else { fail!(ERR_ARG, "{code} is no error code") };
    give(len, text.write_text(abi::MAX_ERROR_STRING as usize, &words)?)
}

fn note_last_class(codes: &Codes) {
    let last = codes.added.iter().rfind(|(code, added)| added.class == **code);
    LAST_USED_CODE.store(last.map_or(abi::ERR_LASTCODE, |(&code, _)| code), Relaxed);
}

/// Adds a code of `class`, or else a class.
fn add(class: Option<c_int>) -> Result<c_int> {
    let mut codes = CODES.lock();
    if let Some(class) = class {
        ensure!(codes.class_of(class)? == class, ERR_ARG, "{class} is no error class");
    }
    let code = codes.added.last_key_value().map_or(abi::ERR_LASTCODE, |(&last, _)| last) + 1;
    codes.added.insert(code, Added { class: class.unwrap_or(code), text: Vec::new() });
    note_last_class(&codes);
    Ok(code)
}

pub fn add_error_class(class: Out<'_, c_int>) -> Result {
    give(class, add(None)?)
}

pub fn add_error_code(class: c_int, code: Out<'_, c_int>) -> Result {
    give(code, add(Some(class))?)
}

fn added(codes: &mut Codes, code: c_int) -> Result<&mut Added> {
    let Some(added) = codes.added.get_mut(&code) else {
        fail!(ERR_ARG, "{code} is no error code that the program added");
    };
    Ok(added)
}

pub fn add_error_string(code: c_int, text: &CStr) -> Result {
    let (len, most) = (text.count_bytes(), abi::MAX_ERROR_STRING as usize - 1);
    ensure!(len <= most, ERR_ARG, "the text has {len} bytes, and the limit is {most}");
    added(&mut CODES.lock(), code).map(|added| added.text = text.to_bytes().into())
}

pub fn remove_error_string(code: c_int) -> Result {
    add_error_string(code, c"")
}

fn remove(code: c_int, is_class: bool) -> Result {
    let mut codes = CODES.lock();
    let Added { class, text } = added(&mut codes, code)?;
    let noun = if is_class { "class" } else { "code that is not a class" };
    ensure!((*class == code) == is_class, ERR_ARG, "{code} is no error {noun}");
    ensure!(text.is_empty(), ERR_ARG, "the string of {code} must be removed first");
    let has_codes = codes.added.iter().any(|(&other, it)| it.class == code && other != code);
    ensure!(!has_codes, ERR_ARG, "the codes of class {code} must be removed first");
    codes.added.remove(&code);
    note_last_class(&codes);
    Ok(())
}

pub fn remove_error_class(class: c_int) -> Result {
    remove(class, true)
}

pub fn remove_error_code(code: c_int) -> Result {
    remove(code, false)
}

pub fn comm_create_errhandler(function: Callback, out: Out<'_, abi::Errhandler>) -> Result {
    // SAFETY: the standard gives the argument this type.
    let Some(function) = (unsafe { function.get() }) else {
        fail!(ERR_ARG, "the function is null")
    };
    give(out, Handler::create(function)?.into_handle())
}

pub fn errhandler_free(handle: Out<'_, abi::Errhandler>) -> Result {
    Handler::release(handle.get())?;
    give(handle, abi::ERRHANDLER_NULL)
}

pub fn comm_set_errhandler(comm: Comm, handle: abi::Errhandler) -> Result {
    comm.handler.replace(Some(Handler::hold(handle)?));
    Ok(())
}

pub fn comm_get_errhandler(comm: Comm, out: Out<'_, abi::Errhandler>) -> Result {
    give(out, comm.handler().into_handle())
}

fn report_of(code: c_int) -> String {
    let text = CODES.lock().text_of(code).unwrap_or_default();
    format!("the program raised the error {code} ({})", String::from_utf8_lossy(&text))
}

pub fn comm_call_errhandler(comm: Comm, code: c_int) -> Result {
    comm.call_handler(code, &report_of(code));
    Ok(())
}

pub fn win_set_errhandler(window: Win, handle: abi::Errhandler) -> Result {
    window.handler.replace(Handler::hold(handle)?);
    Ok(())
}

pub fn win_get_errhandler(window: Win, out: Out<'_, abi::Errhandler>) -> Result {
    give(out, window.handler.borrow().clone().into_handle())
}

pub fn win_call_errhandler(window: Win, code: c_int) -> Result {
    window.call_handler(code, &report_of(code));
    Ok(())
}

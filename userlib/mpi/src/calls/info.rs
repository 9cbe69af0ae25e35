//! Info objects.

use super::prelude::*;
use crate::args::count;
use crate::info::INFOS;

fn with<R>(handle: abi::Info, work: impl FnOnce(&mut Info) -> Result<R>) -> Result<R> {
    work(INFOS.lock().get_mut(handle)?)
}

fn check_key(key: &CStr) -> Result<&[u8]> {
    let (len, most) = (key.count_bytes(), abi::MAX_INFO_KEY as usize - 1);
    ensure!((1..=most).contains(&len), ERR_INFO_KEY, "a key has 1 to {most} bytes, not {len}");
    Ok(key.to_bytes())
}

/// Sets `flag`, and shows the value to `read` if there is one.
fn find(
    handle: abi::Info,
    key: &CStr,
    flag: Flag<'_>,
    read: impl FnOnce(&[u8]) -> Result,
) -> Result {
    with(handle, |info| {
        let value = info.get(check_key(key)?);
        flag.set(value.is_some().into());
        value.map_or(Ok(()), read)
    })
}

pub fn info_create(out: Out<'_, abi::Info>) -> Result {
    give(out, Info::default().publish()?)
}

pub fn info_create_env(_argc: c_int, _argv: *mut *mut c_char, out: Out<'_, abi::Info>) -> Result {
    give(out, Info::of_environment().publish()?)
}

pub fn info_dup(handle: abi::Info, out: Out<'_, abi::Info>) -> Result {
    give(out, with(handle, |info| Ok(info.clone()))?.publish()?)
}

pub fn info_free(handle: Out<'_, abi::Info>) -> Result {
    INFOS.lock().remove(handle.get())?;
    give(handle, abi::INFO_NULL)
}

pub fn info_set(handle: abi::Info, key: &CStr, value: &CStr) -> Result {
    let (len, most) = (value.count_bytes(), abi::MAX_INFO_VAL as usize);
    ensure!(len <= most, ERR_INFO_VALUE, "a value has up to {most} bytes, not {len}");
    with(handle, |info| check_key(key).map(|key| info.set(key, value.to_bytes())))
}

pub fn info_delete(handle: abi::Info, key: &CStr) -> Result {
    with(handle, |info| {
        ensure!(info.get(check_key(key)?).is_some(), ERR_INFO_NOKEY, "{key:?} is not set");
        info.0.retain(|(known, _)| known != key.to_bytes());
        Ok(())
    })
}

pub fn info_get_string(
    handle: abi::Info,
    key: &CStr,
    room: Out<'_, c_int>,
    text: Array<c_char>,
    flag: Flag<'_>,
) -> Result {
    ensure!(room.get() >= 0, ERR_ARG, "the length {} is negative", room.get());
    find(handle, key, flag, |value| {
        text.write_text(count(room.replace(value.len() as c_int + 1))?, value).map(drop)
    })
}

pub fn info_get(
    handle: abi::Info,
    key: &CStr,
    len: c_int,
    text: Array<c_char>,
    flag: Flag<'_>,
) -> Result {
    info_get_string(
        handle,
        key,
        &(if len < 0 { len } else { len.saturating_add(1) }).into(),
        text,
        flag,
    )
}

pub fn info_get_valuelen(
    handle: abi::Info,
    key: &CStr,
    len: Out<'_, c_int>,
    flag: Flag<'_>,
) -> Result {
    find(handle, key, flag, |value| give(len, value.len() as c_int))
}

pub fn info_get_nkeys(handle: abi::Info, out: Out<'_, c_int>) -> Result {
    with(handle, |info| give(out, info.0.len() as c_int))
}

pub fn info_get_nthkey(handle: abi::Info, index: c_int, text: Array<c_char>) -> Result {
    with(handle, |info| match info.0.get(index as usize) {
        Some((key, _)) => text.write_text(abi::MAX_INFO_KEY as usize, key).map(drop),
        None => fail!(ERR_ARG, "there is no key {index} among {}", info.0.len()),
    })
}

//! Info objects. They exist before `MPI_Init` too, so they have a lock of their own.

use crate::abi;
use crate::args::conversions;
use crate::error::Result;
use crate::handles::Table;
use parking_lot::Mutex;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

/// Keys and values, in the order that the keys were first set.
#[derive(Clone, Default)]
pub struct Info(pub Vec<(Vec<u8>, Vec<u8>)>);

pub static INFOS: LazyLock<Mutex<Table<abi::Info, Info>>> = LazyLock::new(|| {
    let mut table = Table::new();
    table.predefine(abi::INFO_ENV, Info::of_environment());
    Mutex::new(table)
});

/// The kinds of memory that the library takes, as the key and value that say so.
pub const MEMORY_KINDS: (&str, &str) = ("mpi_memory_alloc_kinds", "mpi,system");

impl Info {
    pub fn of<V: AsRef<[u8]>>(entries: impl IntoIterator<Item = (&'static str, V)>) -> Self {
        Self(entries.into_iter().map(|(key, value)| (key.into(), value.as_ref().into())).collect())
    }

    /// How the process was started.
    pub fn of_environment() -> Self {
        let mut words = std::env::args_os().map(|word| word.as_bytes().to_vec());
        let system = rustix::system::uname();
        let entries = [
            ("command", words.next()),
            ("argv", Some(words.collect::<Vec<_>>().join(&b' '))),
            ("maxprocs", std::env::var("UNISONO_SIZE").ok().map(Into::into)),
            ("host", Some(system.nodename().to_bytes().into())),
            ("arch", Some(system.machine().to_bytes().into())),
            ("wdir", std::env::current_dir().ok().map(|it| it.as_os_str().as_bytes().into())),
            (MEMORY_KINDS.0, Some(MEMORY_KINDS.1.into())),
        ];
        let fits = |value: &Vec<u8>| (1..abi::MAX_INFO_VAL as usize).contains(&value.len());
        Self::of(entries.into_iter().filter_map(|(key, value)| Some((key, value.filter(fits)?))))
    }

    /// A call's hints, of which `MPI_INFO_NULL` has none.
    pub fn of_hints(handle: abi::Info) -> Result<Self> {
        match handle {
            abi::INFO_NULL => Ok(Self::default()),
            _ => INFOS.lock().get(handle).cloned(),
        }
    }

    pub fn get(&self, key: impl AsRef<[u8]>) -> Option<&[u8]> {
        self.0.iter().find(|(known, _)| known == key.as_ref()).map(|(_, value)| &value[..])
    }

    pub fn set(&mut self, key: &[u8], value: &[u8]) {
        match self.0.iter_mut().find(|(known, _)| known == key) {
            Some((_, old)) => *old = value.into(),
            None => self.0.push((key.into(), value.into())),
        }
    }

    pub fn publish(self) -> Result<abi::Info> {
        INFOS.lock().insert(self)
    }
}

conversions! {
    [abi::Info => Info] |raw| Info::of_hints(raw);
}

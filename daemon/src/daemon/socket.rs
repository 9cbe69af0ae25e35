//! The daemon's place in the file system, which one daemon holds at a time.

use anyhow::{Context, Result, bail};
use std::fs::{self, File, Permissions, TryLockError};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

/// The right to a socket's path. It ends with the process, however that ends.
pub struct Claim {
    path: PathBuf,
    _lock: File,
}

impl Claim {
    pub fn stake(path: &Path) -> Result<Self> {
        if let Some(directory) = path.parent().filter(|directory| !directory.exists()) {
            fs::create_dir_all(directory)
                .and_then(|()| fs::set_permissions(directory, Permissions::from_mode(0o755)))
                .context(
                    "making its directory (as an ordinary user, set `socket` in a --config file)",
                )?;
        }
        // A user who could open the lock could hold it, and keep the daemon from starting.
        let lock = (File::options().append(true).create(true).mode(0o600))
            .custom_flags(libc::O_NOFOLLOW)
            .open(path.with_added_extension("lock"))
            .context("opening its lock")?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another daemon is serving it"),
            locked => locked.context("locking it")?,
        }
        match fs::symlink_metadata(path) {
            Ok(stale) if stale.file_type().is_socket() => fs::remove_file(path)?,
            Ok(_) => bail!("it exists, and is not a socket"),
            Err(_) => {}
        }
        Ok(Self { path: path.into(), _lock: lock })
    }

    /// Anybody may connect. What they may do depends on who they are.
    pub fn listen(&self) -> std::io::Result<OwnedFd> {
        let listener = UnixListener::bind(&self.path)?;
        crate::node::take_descriptors(&listener, false);
        fs::set_permissions(&self.path, Permissions::from_mode(0o666))?;
        listener.set_nonblocking(true)?;
        Ok(listener.into())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

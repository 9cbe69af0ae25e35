//! The cluster's shared key, and all that derives from it.

use anyhow::{Context, Result, ensure};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use unisono_uapi::cluster::JobName;
use unisono_uapi::control::{self, JobKey};

const SHORTEST: usize = 32;
const LONGEST: usize = 4096;
const RECIPE: &str = "make one with `(umask 077; head -c 32 /dev/urandom | base64 > FILE)`";
/// Starts a file that holds the boards' key, and not the cluster's.
const BOARD_MARK: &str = "unisono-board-key:";

#[derive(Clone)]
pub struct ClusterKey([u8; 32]);

impl ClusterKey {
    pub fn read(path: &Path) -> Result<Self> {
        let secret = Self::read_secret(path)?;
        ensure!(!secret.starts_with(BOARD_MARK.as_bytes()), "it is a key for the boards only");
        Ok(Self::new(&secret))
    }

    /// Reads the boards' key, from its own file or from the cluster's.
    pub fn read_for_boards(path: &Path) -> Result<Self> {
        let secret = Self::read_secret(path)?;
        let Some(digits) = secret.strip_prefix(BOARD_MARK.as_bytes()) else {
            return Ok(Self::new(&secret).for_boards());
        };
        let key =
            blake3::Hash::from_hex(digits).context("it is damaged: run `unisono board key`")?;
        Ok(Self(key.into()))
    }

    /// Reads a file that is private to its owner. Space around the secret is no part of it.
    fn read_secret(path: &Path) -> Result<Vec<u8>> {
        let metadata = std::fs::metadata(path)?;
        ensure!(metadata.is_file(), "it is not a file: {RECIPE}");
        // systemd gives a credential to its service by an ACL, which shows as the group's bits.
        let is_credential =
            std::env::var_os("CREDENTIALS_DIRECTORY").is_some_and(|them| path.starts_with(them));
        let is_private = is_credential || metadata.permissions().mode() & 0o077 == 0;
        ensure!(is_private, "other users have access to it: `chmod 600` it");
        let mut bytes = Vec::new();
        std::fs::File::open(path)?.take(LONGEST as u64 + 1).read_to_end(&mut bytes)?;
        let secret = bytes.trim_ascii();
        ensure!(
            secret.len() >= SHORTEST && bytes.len() <= LONGEST,
            "a key has {SHORTEST} to {LONGEST} random bytes: {RECIPE}"
        );
        Ok(secret.into())
    }

    pub fn new(secret: &[u8]) -> Self {
        Self(blake3::derive_key("unisono 2027 cluster key", secret))
    }

    /// The key of boards, workers and submitters. It tells nothing of the cluster's.
    pub fn for_boards(&self) -> Self {
        Self(blake3::derive_key("unisono 2027 board key", &self.0))
    }

    /// The boards' key as [`Self::read_for_boards`] reads it.
    pub fn as_board_file(&self) -> String {
        format!("{BOARD_MARK}{}", blake3::Hash::from(self.0))
    }

    /// What daemons prove to each other that they know.
    pub fn handshake_key(&self) -> [u8; 32] {
        blake3::derive_key("unisono 2027 cluster handshake", &self.0)
    }

    /// What daemons' gateways show each other.
    pub fn gateway_pass(&self) -> JobKey {
        JobKey(blake3::derive_key("unisono 2027 gateway pass", &self.0))
    }

    /// Every daemon comes to the same key for a job, so it is never stored or sent between them.
    pub fn job_key(&self, job: &JobName, size: u32) -> JobKey {
        let material = control::encode(&(self.0, job, size));
        JobKey(blake3::derive_key("unisono 2027 named job key", &material))
    }

    /// The public number of a job.
    pub fn job_number(key: Option<&Self>, job: &JobName, size: u32) -> u64 {
        let material = control::encode(&(key.map(|key| key.0), job, size));
        let hash = blake3::derive_key("unisono 2027 named job number", &material);
        u64::from_le_bytes(std::array::from_fn(|i| hash[i]))
    }
}

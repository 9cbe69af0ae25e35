//! The PMI-1 wire protocol, which MPICH's Hydra and Slurm's `pmi2` plugin both serve.
//!
//! A rank sends a line of `name=value` words and reads one back. Ranks share a table of text
//! values, in which what was put before a barrier can be got after it.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as TEXT;
use std::fmt;

/// The most bytes in one value. Slurm takes a request in a single read of 1,024 bytes, which must
/// hold these as text, a table name of up to 256 bytes and the key.
pub const VALUE_BYTES: usize = 512;
/// The longest reply that a rank reads.
pub const MAX_REPLY_BYTES: usize = 4096;

/// From a rank to the launcher. It displays as its line, without the newline.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Request<'a> {
    /// The first request.
    Init,
    /// Asks for the name of the job's table.
    TableName,
    /// Stores up to [`VALUE_BYTES`].
    Put { table: &'a str, key: &'a str, value: &'a [u8] },
    /// Answered once every rank has sent it.
    Barrier,
    /// Fetches a value.
    Get { table: &'a str, key: &'a str },
    /// The last request. Hydra ends a job in which a rank exits without it.
    Finalize,
}

impl fmt::Display for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Init => f.write_str("cmd=init pmi_version=1 pmi_subversion=1"),
            Self::TableName => f.write_str("cmd=get_my_kvsname"),
            Self::Put { table, key, value } => {
                write!(f, "cmd=put kvsname={table} key={key} value={}", TEXT.encode(value))
            }
            Self::Barrier => f.write_str("cmd=barrier_in"),
            Self::Get { table, key } => write!(f, "cmd=get kvsname={table} key={key}"),
            Self::Finalize => f.write_str("cmd=finalize"),
        }
    }
}

/// A reply that does not grant its request.
#[derive(Debug, thiserror::Error)]
#[error("it answered {0:?} where a successful {1} was due")]
pub struct BadReply(String, &'static str);

impl Request<'_> {
    /// Checks `line` as the reply, and returns the table's name, the value, or nothing.
    pub fn read_reply(&self, line: &[u8]) -> Result<Vec<u8>, BadReply> {
        let line = String::from_utf8_lossy(line);
        let field = |name: &str| {
            line.split_ascii_whitespace()
                .find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
        };
        let (due, content) = match self {
            Self::Init => ("response_to_init", Some(Vec::new())),
            Self::TableName => ("my_kvsname", field("kvsname").map(Vec::from)),
            Self::Put { .. } => ("put_result", Some(Vec::new())),
            Self::Barrier => ("barrier_out", Some(Vec::new())),
            Self::Get { .. } => ("get_result", field("value").and_then(|it| TEXT.decode(it).ok())),
            Self::Finalize => ("finalize_ack", Some(Vec::new())),
        };
        // Hydra leaves the code out of some successes.
        let is_granted = field("cmd") == Some(due) && field("rc").is_none_or(|code| code == "0");
        content.filter(|_| is_granted).ok_or_else(|| BadReply(line.trim_end().into(), due))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_request_fits_one_read_of_slurms() {
        let (table, key) = (&"t".repeat(256), &"k".repeat(32));
        assert!(Request::Put { table, key, value: &[0; VALUE_BYTES] }.to_string().len() < 1023);
    }

    #[test]
    fn only_the_reply_due_grants_a_request() {
        let get = Request::Get { table: "t", key: "k" };
        assert_eq!(get.read_reply(b"cmd=get_result rc=0 msg=success value=aGk\n").unwrap(), b"hi");
        assert!(Request::Barrier.read_reply(b"cmd=barrier_out\n").is_ok());
        for line in [
            "cmd=get_result rc=-1 msg=key_k_not_found value=aGk",
            "cmd=get_result rc=0",
            "cmd=get_result rc=0 value=%",
            "cmd=barrier_out value=aGk",
        ] {
            assert!(get.read_reply(line.as_bytes()).unwrap_err().to_string().contains(line));
        }
    }
}

//! A service and its clients, as a named job. Start them in any order, wherever a daemon runs:
//!
//! ```sh
//! service serve &
//! service shout hello
//! ```

use std::time::{Duration, Instant};
use unisono::{Any, Error, NamedJob, Rank, Result};

const SERVER: Rank = Rank(0);
/// The server, and the clients that it can have at once.
const RANKS: u32 = 16;
/// How long one side puts up with the other.
const PATIENCE: Duration = Duration::from_secs(10);

fn serve() -> Result<()> {
    let endpoint = NamedJob::new("shout", RANKS).rank(SERVER).join()?;
    loop {
        let served = endpoint.recv_vec::<u8>(Any, Any).and_then(|(request, text)| {
            let reply = text.to_ascii_uppercase();
            endpoint.send_until(request.source, request.tag, &reply, Instant::now() + PATIENCE)
        });
        match served {
            // A client's trouble is not the server's.
            Err(error @ (Error::PeerGone { .. } | Error::Refused(_) | Error::TimedOut)) => {
                eprintln!("{error}")
            }
            other => other?,
        }
    }
}

fn shout(text: &str) -> Result<()> {
    let endpoint = NamedJob::new("shout", RANKS).ranks(1..RANKS).join()?;
    endpoint.await_peer(SERVER, Instant::now() + PATIENCE)?;
    // The tag keeps a reply to an earlier holder of this rank from being taken for ours.
    let tag = u64::from(std::process::id());
    endpoint.send(SERVER, tag, text.as_bytes())?;
    let (_, reply) = endpoint.recv_vec::<u8>(SERVER, tag)?;
    println!("{}", String::from_utf8_lossy(&reply));
    Ok(())
}

fn main() -> Result<()> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [verb] if verb == "serve" => serve(),
        [verb, text] if verb == "shout" => shout(text),
        _ => Err(Error::Setting("usage: service serve | service shout TEXT".into())),
    }
}

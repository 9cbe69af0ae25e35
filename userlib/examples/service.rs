//! A service and its clients, as a named job. Start them in any order, wherever a daemon runs:
//!
//! ```sh
//! service serve &
//! service shout hello
//! ```

use std::time::{Duration, Instant};
use unisono::mailbox::{Address, Mailbox};
use unisono::{Error, NamedJob, Result};

/// The server, and the clients that it can have at once.
const RANKS: u32 = 16;
/// How long a client puts up with the server.
const PATIENCE: Duration = Duration::from_secs(10);

fn serve() -> Result<()> {
    let endpoint = NamedJob::new("shout", RANKS).join()?;
    let mut mailbox = Mailbox::create(&endpoint, "shout")?;
    loop {
        let letter = mailbox.recv()?;
        match letter.read::<&str>() {
            Ok(text) => letter.reply(&text.to_uppercase())?,
            Err(error) => eprintln!("{error}"),
        }
    }
}

fn shout(text: &str) -> Result<()> {
    let endpoint = NamedJob::new("shout", RANKS).join()?;
    let deadline = Instant::now() + PATIENCE;
    let server = Address::wait_for(&endpoint, "shout", deadline)?;
    println!("{}", server.request::<String>(text, deadline)?);
    Ok(())
}

fn main() -> Result<()> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [verb] if verb == "serve" => serve(),
        [verb, text] if verb == "shout" => shout(text),
        _ => Err(Error::Setting("usage: service serve | service shout TEXT".into())),
    }
}

//! A round of mail: each member makes a mailbox, finds the others', and posts and broadcasts.

use crate::crew::{Epoch, NEVER_SENT};
use crate::payload::Payload;
use crate::witness;
use std::time::{Duration, Instant};
use unisono::mailbox::{Address, Bytes, Mailbox, MailboxGroup};
use unisono::{Endpoint, Error, Rank, Result};

const LETTERS: u32 = 8;
/// All post before they read, so together the letters must fit their sender's credit.
const LONGEST: usize = 40 << 10;

/// A dead rank ends no wait for a name or a letter, so each is cut short to look at who is left.
fn a_while() -> Instant {
    Instant::now() + Duration::from_millis(300)
}

pub fn exchange(endpoint: &Endpoint, epoch: &Epoch, round: u32) -> Result<()> {
    let (own, mut peers) = (endpoint.rank(), epoch.others(endpoint));
    // The library asks after a silent peer only while an operation depends on it, as no wait for a name does.
    let _vigils: Vec<_> =
        peers.iter().map(|&peer| endpoint.irecv(peer, NEVER_SENT, vec![0u8])).collect();
    let title = format!("{}.{round}", epoch.number);
    let payload =
        |from: Rank, index: u32| Payload::draw(&mut epoch.rng((round, from, index)), LONGEST);
    let mut mailbox = Mailbox::create(endpoint, &format!("{title}.{own}"))?;
    mailbox.join(&title)?;

    let mut addresses = Vec::new();
    for &peer in &peers {
        while epoch.is_there(endpoint, peer) {
            match Address::wait_for(endpoint, &format!("{title}.{peer}"), a_while()) {
                Err(Error::TimedOut) => continue,
                found => addresses.push((peer, found?)),
            }
            break;
        }
    }
    let mut group = MailboxGroup::open(endpoint, &title)?;
    for &peer in &peers {
        while !group.members()?.iter().any(|it| it.rank() == peer) && epoch.is_there(endpoint, peer)
        {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
    for index in 0..LETTERS {
        let letter = (index, Bytes(payload(own, index).bytes()));
        if index % 2 == 0 {
            group.broadcast(&letter)?;
        } else {
            addresses
                .iter()
                .for_each(|(peer, address)| _ = epoch.excuse(*peer, address.post(&letter)));
        }
    }

    // A member gets its own broadcasts too.
    let (mut next, mut own_left) = (vec![0; endpoint.size() as usize], LETTERS / 2);
    while !peers.is_empty() || own_left > 0 {
        match mailbox.recv_until(a_while()) {
            Err(Error::TimedOut) => peers.retain(|&peer| epoch.is_there(endpoint, peer)),
            letter => {
                let letter = letter?;
                let (from, (index, bytes)) = (letter.source(), letter.read::<(u32, &[u8])>()?);
                let due = &mut next[from.index()];
                assert!(
                    index == *due,
                    "wrong order: rank {from}'s letter {index} came in place of {due}"
                );
                payload(from, index).check(bytes);
                *due += if from == own { 2 } else { 1 };
                own_left -= u32::from(from == own);
                peers.retain(|peer| next[peer.index()] < LETTERS);
                witness::count("letters", 1);
            }
        }
    }
    witness::progress("rounds");
    Ok(())
}

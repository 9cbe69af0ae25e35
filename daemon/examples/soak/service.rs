//! Two servers that stay, and clients that are killed at any moment and replaced at once.

use crate::crew::FOREVER;
use crate::payload::{Payload, rng_of};
use crate::{Job, Part, witness};
use fastrand::Rng;
use std::collections::HashMap;
use std::time::{Duration, Instant};
use unisono::future::block_on;
use unisono::mailbox::{Address, Bytes, Mailbox, MailboxGroup};
use unisono::segment::Segment;
use unisono::{Endpoint, Error, Handle, Result};

pub const SERVERS: u32 = 2;
/// The first is rank 0's. Each of the others has a thread of rank 1.
const MAILBOXES: [&str; 3] = ["plain", "left", "right"];
const GROUP: &str = "servers";
const LEDGER: &str = "ledger";
const LONGEST: usize = 600 << 10;
const LONGEST_ENTRY: usize = 20 << 10;

/// Its client, its number at each mailbox, and the payload that those imply.
type Order<B> = (u64, [u64; MAILBOXES.len()], B);

fn payload(client: u64, numbers: [u64; MAILBOXES.len()], is_reply: bool) -> Payload {
    Payload::draw(&mut rng_of((client, numbers, is_reply)), LONGEST)
}

pub fn run(endpoint: Endpoint, part: Part) -> Result<()> {
    match endpoint.rank().0 {
        0 => {
            let _ledger = endpoint.create_segment(LEDGER, 16 + LONGEST_ENTRY)?;
            serve(&endpoint, 0)
        }
        1 => {
            let endpoint = endpoint.into_shared();
            let serve = |index| serve(endpoint.clone(), index).map_err(|it| witness::give_up(&it));
            std::thread::scope(|threads| {
                threads.spawn(|| serve(1));
                serve(2)
            })
        }
        _ => visit(&endpoint, part).map_err(|error| witness::give_up(&error)),
    }
}

fn serve(endpoint: impl Handle, index: usize) -> Result<()> {
    let mut mailbox = Mailbox::create(endpoint, MAILBOXES[index])?;
    mailbox.join(GROUP)?;
    // The latest client of each rank, and the number of its next order.
    let mut clients = HashMap::new();
    loop {
        let letter = match mailbox.recv_until(Instant::now() + Duration::from_millis(300)) {
            Err(Error::TimedOut) if Job::Service.is_stopped() => return Ok(()),
            Err(Error::TimedOut) => continue,
            letter => letter?,
        };
        let (client, numbers, bytes) = letter.read::<Order<&[u8]>>()?;
        let latest = clients.entry(letter.source()).or_insert((client, 0));
        let (found, due) = ((client, numbers[index]), (*latest).max((client, 0)));
        assert!(
            found == due,
            "wrong order: the client's letter {found:?} came in place of {due:?}"
        );
        *latest = (client, numbers[index] + 1);
        payload(client, numbers, false).check(bytes);
        if letter.is_request() {
            letter.reply(&Bytes(payload(client, numbers, true).bytes()))?;
        }
        drop(letter);
        witness::progress("letters");
    }
}

fn visit(endpoint: &Endpoint, Part { seed, serial, .. }: Part) -> Result<()> {
    let (mut rng, deadline) = (rng_of((seed, serial)), Instant::now() + FOREVER);
    let find = |name| Address::wait_for(endpoint, name, deadline);
    let addresses = MAILBOXES.into_iter().map(find).collect::<Result<Vec<_>>>()?;
    let mut group = MailboxGroup::open(endpoint, GROUP)?;
    group.wait_for_members(MAILBOXES.len(), deadline)?;
    let ledger = endpoint.await_segment(LEDGER, deadline)?;
    let mut numbers = [0; MAILBOXES.len()];
    for _ in 0..rng.u32(..1500) {
        let order: Order<_> = (serial, numbers, Bytes(payload(serial, numbers, false).bytes()));
        let (to, kind) = (rng.usize(..MAILBOXES.len()), rng.u8(..8));
        let check = |reply: Bytes| payload(serial, numbers, true).check(&reply.0);
        match kind {
            0 => {
                if group.broadcast(&order)? != MAILBOXES.len() {
                    return Err(Error::BadCall("a broadcast has missed a server".into()));
                }
                numbers = numbers.map(|number| number + 1);
            }
            1 => check(addresses[to].request(&order, deadline)?),
            2 => check(block_on(addresses[to].request_async(&order, deadline))?),
            3 => block_on(addresses[to].post_async(&order))?,
            4 => renew_entry(&ledger, &mut rng)?,
            _ => addresses[to].post(&order)?,
        }
        numbers[to] += u64::from(!matches!(kind, 0 | 4));
        witness::progress("calls of clients");
    }
    Ok(())
}

/// Under a lock, checks the last client's entry and writes another. Its seed lies before it.
fn renew_entry(ledger: &Segment<'_>, rng: &mut Rng) -> Result<()> {
    let entry = |seed| Payload::draw(&mut Rng::with_seed(seed), LONGEST_ENTRY);
    let guard = ledger.lock(0)?;
    let (old, new) = (ledger.load::<u64>(8)?, rng.u64(1..));
    if guard.inherited_from().is_some() {
        witness::count("locks inherited", 1);
    } else if old != 0 {
        let mut found = vec![0; entry(old).len];
        ledger.get(16, &mut found)?;
        entry(old).check(&found);
    }
    ledger.put(8, &[new])?;
    ledger.put(16, &entry(new).bytes())?;
    guard.unlock()
}

//! Rounds of tagged messages, in every form of send and receive.

use crate::crew::{Epoch, FOREVER};
use crate::payload::Payload;
use crate::{Sabotage, witness};
use fastrand::Rng;
use std::collections::VecDeque;
use std::time::{Duration, Instant};
use unisono::future::{block_on, block_on_until};
use unisono::{Any, Endpoint, Error, Filter, Label, Rank, Result, Status};

const LONGEST: usize = 3 << 20;

/// What `from` sends `to` in a round. Each has its place in the list for its tag.
fn script(epoch: &Epoch, key: (u32, u8), from: Rank, to: Rank, longest: usize) -> Vec<Payload> {
    let mut rng = epoch.rng((key, from, to));
    // A burst of short ones, or a few of any length.
    let (count, longest) =
        if rng.u8(..6) == 0 { (rng.u32(..150), 300) } else { (rng.u32(..6), longest) };
    (0..count).map(|_| Payload::draw(&mut rng, longest)).collect()
}

#[track_caller]
fn check(status: Status, bytes: &[u8], tag: u64, payload: Payload) {
    assert!(status.tag.0 == tag, "wrong order: message {} came in place of {tag}", status.tag);
    assert_eq!(status.bytes, bytes.len());
    payload.check(bytes);
    witness::count("messages", 1);
}

fn soon(rng: &mut Rng) -> Instant {
    Instant::now() + Duration::from_micros(rng.u64(..400))
}

fn send(
    endpoint: &mut Endpoint,
    to: Rank,
    label: Label,
    payload: Payload,
    rng: &mut Rng,
) -> Result<()> {
    let skew = rng.usize(..8);
    let padded = [&[0; 8][..skew], &payload.bytes()].concat();
    let data = &padded[skew..];
    let in_buffer = |endpoint: &Endpoint| {
        let mut buffer = endpoint.alloc::<u8>(data.len())?;
        buffer.copy_from_slice(data);
        Ok::<_, Error>(buffer)
    };
    match rng.u8(..12) {
        0 => endpoint.ssend(to, label, data),
        1 => Ok(endpoint.wait(endpoint.isend(to, label, data.to_vec())?).map(drop)?),
        // A dropped send is still delivered.
        2 => Ok(endpoint.isend(to, label, data.to_vec()).map(drop)?),
        3 => Ok(endpoint.send_buffer(to, label, in_buffer(endpoint)?)?),
        4 => endpoint.send(to, label, &in_buffer(endpoint)?),
        5 => endpoint.send_with(to, label, data.len(), |room| room.copy_from_slice(data)),
        6 => block_on(endpoint.send_async(to, label, data)),
        7 => endpoint.scope(|scope| scope.issend(to, label, data).map(drop)),
        8 => match endpoint.send_until(to, label, data, soon(rng)) {
            Err(Error::TimedOut) => again("sends withdrawn", || endpoint.send(to, label, data)),
            outcome => outcome,
        },
        9 => {
            let request = endpoint.issend(to, label, data.to_vec())?;
            endpoint.cancel(&request);
            match endpoint.wait(request).map_err(Error::from) {
                Err(Error::Cancelled) => {
                    again("sends cancelled", || endpoint.send(to, label, data))
                }
                outcome => outcome.map(drop),
            }
        }
        _ => endpoint.send(to, label, data),
    }
}

fn again<T>(why: &str, attempt: impl FnOnce() -> T) -> T {
    witness::count(why, 1);
    attempt()
}

/// One attempt at a message of `len` bytes.
fn receive(
    endpoint: &mut Endpoint,
    from: Rank,
    filter: Filter,
    len: usize,
    rng: &mut Rng,
) -> Result<(Status, Vec<u8>)> {
    let (skew, spare) = (rng.usize(..8), rng.usize(..3) * 5);
    let mut padded = vec![0xee; skew + len + spare + 8];
    let room = &mut padded[skew..][..len + spare];
    let status = match rng.u8(..13) {
        0 => return endpoint.recv_vec(from, filter),
        1 => return endpoint.recv_buffer(from, filter).map(|(status, it)| (status, it.to_vec())),
        2 => return endpoint.recv_with(from, filter, |status, it: &[u8]| (status, it.to_vec())),
        3 => return block_on_until(endpoint.recv_vec_async(from, filter), soon(rng))?,
        4 => {
            let request = endpoint.irecv(from, filter, vec![0; len])?;
            if endpoint.wait_until(&request, soon(rng)).is_err() {
                endpoint.cancel(&request);
            }
            return Ok(endpoint.wait(request)?);
        }
        5 => endpoint.recv_until(from, filter, room, soon(rng)),
        6 => endpoint.try_recv(from, filter, room)?.ok_or(Error::TimedOut),
        7 => endpoint.probe(from, filter).and_then(|_| endpoint.recv(from, filter, room)),
        8 => endpoint.recv_matched(&mut endpoint.mprobe(from, filter)?, room),
        9 => block_on(endpoint.recv_async(from, filter, room)),
        10 => endpoint.recv_until(from, filter, &mut room[..len / 2], Instant::now() + FOREVER),
        _ => endpoint.recv(from, filter, room),
    }?;
    let mut margins = padded[..skew].iter().chain(&padded[skew + status.bytes..]);
    assert!(margins.all(|&byte| byte == 0xee), "wrong byte beside a message");
    Ok((status, padded[skew..][..status.bytes].to_vec()))
}

/// The members pair off, and each pair sends one way and then the other.
pub fn in_pairs(endpoint: &mut Endpoint, epoch: &Epoch, round: u32) {
    let (own, mut members) = (endpoint.rank(), epoch.members.clone());
    epoch.rng(("pairs", round)).shuffle(&mut members);
    let Some(&[first, second]) = members.chunks(2).find(|pair| pair.contains(&own)) else { return };
    let (peer, mut rng) = (if own == first { second } else { first }, epoch.rng((round, own)));
    let mut converse = || {
        for (from, to) in [(first, second), (second, first)] {
            for (tag, payload) in (0..).zip(script(epoch, (round, 0), from, to, LONGEST)) {
                let label = Label::new(round, tag);
                if from == own {
                    send(endpoint, peer, label, payload, &mut rng)?;
                    continue;
                }
                let (status, bytes) = loop {
                    let filter = if rng.bool() { label.into() } else { Any.within(round) };
                    match receive(endpoint, peer, filter, payload.len, &mut rng) {
                        Err(Error::TimedOut | Error::Cancelled | Error::Withdrawn(_)) => {}
                        Err(Error::TooLong { message, .. }) if message.bytes == payload.len => {}
                        outcome => break outcome?,
                    }
                    witness::count("receives called off", 1);
                };
                check(status, &bytes, tag, payload);
            }
        }
        witness::count(&format!("pairs on {}", endpoint.driver(peer)?), 1);
        let has_stream =
            endpoint.lanes(peer)?.is_some_and(|lanes| lanes.streams.iter().any(|it| it.1 > 0));
        witness::count("pairs on tcp too", has_stream.into());
        Ok(())
    };
    epoch.excuse(peer, converse());
    witness::progress("rounds");
}

/// All send to all at once, which uses up credit, and then receive from any rank.
pub fn all_to_all(endpoint: &Endpoint, epoch: &Epoch, round: u32) -> Result<()> {
    let (own, peers) = (endpoint.rank(), epoch.others(endpoint));
    let messages =
        |from, to| VecDeque::from_iter((0..).zip(script(epoch, (round, 0), from, to, 700 << 10)));
    let mut sends = Vec::new();
    for &peer in &peers {
        let mut messages = messages(own, peer);
        if messages.len() > 1 && witness::commits_once(Sabotage::Order) {
            messages.swap(0, 1);
        }
        for (tag, payload) in messages {
            let sent = endpoint.isend(peer, Label::new(round, tag), payload.bytes());
            sends.extend(epoch.excuse(peer, sent.map_err(Error::from)).map(|it| (peer, it)));
        }
    }
    let mut due: Vec<_> = peers.iter().map(|&peer| (peer, messages(peer, own))).collect();
    loop {
        due.retain(|(peer, messages)| !messages.is_empty() && epoch.is_there(endpoint, *peer));
        if due.is_empty() {
            break;
        }
        match endpoint.recv_vec(Any, Any.within(round)) {
            Ok((status, bytes)) => match due.iter_mut().find(|(peer, _)| *peer == status.source) {
                Some((_, messages)) => {
                    let (tag, payload) = messages.pop_front().expect("it is not empty");
                    check(status, &bytes, tag, payload);
                }
                None => {
                    assert!(!epoch.is_there(endpoint, status.source), "one too many: {status:?}")
                }
            },
            // It may be an earlier epoch's.
            Err(Error::PeerGone { .. }) => {}
            Err(error) => return Err(error),
        }
    }
    for (peer, request) in sends {
        epoch.excuse(peer, endpoint.wait(request).map_err(Error::from));
    }
    witness::progress("rounds");
    Ok(())
}

/// Around a ring, with one thread that sends and one that receives on a shared endpoint.
pub fn from_threads(endpoint: &mut Endpoint, epoch: &Epoch, round: u32) {
    let (own, count) = (endpoint.rank(), epoch.members.len());
    let place = epoch.members.iter().position(|&rank| rank == own).expect("it is a member");
    let [left, right] = [count - 1, 1].map(|step| epoch.members[(place + step) % count]);
    let messages = |from, to| (0..).zip(script(epoch, (round, 1), from, to, LONGEST));
    endpoint.share(|endpoint| {
        let send =
            |(tag, it): (u64, Payload)| endpoint.send(right, Label::new(round, tag), &it.bytes());
        let receive = |(tag, payload)| {
            let (status, bytes) = endpoint.recv_vec(left, Any.within(round))?;
            check(status, &bytes, tag, payload);
            Ok(())
        };
        std::thread::scope(|threads| {
            threads.spawn(|| epoch.excuse(right, messages(own, right).try_for_each(send)));
            epoch.excuse(left, messages(left, own).try_for_each(receive));
        });
    });
    witness::progress("rounds");
}

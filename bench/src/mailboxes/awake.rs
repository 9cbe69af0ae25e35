//! The work of ranks that spin: posts, futures and requests.

use super::contest::*;
use super::zeromq;
use anyhow::Result;
use unisono::Handle;
use unisono::mailbox::{Address, Bytes, Mailbox};

/// One way to move a payload to the other rank. Blocking ones never suspend.
pub trait Way {
    async fn send(&mut self, payload: &[u8]) -> Result<()>;
    /// Receives, and reads all of the payload. `room` is as long as that.
    async fn recv(&mut self, room: &mut [u8], round: u64) -> Result<()>;
}

/// Makes a [`Way`] of two expressions.
macro_rules! way {
    ($kind:ty, |$this:ident, $payload:ident| $send:expr, |$room:pat_param, $round:ident| $recv:expr) => {
        impl Way for $kind {
            #[inline(always)]
            async fn send(&mut self, $payload: &[u8]) -> Result<()> {
                let $this = self;
                Ok($send?)
            }

            #[inline(always)]
            async fn recv(&mut self, $room: &mut [u8], $round: u64) -> Result<()> {
                let $this = self;
                $recv
            }
        }
    };
}
pub(super) use way;

struct Tagged<'a>(&'a unisono::Endpoint, unisono::Rank);
struct FromAny<'a>(&'a unisono::Endpoint, unisono::Rank);
struct Awaited<'a>(&'a unisono::Endpoint, unisono::Rank);
pub struct Shared<'a>(pub &'a Stage);

way!(Tagged<'_>, |it, payload| it.0.send(it.1, TAG, payload), |room, round| {
    it.0.recv(it.1, TAG, room)?;
    check(room, round)
});
way!(FromAny<'_>, |it, payload| it.0.send(it.1, TAG, payload), |room, round| {
    it.0.recv(unisono::Any, TAG, room)?;
    check(room, round)
});
way!(Awaited<'_>, |it, payload| it.0.send_async(it.1, TAG, payload).await, |room, round| {
    it.0.recv_async(it.1, TAG, room).await?;
    check(room, round)
});
way!(
    Shared<'_>,
    |it, payload| it.0.endpoint.send_async(it.0.other, TAG, payload).await,
    |room, round| {
        it.0.endpoint.recv_async(it.0.other, TAG, room).await?;
        check(room, round)
    }
);

/// A mailbox at each rank.
struct Posted<H: Handle>(Mailbox<H>, Address<H>);

impl<H: Handle> Posted<H> {
    fn open(stage: &Stage, endpoint: H) -> Result<Self> {
        let own = Mailbox::create(endpoint.clone(), &stage.endpoint.rank().to_string())?;
        stage.trade(0)?;
        let theirs = Address::find(endpoint, &stage.other.to_string())?;
        stage.trade(0).map(|_| Self(own, theirs))
    }
}

impl<H: Handle> Way for Posted<H> {
    #[inline(always)]
    async fn send(&mut self, payload: &[u8]) -> Result<()> {
        Ok(self.1.post(&Bytes(payload))?)
    }

    #[inline(always)]
    async fn recv(&mut self, _: &mut [u8], round: u64) -> Result<()> {
        check(self.0.recv()?.read()?, round)
    }
}

/// One round trip, as either rank has it.
#[inline(always)]
pub async fn round_trip(
    stage: &Stage,
    way: &mut impl Way,
    room: &mut [u8],
    round: u64,
) -> Result<()> {
    if !stage.is_first {
        way.recv(room, round).await?;
    }
    write(room, round);
    way.send(room).await?;
    if stage.is_first { way.recv(room, round).await } else { Ok(()) }
}

#[inline(always)]
async fn latency(stage: &Stage, size: usize, mut way: impl Way) -> Result<f64> {
    let mut room = vec![0; size];
    let step = async |round| round_trip(stage, &mut way, &mut room, round).await;
    Ok(mean_ns(stage.round_trips(size), step).await? / 2.0)
}

/// The time for each message, until the last has been received.
#[inline(always)]
async fn stream(stage: &Stage, size: usize, mut way: impl Way) -> Result<f64> {
    let (mut room, count) = (vec![0; size], 4 * stage.round_trips(size));
    let batch = async |_| {
        for round in 0..count {
            if stage.is_first {
                write(&mut room, round);
                way.send(&room).await?;
            } else {
                way.recv(&mut room, round).await?;
            }
        }
        stage.trade(0).map(drop)
    };
    Ok(mean_ns(4, batch).await? / count as f64)
}

pub fn posts(stage: &Stage, size: usize) -> Result<Vec<Row>> {
    let (shared, other) = (&stage.endpoint, stage.other);
    macro_rules! contest {
        ($work:ident) => {
            stage.contest(
                stringify!($work),
                size,
                &[
                    ("tagged send", &|| {
                        shared.with(|it| spin($work(stage, size, Tagged(it, other))))
                    }),
                    ("the same, from Any", &|| {
                        shared.with(|it| spin($work(stage, size, FromAny(it, other))))
                    }),
                    ("post", &|| {
                        shared.with(|it| spin($work(stage, size, Posted::open(stage, it)?)))
                    }),
                    ("post, shared", &|| spin($work(stage, size, Posted::open(stage, shared)?))),
                ],
            )
        };
    }
    Ok(contest!(latency)?.into_iter().chain(contest!(stream)?).collect())
}

pub fn futures(stage: &Stage, size: usize) -> Result<Vec<Row>> {
    let (shared, other) = (&stage.endpoint, stage.other);
    let tokio = tokio::runtime::Builder::new_current_thread().build()?;
    let on_tokio = || tokio.block_on(latency(stage, size, Shared(stage)));
    let contenders: [Contender; _] = [
        ("blocking", &|| shared.with(|it| spin(latency(stage, size, Tagged(it, other))))),
        ("spinning executor", &|| shared.with(|it| spin(latency(stage, size, Awaited(it, other))))),
        ("spinning executor, shared", &|| spin(latency(stage, size, Shared(stage)))),
        ("tokio, shared", &on_tokio),
    ];
    stage.contest("latency", size, &contenders)
}

fn request(stage: &Stage, size: usize, endpoint: impl Handle) -> Result<f64> {
    let Posted(mut mailbox, server) = Posted::open(stage, endpoint)?;
    let (mut payload, mut reply, deadline) = (vec![0; size], Bytes::default(), patience());
    spin(mean_ns(stage.round_trips(size), async |round| {
        if stage.is_first {
            write(&mut payload, round);
            server.request_into(&Bytes(&payload), &mut reply, deadline)?;
            return check(&reply.0, round);
        }
        let letter = mailbox.recv()?;
        check(letter.read()?, round)?;
        write(&mut payload, round);
        Ok(letter.reply(&Bytes(&payload))?)
    }))
}

pub fn requests(stage: &Stage, size: usize, zeromq: Option<&zeromq::Peer>) -> Result<Vec<Row>> {
    let plain = || stage.endpoint.with(|endpoint| request(stage, size, endpoint));
    let shared = || request(stage, size, &stage.endpoint);
    let ways = zeromq.into_iter().flat_map(|peer| peer.ways(stage, size)).collect::<Vec<_>>();
    let mut contenders: Vec<Contender> = vec![("request", &plain), ("request, shared", &shared)];
    contenders.extend(ways.iter().map(|(name, turn)| -> Contender { (name, turn) }));
    stage.contest("round trip", size, &contenders)
}

//! Mailboxes: names, posts, requests and groups.

use super::futures::{drive, each_way, finish, poll_once, stand_still, tokio};
use super::{SIZES, late, meet, on_each_driver, pair, payload, soon};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Barrier;
use unisono::future::{Poller, block_on_until};
use unisono::mailbox::{Address, Bytes, Fault, Mailbox, MailboxGroup, MailboxId};
use unisono::testing::{run, run_with};
use unisono::{Any, Context, Endpoint, Error, Label, Rank, Result, Settings, SharedEndpoint};

#[track_caller]
fn fault<T>(result: Result<T>) -> Fault {
    let error = result.err().expect("it succeeded");
    error.mailbox_fault().unwrap_or_else(|| panic!("{error}")).clone()
}

fn holds_no_mail(endpoint: &Endpoint) -> Result<bool> {
    Ok(endpoint.try_probe(Any, Any.within(Context::MAILBOXES))?.is_none())
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Quote<'a> {
    symbol: &'a str,
    price: f64,
    sizes: Vec<u32>,
}

#[test]
fn a_name_is_one_mailboxs_until_that_is_dropped() {
    pair(
        |endpoint| {
            assert_eq!(fault(Address::find(&*endpoint, "a")), Fault::Missing("a".into()));
            assert!(matches!(Address::wait_for(&*endpoint, "a", soon()), Err(Error::TimedOut)));
            meet(endpoint)?;
            let first = Address::wait_for(&*endpoint, "a", late())?;
            let taken = Fault::Taken { name: "a".into(), rank: Rank(1) };
            assert_eq!(fault(Mailbox::create(&*endpoint, "a")), taken);
            first.post(&())?;
            meet(endpoint)?;
            assert_ne!(Address::find(&*endpoint, "a")?.id(), first.id());
            meet(endpoint)
        },
        |endpoint| {
            for name in [String::new(), "x".repeat(256)] {
                assert!(fault(Mailbox::create(&*endpoint, &name)).to_string().contains("1 to 255"));
            }
            drop(poll_once(pin!(Mailbox::create_async(&*endpoint, "b"))));
            let _free_again = Mailbox::create(&*endpoint, "b")?;
            meet(endpoint)?;
            Mailbox::create(&*endpoint, "a")?.recv()?;
            let _second = finish(Mailbox::create_async(&*endpoint, "a"))?;
            meet(endpoint).and_then(|()| meet(endpoint))
        },
    );
}

#[test]
fn posts_of_every_size_arrive_in_order_by_every_form() {
    let sizes = || SIZES.into_iter().filter(|&len| len <= 4 << 20).enumerate();
    pair(
        |endpoint| {
            let address = finish(Address::wait_for_async(&*endpoint, "sink", late()))?;
            sizes().try_for_each(|(index, len)| match (index % 3, &Bytes(payload(len))) {
                (0, bytes) => address.post(bytes),
                (1, bytes) => address.post_until(bytes, late()),
                (_, bytes) => finish(address.post_async(bytes)),
            })
        },
        |endpoint| {
            let (mut mailbox, mut kept) = (Mailbox::create(&*endpoint, "sink")?, Bytes::default());
            for (index, len) in sizes() {
                match index % 4 {
                    0 => mailbox.recv()?.read_into(&mut kept)?,
                    1 => mailbox.recv_until(late())?.read_into(&mut kept)?,
                    2 => finish(mailbox.recv_async())?.read_into(&mut kept)?,
                    _ => {
                        while mailbox
                            .try_recv()?
                            .map(|it| it.read_into(&mut kept))
                            .transpose()?
                            .is_none()
                        {}
                    }
                }
                assert!(kept == Bytes(payload(len)), "{len} bytes");
            }
            assert!(matches!(mailbox.recv(), Err(Error::Deadlock)));
            Ok(())
        },
    );
}

#[test]
fn a_value_has_the_same_bytes_on_any_host_and_the_wrong_type_is_named() {
    run(1, |endpoint| {
        let mut mailbox = Mailbox::unnamed(&*endpoint)?;
        let quote = Quote { symbol: "AB", price: 1.5, sizes: vec![1, 300] };
        mailbox.address().post(&quote)?;
        let letter = mailbox.recv()?;
        assert_eq!(letter.bytes(), [2, b'A', b'B', 0, 0, 0, 0, 0, 0, 0xf8, 0x3f, 2, 1, 0xac, 2]);
        let wrong = fault(letter.read::<u8>()).to_string();
        assert_eq!(wrong, "the message from rank 0 is no u8: 14 bytes are left over");
        assert!(fault(letter.read::<[f64; 2]>()).to_string().ends_with("it is too short"));
        assert_eq!((letter.read::<Quote>()?, letter.is_request()), (quote, false));
        Ok(())
    });
}

#[test]
fn a_value_that_cannot_travel_or_be_read_is_refused() {
    #[derive(Serialize)]
    struct Flattened(#[serde(serialize_with = "of_unknown_length")] ());
    fn of_unknown_length<S: serde::Serializer>((): &(), to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq((0..3).filter(|_| true))
    }
    #[derive(Debug, Deserialize)]
    struct Chain(#[expect(dead_code)] Option<Box<Chain>>);
    run(1, |endpoint| {
        let mut mailbox = Mailbox::unnamed(&*endpoint)?;
        let address = mailbox.address();
        assert!(matches!(fault(address.post(&Flattened(()))), Fault::Encode(_)));
        // Untouched zeros take no memory.
        let huge = Bytes(vec![0; unisono::mailbox::MAX_BODY_BYTES]);
        assert_eq!(fault(address.post(&huge)), Fault::TooLong);
        for (depth, is_read) in [(200, true), (1 << 20, false)] {
            let mut links = vec![1u8; depth];
            links.push(0);
            address.post(&Bytes(links))?;
            match mailbox.recv()?.read::<(u32, Chain)>() {
                Ok(_) => assert!(is_read),
                refused => assert!(!is_read && fault(refused).to_string().ends_with("too deeply")),
            }
        }
        Ok(())
    });
}

#[test]
fn a_value_that_changes_while_it_is_encoded_arrives_once() {
    struct Growing(std::cell::Cell<usize>);
    impl Serialize for Growing {
        fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
            to.serialize_str(&"x".repeat(self.0.replace(self.0.get() + 1)))
        }
    }
    run(1, |endpoint| {
        let mut mailbox = Mailbox::unnamed(&*endpoint)?;
        mailbox.address().post(&Growing(1.into()))?;
        assert_eq!(mailbox.recv()?.read::<&str>()?, "xxx");
        assert!(mailbox.try_recv()?.is_none());
        Ok(())
    });
}

#[test]
fn bad_bytes_are_passed_over() {
    run(1, |endpoint| {
        let mut mailbox = Mailbox::unnamed(&*endpoint)?;
        let address = mailbox.address();
        address.post(&address.id())?;
        let (_, tag) = mailbox.recv()?.read::<(u32, u64)>()?;
        for payload in [&[][..], &[9], &[2, 1], &[3, 5], &[4]] {
            endpoint.send::<u8>(0, Label::new(Context::MAILBOXES, tag), payload)?;
        }
        address.post("good")?;
        assert_eq!(mailbox.recv()?.read::<&str>()?, "good");
        Ok(())
    });
}

#[test]
fn a_letter_behind_many_dead_ones_wakes_its_future() {
    for settings in each_way() {
        run_with(1, &settings, |endpoint| {
            let mut mailbox = Mailbox::unnamed(&*endpoint)?;
            let address = mailbox.address();
            address.post(&address.id())?;
            let (_, tag) = mailbox.recv()?.read::<(u32, u64)>()?;
            let label = Label::new(Context::MAILBOXES, tag);
            (0..200).try_for_each(|_| endpoint.send(0, label, &[9u8]))?;
            address.post("good")?;
            endpoint.send::<u8>(0, 0, &[]).and_then(|()| endpoint.probe(0, 0))?;
            assert_eq!(finish(mailbox.recv_async())?.read::<&str>()?, "good");
            Ok(())
        });
    }
}

#[test]
fn a_thread_can_send_its_own_shared_endpoint_a_long_message() {
    run(1, |endpoint| {
        endpoint.share(|shared| {
            let (mut mailbox, long) = (Mailbox::unnamed(shared)?, Bytes(payload(1 << 20)));
            mailbox.join("own")?;
            let mut group = MailboxGroup::open(shared, "own")?;
            shared.send(0, 0, &long.0)?;
            mailbox.address().post(&long)?;
            group.broadcast(&long).and_then(|_| group.broadcast_until(&long, late()))?;
            assert!(shared.recv_vec::<u8>(0, 0)?.1 == long.0);
            (0..3).try_for_each(|_| mailbox.recv()?.read::<Bytes>().map(|it| assert!(it == long)))
        })
    });
}

#[test]
fn what_is_dropped_after_its_loan_has_ended_is_still_given_back() {
    run(1, |endpoint| {
        let make = |it: &SharedEndpoint| {
            Result::<_>::Ok((Mailbox::create(it.clone(), "a")?, Poller::new(it.clone())?))
        };
        for _ in 0..2 {
            drop(endpoint.share(make)?);
        }
        Ok(())
    });
}

#[test]
fn posts_to_a_mailbox_that_has_gone_neither_pile_up_nor_hang() {
    pair(
        |endpoint| {
            let [short, long, asked] =
                ["short", "long", "asked"].map(|name| Address::wait_for(&*endpoint, name, late()));
            let (short, long, asked) = (short?, long?, asked?);
            short.post("unread")?;
            meet(endpoint)?;
            // Without credit coming back, these would be enough to hang.
            let error = (0..100_000).find_map(|number| short.post(&number).err());
            assert_eq!(fault(error.map_or(Ok(()), Err)), Fault::Closed(Rank(1)));
            assert_eq!(fault(long.post(&Bytes(payload(1 << 20)))), Fault::Closed(Rank(1)));
            assert_eq!(fault(asked.request::<()>(&(), late())), Fault::Closed(Rank(1)));
            meet(endpoint)
        },
        |endpoint| {
            let mailboxes = ["short", "long", "asked"].map(|it| Mailbox::create(&*endpoint, it));
            meet(endpoint)?;
            drop(mailboxes);
            meet(endpoint)?;
            assert!(holds_no_mail(endpoint)?);
            Ok(())
        },
    );
}

#[test]
fn a_full_mailbox_holds_its_poster_back_and_a_post_that_timed_out_never_comes() {
    pair(
        |endpoint| {
            let address = Address::wait_for(&*endpoint, "full", late())?;
            let post = |number: &u32| address.post_until(&(number, Bytes([0; 1000])), soon());
            let posted = (0..).take_while(|number| post(number).is_ok()).count();
            assert!((400..600).contains(&posted), "{posted}");
            endpoint.isend(1, 0, vec![posted])?;
            address.post(&(u32::MAX, Bytes([])))
        },
        |endpoint| {
            let mut mailbox = Mailbox::create(&*endpoint, "full")?;
            let posted = endpoint.recv_vec::<usize>(0, 0)?.1[0] as u32;
            for number in (0..posted).chain([u32::MAX]) {
                assert_eq!(mailbox.recv()?.read::<(u32, &[u8])>()?.0, number);
            }
            Ok(())
        },
    );
}

#[test]
fn a_late_reply_is_neither_kept_nor_taken_for_a_later_one() {
    pair(
        |endpoint| {
            let server = Address::wait_for(&*endpoint, "server", late())?;
            assert!(matches!(server.request::<u8>("short", soon()), Err(Error::TimedOut)));
            let timed = finish(server.request_async::<u8>("long", soon()));
            assert!(matches!(timed, Err(Error::TimedOut)));
            assert!(poll_once(pin!(server.request_async::<u8>("dropped", late()))).is_pending());
            assert_eq!(server.request::<String>("last", late())?, "to last");
            assert_eq!(fault(server.request::<()>("declined", late())), Fault::Declined(Rank(1)));
            assert!(matches!(fault(server.request::<u8>("typed", late())), Fault::Decode { .. }));
            let mut reply = Bytes::default();
            server.request_into(&Bytes(payload(1 << 20)), &mut reply, late())?;
            assert!(reply == Bytes(payload(1 << 20)) && holds_no_mail(endpoint)?);
            let closed = server.request::<()>("unanswered", late());
            assert!(matches!(closed, Err(Error::PeerGone { rank: Rank(1), .. })), "{closed:?}");
            Ok(())
        },
        |endpoint| {
            let mut mailbox = Mailbox::create(&*endpoint, "server")?;
            let [short, long, dropped] = ["short", "long", "dropped"].map(|text| {
                let letter = mailbox.recv().unwrap();
                assert_eq!((letter.read().unwrap(), letter.is_request()), (text, true));
                letter.replier()
            });
            let last = mailbox.recv()?;
            short.reply("to short")?;
            long.reply(&Bytes(payload(1 << 20)))?;
            dropped.reply("to dropped")?;
            last.reply("to last")?;
            last.reply("again")?;
            drop(last);
            drop(mailbox.recv()?);
            mailbox.recv()?.reply("no number")?;
            let echo = mailbox.recv()?;
            echo.reply(&Bytes(echo.read::<&[u8]>()?))?;
            drop(echo);
            std::mem::forget(mailbox.recv()?);
            Ok(())
        },
    );
}

#[test]
fn a_client_that_stands_still_in_a_long_post_holds_up_no_other() {
    let (barrier, mut settings) = (Barrier::new(2), Settings::default());
    // Shared memory would hand the whole letter over at once.
    settings.driver = Some(unisono::Driver::Udp);
    run_with(3, &settings, |endpoint| {
        let long = Bytes(payload(2 << 20));
        if endpoint.rank() == Rank(1) {
            let address = Address::wait_for(&*endpoint, "server", late())?;
            assert!(poll_once(pin!(address.post_async(&long))).is_pending());
            address.post("behind it")?;
            meet(endpoint)?;
            return stand_still(endpoint, &barrier);
        } else if endpoint.rank() == Rank(2) {
            endpoint.recv::<u8>(0, 0, &mut [])?;
            return Address::find(&*endpoint, "server")?.post("other");
        }
        let mut mailbox = Mailbox::create(&*endpoint, "server")?;
        meet(endpoint)?;
        barrier.wait();
        assert!(matches!(mailbox.recv_until(soon()), Err(Error::TimedOut)));
        assert!(block_on_until(mailbox.recv_async(), soon()).is_err());
        endpoint.send::<u8>(2, 0, &[])?;
        assert_eq!(mailbox.recv()?.read::<&str>()?, "other");
        barrier.wait();
        assert!(mailbox.recv()?.read::<Bytes>()? == long);
        assert_eq!(mailbox.recv()?.read::<&str>()?, "behind it");
        Ok(())
    });
}

#[test]
fn threads_and_tasks_have_mailboxes_of_their_own() {
    for (settings, is_driven) in each_way().zip([false, true, true, false]) {
        run_with(2, &settings, |endpoint| {
            endpoint.share(|shared| {
                let (runtime, own) = (tokio(), shared.rank().0);
                is_driven.then(|| drive(&runtime, shared)).transpose()?;
                let theirs = shared.clone();
                let server = std::thread::spawn(move || {
                    let mut mailbox = Mailbox::create(theirs, &format!("double {own}"))?;
                    (0..400).try_for_each(|_| {
                        let letter = mailbox.recv()?;
                        letter.reply(&(2 * letter.read::<u32>()?))
                    })
                });
                let client = |task: u32| {
                    let (shared, name) = (shared.clone(), format!("double {}", task % 2));
                    runtime.spawn(async move {
                        let server = Address::wait_for_async(shared, &name, late()).await?;
                        for number in task * 100..task * 100 + 20 {
                            assert_eq!(
                                server.request_async::<u32>(&number, late()).await?,
                                2 * number
                            );
                        }
                        Result::<()>::Ok(())
                    })
                };
                let clients: Vec<_> = (0..20).map(client).collect();
                clients.into_iter().try_for_each(|client| finish(client).unwrap())?;
                server.join().unwrap()
            })
        });
    }
}

#[test]
fn an_id_in_a_message_leads_back() {
    pair(
        |endpoint| {
            let mut own = Mailbox::unnamed(&*endpoint)?;
            Address::wait_for(&*endpoint, "hub", late())?.post(&own.id())?;
            assert_eq!(own.recv()?.source(), Rank(1));
            Ok(())
        },
        |endpoint| {
            let id = Mailbox::create(&*endpoint, "hub")?.recv()?.read::<MailboxId>()?;
            Address::of(&*endpoint, id).post(&())
        },
    );
}

/// Rank 0 broadcasts numbers without a pause, and tells each member on request which is next.
#[test]
fn a_member_gets_every_broadcast_between_its_join_and_its_leave() {
    const STAYS: u32 = 15;
    on_each_driver(4, |endpoint| {
        let endpoint = &*endpoint;
        if endpoint.rank() == Rank(0) {
            let mut desk = Mailbox::create(endpoint, "next")?;
            let mut group = MailboxGroup::open(endpoint, "news")?;
            let (mut next, mut asked) = (0u64, 0);
            while asked < 3 * 3 * STAYS {
                group.broadcast(&next)?;
                next += 1;
                if let Some(letter) = desk.try_recv()? {
                    asked += letter.reply(&next).map(|()| 1)?;
                }
                std::thread::yield_now();
            }
            return Ok(());
        }
        let speaker = Address::wait_for(endpoint, "next", late())?;
        let ask = || speaker.request::<u64>(&(), late());
        for _ in 0..STAYS {
            let mut mailbox = Mailbox::unnamed(endpoint)?;
            mailbox.join("news").and_then(|()| finish(mailbox.join_async("news")))?;
            let (joined, staying) = (ask()?, ask()?);
            mailbox.leave("news")?;
            let (left, mut got) = (ask()?, Vec::new());
            while let Some(letter) = mailbox.try_recv()? {
                got.push(letter.read::<u64>()?);
            }
            assert!(got.windows(2).all(|pair| pair[1] == pair[0] + 1));
            assert!(got[0] <= joined && (staying - 1..left).contains(&got[got.len() - 1]));
        }
        Ok(())
    });
}

#[test]
fn a_broadcast_reaches_all_or_none_and_a_member_that_goes_holds_nobody_up() {
    on_each_driver(3, |endpoint| {
        let (endpoint, world) = (&*endpoint, endpoint.world());
        let long = |number: u8| Bytes(vec![number; 400_000]);
        let mut mailboxes = [Mailbox::unnamed(endpoint)?, Mailbox::unnamed(endpoint)?];
        mailboxes.iter_mut().try_for_each(|mailbox| mailbox.join("all"))?;
        if endpoint.rank() == Rank(0) {
            let mut group = finish(MailboxGroup::open_async(endpoint, "all"))?;
            let members = group.wait_for_members(6, late())?.iter();
            let counts = members.fold(BTreeMap::new(), |mut counts, id| {
                *counts.entry(id.rank().0).or_insert(0) += 1;
                counts
            });
            assert_eq!(counts, [(0, 2), (1, 2), (2, 2)].into());
            assert_eq!(group.broadcast(&long(1))?, 6);
            assert!(matches!(group.broadcast_until(&long(2), soon()), Err(Error::TimedOut)));
            assert!(poll_once(pin!(group.broadcast_async(&long(3)))).is_pending());
            world.barrier()?;
            group.broadcast(&long(4))?;
        } else {
            world.barrier()?;
        }
        if endpoint.rank() != Rank(2) {
            for (number, index) in [(1, 0), (1, 1), (4, 0), (4, 1)] {
                assert!(mailboxes[index].recv()?.read::<Bytes>()? == long(number));
            }
        }
        Ok(())
    });
}

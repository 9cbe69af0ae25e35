//! Mailboxes among processes that come, stop and die.

use crate::hosts::among_hosts;
use crate::nodes::*;
use crate::puppet::Puppet;
use crate::*;
use unisono::future::block_on;
use unisono::mailbox::{Address, Bytes, Mailbox, MailboxGroup};

const LONG: usize = 3 << 20;

/// Rank 0 serves, and tells a group of each request. Every other rank asks, and listens.
fn serve_and_listen(endpoint: &mut Endpoint) -> Result<()> {
    const REQUESTS: u64 = 300;
    let (endpoint, all) = (&*endpoint, REQUESTS * u64::from(endpoint.size() - 1));
    let request = |number: u64| Bytes(payload(number, 400_000 >> (number % 20)));
    if endpoint.rank() == Rank(0) {
        let mut news = MailboxGroup::open(endpoint, "news")?;
        news.wait_for_members(endpoint.size() as usize - 1, late())?;
        let mut mailbox = Mailbox::create(endpoint, "echo")?;
        return (0..all).try_for_each(|served| {
            let letter = block_on(mailbox.recv_async())?;
            letter.reply(&Bytes(letter.read::<&[u8]>()?))?;
            news.broadcast(&served).map(drop)
        });
    }
    let mut own = Mailbox::unnamed(endpoint)?;
    own.join("news")?;
    let server = Address::wait_for(endpoint, "echo", late())?;
    for number in 0..REQUESTS {
        assert!(server.request::<Bytes>(&request(number), late())? == request(number));
    }
    for served in 0..all {
        assert_eq!(own.recv()?.read::<u64>()?, served);
    }
    Ok(())
}

#[test]
fn a_service_runs_under_the_launcher() {
    as_rank(serve_and_listen);
    Job::of_this_test("-n 3").succeed();
}

#[test]
fn a_service_that_sleeps_runs_across_hosts() {
    as_rank(serve_and_listen);
    let Some(rsh) = among_hosts("pair") else { return };
    for driver in ["xdp", "tcp"] {
        let flags = format!("-n 2 --hosts h1,h2 --rsh {rsh} --driver {driver} --spin-us 0");
        Job::of_this_test(&flags).succeed();
    }
}

struct Household<'e> {
    endpoint: &'e Endpoint,
    mailbox: Option<Mailbox<&'e Endpoint>>,
    address: Option<Address<&'e Endpoint>>,
    group: MailboxGroup<&'e Endpoint>,
}

impl Household<'_> {
    fn obey(&mut self, order: &str) -> Result<String> {
        let (verb, word) = order.split_once(' ').unwrap_or((order, ""));
        let (mailbox, address) = (self.mailbox.as_mut(), self.address.as_ref());
        match verb {
            "create" => self.mailbox = Some(Mailbox::create(self.endpoint, word)?),
            "find" => self.address = Some(Address::wait_for(self.endpoint, word, late())?),
            "miss" => eventually(|| Address::find(self.endpoint, word).is_err()),
            "join" => mailbox.unwrap().join("group")?,
            "post" => address.unwrap().post(word)?,
            "begin" => {
                // A plain post would be handed over whole.
                let long = Bytes(vec![0; LONG]);
                let post = address.unwrap().request_async::<String>(&long, late());
                assert!(unisono::future::block_on_until(post, Instant::now()).is_err());
            }
            "ask" => return address.unwrap().request(word, late()),
            "recv" | "answer" | "ignore" => {
                let letter = mailbox.unwrap().recv()?;
                let text = letter.read::<String>()?;
                match verb {
                    "answer" => letter.reply(&text.to_uppercase())?,
                    _ => std::mem::forget(letter),
                }
                return Ok(text);
            }
            "shout" => return Ok(format!("to {}", self.group.broadcast(word)?)),
            "count" => eventually(|| self.group.members().unwrap().len().to_string() == word),
            _ => panic!("{order:?}"),
        }
        Ok("done".into())
    }
}

/// In a process of a named job, does as its standard input says.
fn as_household() {
    if std::env::var_os("UNISONO_JOB").is_some() {
        let owned = unisono::init().unwrap();
        let endpoint = &owned;
        let group = MailboxGroup::open(endpoint, "group").unwrap();
        let mut household = Household { endpoint, mailbox: None, address: None, group };
        println!("= joined");
        for order in std::io::stdin().lines() {
            let answer = household.obey(&order.unwrap());
            println!("= {}", answer.unwrap_or_else(|error| error.to_string()));
        }
        drop(household);
        drop(owned);
        std::process::exit(0);
    }
}

impl Daemon {
    fn household(&self, rank: u32) -> Puppet {
        let mut puppet = self.puppet("mail", &format!("SIZE=4 RANK={rank}"));
        puppet.says("joined");
        puppet
    }
}

impl Puppet {
    #[track_caller]
    fn does(&mut self, order: &str) -> &mut Self {
        self.tell(order).says("done")
    }

    fn stop(&self) {
        self.0.signal(Signal::STOP);
        let pid = Pid::from_child(&self.0.launcher);
        eventually(|| state_of(pid).is_some_and(|(state, _)| state == 'T'));
    }
}

#[test]
fn no_clients_death_troubles_a_server() {
    as_household();
    let daemon = Daemon::start(None, "", "");
    let (mut server, mut steady) = (daemon.household(0), daemon.household(1));
    server.does("create server");
    steady.does("find server");

    // One dies in the middle of a long post, while the server waits.
    let mut client = daemon.household(2);
    client.does("find server").does("begin").stop();
    steady.does("post past a stopped client");
    server.tell("recv").says("past a stopped client").tell("answer");
    client.kill();
    steady.tell("ask one").says("ONE");
    server.says("one");

    // One dies before its reply, which its rank's next holder must not get.
    let mut client = daemon.household(2);
    client.does("find server").does("post first").tell("ask stale");
    server.tell("recv").says("first");
    eventually(|| daemon.show("").contains("waiting"));
    client.kill();
    let mut client = daemon.household(2);
    client.does("find server").tell("ask fresh");
    server.tell("answer").says("stale").tell("answer").says("fresh");
    client.says("FRESH");

    // Nor does closing wait for the rest of a post that nobody wants.
    client.does("begin").stop();
    steady.does("post last");
    server.tell("recv").says("last");
    drop(server.0.launcher.stdin.take());
    server.0.succeed();
}

#[test]
fn a_name_goes_with_its_owner_and_an_old_address_leads_to_no_successor() {
    as_household();
    let daemon = Daemon::start(None, "", "");
    let (mut server, mut client) = (daemon.household(0), daemon.household(1));
    server.does("create server");
    client.does("find server").tell("ask unanswered");
    server.tell("ignore").says("unanswered");
    server.kill();
    client.says("rank 0 is gone").does("miss server");

    let mut server = daemon.household(0);
    server.does("create server").tell("answer");
    client.tell("create server").says("exists already, at rank 0");
    client.tell("ask old").says("the mailbox at rank 0 has gone");
    client.tell("post old").says("the mailbox at rank 0 has gone");
    client.does("find server").tell("ask new").says("NEW");
    server.says("new");
}

#[test]
fn a_broadcast_goes_on_to_the_members_that_live() {
    as_household();
    let daemon = Daemon::start(None, "", "");
    let [mut speaker, mut steady, mut mortal] = [0, 1, 2].map(|it| daemon.household(it));
    steady.does("create steady").does("join");
    mortal.does("create mortal").does("join");
    speaker.tell("shout one").says("to 2");
    mortal.tell("recv").says("one");
    mortal.kill();
    speaker.tell("shout two").says("to").does("count 1");
    let mut successor = daemon.household(2);
    speaker.tell("shout three").says("to 1");
    successor.does("create mortal").does("join");
    speaker.tell("shout four").says("to 2");
    speaker.kill();
    successor.tell("recv").says("four");
    for word in ["one", "two", "three", "four"] {
        steady.tell("recv").says(word);
    }
}

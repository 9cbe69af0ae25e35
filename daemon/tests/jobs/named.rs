//! Named jobs, among ranks that do what they are told on their standard input.

use crate::hosts::{among_hosts, shell};
use crate::nodes::*;
use crate::puppet::Puppet;
use crate::*;
use unisono::{Any, Presence};

fn obey(endpoint: &Endpoint, order: &str) -> Result<String> {
    let (verb, numbers) = order.split_once(' ').unwrap_or((order, ""));
    let numbers: Vec<u32> = numbers.split_whitespace().map(|it| it.parse().unwrap()).collect();
    Ok(match (verb, &numbers[..]) {
        ("send", &[to, len]) => {
            endpoint.send(to, u64::from(len), &payload(len.into(), len as usize))?;
            "sent".into()
        }
        ("recv", from) => {
            let (status, bytes) = match from {
                [from] => endpoint.recv_vec::<u8>(*from, Any)?,
                _ => endpoint.recv_vec::<u8>(Any, Any)?,
            };
            assert!(bytes == payload(status.tag.0, status.tag.0 as usize));
            format!("{} from {}", bytes.len(), status.source)
        }
        ("await", &[peer]) => endpoint.await_peer(peer, late()).map(|()| "there".into())?,
        ("miss", &[peer]) => {
            eventually(|| endpoint.presence(peer).unwrap() == Presence::Gone);
            "gone".into()
        }
        ("count", &[]) => endpoint.world().count(true)?.to_string(),
        ("count", &[label]) => {
            endpoint.world().subset(label.into(), &[Rank(0), Rank(1)])?.count(true)?.to_string()
        }
        ("shrink", &[]) => format!("{} left", endpoint.world().shrink()?.group.size()),
        ("driver", &[peer]) => endpoint.driver(peer)?.to_string(),
        _ => panic!("{order:?}"),
    })
}

fn as_puppet() {
    if std::env::var_os("UNISONO_JOB").is_some() {
        let result = unisono::init().map(|endpoint| {
            println!("= rank {}", endpoint.rank());
            for order in std::io::stdin().lines() {
                let answer = obey(&endpoint, &order.unwrap());
                println!("= {}", answer.unwrap_or_else(|error| error.to_string()));
            }
        });
        std::process::exit(result.inspect_err(|error| println!("= {error}")).is_err().into());
    }
}

impl Daemon {
    #[track_caller]
    fn rank(&self, rank: u32, variables: &str) -> Puppet {
        let mut puppet = self.puppet("job", &format!("RANK={rank} {variables}"));
        puppet.says(&format!("rank {rank}"));
        puppet
    }
}

/// Short and long messages go both ways.
#[track_caller]
fn converse((a, rank_a): (&mut Puppet, u32), (b, rank_b): (&mut Puppet, u32)) {
    a.tell(&format!("await {rank_b}")).says("there");
    b.tell(&format!("await {rank_a}")).says("there");
    for len in [8, 200_000, 2_000_000] {
        a.tell(&format!("send {rank_b} {len}")).tell(&format!("recv {rank_b}"));
        b.tell(&format!("recv {rank_a}")).tell(&format!("send {rank_a} {len}"));
        a.says("sent").says(&format!("{len} from {rank_b}"));
        b.says(&format!("{len} from {rank_a}")).says("sent");
    }
}

#[test]
fn a_process_that_takes_over_a_rank_is_in_no_older_group_and_can_make_a_new_one() {
    as_puppet();
    let daemon = Daemon::start(None, "", "");
    let mut server = daemon.rank(0, "SIZE=2");
    server.tell("count");
    let mut client = daemon.rank(1, "SIZE=2");
    client.tell("count").says("2");
    server.says("2");
    client.kill();
    server.tell("count").says("rank 1 is gone");
    let mut client = daemon.rank(1, "SIZE=2");
    server.tell("await 1").says("there").tell("count 7");
    client.tell("count").says("lost touch").tell("shrink").says("no majority");
    client.tell("count 7").says("2");
    server.says("2");
}

#[test]
fn ranks_come_go_and_come_again_on_one_host_with_no_key() {
    as_puppet();
    let mut daemon = Daemon::start(None, "", "");
    let mut server = daemon.rank(0, "SIZE=2");
    server.tell("send 1 5");
    eventually(|| daemon.show("").contains("awaited:1"));
    let mut client = daemon.puppet("job", "SIZE=2");
    client.says("rank 1").tell("recv").says("5 from 0");
    server.says("sent");
    daemon.puppet("job", "SIZE=2").says("ranks 0 to 1 of the job \"job\" are all taken");

    // Its messages outlast it, and take none of its successor's credit.
    client.tell("send 0 200000").says("sent");
    client.leave();
    server.tell("miss 1").says("gone").tell("send 1 5").says("rank 1 is gone");
    let mut client = daemon.rank(1, "SIZE=2");
    server.tell("recv").says("200000 from 1");
    converse((&mut server, 0), (&mut client, 1));

    // Even those of two holders that come and go while the server is stopped.
    server.0.signal(Signal::STOP);
    for len in [1, 2] {
        client.leave();
        client = daemon.rank(1, "SIZE=2");
        client.tell(&format!("send 0 {len}")).says("sent");
    }
    server.0.signal(Signal::CONT);
    server.tell("recv").says("1 from 1").tell("recv").says("2 from 1");

    daemon.kill();
    converse((&mut server, 0), (&mut client, 1));
    daemon.puppet("job", "SIZE=2").says("start `unisono daemon`");
    daemon.revive();
    daemon.puppet("job", "SIZE=2 RANK=1").says("another process holds rank 1");
    client.kill();
    server.tell("recv").says("rank 1 is gone: it ended without closing");
    // With nobody else in the job, a wait is still no deadlock.
    server.tell("recv");
    daemon.rank(1, "SIZE=2").tell("send 0 9").says("sent");
    server.says("9 from 1");
    server.leave();
}

#[test]
fn ranks_leave_and_rejoin_across_hosts_and_outlive_their_daemons() {
    as_puppet();
    let Some(_) = among_hosts("3") else { return };
    let mut daemons = Daemon::cluster(3, "");
    let mut first = daemons[0].rank(0, "SIZE=3");
    first.tell("send 1 2000000");
    let mut second = daemons[1].rank(1, "SIZE=3");
    second.tell("recv").says("2000000 from 0");
    first.says("sent");
    converse((&mut first, 0), (&mut second, 1));
    first.tell("driver 1").says("xdp");

    // The same rank again: on its host, beside its peer, and on a third.
    for (round, host) in [1, 0, 2, 1].into_iter().enumerate() {
        if round % 2 == 0 {
            second.leave()
        } else {
            second.kill()
        }
        first.tell("miss 1").says("gone");
        second = daemons[host].rank(1, "SIZE=3");
        converse((&mut first, 0), (&mut second, 1));
    }

    daemons[1].kill();
    converse((&mut first, 0), (&mut second, 1));
    let mut third = daemons[2].puppet("job", "SIZE=3");
    third.says("rank 2");
    daemons[0].kill();
    daemons[..2].iter_mut().for_each(Daemon::revive);
    converse((&mut third, 2), (&mut second, 1));
    converse((&mut third, 2), (&mut first, 0));
    eventually(|| daemons[0].show("").contains("job job of user root: 3 of 3 ranks"));
    [first, second, third].into_iter().for_each(Puppet::leave);
}

#[test]
fn processes_that_join_at_once_on_three_hosts_get_a_rank_each() {
    as_puppet();
    let Some(_) = among_hosts("3") else { return };
    let daemons = Daemon::cluster(3, "");
    let start = |index: usize| daemons[index % 3].puppet("job", "SIZE=9 DRIVER=udp");
    let mut puppets: Vec<_> = (0..9).map(start).collect();
    let mut ranks: Vec<_> = puppets.iter_mut().map(|it| it.0.next_line("= rank")).collect();
    ranks.sort();
    assert_eq!(ranks.concat(), "012345678");
}

#[test]
fn the_rank_of_a_host_that_is_cut_off_passes_to_another_and_its_holder_learns_of_that() {
    as_puppet();
    let Some(_) = among_hosts("3") else { return };
    let daemons = Daemon::cluster(3, "");
    let settings = "SIZE=2 HOST_TIMEOUT_S=2";
    let (mut server, mut client) = (daemons[0].rank(0, settings), daemons[1].rank(1, settings));
    server.tell("await 1").says("there").tell("recv 1");
    shell("ip -n switch link set port2 nomaster");
    server.says("rank 1 is gone");
    eventually(|| daemons[2].nodes_that_are("down") == 1);
    let mut successor = daemons[2].puppet("job", settings);
    eventually(|| {
        let is_in = successor.0.next_line("=") == "rank 1";
        if !is_in {
            successor = daemons[2].puppet("job", settings);
        }
        is_in
    });
    converse((&mut server, 0), (&mut successor, 1));

    shell("ip -n switch link set port2 master br0");
    client.tell("miss 0").says("gone").tell("recv 0").says("a later process has taken rank 1");
    daemons.iter().for_each(|daemon| eventually(|| daemon.nodes_that_are("up") == 3));
    converse((&mut server, 0), (&mut successor, 1));
}

#[test]
fn metrics_count_what_ranks_do_and_a_jobs_name_stays_text() {
    as_puppet();
    let Some(_) = among_hosts("2") else { return };
    let daemons = Daemon::cluster(2, "metrics = '127.0.0.1:9470'");
    let name = "a\"} 9 \\ \u{202e}";
    let [mut here, mut there] =
        [0, 1].map(|it| daemons[it].puppet(name, &format!("SIZE=3 RANK={it}")));
    converse((here.says("rank 0"), 0), (there.says("rank 1"), 1));
    let page = http("127.0.0.1:9470", "GET /metrics HTTP/1.1\r\nHost: h1\r\n\r\n");
    let value = |metric: &str| -> f64 {
        let start = format!(
            "unisono_rank_{metric}{{uid=\"0\",job_name=\"a\\\"}} 9 \\\\ \u{202e}\",rank=\"0\"}} "
        );
        page.lines().find_map(|line| line.strip_prefix(&start)).expect(&page).parse().unwrap()
    };
    assert!(value("packets_sent_total") > 0.0 && value("peers_absent") == 1.0, "{page}");
    assert!(page.starts_with("HTTP/1.1 200") && page.ends_with("# EOF\n"));
    assert!(http("127.0.0.1:9470", "GET / HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 404"));
    assert!(http("127.0.0.1:9470", "\0\r\n").starts_with("HTTP/1.1 400"));
    assert!(daemons[1].show("--prometheus").contains("rank=\"1\"} 1\n"));
    assert!(daemons[0].show("").contains("\\u{202e} of user root"));
}

#[test]
fn a_named_job_spans_clusters_through_daemons_and_outlives_either_gateway() {
    as_puppet();
    const LAYOUT: &str = "h1,h3,h4/h3,h4,h2";
    let Some(_) = among_hosts(LAYOUT) else { return };
    let networks = "[[network]]\nname = 'east'\ndriver = 'xdp'\nmachines = ['h1', 'h3', 'h4']\n\
        [[network]]\nname = 'west'\ndriver = 'tcp'\nmachines = ['h3', 'h4', 'h2']\n";
    std::fs::write("/run/site.toml", format!("{networks}[gateways]\nmachines = ['h3', 'h4']"))
        .unwrap();
    let config = "[cluster]\nkey-file = 'key'\nfile = '/run/site.toml'";
    let mut daemons: Vec<_> = (1..=4).map(|host| Daemon::start(Some(host), config, KEY)).collect();
    daemons.iter().for_each(|daemon| eventually(|| daemon.nodes_that_are("up") == 4));
    let [mut east, mut west] = [0, 1].map(|rank| daemons[rank as usize].rank(rank, "SIZE=2"));
    converse((&mut east, 0), (&mut west, 1));
    east.tell("driver 1").says("xdp");
    let status = daemons[0].status();
    let passed = status["nodes"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|it| it["gateway"]["datagrams"].as_u64());
    assert!(passed.sum::<u64>() > 200, "{status}");
    daemons[2].kill();
    converse((&mut east, 0), (&mut west, 1));
    daemons[2].revive();
    daemons[3].kill();
    converse((&mut east, 0), (&mut west, 1));
    // The daemons have found the other gateway too.
    west.kill();
    east.tell("miss 1").says("gone");
    converse((&mut east, 0), (&mut daemons[1].rank(1, "SIZE=2"), 1));
}

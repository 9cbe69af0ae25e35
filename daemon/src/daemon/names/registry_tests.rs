use super::*;

fn job(uid: u32) -> JobName {
    JobName { name: "job".into(), uid }
}

fn address(node: usize) -> SocketAddr {
    ([198, 18, 0, node as u8], 1).into()
}

fn application(size: u32, rank: Option<u32>, incarnation: u64) -> Application {
    let ranks = rank.map_or(0..size, |rank| rank..rank + 1);
    Application { name: "job".into(), size, ranks, incarnation }
}

impl Registry {
    fn seat(&mut self, rank: u32, incarnation: u64, now_ms: u64) -> Ticket {
        let ticket =
            self.claim(&job(1), 7, &application(4, Some(rank), incarnation), now_ms).unwrap();
        assert!(self.decide(&job(1), ticket, &[]));
        self.show_card(
            &job(1),
            ticket,
            Card { incarnation, max_unmatched: 1, net: None, module: None, machine: None },
        );
        ticket
    }

    /// Each piece of news as the incarnation that came, or as its negative if it went.
    fn tell(&self, own: Ticket, told: &mut Told, is_new: bool) -> Vec<i64> {
        let brief = |news| match news {
            PeerNews::Came { card, .. } => card.incarnation as i64,
            PeerNews::Gateways(_) => unreachable!("there are none"),
            PeerNews::Went { incarnation, .. } => -(incarnation as i64),
        };
        self.news(&job(1), own, told, is_new).unwrap().into_iter().map(brief).collect()
    }
}

#[test]
fn nodes_that_claim_at_once_never_share_a_rank_and_all_get_one() {
    const NODES: usize = 4;
    enum Step {
        Claim,
        Ask(Ticket, Vec<usize>, Vec<Seat>),
        Hold(Rank),
    }
    for seed in unisono_drivers::sim::seeds(500) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut nodes = [(); NODES].map(|()| Registry::default());
        let mut steps = [(); NODES].map(|()| Step::Claim);
        for _ in 0..2000 {
            let (node, other) = (rng.usize(..NODES), rng.usize(..NODES));
            let mut publish_to = |other: usize| {
                let seats = nodes[node].own.clone();
                nodes[other].learn(address(node), seats);
            };
            match &mut steps[node] {
                _ if node != other && rng.u32(..4) == 0 => publish_to(other),
                Step::Claim => {
                    let (wish, skewed) =
                        (application(NODES as u32, None, rng.u64(..)), rng.u64(..9));
                    if let Ok(ticket) = nodes[node].claim(&job(1), 7, &wish, skewed) {
                        let mut unasked: Vec<_> = (0..NODES).filter(|&it| it != node).collect();
                        rng.shuffle(&mut unasked);
                        steps[node] = Step::Ask(ticket, unasked, Vec::new());
                    }
                }
                Step::Ask(ticket, unasked, answers) => match unasked.pop() {
                    Some(asked) => {
                        publish_to(asked);
                        answers.extend(nodes[asked].own.values().flatten().cloned());
                    }
                    None if nodes[node].decide(&job(1), *ticket, answers) => {
                        steps[node] = Step::Hold(ticket.rank)
                    }
                    None => steps[node] = Step::Claim,
                },
                Step::Hold(_) => {}
            }
        }
        let held = steps.iter().filter_map(|step| match step {
            Step::Hold(rank) => Some(rank),
            _ => None,
        });
        assert_eq!(held.collect::<HashSet<_>>().len(), NODES, "seed {seed}");
    }
}

#[test]
fn a_rank_hears_once_of_each_holder_in_order_but_not_of_those_gone_before_it() {
    let (mut node, mut told) = (Registry::default(), Told::default());
    let early = node.seat(1, 10, 0);
    node.leave(&job(1), early, Departure::Closed, 0);
    let own = node.seat(0, 1, 0);
    assert_eq!(node.tell(own, &mut told, true), [-10]);
    let brief = node.seat(1, 11, 0);
    node.leave(&job(1), brief, Departure::Died, 0);
    node.seat(1, 12, 0);
    assert_eq!(node.tell(own, &mut told, false), [11, -11, 12]);
    assert!(node.expire(OVER_KEPT_MS) && node.own[&job(1)].len() == 2);
    assert_eq!(node.tell(own, &mut told, false), [0; 0]);
}

#[test]
fn a_forgotten_seat_is_no_departure_and_after_a_partition_the_later_holder_wins() {
    let [mut left, mut right] = [(); 2].map(|()| Registry::default());
    let (earlier, later) = (left.seat(1, 10, 100), right.seat(1, 11, 200));
    let (own, mut told) = (right.seat(0, 1, 200), Told::default());
    right.learn(address(0), left.own.clone());
    left.learn(address(1), right.own.clone());
    assert_eq!(right.tell(own, &mut told, true).last(), Some(&11));
    assert!(right.news(&job(1), later, &mut Told::default(), true).is_ok());
    let evicted = left.news(&job(1), earlier, &mut Told::default(), false);
    assert_eq!(evicted.unwrap_err().reason, Reason::Replaced);
    right.learn(address(0), Seats::new());
    assert_eq!(right.tell(own, &mut told, false), [0; 0]);
}

#[test]
fn a_user_who_took_the_name_during_a_restart_cannot_keep_the_job_from_its_owner() {
    let mut node = Registry::default();
    let ticket = Registry::default().seat(0, 1, 0);
    node.claim(&job(2), 8, &application(4, None, 2), 9).unwrap();
    assert!(node.claim(&job(3), 9, &application(4, None, 3), 9).is_err());
    node.resume(&job(1), ticket).unwrap();
    let peer = node.seat(1, 4, 9);
    assert_eq!(node.tell(ticket, &mut Told::default(), true), [peer.incarnation as i64]);
}

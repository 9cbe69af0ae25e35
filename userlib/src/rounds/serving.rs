//! A module in a daemon, which is in no group itself and is told of each by the members below it.

use super::Switchboard;
use foldhash::HashSet;
use unisono_drivers::module::{Above, Fault, Module, Outlet, Wiring};
use unisono_uapi::Rank;
use unisono_uapi::group::{self, Head, Plug, Topic};

/// A group that is any wider at the top is left to the next module in line.
const MOST_PORTS: usize = 4096;

impl Switchboard {
    /// Makes this a daemon's.
    pub fn start_serving(&mut self) {
        self.served = Some(Default::default());
    }

    pub(super) fn serve(
        &mut self,
        from: Rank,
        topic: Topic,
        head: Head,
        body: &[u8],
    ) -> Result<(), Fault> {
        let group = head.group.get();
        match topic {
            Topic::Plug => self.plug(from, head, group::decode(body)?),
            Topic::Unplug => {
                self.unplug(group, from);
                Ok(())
            }
            Topic::Absent if !self.served.iter().any(|served| served.contains_key(&group)) => {
                self.early.keep(from, head, body)
            }
            Topic::Absent => {
                self.module.lose(group, from, &mut self.mail);
                self.unplug(group, from);
                Ok(())
            }
            Topic::Contribution | Topic::Failure => {
                self.module.take(from, head, body, &mut self.mail)
            }
            _ => Err("it took a module for a member"),
        }
    }

    fn plug(&mut self, from: Rank, head: Head, Plug { members, ports }: Plug) -> Result<(), Fault> {
        let (group, epoch) = (head.group.get(), head.epoch.get());
        let is_sound = members <= self.rank.0
            && ports.iter().collect::<HashSet<_>>().len() == ports.len()
            && ports.contains(&from)
            && ports.iter().all(|port| *port < self.rank);
        let served =
            self.served.as_mut().filter(|_| is_sound).ok_or("it sent an impossible wiring")?;
        if served.contains_key(&group) {
            return Ok(());
        }
        let below = ports.iter().rev().copied().collect();
        let wiring = Wiring { group, epoch, members, below, above: Above::Peers(Vec::new()) };
        if ports.len() > MOST_PORTS || self.module.admit(wiring, head.round.get()).is_err() {
            self.mail.emit(from, Head::new(Topic::Full, group, epoch, 0), &[]);
            return Ok(());
        }
        let (gone, present): (Vec<_>, _) = ports.iter().partition(|it| self.fates.contains_key(it));
        served.insert(group, present);
        gone.into_iter().for_each(|port| self.module.lose(group, port, &mut self.mail));
        self.replay(group);
        Ok(())
    }

    fn unplug(&mut self, group: u64, port: Rank) {
        let Some(served) = &mut self.served else { return };
        let ports = served.entry(group).or_default();
        ports.retain(|&other| other != port);
        if ports.is_empty() {
            served.remove(&group);
            self.module.dismiss(group);
        }
    }

    pub(super) fn unplug_everywhere(&mut self, port: Rank) {
        for group in self.served.iter().flat_map(|it| it.keys().copied()).collect::<Vec<_>>() {
            self.module.lose(group, port, &mut self.mail);
            self.unplug(group, port);
        }
    }
}

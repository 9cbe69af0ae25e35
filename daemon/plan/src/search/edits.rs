//! Changes to a network, each noted so that it can be taken back.

use unisono_routes::{Link, Node, Path, Route};

use super::network::{Cable, Network, paths};
use crate::model::Offer;

pub enum Undo {
    Opened(Link),
    Closed(Link),
    Resized(Link, Offer),
    Rerouted(usize, Route),
}

impl Network<'_> {
    pub fn open(&mut self, a: Node, b: Node, offer: Offer) -> Link {
        let link = self.graph.add_link(a, b, offer.capacity);
        if link == self.cables.len() {
            self.cables.push(Cable { offer, flows: Vec::new(), worth: 0.0 });
            self.grow_to(self.degrees.len() + 2 * self.cables.len());
        }
        (self.cables[link].offer, self.cables[link].worth) = (offer, 0.0);
        self.set_open(link, true);
        self.journal.push(Undo::Opened(link));
        link
    }

    /// Bars a link to new routes. Its flows must be rerouted before the change is kept.
    pub fn close(&mut self, link: Link) {
        self.set_open(link, false);
        self.journal.push(Undo::Closed(link));
    }

    pub fn resize(&mut self, link: Link, offer: Offer) {
        let before = self.swap_offer(link, offer);
        self.journal.push(Undo::Resized(link, before));
    }

    fn swap_offer(&mut self, link: Link, offer: Offer) -> Offer {
        self.set_open(link, false);
        let before = std::mem::replace(&mut self.cables[link].offer, offer);
        self.set_open(link, true);
        before
    }

    /// Gives a flow the route that `find` picks in the network without that flow, if it picks one.
    pub fn reroute(
        &mut self,
        flow: usize,
        find: impl FnOnce(&Self, &Route) -> Option<Route>,
    ) -> bool {
        let before = self.lift(flow);
        let Some(route) = find(self, &before) else {
            self.lay(flow, before);
            return false;
        };
        self.lay(flow, route);
        self.journal.push(Undo::Rerouted(flow, before));
        true
    }

    /// The links whose load the change so far may have altered.
    pub fn touched_links(&self) -> Vec<Link> {
        let mut links = Vec::new();
        for undo in &self.journal {
            match undo {
                Undo::Rerouted(flow, before) => links
                    .extend(paths(before).chain(paths(&self.routes[*flow])).flat_map(Path::links)),
                Undo::Opened(link) => links.push(*link),
                Undo::Closed(_) | Undo::Resized(..) => {}
            }
        }
        self.charge(links.len());
        links.sort_unstable();
        links.dedup();
        links
    }

    /// Makes the changes so far final.
    pub fn keep(&mut self) {
        for undo in self.journal.drain(..) {
            if let Undo::Closed(link) = undo {
                debug_assert!(self.cables[link].flows.is_empty());
                self.graph.remove_link(link);
            }
        }
    }

    /// Undoes the changes since they were last kept.
    pub fn take_back(&mut self) {
        while let Some(undo) = self.journal.pop() {
            match undo {
                Undo::Opened(link) => {
                    self.set_open(link, false);
                    self.graph.remove_link(link);
                }
                Undo::Closed(link) => self.set_open(link, true),
                Undo::Resized(link, offer) => _ = self.swap_offer(link, offer),
                Undo::Rerouted(flow, route) => {
                    self.lift(flow);
                    self.lay(flow, route);
                }
            }
        }
    }
}

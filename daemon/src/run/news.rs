//! What the launcher tells all ranks: who is in the job, and who has left.

use super::Job;
use super::host::Host;
use super::traffic::Traffic;
use unisono_uapi::Rank;
use unisono_uapi::control::{Card, Departure, ToRank};
use unisono_uapi::launch::{HostId, ToAgent};
use unisono_uapi::named::PeerNews;

/// Something that every rank is told, also one that is spawned later.
pub struct News {
    pub message: ToRank,
    /// The host of the rank that has come.
    pub about: Option<HostId>,
}

impl News {
    pub fn tell(&self, host: &Host) {
        let mut message = self.message.clone();
        if let ToRank::Peer(PeerNews::Came { is_near, .. }) = &mut message {
            *is_near = self.about.as_ref() == host.site.as_ref().map(|site| &site.host);
        }
        host.agent.send(&ToAgent::Tell(message));
    }
}

impl Job {
    pub(super) fn publish(&mut self, news: News) {
        self.hosts
            .iter()
            .filter(|host| host.is_briefed || host.forwards)
            .for_each(|host| news.tell(host));
        self.news.push(news);
    }

    pub(super) fn announce_departure(&mut self, rank: Rank, departure: Departure) {
        self.names.forget(rank, &self.hosts);
        if self.is_member(rank) {
            self.present.remove(&rank);
            self.publish(News { message: ToRank::Left(rank, departure), about: None });
            self.note_meeting(rank, None);
        }
    }

    pub(super) fn on_card(&mut self, rank: Rank, card: Card) {
        if let Some(slot @ None) = self.cards.get_mut(rank.index()) {
            *slot = Some(card);
            self.cards_missing -= 1;
            self.present.insert(rank);
        }
        if self.cards_missing == 0 && !self.cards.is_empty() {
            let cards = self.cards.drain(..).flatten().collect();
            self.publish(News { message: ToRank::Directory(cards), about: None });
            self.traffic.iter_mut().for_each(Traffic::begin);
        }
    }
}

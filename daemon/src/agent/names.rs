//! The names that this host's ranks hold. Their every change passes through the agent, which can
//! therefore answer for them without the launcher.

use std::collections::HashMap;
use unisono_uapi::Rank;
use unisono_uapi::names::{Answer, FromService, Holder, Name, Request, ToService};

#[derive(Default)]
pub struct Known {
    holders: HashMap<Name, Holder>,
    /// The claims on their way to the launcher, by their ranks and numbers.
    claims: HashMap<(Rank, u64), (Name, u64)>,
    /// The number of each one that has not been released since.
    standing: HashMap<(Name, Holder), u64>,
}

impl Known {
    /// Sees a message on its way up. Returns the answer, if it need go no further.
    pub fn intercept(&mut self, rank: Rank, message: &ToService) -> Option<FromService> {
        let ToService::Ask(number, request) = message else { return None };
        match *request {
            Request::Lookup(ref name) | Request::Await(ref name) => {
                return Some(FromService::Answer(*number, Answer::Found(*self.holders.get(name)?)));
            }
            Request::Claim(ref name, id) => {
                self.claims.insert((rank, *number), (name.clone(), id));
                self.standing.insert((name.clone(), Holder { rank, id }), *number);
            }
            Request::Release(ref name, id) => {
                self.standing.remove(&(name.clone(), Holder { rank, id }));
                if self.holders.get(name) == Some(&Holder { rank, id }) {
                    self.holders.remove(name);
                }
            }
            _ => {}
        }
        None
    }

    /// Sees a message on its way down.
    pub fn overhear(&mut self, rank: Rank, news: &FromService) {
        let FromService::Answer(number, answer) = news else { return };
        let Some((name, id)) = self.claims.remove(&(rank, *number)) else { return };
        let claim = (name, Holder { rank, id });
        if self.standing.get(&claim) == Some(number) {
            self.standing.remove(&claim);
            self.holders.extend((*answer == Answer::Done).then_some(claim));
        }
    }

    pub fn forget(&mut self, rank: Rank) {
        self.holders.retain(|_, holder| holder.rank != rank);
        self.claims.retain(|&(claimant, _), _| claimant != rank);
        self.standing.retain(|(_, holder), _| holder.rank != rank);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use unisono_uapi::names::Space;

    #[test]
    fn only_a_granted_claim_that_still_stands_is_answered_for() {
        let (mut known, rank, name) = (Known::default(), Rank(3), Name::new(Space::Mailbox, "a"));
        let ask = |known: &mut Known, number, request| {
            known.intercept(rank, &ToService::Ask(number, request))
        };
        let find = |known: &mut Known| ask(known, 9, Request::Lookup(name.clone()));
        ask(&mut known, 1, Request::Claim(name.clone(), 7));
        ask(&mut known, 2, Request::Release(name.clone(), 7));
        ask(&mut known, 3, Request::Claim(name.clone(), 7));
        known.overhear(rank, &FromService::Answer(1, Answer::Done));
        assert_eq!(find(&mut known), None);
        known.overhear(rank, &FromService::Answer(3, Answer::Done));
        let found = Answer::Found(Holder { rank, id: 7 });
        assert_eq!(find(&mut known), Some(FromService::Answer(9, found)));
        known.forget(rank);
        assert_eq!(find(&mut known), None);
    }
}

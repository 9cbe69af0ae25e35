//! An agent as its job's gateway.

use crate::channel::Writer;
use crate::forwarder::{Forwarder, Terms};
use anyhow::{Result, ensure};
use std::sync::Arc;
use unisono::Settings;
use unisono::settings::DEFINITIONS;
use unisono_uapi::Rank;
use unisono_uapi::control::{Card, JobKey, ToRank};
use unisono_uapi::launch::{FromAgent, GatewayOrders, ToAgent};
use unisono_uapi::named::PeerNews;

pub struct JobGateway {
    forwarder: Forwarder,
    job: u64,
    pass: JobKey,
}

impl JobGateway {
    /// Starts to forward, and tells the launcher where.
    pub fn open(orders: GatewayOrders, launcher: &Writer) -> Result<Self> {
        let (GatewayOrders { job, pass, chart, environment }, mut settings) =
            (orders, Settings::default());
        ensure!(chart.is_sound(), "the launcher's chart of the cluster makes no sense");
        for setting in DEFINITIONS {
            for (_, value) in environment.iter().filter(|(name, _)| *name == *setting.variable()) {
                setting.apply(&mut settings, &value.to_string_lossy(), setting.variable())?;
            }
        }
        crate::daemon::allow_most_files()?;
        let (atlas, told) = (Arc::new(chart.atlas), launcher.clone());
        let name = atlas.machine(chart.own).name.clone();
        let terms = Terms {
            ports: settings.ports.clone(),
            spin: settings.spin,
            xdp: Box::new(move |_| settings.xdp_options()),
            notify: Box::new(move |text| {
                told.send(&FromAgent::Notice(format!("gateway {name}: {text}")))
            }),
        };
        let forwarder = Forwarder::start(atlas, chart.own, pass.clone(), terms)?;
        launcher.send(&FromAgent::Gateway(forwarder.card.clone()));
        Ok(Self { forwarder, job, pass })
    }

    /// Learns of gateways and ranks from the launcher's commands. A rank that has left is kept, as
    /// its last acknowledgements may be on their way.
    pub fn overhear(&self, command: &ToAgent) {
        match command {
            ToAgent::Gateways(cards) => {
                cards.iter().for_each(|(&machine, card)| self.forwarder.meet_gateway(machine, card))
            }
            ToAgent::Tell(ToRank::Directory(cards)) => {
                (0..).zip(cards).for_each(|(rank, card)| self.meet(Rank(rank), card))
            }
            ToAgent::Tell(ToRank::Peer(PeerNews::Came { rank, card, .. })) => {
                self.meet(*rank, card)
            }
            _ => {}
        }
    }

    fn meet(&self, rank: Rank, card: &Card) {
        self.forwarder.meet(self.job, self.pass.clone(), rank, card);
    }
}

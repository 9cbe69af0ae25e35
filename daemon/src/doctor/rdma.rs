//! RDMA: the library, each device, and a job on each active port.

use super::trial::Trial;
use super::{Lack, Outcome};
use unisono::{Driver, Settings};
use unisono_drivers::verbs::Survey;

pub const EFFECT: &str = "jobs do not use RDMA here";

/// What was found of one port, or of a device or a host that has none.
pub struct Port {
    pub name: String,
    pub is_active: bool,
    pub outcome: Outcome,
}

fn unusable(name: String, why: String, fix: &str) -> Port {
    Port { name, is_active: false, outcome: Err(Lack::new(why, EFFECT, fix)) }
}

pub async fn ports(settings: &Settings) -> Vec<Port> {
    let survey =
        Survey::take(&settings.rdma).map_err(|error| error.to_string()).and_then(|survey| {
            survey
                .lack(&settings.rdma)
                .filter(|_| survey.unusable.is_empty())
                .map_or(Ok(survey), Err)
        });
    let Survey { ports: found, unusable: others } = match survey {
        Ok(survey) => survey,
        Err(why) => {
            let fix = "with an RDMA NIC, install rdma-core; in a container, mount /dev/infiniband";
            return vec![unusable(String::new(), why, fix)];
        }
    };
    let is_chosen = settings.is_fabric_trusted || settings.driver == Some(Driver::Verbs);
    let advice = if is_chosen {
        ""
    } else {
        "; jobs use it only with `--fabric trusted` or `--driver verbs`"
    };
    let mut ports = Vec::new();
    for card in found.into_iter().map(|it| it.card) {
        let address = match (card.infiniband, card.gids.first()) {
            (Some(subnet), _) => format!("InfiniBand, LID {}", subnet.lid),
            (None, gid) => format!(
                "RoCE v2, {}",
                gid.map_or(String::new(), |it| it.to_canonical().to_string())
            ),
        };
        let (mtu, partition) = (card.mtu, card.partition);
        let outcome = Trial::Verbs.run(&["--rdma-ports", &card.name]).await;
        let outcome = outcome.map(|seen| {
            format!("{address}, MTU {mtu}, partition {partition:#06x}: {seen}{advice}")
        });
        ports.push(Port { name: card.name, is_active: true, outcome });
    }
    let fix = "see `rdma link`, and this user's access to /dev/infiniband";
    ports.extend(others.into_iter().map(|(name, why)| unusable(name, why, fix)));
    ports
}

//! From the settings to a rank's network lanes.

use crate::{Driver, Error, Result, Settings};
use unisono_drivers::lanes::Far;
use unisono_drivers::net::{Net, Options, Port, Reach};
use unisono_drivers::seal::Identity;
use unisono_drivers::verbs::{Ports, Verbs};
use unisono_drivers::xdp;

/// Where a rank's peers are.
#[derive(Clone, Copy, Debug)]
pub struct Company {
    /// Some may be on this host.
    pub has_neighbours: bool,
    /// Some may be on other hosts.
    pub has_strangers: bool,
}

fn refuse<T>(why: impl ToString) -> Result<T> {
    Err(Error::Join(why.to_string()))
}

/// Opens a port, unless shared memory serves every peer. Beside RDMA it takes no AF_XDP queue.
pub fn open_port(company: Company, has_rdma: bool, settings: &Settings) -> Result<Option<Port>> {
    let is_for_neighbours =
        matches!(settings.driver, Some(Driver::Udp | Driver::Tcp | Driver::Verbs));
    let reach = match (settings.driver, company.has_neighbours, company.has_strangers) {
        (Some(Driver::Shm), _, true) => {
            return refuse("the shm driver cannot reach ranks on other hosts");
        }
        (Some(Driver::Xdp), true, false) => {
            return refuse("the xdp driver joins hosts, and all ranks are on this one");
        }
        (_, true, false) if is_for_neighbours => Reach::Loopback,
        (_, _, false) => return Ok(None),
        _ if settings.interfaces.is_empty() => Reach::AllBut(&[]),
        _ => Reach::Named(&settings.interfaces),
    };
    let has_daemon = settings.daemon.as_ref().is_some_and(|socket| socket.exists());
    let options = Options {
        reach,
        ports: settings.ports.clone(),
        has_datagrams: settings.driver != Some(Driver::Tcp),
        has_streams: matches!(settings.driver, None | Some(Driver::Tcp | Driver::Verbs)),
        may_bypass: !is_for_neighbours && !has_rdma && (has_daemon || xdp::probe().is_ok()),
        is_for_neighbours,
        is_sealed: settings.seal,
        io: settings.io,
    };
    Port::open(&options).map(Some).or_else(refuse)
}

/// The lanes on `port` and `rdma`, in a job of `ranks` of which none is met yet.
pub fn connect(
    port: Option<Port>,
    rdma: Option<Ports>,
    identity: Identity,
    ranks: usize,
    settings: &Settings,
) -> Result<Far> {
    let Some(port) = port else { return Ok(Far::None) };
    let net = Net::new(port, identity, ranks, settings.host_timeout.as_nanos() as u64)?;
    let is_required = settings.driver == Some(Driver::Verbs);
    Ok(match rdma {
        Some(ports) => Far::Verbs(Box::new(Verbs::new(ports, net, ranks, is_required)?)),
        None => Far::Net(Box::new(net)),
    })
}

//! From the settings to a rank's network lanes.

use super::geography::Geography;
use crate::{Driver, Error, Result, Settings};
use unisono_drivers::lanes::Far;
use unisono_drivers::net::{Net, Options, Port, Reach};
use unisono_drivers::seal::Identity;
use unisono_drivers::verbs::{Ports, Verbs};
use unisono_drivers::xdp;

/// Where a rank's peers are.
#[derive(Clone, Copy, Debug)]
pub struct Company<'a> {
    /// Some may be on this host.
    pub has_neighbours: bool,
    /// Some may be on other hosts.
    pub has_strangers: bool,
    pub geography: &'a Geography,
    /// The settings name a driver, which then serves between all ranks. One that the cluster file
    /// names serves between hosts.
    is_driver_forced: bool,
}

impl<'a> Company<'a> {
    pub fn new(
        has_neighbours: bool,
        has_strangers: bool,
        geography: &'a Geography,
        settings: &Settings,
    ) -> Self {
        Self {
            has_neighbours,
            has_strangers,
            geography,
            is_driver_forced: settings.driver.is_some(),
        }
    }

    /// `settings`, with what they leave open taken from the cluster file.
    pub fn complete(self, settings: &Settings) -> Settings {
        let ((driver, interfaces), mut settings) = (self.geography.wishes(), settings.clone());
        settings.driver = settings.driver.or(driver.filter(|_| self.has_strangers));
        if settings.interfaces.is_empty() {
            settings.interfaces = interfaces.unwrap_or_default();
        }
        settings
    }
}

fn refuse<T>(why: impl ToString) -> Result<T> {
    Err(Error::Join(why.to_string()))
}

/// Opens a port, unless shared memory serves every peer. Beside RDMA it takes no AF_XDP queue.
pub fn open_port(
    company: Company<'_>,
    has_rdma: bool,
    settings: &Settings,
) -> Result<Option<Port>> {
    let shuns_xdp = matches!(settings.driver, Some(Driver::Udp | Driver::Tcp | Driver::Verbs));
    let is_for_neighbours = shuns_xdp && company.is_driver_forced;
    let reach = match (settings.driver, company.has_neighbours, company.has_strangers) {
        (Some(Driver::Shm), _, true) => {
            return refuse("the shm driver cannot reach ranks on other hosts");
        }
        (Some(Driver::Xdp), true, false) => {
            return refuse("the xdp driver joins hosts, and all ranks are on this one");
        }
        (_, true, false) if is_for_neighbours => Reach::Loopback,
        (_, _, false) => return Ok(None),
        _ if settings.interfaces.is_empty() => {
            Reach::AllBut(company.geography.control_interfaces())
        }
        _ => Reach::Named(&settings.interfaces),
    };
    let has_daemon = settings.daemon.as_ref().is_some_and(|socket| socket.exists());
    let options = Options {
        reach,
        ports: settings.ports.clone(),
        has_datagrams: settings.driver != Some(Driver::Tcp),
        has_streams: matches!(settings.driver, None | Some(Driver::Tcp | Driver::Verbs)),
        may_bypass: !shuns_xdp && !has_rdma && (has_daemon || xdp::probe().is_ok()),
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

//! From the settings to a rank's RDMA ports, and what the user is told of that choice.

use super::network::Company;
use crate::{Driver, Error, Result, Settings};
use unisono_drivers::verbs::{DEVICES, Ports, Survey};

/// Opens the ports that a rank in a job of `ranks` is to use, if any, and adds to `notices`.
pub fn open_ports(
    company: Company<'_>,
    ranks: usize,
    settings: &Settings,
    notices: &mut Vec<String>,
) -> Result<Option<Ports>> {
    let is_required = match settings.driver {
        Some(Driver::Verbs) if company.has_neighbours || company.has_strangers => true,
        None if company.has_strangers && settings.is_fabric_trusted => false,
        None if company.has_strangers => {
            notices.extend(passing_over(settings));
            return Ok(None);
        }
        _ => return Ok(None),
    };
    match Ports::open(&settings.rdma, ranks) {
        Ok(ports) => {
            notices.extend(ports.shortfalls.iter().map(|it| format!("not using RDMA port {it}")));
            Ok(Some(ports))
        }
        Err(why) if is_required => {
            Err(Error::Join(format!("the verbs driver cannot be used: {why}")))
        }
        Err(why) => {
            notices.push(format!("not using verbs: {why}"));
            Ok(None)
        }
    }
}

/// The notice for a host with an active port. It names none, so that all hosts' are the same.
fn passing_over(settings: &Settings) -> Option<String> {
    // Most hosts are spared loading the library.
    std::fs::metadata(DEVICES).ok()?;
    Survey::take(&settings.rdma).ok()?.ports.first()?;
    let notice = "passing over an active RDMA device, as its traffic cannot be sealed: \
        to use it, set `--fabric trusted` (UNISONO_FABRIC=trusted) or `--driver verbs`";
    Some(notice.into())
}

//! `compare --net --gateway`: Unisono through a gateway, beside MPI through the same machine's kernel.

use super::contenders::{Contender, Stage, output_of, text};
use anyhow::Result;
use std::process::Command;

/// The ranks' hosts, the gateway between them, and two hosts with a link of their own.
pub const LAYOUT: &str = "h1,g/g,h2/d1,d2";
pub const DIRECT: &str = "Unisono, direct";
const ROUTING: &str = "ip netns exec g sh -c 'echo 1 > /proc/sys/net/ipv4/ip_forward'
    ip -n h1 route add 198.18.1.0/24 via 198.18.0.2
    ip -n h2 route add 198.18.0.0/24 via 198.18.1.2";

/// The flags for a cluster whose two networks have these drivers.
fn cluster_flags(stage: &Stage, [east, west]: [&str; 2]) -> Result<[String; 2]> {
    let path = stage.scratch.path().join(format!("{east}-{west}.toml"));
    let network = |name, driver, host| {
        format!("[[network]]\nname = '{name}'\ndriver = '{driver}'\nmachines = ['{host}', 'g']\n")
    };
    let networks = network("east", east, "h1") + &network("west", west, "h2");
    std::fs::write(&path, networks + "[gateways]\nmachines = ['g']\n")?;
    Ok(["--cluster".into(), text(path)])
}

/// Has the gateway's kernel route for the peers, and sends Unisono through its gateway instead.
pub fn reroute(stage: &Stage, contenders: &mut Vec<Contender>) -> Result<()> {
    output_of(Command::new("sh").args(["-ec", ROUTING]))?;
    let (mut direct, mut mixed) =
        (contenders[0].with_flags("direct", ""), contenders[0].with_flags("xdp to tcp", ""));
    direct.launcher.iter_mut().filter(|it| *it == "h1,h2").for_each(|it| *it = "d1,d2".into());
    mixed.launcher.extend(cluster_flags(stage, ["xdp", "tcp"])?);
    let flags = cluster_flags(stage, ["auto"; 2])?;
    for own in contenders.iter_mut().filter(|it| it.is_ours()) {
        own.launcher.extend(flags.clone());
    }
    contenders.splice(1..1, [direct, mixed]);
    Ok(())
}

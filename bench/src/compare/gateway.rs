//! `compare --net --gateway`: Unisono through a gateway, beside MPI through the same machine's kernel.

use super::contenders::{Contender, Stage, UNISONO, launched, output_of, text};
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
    contenders.retain(|it| !it.name.starts_with("Unisono,"));
    let (bench, flags) = (std::env::current_exe()?, cluster_flags(stage, ["auto"; 2])?);
    for own in contenders.iter_mut().filter(|it| it.name.starts_with(UNISONO)) {
        own.words.splice(2..2, flags.clone());
    }
    let mut direct = launched(stage, DIRECT, &bench, "", "samples")?;
    direct.words.iter_mut().filter(|word| *word == "h1,h2").for_each(|word| *word = "d1,d2".into());
    let mut mixed = launched(stage, "Unisono, xdp to tcp", &bench, "", "samples")?;
    mixed.words.splice(2..2, cluster_flags(stage, ["xdp", "tcp"])?);
    contenders.splice(1..1, [direct, mixed]);
    Ok(())
}

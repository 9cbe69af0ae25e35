//! MPI programs on two clusters with no IP route between them.

use crate::{PREFIX, build, is_able, limited, lines_of, scratch, source};

#[test]
fn programs_run_unchanged_across_a_gateway_from_xdp_to_tcp() {
    if !is_able("root", rustix::process::geteuid().is_root()) {
        return;
    }
    let site = scratch("site.toml");
    let networks = "[[network]]\nname = 'east'\ndriver = 'xdp'\nmachines = ['a1', 'a2', 'g']\n\
        [[network]]\nname = 'west'\ndriver = 'tcp'\nmachines = ['g', 'b1', 'b2']\n";
    std::fs::write(&site, format!("{networks}[gateways]\nmachines = ['g']")).unwrap();
    for program in ["messages", "groups"].map(build) {
        let mut job = limited(source("../../scripts/with-hosts"));
        job.args([
            "a1,a2,g/g,b1,b2",
            "sh",
            "-c",
            r#"exec "$0" -n 4 --rsh "$UNISONO_TEST_RSH" "$@""#,
        ]);
        job.arg(PREFIX.join("bin/mpiexec")).arg("--cluster").args([&site, &program]);
        assert_eq!(lines_of(&mut job), ["passed"; 4]);
    }
}

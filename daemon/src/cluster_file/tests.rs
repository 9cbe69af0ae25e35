use super::*;

const SITE: &str = r#"[[network]]
name = "east"
driver = "xdp"
machines = ["a1", "a2", "gw"]
[[network]]
name = "west"
machines = ["gw", "b1", "b2"]
[[node]]
machines = ["b1", "b2"]
[gateways]
machines = ["gw"]
"#;

fn file_of(networks: &[&str], gateways: &str) -> String {
    let list = |names: &str| format!("machines = {:?}\n", Vec::from_iter(names.split(' ')));
    let network =
        |(index, names): (usize, &&str)| format!("[[network]]\nname = 'n{index}'\n{}", list(names));
    format!(
        "{}[gateways]\n{}",
        String::from_iter(networks.iter().enumerate().map(network)),
        list(gateways)
    )
}

fn routes(file: &ClusterFile, from: &str, to: &str) -> Vec<String> {
    let atlas = &file.atlas;
    let routes = atlas.routes(atlas.find(from).unwrap(), atlas.find(to).unwrap());
    let names = |route: Vec<_>| {
        Vec::from_iter(route.into_iter().map(|it| &*atlas.machine(it).name)).join(" ")
    };
    routes.into_iter().map(names).collect()
}

#[test]
fn nodes_are_numbered_across_networks_and_a_gateway_is_none() {
    let file = ClusterFile::parse(SITE).unwrap();
    let nodes: Vec<_> = file.atlas.machines.iter().map(|it| (&*it.name, it.node)).collect();
    assert_eq!(
        nodes,
        [("a1", Some(0)), ("a2", Some(1)), ("gw", None), ("b1", Some(2)), ("b2", Some(2))]
    );
    assert_eq!(routes(&file, "a1", "b2"), ["gw"]);
    assert!(routes(&file, "a1", "a2").is_empty() && routes(&file, "gw", "b1").is_empty());
}

#[test]
fn a_file_reads_alike_however_it_was_saved() {
    let (directory, clean) =
        (tempfile::tempdir().unwrap(), format!("{:?}", ClusterFile::parse(SITE).unwrap()));
    let shouted =
        SITE.replace("machines", "Machines").replace("network", "NETWORK").replace("xdp", "XDP");
    let wide = format!("\u{feff}{SITE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in
        [format!("\u{feff}\n{}", SITE.replace('\n', "\r\n")).into_bytes(), shouted.into(), wide]
    {
        let path = directory.path().join("site.toml");
        std::fs::write(&path, bytes).unwrap();
        assert_eq!(format!("{:?}", ClusterFile::read(&path).unwrap()), clean);
    }
}

#[test]
fn each_fault_is_named_with_its_line() {
    let gateways = "[gateways]\nmachines = [\"gw\"]";
    for (before, after, expected) in [
        ("[\"b1\", \"b2\"]", "[\"b1\", \"b3\"]", "line 9: the machine \"b3\" is in no network"),
        ("[\"gw\"]", "[\"gx\"]", "line 11: the machine \"gx\" is in no network"),
        ("\"west\"", "\"East\"", "line 6: the network \"East\" is on line 2 already"),
        ("\"a2\"", "\"A1\"", "line 4: the network's machine \"A1\" is on line 4 already"),
        (
            gateways,
            "[[node]]\nmachines = ['b2']",
            "line 11: a node's machine \"b2\" is on line 9 already",
        ),
        (gateways, "", "line 6: the network \"west\" cannot be reached from \"east\": no chain"),
        (
            "[\"gw\"]",
            "['gw']\ncapacity = 3",
            "line 6: the network \"west\" cannot be reached from \"east\": no gateway has room for 4",
        ),
        ("[\"gw\"]", "['gw', 'a1']", "line 11: the gateway \"a1\" is in one network only"),
        ("\"xdp\"", "\"shm\"", "line 3: driver takes auto, xdp, udp, tcp or verbs, not \"shm\""),
        ("driver", "drivers", "line 3: \"drivers\" is none of name,"),
        ("\"a1\", \"a2\"", "'a1 a2'", "line 4: \"a1 a2\" is no host name"),
        ("\"a1\"", "'-oProxyCommand'", "line 4: \"-oProxyCommand\" is no host name"),
        ("[[node]]", "[[node]]\nname = 'a1'", "line 9: the node has the name of a machine"),
        ("[[node]]", "[[node]]\nslots = 0", "line 9: slots takes a number from 1"),
        ("name = \"west\"", "", "line 5: the network has no name"),
        ("\"west\"", "west", "line 6: "),
    ] {
        let error = ClusterFile::parse(&SITE.replacen(before, after, 1)).unwrap_err().to_string();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn pairs_share_the_gateways_and_each_has_the_other_as_its_backup() {
    let file = ClusterFile::parse(&file_of(&["a1 a2 g1 g2", "g1 g2 b1 b2"], "g1 g2")).unwrap();
    let mut both = [routes(&file, "a1", "b1"), routes(&file, "a1", "b2")];
    both.sort();
    assert_eq!(both, [["g1", "g2"], ["g2", "g1"]]);
}

#[test]
fn a_full_gateway_is_passed_by_and_a_machine_in_two_networks_forwards_nothing() {
    let networks = ["a1 a2 g1 g2 both", "g1 b1 both", "g2 g3", "g3 b1"];
    let text = file_of(&networks, "g1 g2 g3");
    let roomy = ClusterFile::parse(&text).unwrap();
    assert_eq!([routes(&roomy, "a1", "b1"), routes(&roomy, "a2", "b1")], [["g1", "g2 g3"]; 2]);
    assert_eq!(routes(&roomy, "b1", "a1"), ["g1", "g3 g2"]);
    let tight = ClusterFile::parse(&(text + "capacity = 1")).unwrap();
    let mut firsts = ["a1", "a2"].map(|from| routes(&tight, from, "b1").remove(0));
    firsts.sort();
    assert_eq!(firsts, ["g1", "g2 g3"]);
}

#[test]
fn in_random_sites_every_gateway_passes_a_packet_along_its_route() {
    let mut sound = 0;
    for mut rng in (0..300).map(fastrand::Rng::with_seed) {
        let mut networks: Vec<_> = (0..rng.usize(2..7)).map(|it| format!("m{it} w{it}")).collect();
        let gateways: Vec<_> = (0..rng.usize(1..12)).map(|it| format!("g{it}")).collect();
        for gateway in &gateways {
            let joined = rng.usize(2..4);
            let chosen = rng.choose_multiple(networks.iter_mut(), joined);
            chosen.into_iter().for_each(|network| *network += &format!(" {gateway}"));
        }
        let networks: Vec<_> = networks.iter().map(String::as_str).collect();
        let Ok(ClusterFile { atlas, .. }) =
            ClusterFile::parse(&file_of(&networks, &gateways.join(" ")))
        else {
            continue;
        };
        sound += u32::from(atlas.is_sound());
        for (from, to) in atlas.all().flat_map(|from| atlas.all().map(move |to| (from.0, to.0))) {
            let routes = atlas.routes(from, to);
            assert_eq!(routes.is_empty(), atlas.network_between(from, to).is_some());
            assert_eq!(HashSet::<_>::from_iter(routes.concat()).len(), routes.concat().len());
            for route in routes {
                let hops = [&[from], &route[..], &[to]].concat();
                assert!(hops.windows(2).all(|hop| atlas.network_between(hop[0], hop[1]).is_some()));
                assert!(
                    hops[1..]
                        .windows(2)
                        .all(|hop| atlas.next_after(hop[0], from, to) == Some(hop[1]))
                );
            }
        }
    }
    assert!(sound > 150, "{sound}");
}

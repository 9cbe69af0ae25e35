//! The formats that are text.

use crate::{Target, as_file};
use unisono::settings::{self, DEFINITIONS};
use unisono_daemon::decoders::{ClusterFile, Config, HostList, Hostfile};
use unisono_uapi::pmi::Request;

fn seeds(texts: &[&str]) -> Vec<Vec<u8>> {
    texts.iter().map(|&text| text.into()).collect()
}

pub const PMI_REPLY: Target = Target {
    name: "pmi_reply",
    run: |line| {
        let (table, key) = ("table", "key");
        let requests = [
            Request::Init,
            Request::TableName,
            Request::Put { table, key, value: &[] },
            Request::Barrier,
            Request::Get { table, key },
            Request::Finalize,
        ];
        let granted = requests.iter().filter(|request| request.read_reply(line).is_ok()).count();
        // The name goes into later requests, where it must stay one word.
        let name = Request::TableName.read_reply(line).unwrap_or_default();
        assert!(granted <= 1 && !name.iter().any(u8::is_ascii_whitespace));
        granted == 1
    },
    seeds: || {
        seeds(&[
            "cmd=response_to_init rc=0 pmi_version=1 pmi_subversion=1\n",
            "cmd=my_kvsname kvsname=kvs_7_0\n",
            "cmd=barrier_out\n",
            "cmd=get_result rc=0 msg=success value=AQIAAAAB_w\n",
        ])
    },
};

pub const HOSTFILE: Target = Target {
    name: "hostfile",
    run: |input| {
        let ranks = input.len() as u32 + 1;
        let listed = String::from_utf8_lossy(input).parse::<HostList>();
        let shares = [
            Hostfile::parse(input).and_then(|file| file.share(Some(ranks))),
            listed.and_then(|list| list.share(ranks)),
        ];
        for blocks in shares.iter().flatten() {
            assert!(blocks.iter().flat_map(|(_, block)| block.clone()).eq(0..ranks));
            for (name, _) in blocks {
                let is_active = |it: char| it.is_whitespace() || "$`;|&<>()'\"\\*?".contains(it);
                assert!(!name.is_empty() && !name.starts_with('-') && !name.contains(is_active));
            }
        }
        shares.iter().any(Result::is_ok)
    },
    seeds: || {
        seeds(&[
            "\u{feff}# rack\r\na slots=2 max_slots=4\r\nme@b:3 // c\r\nA\r\nc user=you\r\n",
            "[2001:db8::1]:2\nfe80::1%eth0 4\n",
            "a:1,b,::1",
        ])
    },
};

pub const CLUSTER_FILE: Target = Target {
    name: "cluster_file",
    run: |input| {
        let Ok(ClusterFile { atlas, .. }) = ClusterFile::parse(&String::from_utf8_lossy(input))
        else {
            return false;
        };
        assert!(atlas.is_sound());
        for (from, to) in atlas.all().flat_map(|from| atlas.all().map(move |to| (from.0, to.0))) {
            assert_eq!(
                atlas.routes(from, to).is_empty(),
                atlas.network_between(from, to).is_some()
            );
        }
        true
    },
    seeds: || {
        seeds(&["[[network]]\nname = 'e'\ndriver = 'xdp'\nslots = 2\nmachines = ['a', 'g', 'h']\n\
            [[network]]\nname = 'w'\ninterface = 'e1'\nmachines = ['g', 'h', 'b', 'c']\n\
            [[network]]\nname = 'c'\ncontrol = true\ninterface = 'e0'\nmachines = ['a', 'b']\n\
            [[node]]\nname = 'n'\nmachines = ['b', 'c']\n[gateways]\nmachines = ['g', 'h']\ncapacity = 9\n"])
    },
};

pub const FLOWS: Target = Target {
    name: "flows",
    run: |input| unisono_plan::Traffic::read(&String::from_utf8_lossy(input)).is_ok(),
    seeds: || seeds(&["from,to,rate\r\na,b,1.5\r\n\"b\",c,2e3\r\n", ";a;b\na;0;1,5\nb;2;0\n"]),
};

pub const TASK_FILE: Target = Target {
    name: "task_file",
    run: |input| unisono_board::file::parse(&String::from_utf8_lossy(input), "task").is_ok(),
    seeds: || seeds(&[include_str!("../../daemon/board/samples/primes.toml")]),
};

pub const SETTINGS_FILE: Target = Target {
    name: "settings_file",
    run: |input| as_file(input, |path| settings::read_file(path).is_ok()),
    seeds: || {
        let line = |setting: &settings::Definition| {
            format!("{} = {:?}\n", setting.name, setting.values.split('|').next().unwrap())
        };
        let defaults: String = DEFINITIONS.iter().map(line).collect();
        seeds(&[&defaults, "seal = false\nspin_us = 1_000 # short\nports = '7000-7010'\n"])
    },
};

pub const DAEMON_CONFIG: Target = Target {
    name: "daemon_config",
    // The text alone, as reading the file would go on to open whatever key file the input names.
    run: |input| {
        let Ok(config) = toml::from_slice::<Config>(input) else { return false };
        // What `--check` prints must serve as the file.
        let shown = toml::to_string(&config).unwrap();
        assert_eq!(toml::to_string(&toml::from_str::<Config>(&shown).unwrap()).unwrap(), shown);
        true
    },
    seeds: || {
        seeds(&["name = 'a'\nsocket = '/run/d.sock'\nxdp-group = 0\nmetrics = '[::1]:9000'\n\
            [quota]\nconnections = 4\nqueues = 2\n\
            [cluster]\nkey-file = 'key'\nseeds = ['b', 'c:7', '[::1]:8']\naddress = '192.0.2.1'\n\
            [interface.eth0]\nbusy-poll = true\nqueues = [1, 2]\n"])
    },
};

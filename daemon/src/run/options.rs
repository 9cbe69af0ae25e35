//! The command line of `unisono run`.

use super::host_list::{Block, HostList, Hostfile, parse_placement};
use super::placement::{Binding, Place};
use crate::cluster_file::ClusterFile;
use crate::text_file;
use anyhow::{Context, Result};
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use unisono::settings::{
    self, DEFINITIONS, Definition, FILE_VARIABLE, RESUME_VARIABLE, Resume, Settings,
};
use unisono_uapi::MAX_RANKS;

#[derive(Args)]
pub struct Options {
    /// The number of ranks [default: the slots of the hostfile or cluster file]
    #[arg(short = 'n', long, required_unless_present_any = ["hostfile", "cluster", "placement"], value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_RANKS)))]
    ranks: Option<u32>,
    /// Hosts that share the ranks in equal blocks; HOST:N gives one exactly N [default: this host]
    #[arg(long, value_name = "A,B,...")]
    hosts: Option<HostList>,
    /// Read the hosts from a file in the form of Open MPI, MPICH or PBS
    #[arg(long, alias = "machinefile", value_name = "FILE", conflicts_with = "hosts")]
    hostfile: Option<PathBuf>,
    /// Read each rank's host from a file with a line for each rank, as `unisono plan` writes it
    #[arg(long, value_name = "FILE", conflicts_with_all = ["hosts", "hostfile"])]
    placement: Option<PathBuf>,
    /// Read the networks, nodes and gateways from a TOML file; its nodes are the default hosts
    #[arg(long, value_name = "FILE")]
    pub cluster: Option<PathBuf>,
    /// Write the bytes a second that each rank sent to each other as CSV, for `unisono plan`
    #[arg(long, value_name = "FILE")]
    pub record_traffic: Option<PathBuf>,
    /// The remote shell, called as CMD HOST COMMAND [default: ssh]
    #[arg(long, value_name = "CMD")]
    pub rsh: Option<String>,
    /// Pin each rank to a CPU if there are enough, to a whole core, last-level cache or NUMA node,
    /// to nothing, or to CPUs such as 0,4-7 taken in turn
    #[arg(long, value_name = "auto|core|cache|numa|none|CPUS", default_value = "auto")]
    pub bind: Binding,
    /// Where a host's ranks go [default: core, or what they are bound to]
    #[arg(long, value_name = "WHERE", ignore_case = true)]
    pub place: Option<Place>,
    /// Give the ranks a variable, with this value or the launcher's own
    #[arg(short = 'x', long = "env", value_name = "NAME[=VALUE]")]
    pub variables: Vec<String>,
    /// Read settings from a TOML file [default: $UNISONO_CONFIG]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// When a rank or a host fails, let the others run on; the status is still the first failure's
    #[arg(long)]
    pub keep_going: bool,
    /// Resume from the last whole checkpoint, if there is one, and launch the job again when a
    /// rank or a host fails
    #[arg(long, conflicts_with = "keep_going")]
    pub restart: bool,
    /// How often --restart launches it again
    #[arg(long, value_name = "N", default_value_t = 3, requires = "restart")]
    pub max_restarts: u32,
    /// Do not show the pinning
    #[arg(short, long)]
    pub quiet: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
    #[command(flatten)]
    settings: SettingFlags,
}

/// A flag for each of the library's settings.
struct SettingFlags(Vec<(&'static Definition, String)>);

impl Args for SettingFlags {
    fn augment_args(command: Command) -> Command {
        command.args(DEFINITIONS.iter().map(|setting| {
            let help = format!("{} [env: {}]", setting.help, setting.variable());
            Arg::new(setting.name)
                .long(setting.name)
                .value_name(setting.values)
                .help(help)
                .help_heading("Settings (the first value is the default)")
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for SettingFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |setting: &'static Definition| {
            Some((setting, matches.get_one::<String>(setting.name)?.clone()))
        };
        Ok(Self(DEFINITIONS.iter().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

impl Options {
    /// The flag by which the user has named the hosts, if any.
    pub fn host_flag(&self) -> Option<&'static str> {
        let flags = [
            ("--hosts", self.hosts.is_some()),
            ("--hostfile", self.hostfile.is_some()),
            ("--placement", self.placement.is_some()),
        ];
        flags.into_iter().find_map(|(flag, is_given)| is_given.then_some(flag))
    }

    /// Each host that gets ranks, with its block of them.
    pub fn blocks(&self, cluster: Option<&ClusterFile>) -> Result<Vec<Block>> {
        let ranks = || self.ranks.context("-n is missing, and no file gives slots");
        if let Some(path) = &self.hostfile {
            let read = || Hostfile::parse(&text_file::read_bytes(path)?)?.share(self.ranks);
            read().with_context(|| path.display().to_string())
        } else if let Some(path) = &self.placement {
            let read = || {
                let blocks = parse_placement(&text_file::read(path)?)?;
                let placed = blocks.iter().map(|(_, block)| block.len() as u32).sum();
                let asked = self.ranks.unwrap_or(placed);
                anyhow::ensure!(
                    placed == asked,
                    "it places {placed} ranks, and -n asks for {asked}"
                );
                Ok(blocks)
            };
            read().with_context(|| path.display().to_string())
        } else if let Some(hosts) = &self.hosts {
            hosts.share(ranks()?)
        } else if let Some(cluster) = cluster {
            let workers = cluster.workers();
            let named =
                workers.iter().map(|&(id, slots)| (cluster.atlas.machine(id).name.clone(), slots));
            match workers.iter().any(|(_, slots)| slots.is_some()) {
                true => Hostfile::of(named.map(|(name, slots)| (name, slots.unwrap_or(1))))
                    .share(self.ranks),
                false => HostList::of(named.map(|(name, _)| name)).share(ranks()?),
            }
        } else {
            Ok(vec![("localhost".into(), (0..ranks()?).collect())])
        }
    }

    /// The settings, and the variables for every rank. The settings are checked here, once, and passed on as
    /// variables, so that no other host needs the file.
    pub fn environment(&self) -> Result<(Settings, Vec<(OsString, OsString)>)> {
        let set = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty());
        let mut variables = BTreeMap::<String, OsString>::new();
        if let Some(path) = self.config.clone().or_else(|| set(FILE_VARIABLE).map(Into::into)) {
            let entries = settings::read_file(&path)?;
            variables.extend(
                entries.into_iter().map(|(setting, value)| (setting.variable(), value.into())),
            );
        }
        variables.extend(
            DEFINITIONS
                .iter()
                .filter_map(|setting| Some((setting.variable(), set(&setting.variable())?))),
        );
        for variable in &self.variables {
            let (name, value) = match variable.split_once('=') {
                Some((name, value)) => (name, Some(value.into())),
                None => (variable.as_str(), std::env::var_os(variable)),
            };
            anyhow::ensure!(!name.is_empty(), "-x {variable}: the variable has no name");
            variables.insert(
                name.into(),
                value.with_context(|| format!("-x {name}: the variable is not set"))?,
            );
        }
        let mut checked = Settings::default();
        for (setting, value) in &self.settings.0 {
            setting.apply(&mut checked, value, format_args!("--{}", setting.name))?;
            variables.insert(setting.variable(), value.into());
        }
        for setting in DEFINITIONS {
            if let Some(value) = variables.get(&setting.variable()) {
                setting.apply(&mut checked, &value.to_string_lossy(), setting.variable())?;
            }
        }
        if self.restart && checked.resume == Resume::Never {
            variables.insert(RESUME_VARIABLE.into(), "on".into());
        }
        variables.insert(FILE_VARIABLE.into(), OsString::new());
        Ok((checked, variables.into_iter().map(|(name, value)| (name.into(), value)).collect()))
    }
}

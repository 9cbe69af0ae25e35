//! Finding the libraries to compare, and the command that runs each with its best settings.

use super::mpi_only::{on_unisono, through_python};
use crate::task::Interface;
use anyhow::{Context, Result, ensure};
use std::path::{Path, PathBuf};
use std::process::Command;

pub const UNISONO: &str = "Unisono";
pub const ICEORYX2: &str = "iceoryx2";
/// What the name of a contender that runs Python has in it.
pub const MPI4PY: &str = "mpi4py";
const SOURCES: [(&str, &str); 6] = [
    ("halo.c", include_str!("../../../userlib/mpi/examples/halo.c")),
    ("service.c", include_str!("../../../userlib/mpi/examples/service.c")),
    ("mpi.c", include_str!("mpi.c")),
    ("line.c", include_str!("line.c")),
    ("groups.c", include_str!("groups.c")),
    ("segments.c", include_str!("segments.c")),
];
/// What makes each peer give way when ranks or threads share a core.
pub const YIELDING: [(&str, &str); 4] = [
    ("OMPI_MCA_mpi_yield_when_idle", "1"),
    ("I_MPI_THREAD_YIELD", "2"),
    ("I_MPI_SPIN_COUNT", "1"),
    ("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1"),
];

/// Where the ranks run.
pub struct Stage {
    /// The ranks take these in turn.
    pub cpus: [usize; 2],
    pub ranks: u32,
    /// The remote shell to the test hosts, for a run across the link.
    pub rsh: Option<String>,
    pub scratch: tempfile::TempDir,
}

impl Stage {
    fn hosts(&self) -> String {
        (1..=self.ranks).map(|host| format!("h{host}")).collect::<Vec<_>>().join(",")
    }

    /// What the C and Python programs pin their ranks by.
    pub fn cpu_list(&self) -> String {
        format!("{} {}", self.cpus[0], self.cpus[1])
    }

    fn shares_cores(&self) -> bool {
        self.ranks as usize > self.cpus.len()
    }
}

#[derive(Clone)]
pub struct Contender {
    pub name: String,
    pub interface: Interface,
    pub launcher: Vec<String>,
    /// What that starts, up to its tasks.
    pub program: Vec<String>,
    /// The folder that has the examples, if they are built.
    pub examples: Option<PathBuf>,
    pub environment: Vec<(&'static str, String)>,
}

impl Contender {
    pub fn is_ours(&self) -> bool {
        self.name.starts_with(UNISONO)
    }

    /// One of ours, with further flags for `unisono run`, which `variant` describes.
    pub fn with_flags(&self, variant: &str, flags: &str) -> Self {
        let launcher = [self.launcher.clone(), words(flags)].concat();
        Self { name: format!("{}, {variant}", self.name), launcher, ..self.clone() }
    }
}

/// Whether `library` is a peer that `ours` is measured against. Python is compared with Python.
pub fn is_rival(library: &str, ours: &str) -> bool {
    library != crate::summary::FLOOR
        && !library.starts_with(UNISONO)
        && library.contains(MPI4PY) == ours.contains(MPI4PY)
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(Into::into).collect()
}

pub fn text(path: impl AsRef<Path>) -> String {
    path.as_ref().display().to_string()
}

/// Where `scripts/peers` installs.
fn peers_directory() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from);
    let cache = variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    variable("UNISONO_PEERS").or(cache.map(|cache| cache.join("unisono/peers")))
}

/// Unisono first, then every peer found. `skip` hears of each MPI that cannot be used.
pub fn find(stage: &Stage, mut skip: impl FnMut(&Path, anyhow::Error)) -> Result<Vec<Contender>> {
    for (name, source) in SOURCES {
        std::fs::write(stage.scratch.path().join(name), source)?;
    }
    let bench = std::env::current_exe()?;
    let own = |name, interface, how: &str| launched(stage, name, interface, &bench, how);
    let examples = Some(bench.with_file_name("examples")).filter(|it| it.join("halo").is_file());
    let mut contenders = vec![
        Contender { examples, ..own(UNISONO, Interface::Rust, "samples rust")? },
        own("Unisono async", Interface::Async, "samples async")?,
    ];
    let peers = peers_directory().unwrap_or_default();
    match on_unisono(stage, &peers) {
        Ok(found) => contenders.extend(found),
        Err(error) => skip(&bench, error),
    }
    let iceoryx2 = peers.join("iceoryx2/bin/unisono-bench");
    if iceoryx2.is_file() && stage.rsh.is_none() {
        contenders.push(launched(stage, ICEORYX2, Interface::Rust, &iceoryx2, "iceoryx2")?);
    }
    let mut installed: Vec<_> = std::fs::read_dir(&peers)
        .into_iter()
        .flatten()
        .flatten()
        .map(|it| it.path().join("bin"))
        .collect();
    installed.sort();
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut seen = Vec::new();
    for (index, bin) in installed.iter().cloned().chain(std::env::split_paths(&path)).enumerate() {
        let Ok(real) = bin.join("mpirun").canonicalize() else { continue };
        if !seen.contains(&real) {
            seen.push(real);
            match mpi(stage, &bin, index, index < installed.len()) {
                Ok(found) => {
                    let (mpi4py, lib) = (peers.join("mpi4py/native"), bin.with_file_name("lib"));
                    for way in found {
                        let python = through_python(&way, stage, &mpi4py, &lib)?;
                        contenders.extend([way].into_iter().chain(python));
                    }
                }
                Err(error) => skip(&bin, error),
            }
        }
    }
    Ok(contenders)
}

/// A contender that `unisono run` starts.
pub fn launched(
    stage: &Stage,
    name: &str,
    interface: Interface,
    program: &Path,
    arguments: &str,
) -> Result<Contender> {
    let launcher = std::env::current_exe()?.with_file_name("unisono");
    ensure!(launcher.is_file(), "{} is missing: build the whole workspace", launcher.display());
    let [first, second] = stage.cpus;
    let mut command = vec![text(launcher)];
    command.extend(words(&format!("run -q -n {} --bind {first},{second}", stage.ranks)));
    command.extend(
        stage.rsh.iter().flat_map(|rsh| words(&format!("--hosts {} --rsh {rsh}", stage.hosts()))),
    );
    let program = [vec![text(program)], words(arguments)].concat();
    Ok(Contender {
        name: name.into(),
        interface,
        launcher: command,
        program,
        examples: None,
        environment: vec![],
    })
}

pub fn output_of(command: &mut Command) -> Result<String> {
    let output =
        command.output().with_context(|| format!("running {}", command.get_program().display()))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Compiles the C programs into a new folder of that name, and returns it.
pub fn compile(stage: &Stage, name: &str, compiler: &Path, flags: &[String]) -> Result<PathBuf> {
    let folder = stage.scratch.path().join(name);
    std::fs::create_dir(&folder)?;
    for program in ["mpi", "halo", "service"] {
        let mut compile = Command::new(compiler);
        compile.args(["-O3", "-pthread", &format!("../{program}.c"), "-o", program]).args(flags);
        output_of(compile.current_dir(&folder))?;
    }
    Ok(folder)
}

/// The MPI whose commands are in `bin`, once for each of its ways to run.
fn mpi(stage: &Stage, bin: &Path, index: usize, is_ours: bool) -> Result<Vec<Contender>> {
    let prefix = bin.parent().context("it has no prefix")?;
    let lib = text(prefix.join("lib"));
    let mut base = vec![
        ("PATH", format!("{}:{}", text(bin), std::env::var("PATH").unwrap_or_default())),
        ("I_MPI_ROOT", text(prefix)),
    ];
    base.extend(
        YIELDING.iter().filter(|_| stage.shares_cores()).map(|&(name, value)| (name, value.into())),
    );
    // The packaged wrappers ask for compilers of their own.
    let (compiler, flags) = match is_ours {
        true => (
            "cc".into(),
            [
                format!("-I{}", text(prefix.join("include"))),
                format!("-L{lib}"),
                format!("-Wl,-rpath,{lib}"),
                "-lmpi".into(),
            ]
            .into(),
        ),
        false => (bin.join("mpicc"), Vec::new()),
    };
    let programs = compile(stage, &index.to_string(), &compiler, &flags)?;

    let about = output_of(Command::new(bin.join("mpirun")).arg("--version").envs(base.clone()))?;
    let is_version =
        |word: &&str| word.starts_with(|first: char| first.is_ascii_digit()) && word.contains('.');
    let version = about.split_whitespace().find(is_version).unwrap_or_default();
    let way = |name: &str, flags: String, environment: Vec<(&'static str, String)>| Contender {
        name: format!("{name} {version}"),
        interface: Interface::Mpi,
        launcher: [vec![text(bin.join("mpirun"))], words(&format!("-n {} {flags}", stage.ranks))]
            .concat(),
        program: [vec![text(programs.join("mpi"))], words(&stage.cpu_list())].concat(),
        examples: Some(programs.clone()),
        environment: [base.clone(), environment].concat(),
    };
    let hydra_hosts = stage
        .rsh
        .as_ref()
        .map(|rsh| format!("-hosts {} -ppn 1 -launcher ssh -launcher-exec {rsh}", stage.hosts()));
    Ok(if about.contains("Open MPI") || about.contains("OpenRTE") {
        let (placing, own, ucx) = match &stage.rsh {
            None if stage.shares_cores() => ("--oversubscribe --bind-to none".into(), "sm", "sm"),
            None => ("--bind-to core".into(), "sm", "sm"),
            Some(rsh) => (
                format!("--host {} --bind-to none --mca plm_rsh_agent {rsh}", stage.hosts()),
                "tcp",
                "tcp",
            ),
        };

        let common = format!("--allow-run-as-root {placing} --mca pml");
        vec![
            way("Open MPI", format!("{common} ob1 --mca btl self,{own}"), Vec::new()),
            way(
                "Open MPI+UCX",
                format!(
                    "{common} ucx --mca osc ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=self,{ucx}"
                ),
                Vec::new(),
            ),
        ]
    } else if about.contains("Intel") {
        let environment = match hydra_hosts {
            None => vec![("I_MPI_FABRICS", "shm".into())],
            Some(_) => vec![
                ("I_MPI_FABRICS", "ofi".into()),
                ("FI_PROVIDER", "tcp".into()),
                ("FI_PROVIDER_PATH", lib.clone()),
                ("LD_LIBRARY_PATH", lib),
            ],
        };

        vec![way("Intel MPI", hydra_hosts.unwrap_or_default(), environment)]
    } else {
        // MPICH sees through network namespaces, and would use shared memory.
        let apart = [("MPIR_CVAR_NOLOCAL", "1"), ("UCX_TLS", "self,tcp"), ("FI_PROVIDER", "tcp")];
        let environment = apart
            .iter()
            .filter(|_| hydra_hosts.is_some())
            .map(|&(name, value)| (name, value.into()))
            .collect();

        ensure!(
            hydra_hosts.is_some() || !stage.shares_cores(),
            "on one host it does not yield a shared core"
        );
        vec![way("MPICH", hydra_hosts.unwrap_or("-bind-to core".into()), environment)]
    })
}

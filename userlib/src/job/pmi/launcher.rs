//! Telling from the environment which launcher, if any, started this process.

use std::os::fd::RawFd;
use unisono_uapi::{MAX_RANKS, Rank};

/// A launcher's offer of PMI.
#[derive(Debug, PartialEq, Eq)]
pub struct Offer {
    pub descriptor: RawFd,
    pub rank: Rank,
    pub size: u32,
}

const USE_ANOTHER: &str = "start it with `unisono run`, `srun --mpi=pmi2` or MPICH's `mpiexec`";

/// Launchers that offer no PMI descriptor: a variable that shows each, its name, and the fix.
/// One launcher often runs inside another, so the more specific come first.
const FOREIGN: &[(&str, &str, &str)] = &[
    ("PMI_PORT", "a launcher that serves PMI on a TCP port", "leave out `-pmi-port`"),
    ("MV2_COMM_WORLD_SIZE", "MVAPICH's mpirun_rsh", USE_ANOTHER),
    ("JSM_NAMESPACE_SIZE", "jsrun", USE_ANOTHER),
    ("PALS_RANKID", "Cray PALS", USE_ANOTHER),
    ("ALPS_APP_PE", "aprun", USE_ANOTHER),
    ("TORCHELASTIC_RUN_ID", "torchrun", USE_ANOTHER),
    ("FLUX_JOB_SIZE", "Flux without its simple PMI", "add `-o pmi=simple`"),
    ("SLURM_STEP_NUM_TASKS", "srun without its pmi2 plugin", "use `srun --mpi=pmi2`"),
    ("PMIX_RANK", "a PMIx launcher", USE_ANOTHER),
    ("PMI_SIZE", "a launcher that passed no PMI_FD", USE_ANOTHER),
];

/// The offer, `None` for a process that is by itself, or why it cannot join the others.
pub fn detect(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Offer>, String> {
    let refuse = |name, launcher, fix| {
        Err(format!(
            "{name} shows that {launcher} started this program, and Unisono cannot find the other ranks through it: {fix}"
        ))
    };
    // Open MPI starts its daemons through srun, whose PMI variables then reach the ranks.
    match variable("OMPI_COMM_WORLD_SIZE").as_deref() {
        Some("1") => return Ok(None),
        Some(_) => return refuse("OMPI_COMM_WORLD_SIZE", "Open MPI's mpirun", USE_ANOTHER),
        None => {}
    }
    if variable("PMI_FD").is_some() {
        let number = |name: &str, range: std::ops::Range<u32>| {
            let text = variable(name).unwrap_or_default();
            text.parse().ok().filter(|number| range.contains(number)).ok_or_else(|| {
                format!(
                    "{name} is {text:?}, not a number from {} to {}",
                    range.start,
                    range.end - 1
                )
            })
        };
        let size = number("PMI_SIZE", 1..MAX_RANKS + 1)?;
        let rank = Rank(number("PMI_RANK", 0..size)?);
        let descriptor = number("PMI_FD", 0..RawFd::MAX as u32)? as RawFd;
        return Ok((size > 1).then_some(Offer { descriptor, rank, size }));
    }
    match FOREIGN.iter().find_map(|foreign| Some((foreign, variable(foreign.0)?))) {
        None => Ok(None),
        Some(((name, ..), value)) if value == "1" && is_size(name) => Ok(None),
        Some((&(name, launcher, fix), _)) => refuse(name, launcher, fix),
    }
}

fn is_size(variable: &str) -> bool {
    variable.ends_with("_SIZE") || variable.ends_with("_TASKS")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect_in(environment: &str) -> Result<Option<Offer>, String> {
        let pairs = || environment.split(' ').filter_map(|pair| pair.split_once('='));
        detect(|name| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
    }

    #[test]
    fn one_task_or_a_batch_script_is_a_job_by_itself() {
        for environment in [
            "",
            "SLURM_JOB_ID=4 SLURM_NTASKS=8",
            "SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0",
            "OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0",
            "PMI_FD=5 PMI_RANK=0 PMI_SIZE=1",
        ] {
            assert_eq!(detect_in(environment), Ok(None), "{environment}");
        }
    }

    #[test]
    fn hydra_inside_slurm_is_hydra() {
        let offer = detect_in("SLURM_STEP_NUM_TASKS=2 PMI_FD=6 PMI_RANK=3 PMI_SIZE=4");
        assert_eq!(offer, Ok(Some(Offer { descriptor: 6, rank: Rank(3), size: 4 })));
    }

    #[test]
    fn any_other_launcher_is_named_with_the_fix() {
        for (environment, message) in [
            ("SLURM_STEP_NUM_TASKS=2 PMIX_RANK=0", "use `srun --mpi=pmi2`"),
            ("OMPI_COMM_WORLD_SIZE=4 PMI_FD=6 PMI_RANK=0 PMI_SIZE=2", "Open MPI's mpirun"),
            ("PMIX_RANK=1", "a PMIx launcher"),
            ("PMI_PORT=h1:4000 SLURM_STEP_NUM_TASKS=1", "leave out `-pmi-port`"),
            ("PMI_FD=6 PMI_RANK=2 PMI_SIZE=2", "PMI_RANK is \"2\", not a number from 0 to 1"),
            ("PMI_FD=-1 PMI_RANK=0 PMI_SIZE=2", "PMI_FD is \"-1\""),
        ] {
            assert!(detect_in(environment).unwrap_err().contains(message), "{environment}");
        }
    }
}

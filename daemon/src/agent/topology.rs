//! What an agent reports of its host: the CPUs it may use, what they share, and the NICs near them.

use anyhow::Result;
use rustix::thread::CpuSet;
use unisono_uapi::launch::{Cpu, Site};

/// Looking for NICs walks the PCI bus, which a job on one host is spared.
///
/// # Safety
/// The process must have no other thread, as this changes the environment for a moment.
pub unsafe fn survey(wants_nics: bool) -> Result<Site> {
    let allowed = rustix::thread::sched_getaffinity(None)?;
    let allowed = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    let mut site = Site {
        host: unisono_drivers::unix::this_host()?,
        cpus: allowed.map(|number| Cpu { number, core: number, cache: 0, node: 0 }).collect(),
        nics: Vec::new(),
        no_topology: None,
    };
    // Loading hwloc's plugins, with the GPU libraries behind them, would double a job's start-up.
    const PLUGINS: &str = "HWLOC_PLUGINS_PATH";
    let plugins = std::env::var_os(PLUGINS);
    // SAFETY: the caller's promise. hwloc starts no thread.
    unsafe {
        std::env::set_var(PLUGINS, "");
        site.no_topology = hwloc::refine(&mut site, wants_nics).err().map(|why| format!("{why:#}"));
        match plugins {
            Some(path) => std::env::set_var(PLUGINS, path),
            None => std::env::remove_var(PLUGINS),
        }
    }
    Ok(site)
}

#[cfg(not(feature = "hwloc"))]
mod hwloc {
    pub fn refine(_: &mut super::Site, _: bool) -> anyhow::Result<()> {
        anyhow::bail!("its `unisono` was built without `--features hwloc`")
    }
}

#[cfg(feature = "hwloc")]
mod hwloc {
    use anyhow::{Context, Result};
    use hwlocality::Topology;
    use hwlocality::object::TopologyObject;
    use hwlocality::object::attributes::ObjectAttributes;
    use hwlocality::object::types::{OSDeviceType, ObjectType};
    use hwlocality::topology::builder::{BuildFlags, TopologyBuilder, TypeFilter};
    use unisono_uapi::launch::{Cpu, Nic, Site};

    pub fn refine(site: &mut Site, wants_nics: bool) -> Result<()> {
        let topology = builder(wants_nics)?.build().context("hwloc cannot read the machine")?;
        site.cpus = locate(&topology, &site.cpus)?;
        site.nics = nics(&topology).filter(|nic| is_up(&nic.name)).collect();
        Ok(())
    }

    fn builder(wants_nics: bool) -> Result<TopologyBuilder> {
        // Agents in different cgroups of one machine must give a core the same name.
        let mut builder = Topology::builder().with_flags(BuildFlags::INCLUDE_DISALLOWED)?;
        if wants_nics {
            builder = builder.with_io_type_filter(TypeFilter::KeepImportant)?;
        }
        // The kernel's own tables say enough, where this source would run on each CPU in turn.
        if cfg!(target_arch = "x86_64") {
            builder = builder.without_component("x86")?;
        }
        Ok(builder)
    }

    fn cpus_of(object: &TopologyObject) -> Vec<usize> {
        object.cpuset().map(|set| set.iter_set().map(usize::from).collect()).unwrap_or_default()
    }

    fn locate(topology: &Topology, cpus: &[Cpu]) -> Result<Vec<Cpu>> {
        let locate = |&Cpu { number, .. }: &Cpu| {
            let thread = topology.pu_with_os_index(number);
            let thread = thread.with_context(|| format!("hwloc does not know CPU {number}"))?;
            let outermost = |is_kind: fn(ObjectType) -> bool| {
                let holder = thread.ancestors().filter(|it| is_kind(it.object_type())).last()?;
                Some(usize::from(holder.cpuset()?.first_set()?))
            };
            Ok(Cpu {
                number,
                core: outermost(|kind| kind == ObjectType::Core).unwrap_or(number),
                cache: outermost(ObjectType::is_cpu_data_cache)
                    .or_else(|| outermost(|kind| kind == ObjectType::Package))
                    .unwrap_or(0),
                node: thread.nodeset().and_then(|nodes| nodes.first_set()).map_or(0, usize::from),
            })
        };
        cpus.iter().map(locate).collect()
    }

    fn nics(topology: &Topology) -> impl Iterator<Item = Nic> {
        topology.os_devices().filter_map(|device| {
            let ObjectAttributes::OSDevice(attributes) = device.attributes()? else { return None };
            let name = device.name()?.to_string_lossy().into();
            let cpus = cpus_of(device.first_non_io_ancestor()?);
            (attributes.device_type() == OSDeviceType::Network).then_some(Nic { name, cpus })
        })
    }

    /// Some drivers never say "up", only "unknown".
    fn is_up(interface: &str) -> bool {
        std::fs::read_to_string(format!("/sys/class/net/{interface}/operstate"))
            .is_ok_and(|state| matches!(state.trim(), "up" | "unknown"))
    }

    #[cfg(test)]
    mod tests {
        use super::*;

        #[test]
        fn each_cpu_is_given_its_core_cache_and_node() {
            // As on most servers, the second threads are numbered after all the first.
            let shape = "package:2 [numa] l3:2 l2:2 core:1 pu:2(indexes=2*8:1*2)";
            let topology = builder(false).unwrap().from_synthetic(shape).unwrap().build().unwrap();
            let flat = |number| Cpu { number, core: number, cache: 0, node: 0 };
            let found = locate(&topology, &[3, 11, 13].map(flat)).unwrap();
            let found: Vec<_> = found.iter().map(|cpu| (cpu.core, cpu.cache, cpu.node)).collect();
            assert_eq!(found, [(3, 2, 0), (3, 2, 0), (5, 4, 1)]);
            assert!(locate(&topology, &[flat(16)]).is_err());
        }

        #[test]
        fn a_nic_is_near_the_cpus_of_its_package() {
            let sets = |mask| {
                ["cpuset", "complete_cpuset", "nodeset", "complete_nodeset"]
                    .map(|name| format!(r#"{name}="0x{mask}""#))
                    .join(" ")
            };
            let package = |index: u32, devices| {
                let place = format!(r#"os_index="{index}" {}"#, sets(1 << index));
                format!(
                    r#"<object type="Package" {place}>
                    <object type="NUMANode" {place}/><object type="PU" {place}/>{devices}</object>"#
                )
            };
            let devices = r#"<object type="OSDev" name="sda" osdev_type="0"/>
                <object type="OSDev" name="ib0" osdev_type="2"/>"#;
            let xml = format!(
                r#"<topology version="2.0"><object type="Machine" {}>{}{}</object></topology>"#,
                sets(3),
                package(0, ""),
                package(1, devices)
            );
            let topology = builder(true).unwrap().from_xml(&xml).unwrap().build().unwrap();
            let found: Vec<_> = nics(&topology).map(|nic| (nic.name, nic.cpus)).collect();
            assert_eq!(found, [("ib0".into(), vec![1])]);
        }
    }
}

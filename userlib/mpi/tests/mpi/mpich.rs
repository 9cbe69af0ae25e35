//! Comparisons with MPICH: its header, its compiler wrapper, and its results.

use crate::*;
use std::collections::{BTreeMap, BTreeSet};

/// The standard has these, and MPICH's header lacks them.
const NOT_IN_MPICH: [&str; 2] = ["MPI_Precv_init_c", "MPI_Psend_init_c"];

/// The words of a preprocessed header that begin as MPI's names do, each with the character after it.
fn names_in(header: &Path) -> BTreeMap<String, char> {
    let text = text_of(Command::new("cc").args(["-E", "-P", "-dD"]).arg(header));
    let mut names = BTreeMap::new();
    for word in text.split_inclusive(|it: char| !it.is_alphanumeric() && it != '_') {
        let (name, after) = word.split_at(word.len() - 1);
        if ["MPI_", "PMPI_", "MPIX_TYPECLASS"].iter().any(|start| name.starts_with(start)) {
            names.entry(name.to_owned()).or_insert(after.chars().next().unwrap());
        }
    }
    // Include guards, struct tags, helper macros and fields.
    let is_private = |name: &str| {
        ["MPI_H_ABI", "MPI_SOURCE", "MPI_TAG", "MPI_ERROR", "MPI_internal"].contains(&name)
            || name.ends_with("_t")
            || name.starts_with("MPI_ABI_") && !name.ends_with("VERSION")
    };
    names.retain(|name, _| !is_private(name));
    names
}

/// Prints the value and C++ type of every constant, the type of every function, and every layout.
fn describe(header: &Path, names: &BTreeMap<String, char>, executable: &str) -> Vec<String> {
    let line = |(name, &after): (&String, _)| match after {
        _ if name.to_uppercase() == *name => {
            format!("show({name:?}, (long long){name}, typeid(+{name}), 0);\n")
        }
        '(' => format!("show({name:?}, 0, typeid({name}), 0);\n"),
        _ => format!("show({name:?}, 0, typeid({name} *), layout<{name}>(0));\n"),
    };
    let text = format!(
        r#"#include {header:?}
        #include <cstddef>
        #include <cstdio>
        #include <type_traits>
        #include <typeinfo>
        template <class T, class = std::enable_if_t<std::is_object_v<T>>>
        long layout(int) {{ return sizeof(T) * 100 + alignof(T); }}
        template <class T> long layout(...) {{ return 0; }}
        void show(const char *name, long long value, const std::type_info &type, long layout) {{
            printf("%s %lld %s %ld\n", name, value, type.name(), layout);
        }}
        int main() {{
            for (auto at : {{offsetof(MPI_Status, MPI_SOURCE), offsetof(MPI_Status, MPI_TAG), offsetof(MPI_Status, MPI_ERROR)}})
                printf("field %zu\n", at);
            {}
        }}"#,
        names.iter().map(line).collect::<String>()
    );
    let (file, program) = (scratch(&format!("{executable}.cc")), scratch(executable));
    std::fs::write(&file, format!("#include <initializer_list>\n{text}")).unwrap();
    text_of(Command::new("c++").arg("-std=c++17").arg(file).arg("-o").arg(&program));
    text_of(&mut Command::new(program)).lines().map(String::from).collect()
}

#[test]
fn every_constant_type_and_prototype_is_as_in_mpichs_header() {
    let Some(references) = references() else { return };
    let (ours, theirs) = (PREFIX.join("include/mpi.h"), references.join("include/mpi_abi.h"));
    let (mut own_names, names) = (names_in(&ours), names_in(&theirs));
    own_names.retain(|name, _| !NOT_IN_MPICH.contains(&name.trim_start_matches('P')));
    assert_eq!(Vec::from_iter(own_names.keys()), Vec::from_iter(names.keys()));
    let (ours, theirs) =
        (describe(&ours, &names, "our-header"), describe(&theirs, &names, "their-header"));
    assert_eq!((ours.len(), theirs.len()), (names.len() + 3, names.len() + 3));
    ours.iter().zip(&theirs).for_each(|(ours, theirs)| assert_eq!(ours, theirs));
}

#[test]
fn every_function_is_exported_and_nothing_else() {
    let Some(references) = references() else { return };
    let declared = names_in(&references.join("include/mpi_abi.h"));
    let functions = declared.into_iter().filter(|(_, after)| *after == '(').map(|(name, _)| name);
    let more = NOT_IN_MPICH.iter().flat_map(|name| [name.to_string(), format!("P{name}")]);
    let expected: BTreeSet<_> = functions.chain(more).collect();
    let library = PREFIX.join("lib/libmpi_abi.so.1");
    let symbols = lines_of(Command::new("nm").args(["-D", "--defined-only", "-j"]).arg(&library));
    let standard =
        symbols.into_iter().filter(|it| !it.trim_start_matches('P').starts_with("MPIX_"));
    assert_eq!(BTreeSet::from_iter(standard), expected);
    assert_eq!(expected.len(), 2 * 664);
    assert!(
        text_of(Command::new("readelf").arg("-d").arg(library))
            .contains("soname: [libmpi_abi.so.1]")
    );
}

#[test]
fn a_program_built_by_mpich_runs_on_unisono_and_under_hydra() {
    let Some(references) = references() else { return };
    let hello = build_with(limited(references.join("bin/mpicc_abi")), "hello");
    assert_eq!(lines_of(mpiexec("-n 2").arg(&hello)), TWO_GREETINGS);
    let mut hydra = limited(references.join("bin/mpiexec"));
    hydra.args(["-n", "2", "-env", "UNISONO_APPNUM", "0", "-env", "LD_LIBRARY_PATH"]);
    assert_eq!(lines_of(hydra.args([PREFIX.join("lib"), hello])), TWO_GREETINGS);
}

#[test]
fn random_programs_give_the_results_that_they_give_on_mpich() {
    const STEPS: usize = 150;
    let Some(references) = references() else { return };
    let program = build_with(limited(references.join("bin/mpicc_abi")), "random");
    let seeds = std::env::var("UNISONO_TEST_MPI_SEEDS").map_or(10, |it| it.parse().unwrap());
    for seed in 0..seeds {
        let (ranks, flags) =
            ([2, 3, 1, 4, 5][seed % 5], ["", "--driver udp", "-x LEVEL=multiple"][seed % 3]);
        let results = |mut job: Command| {
            lines_of(job.arg(&program).args([seed, STEPS].map(|it| it.to_string())))
        };
        let mut mpich = limited(references.join("bin/mpiexec"));
        // It must use no network, and must not spin through its time slice when ranks share a core.
        mpich
            .args(["-n", &ranks.to_string()])
            .envs([("UCX_TLS", "self,sm"), ("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")]);
        let (ours, theirs) = (results(mpiexec(&format!("-n {ranks} {flags}"))), results(mpich));
        assert_eq!((ours.len(), theirs.len()), (ranks * STEPS, ranks * STEPS));
        for (ours, theirs) in ours.iter().zip(&theirs) {
            let [(own_exact, own), (exact, rounded)] = [ours, theirs].map(|line| {
                line.split_once('~')
                    .map(|(exact, rest)| (exact, rest.trim().parse::<f64>().unwrap()))
                    .unwrap()
            });
            let is_alike = own_exact == exact && (own - rounded).abs() <= rounded.abs() * 1e-12;
            assert!(is_alike, "seed {seed}, {ranks} ranks:\nUnisono {ours}\nMPICH   {theirs}");
        }
    }
}

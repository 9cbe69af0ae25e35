//! The header's prototypes and the manual's table. A test keeps their committed copies current.

use crate::table::{Function, Parameter};

fn c_type(parameter: &Parameter) -> String {
    let is_ours = parameter.base.starts_with(char::is_uppercase);
    let constant = if parameter.is_const { "const " } else { "" };
    let prefix = if is_ours { "MPI_" } else { "" };
    format!("{constant}{prefix}{} {}", parameter.base, "*".repeat(parameter.pointers))
}

fn prototype(function: &Function) -> String {
    let mut list: Vec<_> = function.parameters.iter().map(|it| c_type(it) + &it.name).collect();
    if function.is_variadic || list.is_empty() {
        list.push(if function.is_variadic { "..." } else { "void" }.into());
    }
    let result = c_type(&function.result);
    format!("UNISONO_MPI({}, {}, ({}))\n", result.trim(), function.name, list.join(", "))
}

pub fn prototypes(functions: &[Function]) -> String {
    let head = "/* Generated from userlib/mpi/table/. Include <mpi.h>, not this file. */\n";
    functions.iter().map(prototype).fold(head.into(), |text, line| text + &line)
}

fn rows(functions: &[Function], is_supported: bool) -> String {
    let row = |area: &[Function]| {
        let has = |name: &str| area.iter().any(|it| it.name == name);
        let names = area.iter().map(|it| &*it.name);
        let names = names.filter(|name| !name.strip_suffix("_c").is_some_and(has)).map(|name| {
            let mark = if has(&format!("{name}_c")) { "†" } else { "" };
            format!("`{}`{mark}", name.trim_start_matches("MPI_"))
        });
        format!("| {} | {} | {} |\n", area[0].area, area.len(), Vec::from_iter(names).join(" "))
    };
    let areas = functions.chunk_by(|a, b| a.area == b.area);
    let rows: String = areas.filter(|it| it[0].is_supported() == is_supported).map(row).collect();
    format!("| Area | Count | Functions |\n|---|--:|---|\n{rows}")
}

pub fn manual(functions: &[Function]) -> String {
    let standard = || functions.iter().filter(|it| it.name.starts_with("MPI_"));
    format!(
        "<!-- Generated from userlib/mpi/table/. -->
# MPI functions

[`libmpi_abi`](mpi.md) exports the standard's {} functions, each under its `PMPI_` name too, and {} of
them work. Names here lack their `MPI_`. A † means that the large-count form `_c` is meant as well.

## Supported

{}
## Unsupported

These fail with `MPI_ERR_UNSUPPORTED_OPERATION`. Those for files and tools return it, and the others
pass it to the error handler, which by default ends the job.

{}",
        standard().count(),
        standard().filter(|it| it.is_supported()).count(),
        rows(functions, true),
        rows(functions, false),
    )
}

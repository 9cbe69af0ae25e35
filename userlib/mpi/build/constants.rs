//! The header's constants as Rust, less the "MPI_" or "MPIX_" of their names.

use crate::table::HANDLES;

fn constant(line: &str) -> Option<String> {
    let (name, value) = line.strip_prefix("#define MPI")?.split_once('_')?.1.split_once(' ')?;
    let name = name.strip_prefix('2').map_or(name.into(), |rest| format!("TWO_{rest}"));
    let value = value.trim_start_matches('(').trim_end_matches(')');
    let (kind, value) = match value.split_once(')') {
        None if value.starts_with("MPI_") => return None,
        None => ("c_int", value.into()),
        Some((cast, value)) if cast.ends_with('*') => ("usize", value.into()),
        Some((cast, value)) => {
            let handle = *HANDLES.iter().find(|&&it| cast.strip_prefix("MPI_") == Some(it))?;
            (handle, format!("{handle}({value})"))
        }
    };
    Some(format!("pub const {name}: {kind} = {value};\n"))
}

pub fn to_rust(header: &str) -> String {
    header.lines().filter_map(constant).collect()
}

//! Turns the table of functions and the header's constants into Rust, C and Markdown.

mod constants;
mod exports;
mod table;
mod texts;

use std::path::{Path, PathBuf};

const SONAME: &str = "libmpi_abi.so.1";

fn read(path: &str) -> String {
    println!("cargo::rerun-if-changed={path}");
    std::fs::read_to_string(path).unwrap_or_else(|error| panic!("{path}: {error}"))
}

/// Programs ask for the library by its soname, so that name should be beside it in `target/`.
fn link_soname(out: &Path) {
    if let Some(profile) = out.ancestors().nth(3) {
        // It fails if it is there already.
        let _ = std::os::unix::fs::symlink("libmpi_abi.so", profile.join(SONAME));
    }
}

fn main() {
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let write = |name: &str, text: String| std::fs::write(out.join(name), text).expect(name);
    let functions = table::parse(&(read("table/supported.txt") + &read("table/unsupported.txt")));
    write("constants.rs", constants::to_rust(&read("include/mpi_constants.h")));
    write("exports.rs", functions.iter().map(exports::to_rust).collect());
    write("mpi_functions.h", texts::prototypes(&functions));
    write("mpi-functions.md", texts::manual(&functions));

    println!("cargo::rerun-if-changed=src/wide.c");
    cc::Build::new().file("src/wide.c").include("include").opt_level(2).compile("wide");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,{SONAME}");
    // The library has a thread and an exit hook, so it must not be unloaded.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    link_soname(&out);
}

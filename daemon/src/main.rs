//! The `unisono` command.

fn main() {
    unisono_daemon::main()
}

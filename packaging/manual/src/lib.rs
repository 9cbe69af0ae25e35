//! The subcommand `manual`, by which a command writes its own man pages and shell completions.

use anyhow::{Context, Result};
use clap::{Args, Command};
use clap_complete::{Generator, Shell};
use std::path::{Path, PathBuf};

/// Where each shell looks for completions, below a data directory.
const SHELLS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions"),
    (Shell::Fish, "fish/vendor_completions.d"),
    (Shell::Zsh, "zsh/site-functions"),
];

/// The command line of `manual`.
#[derive(Args)]
pub struct Options {
    /// A data directory, such as ~/.local/share
    #[arg(value_hint = clap::ValueHint::DirPath)]
    directory: PathBuf,
}

impl Options {
    /// Writes a page for `command` and for each of its subcommands, and its completions.
    pub fn write(&self, command: &Command) -> Result<()> {
        let mut command = without_hidden_subcommands(command);
        command.build();
        let source = format!("Unisono {}", env!("CARGO_PKG_VERSION"));
        write_pages(&command, &source, &self.directory.join("man/man1"))?;
        for (shell, place) in SHELLS {
            let mut script = Vec::new();
            shell.try_generate(&command, &mut script)?;
            let name = shell.file_name(command.get_name());
            save(&self.directory.join(place), name.trim_end_matches(".bash"), &script)?;
        }
        Ok(())
    }
}

/// The shells' generators would offer them.
fn without_hidden_subcommands(command: &Command) -> Command {
    let name = command.get_name().to_owned();
    Command::new(&name)
        .bin_name(name)
        .version(env!("CARGO_PKG_VERSION"))
        .about(command.get_about().cloned().unwrap_or_default())
        .after_help(clap::builder::Resettable::from(command.get_after_help().cloned()))
        .disable_help_subcommand(true)
        .subcommand_required(true)
        .subcommands(command.get_subcommands().filter(|it| !it.is_hide_set()))
}

fn write_pages(command: &Command, source: &str, directory: &Path) -> Result<()> {
    let page = clap_mangen::Man::new(command.clone()).source(source);
    let mut text = Vec::new();
    page.render(&mut text)?;
    save(directory, &page.get_filename(), &text)?;
    let mut subcommands = command.get_subcommands().filter(|it| !it.is_hide_set());
    subcommands.try_for_each(|subcommand| write_pages(subcommand, source, directory))
}

fn save(directory: &Path, name: &str, bytes: &[u8]) -> Result<()> {
    let path = directory.join(name);
    let saved = std::fs::create_dir_all(directory).and_then(|()| std::fs::write(&path, bytes));
    saved.with_context(|| format!("writing {}", path.display()))
}

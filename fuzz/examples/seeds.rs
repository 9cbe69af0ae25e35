//! Writes each target's seeds into its folder under the one given.

fn main() -> std::io::Result<()> {
    let corpus = std::env::args_os().nth(1).ok_or(std::io::Error::other("usage: seeds FOLDER"))?;
    for target in unisono_fuzz::TARGETS {
        let folder = std::path::Path::new(&corpus).join(target.name);
        std::fs::create_dir_all(&folder)?;
        for (index, seed) in (target.seeds)().iter().enumerate() {
            std::fs::write(folder.join(format!("seed-{index}")), seed)?;
        }
    }
    Ok(())
}

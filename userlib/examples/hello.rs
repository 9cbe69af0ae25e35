//! Every rank greets rank 0.

fn main() -> unisono::Result<()> {
    let endpoint = unisono::init()?;
    endpoint.send(0, 7, format!("hello from rank {}", endpoint.rank()).as_bytes())?;
    for rank in endpoint.ranks().filter(|_| endpoint.rank().0 == 0) {
        println!("{}", String::from_utf8_lossy(&endpoint.recv_vec(rank, 7)?.1));
    }
    Ok(())
}

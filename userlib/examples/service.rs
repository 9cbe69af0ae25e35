//! A request-reply service. Rank 0 keeps accounts, and every other rank pays into its own and
//! checks each balance. `userlib/mpi/examples/service.c` is the same program in MPI.
//!
//! ```sh
//! unisono run -n 4 service REQUESTS
//! ```

use serde::{Deserialize, Serialize};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use unisono::Endpoint;
use unisono::mailbox::{Address, Mailbox};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// How long a client waits for the server.
const PATIENCE: Duration = Duration::from_secs(10);

/// A request. The reply is the account's new balance.
#[derive(Serialize, Deserialize)]
struct Deposit {
    account: u32,
    amount: u32,
}

fn serve(endpoint: &Endpoint, requests_each: u32) -> Result<()> {
    let clients = endpoint.size() - 1;
    let requests = u64::from(clients) * u64::from(requests_each);
    let mut balances = vec![0u64; clients as usize];
    let mut mailbox = Mailbox::create(endpoint, "bank")?;
    for _ in 0..requests {
        let letter = mailbox.recv()?;
        let deposit: Deposit = letter.read()?;
        let balance = balances.get_mut(deposit.account as usize).ok_or("no such account")?;
        *balance += u64::from(deposit.amount);
        letter.reply(balance)?;
    }
    let total: u64 = balances.iter().sum();
    println!("{requests} requests from {clients} clients, total {total}");
    Ok(())
}

fn pay_in(endpoint: &Endpoint, requests: u32) -> Result<()> {
    let account = endpoint.rank().0 - 1;
    let bank = Address::wait_for(endpoint, "bank", Instant::now() + PATIENCE)?;
    let mut expected = 0;
    for request in 0..requests {
        let amount = request % 1000 + account;
        expected += u64::from(amount);
        let balance: u64 = bank.request(&Deposit { account, amount }, Instant::now() + PATIENCE)?;
        if balance != expected {
            return Err(format!("account {account} has {balance}, not {expected}").into());
        }
    }
    Ok(())
}

fn run() -> Result<()> {
    let numbers = Vec::from_iter(std::env::args().skip(1).map(|word| word.parse()));
    let [Ok(requests @ 1..)] = numbers[..] else { return Err("usage: service REQUESTS".into()) };
    let endpoint = unisono::init()?;
    if endpoint.rank().0 == 0 { serve(&endpoint, requests) } else { pay_in(&endpoint, requests) }
}

fn main() -> ExitCode {
    run()
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

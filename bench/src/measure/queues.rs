//! Work on long matching queues, by messages to self.

use super::work::mean;
use anyhow::{Result, ensure};
use unisono::Endpoint;

const FIRST_TAG: u64 = 1000;

/// The next of a fixed series of picks below `among`.
fn pick(state: &mut u64, among: usize) -> usize {
    *state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
    (((*state >> 32) * among as u64) >> 32) as usize
}

/// The mean time to send to self, match one of `posted` receives, and post it again.
pub fn matching(endpoint: &Endpoint, posted: usize, count: usize) -> Result<Vec<f32>> {
    let (rank, mut state) = (endpoint.rank(), 1);
    let post = |index, buffer| endpoint.irecv(rank, FIRST_TAG + index as u64, buffer).map(Some);
    let mut requests: Vec<_> =
        (0..posted).map(|index| post(index, vec![0u64])).collect::<Result<_, _>>()?;
    mean(count, |_| {
        let index = pick(&mut state, posted);
        endpoint.send(rank, FIRST_TAG + index as u64, &[state])?;
        let (_, buffer) = endpoint.wait(requests[index].take().expect("each is posted again"))?;
        ensure!(buffer[0] == state, "a message matched the wrong receive");
        requests[index] = post(index, buffer)?;
        Ok(())
    })
}

/// The mean time to receive one of `queued` messages, and send it again.
pub fn unexpected(endpoint: &Endpoint, queued: usize, count: usize) -> Result<Vec<f32>> {
    let (rank, mut state) = (endpoint.rank(), 1);
    let send = |index| Ok(endpoint.send(rank, FIRST_TAG + index as u64, &[index as u64])?);
    let receive = |index| {
        let mut value = [u64::MAX];
        endpoint.recv(rank, FIRST_TAG + index as u64, &mut value)?;
        ensure!(value == [index as u64], "a receive matched the wrong message");
        Ok(())
    };
    (0..queued).try_for_each(send)?;
    let times = mean(count, |_| {
        let index = pick(&mut state, queued);
        receive(index).and_then(|()| send(index))
    })?;
    (0..queued).try_for_each(receive).map(|()| times)
}

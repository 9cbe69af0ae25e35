//! The progress thread.

use crate::*;
use rustix::thread::sched_getaffinity;
use std::path::PathBuf;

#[test]
fn the_progress_thread_keeps_off_the_ranks_cpu_and_hands_transfers_back_intact() {
    as_rank(|endpoint| {
        let peer = 1 - endpoint.rank().0;
        for round in 0..60 {
            let len = 1 << (12 + round % 11);
            let receive = endpoint.irecv(peer, round, vec![0u8; len])?;
            let send = endpoint.isend(peer, round, payload(round, len))?;
            // From before the thread takes over until after it has finished.
            std::thread::sleep(Duration::from_micros(round * 50));
            assert!(endpoint.wait(receive)?.1 == payload(round, len));
            endpoint.wait(send)?;
        }
        let mut threads =
            std::fs::read_dir("/proc/self/task").unwrap().map(|it| it.unwrap().path());
        let name = |thread: &PathBuf| std::fs::read_to_string(thread.join("comm")).unwrap();
        let keeper = threads.find(|thread| name(thread) == "unisono-keeper\n").unwrap();
        let keeper = Pid::from_raw(keeper.file_name().unwrap().to_str().unwrap().parse().unwrap());
        let (own, keepers) = (sched_getaffinity(None).unwrap(), sched_getaffinity(keeper).unwrap());
        println!("apart {}", own.count() == 1 && own != keepers);
        Ok(())
    });
    let has_cpus = sched_getaffinity(None).unwrap().count() > 1;
    for (setting, is_apart) in [("on", has_cpus), ("off", false)] {
        let out = Job::of_this_test(&format!("-n 2 --progress-thread {setting}")).succeed().out;
        assert_eq!(out.matches(&format!("apart {is_apart}")).count(), 2, "{out}");
    }
}

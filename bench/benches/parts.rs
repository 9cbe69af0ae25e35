//! The cost of single parts on one core: rings, matching and sealing.

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use std::hint::black_box;
use std::os::fd::AsFd;
use unisono::matching::{Key, Pattern, Posted, Unexpected};
use unisono::{Any, Rank, Tag};
use unisono_drivers::memory::{Mapping, Memory};
use unisono_drivers::seal::{Identity, Party, Purpose};
use unisono_drivers::shm::ring::{Consumer, Geometry, Popped, Producer};
use unisono_uapi::control::JobKey;
use unisono_uapi::packet::HEADER_BYTES;

fn rings(criterion: &mut Criterion) {
    let geometry = Geometry::new(1024, 512 << 10).unwrap();
    let (ours, file) = Mapping::create("bench", geometry.total_bytes()).unwrap();
    let theirs = Mapping::adopt(file.as_fd(), geometry.total_bytes()).unwrap();
    // SAFETY: the memory has the geometry's size, and one end of each kind.
    let (mut producer, mut consumer) =
        unsafe { (Producer::new(ours, geometry), Consumer::new(theirs, geometry)) };
    let mut group = criterion.benchmark_group("ring: push and pop");
    for len in [24, 1040, 32 << 10] {
        let (from, mut to) = (vec![1; len], vec![0; len]);
        group.throughput(Throughput::Bytes(len as u64)).bench_function(
            BenchmarkId::from_parameter(len),
            |bench| {
                bench.iter(|| {
                    assert!(producer.push(len, |frame| frame.copy_from_slice(black_box(&from))));
                    let Popped::Frame { offset, len } = consumer.pop() else { unreachable!() };
                    // SAFETY: the ring gave the range, and it is not yet reported.
                    unsafe {
                        consumer
                            .parts()
                            .0
                            .read(offset, len, |frame| black_box(&mut to).copy_from_slice(frame))
                    };
                    consumer.report()
                });
            },
        );
    }
}

/// Each step matches an entry picked at random, and queues it again.
fn matching(criterion: &mut Criterion) {
    let key = |tag: u64| Key::new(Rank(1), Tag(tag).into());
    let exact = |tag: u64| Pattern::new(Rank(1).into(), tag.into());
    let mut group = criterion.benchmark_group("matching");
    for depth in [1, 100, 10_000, 1_000_000] {
        let mut rng = fastrand::Rng::with_seed(depth);
        let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
        for tag in 0..depth {
            posted.push(exact(tag), 0);
            unexpected.push(key(tag), ());
        }
        group.bench_function(BenchmarkId::new("receives posted", depth), |bench| {
            bench.iter(|| {
                let tag = rng.u64(..depth);
                let slot = posted.find(key(tag)).unwrap();
                let id = posted.remove(slot);
                posted.push(exact(tag), id)
            });
        });
        group.bench_function(BenchmarkId::new("messages waiting, any source", depth), |bench| {
            bench.iter(|| {
                let slot =
                    unexpected.find(Pattern::new(Any.into(), rng.u64(..depth).into())).unwrap();
                let (key, ()) = unexpected.remove(slot);
                unexpected.push(key, ());
            });
        });
    }
}

fn sealing(criterion: &mut Criterion) {
    let party = |rank| Party { rank: Rank(rank), incarnation: 1 };
    let mut group = criterion.benchmark_group("seal: close and open");
    for (name, is_sealed) in [("aegis", true), ("crc", false)] {
        let identity =
            Identity { job: 1, key: JobKey([1; 32]), own: party(0), ranks: u32::MAX, is_sealed };
        let seal = identity.seal_to(party(1), Purpose::Packet);
        for body in [32, 1048, 8192, 64_000] {
            let mut packet = vec![0; HEADER_BYTES + body + seal.trailer_bytes()];
            group.throughput(Throughput::Bytes(body as u64)).bench_function(
                BenchmarkId::new(name, body),
                |bench| {
                    bench.iter(|| {
                        seal.close(black_box(7), &mut packet);
                        seal.open(7, &mut packet).unwrap()
                    });
                },
            );
        }
    }
}

criterion_group!(benches, rings, matching, sealing);
criterion_main!(benches);

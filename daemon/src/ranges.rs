//! Ranks and CPUs, written for people.

/// Numbers as `0-3,8`, in the order given.
pub fn ranges<N: TryInto<u64>>(numbers: impl IntoIterator<Item = N>) -> String {
    let numbers: Vec<u64> = numbers.into_iter().filter_map(|it| it.try_into().ok()).collect();
    let runs = numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

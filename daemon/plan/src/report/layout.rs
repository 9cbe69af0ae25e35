//! Where to draw nodes, so that distances on the page follow the hops between them.

use fastrand::Rng;

/// In a larger graph, only the distances from this many nodes are followed, and the links.
const PIVOTS: usize = 256;
const ROUNDS: i32 = 40;

fn hops_from(neighbours: &[Vec<usize>], start: usize) -> Vec<f64> {
    let (mut hops, mut order) = (vec![None; neighbours.len()], vec![(start, 0.0)]);
    hops[start] = Some(0.0);
    let mut next = 0;
    while let Some(&(node, so_far)) = order.get(next) {
        for &other in &neighbours[node] {
            if hops[other].is_none() {
                hops[other] = Some(so_far + 1.0);
                order.push((other, so_far + 1.0));
            }
        }
        next += 1;
    }
    let apart = order[next - 1].1 + 1.0;
    hops.into_iter().map(|hops| hops.unwrap_or(apart)).collect()
}

/// Pulls or pushes one pair at a time towards its distance, ever more gently.
pub fn layout(nodes: usize, links: &[(usize, usize)]) -> Vec<[f64; 2]> {
    let mut neighbours = vec![Vec::new(); nodes];
    links.iter().flat_map(|&(a, b)| [(a, b), (b, a)]).for_each(|(a, b)| neighbours[a].push(b));
    let mut pairs: Vec<_> = links.iter().map(|&(a, b)| (a, b, 1.0)).collect();
    for pivot in (0..nodes).step_by(nodes.div_ceil(PIVOTS).max(1)) {
        let hops = hops_from(&neighbours, pivot).into_iter().enumerate();
        pairs.extend(hops.filter(|&(_, hops)| hops > 1.0).map(|(node, hops)| (pivot, node, hops)));
    }
    let mut rng = Rng::with_seed(0);
    let mut points: Vec<_> = (0..nodes).map(|_| [rng.f64(), rng.f64()]).collect();
    let first_step = pairs.iter().map(|it| it.2 * it.2).fold(1.0, f64::max);
    for round in 0..=ROUNDS {
        let step = first_step * (0.02 / first_step).powf(f64::from(round) / f64::from(ROUNDS));
        rng.shuffle(&mut pairs);
        for &(a, b, hops) in &pairs {
            let offset = [0, 1].map(|axis| points[a][axis] - points[b][axis]);
            let length = (offset[0] * offset[0] + offset[1] * offset[1]).sqrt().max(1e-9);
            let share = (step / (hops * hops)).min(1.0) * (length - hops) / (2.0 * length);
            for (axis, offset) in offset.into_iter().enumerate() {
                points[a][axis] -= share * offset;
                points[b][axis] += share * offset;
            }
        }
    }
    lay_flat(&mut points);
    points
}

/// Turns `points` so that their longest extent runs across the page.
fn lay_flat(points: &mut [[f64; 2]]) {
    let mean =
        |of: &dyn Fn(&[f64; 2]) -> f64| points.iter().map(of).sum::<f64>() / points.len() as f64;
    let (x0, y0) = (mean(&|[x, _]| *x), mean(&|[_, y]| *y));
    let skew = mean(&|[x, y]| 2.0 * (x - x0) * (y - y0));
    let stretch = mean(&|[x, y]| (x - x0).powi(2) - (y - y0).powi(2));
    let (sin, cos) = (skew.atan2(stretch) / 2.0).sin_cos();
    points.iter_mut().for_each(|[x, y]| (*x, *y) = (*x * cos + *y * sin, *y * cos - *x * sin));
}

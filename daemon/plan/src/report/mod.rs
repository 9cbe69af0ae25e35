//! A plan for people to read: a summary, and a picture.

mod layout;
mod summary;
mod svg;

/// About four digits of `value`, with a suffix for thousands from 10,000 on.
pub fn short(value: f64) -> String {
    let units = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
    let unit = units.into_iter().find(|&(size, _)| value >= size && value >= 1e4);
    let (size, suffix) = unit.unwrap_or((1.0, ""));
    let value = value / size;
    if value != 0.0 && !(1e-3..1e4).contains(&value) {
        return format!("{:.2e}", value * size);
    }
    let decimals = (3.0 - value.log10().floor()).clamp(0.0, 6.0) as usize;
    let digits = format!("{value:.decimals$}");
    let digits =
        if decimals > 0 { digits.trim_end_matches('0').trim_end_matches('.') } else { &digits };
    format!("{digits}{suffix}")
}

/// A cost, to the cent at least.
fn money(cost: f64) -> String {
    if cost < 100.0 { short(cost) } else { ((cost * 100.0).round() / 100.0).to_string() }
}

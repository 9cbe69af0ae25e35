//! Numbers as people write them: `1250.5`, `1,250.5`, `1 250,5`, `1.25e3`, `1.25k`.

/// Within this range, sums and products of the input neither overflow nor vanish.
const MAGNITUDES: std::ops::RangeInclusive<f64> = 1e-30..=1e30;

/// What comes before the decimals.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mark {
    Point,
    Comma,
}

fn read_with(text: &str, mark: Mark) -> Option<f64> {
    let suffixes = [(['k', 'K'], "e3"), (['M'; 2], "e6"), (['G'; 2], "e9"), (['T'; 2], "e12")];
    let suffixed = suffixes.iter().find_map(|(it, power)| Some((text.strip_suffix(it)?, *power)));
    let (text, power) = suffixed.unwrap_or((text, ""));
    let (decimal, thousands) = if mark == Mark::Point { ('.', ',') } else { (',', '.') };
    let (whole, decimals) = text.trim_end().split_once(decimal).unwrap_or((text.trim_end(), ""));
    let (sign, whole) = whole.split_at(usize::from(whole.starts_with(['-', '+'])));
    let groups: Vec<_> = whole.split([thousands, ' ', '\u{a0}', '\u{202f}', '\'', '’']).collect();
    let is_grouped_right = groups.len() == 1
        || (1..=3).contains(&groups[0].len())
            && !groups[0].starts_with('0')
            && groups[1..].iter().all(|group| group.len() == 3);
    let point = if decimals.is_empty() { "" } else { "." };
    let value: f64 = format!("{sign}{}{point}{decimals}{power}", groups.concat()).parse().ok()?;
    (is_grouped_right && value.is_finite()).then_some(value)
}

/// The decimal mark, if `text` is a number with that one alone.
pub fn evident_mark(text: &str) -> Option<Mark> {
    if !text.contains(['.', ',']) {
        return None;
    }
    match (read_with(text, Mark::Point), read_with(text, Mark::Comma)) {
        (Some(_), None) => Some(Mark::Point),
        (None, Some(_)) => Some(Mark::Comma),
        _ => None,
    }
}

pub fn is_number(text: &str) -> bool {
    read_with(text, Mark::Point).or_else(|| read_with(text, Mark::Comma)).is_some()
}

/// `mark` settles a number that could be read either way. An error completes a sentence on `text`.
pub fn read(text: &str, mark: Option<Mark>) -> Result<f64, &'static str> {
    let plain = text.parse::<u64>().ok().map(|whole| (Some(whole as f64), None));
    let readings =
        plain.unwrap_or_else(|| (read_with(text, Mark::Point), read_with(text, Mark::Comma)));
    let value = match (readings, mark) {
        ((None, None), _) => return Err("is not a number"),
        ((Some(a), Some(b)), None) if a != b => {
            return Err(
                "could be thousands or decimals: write it without separators, or with a fourth decimal",
            );
        }
        ((_, Some(value)), Some(Mark::Comma)) | ((Some(value), _) | (_, Some(value)), _) => value,
    };
    let is_in_range = value == 0.0 || MAGNITUDES.contains(&value.abs());
    if is_in_range { Ok(value) } else { Err("is not between 1e-30 and 1e30") }
}

/// Reads a rate or a capacity above zero, with an optional `k`, `M`, `G` or `T`.
pub fn positive(text: &str) -> Result<f64, String> {
    let value = read(text.trim(), Some(Mark::Point)).map_err(|why| format!("it {why}"))?;
    if value > 0.0 { Ok(value) } else { Err("it must be above zero".into()) }
}

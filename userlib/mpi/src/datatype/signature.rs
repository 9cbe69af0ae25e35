//! A datatype's sequence of elements, without their places.

use super::predefined::Predefined;
use std::rc::Rc;

#[derive(Clone, Default)]
pub struct Signature {
    bytes: usize,
    elements: usize,
    form: Form,
}

#[derive(Clone, Default)]
enum Form {
    #[default]
    Empty,
    Uniform(&'static Predefined),
    /// These, over and over for as long as the signature is.
    Cycle(Rc<[Signature]>),
}

impl Signature {
    pub fn of_element(element: &'static Predefined) -> Self {
        Self { bytes: element.size, elements: 1, form: Form::Uniform(element) }
    }

    /// The caller has checked that the size does not overflow.
    pub fn repeated(&self, count: usize) -> Self {
        Self { bytes: self.bytes * count, elements: self.elements * count, form: self.form.clone() }
    }

    pub fn joined<'a>(parts: impl Iterator<Item = &'a Self>) -> Self {
        let mut list: Vec<Self> = Vec::new();
        for part in parts.filter(|part| part.bytes > 0) {
            match list.last_mut().filter(|last| last.form.is_same(&part.form)) {
                Some(last) => {
                    last.bytes += part.bytes;
                    last.elements += part.elements;
                }
                None => list.push(part.clone()),
            }
        }
        if list.len() <= 1 {
            return list.pop().unwrap_or_default();
        }
        let (bytes, elements) = totals(&list);
        Self { bytes, elements, form: Form::Cycle(list.into()) }
    }

    /// The number of elements in the first `bytes` of a message, unless they end inside one.
    pub fn elements_in(&self, bytes: usize) -> Option<usize> {
        let (covered, elements) = self.prefix(bytes, |(bytes, _)| bytes);
        (covered == bytes).then_some(elements)
    }

    /// The length of a message's first `elements`.
    pub fn bytes_of(&self, elements: usize) -> usize {
        self.prefix(elements, |(_, elements)| elements).0
    }

    /// The bytes and elements of the longest start of a message whose `measure` is within `limit`.
    fn prefix(&self, limit: usize, measure: fn((usize, usize)) -> usize) -> (usize, usize) {
        let (round, parts) = match &self.form {
            Form::Empty => return (0, 0),
            Form::Uniform(element) => ((element.size, 1), &[][..]),
            Form::Cycle(parts) => (totals(parts), &parts[..]),
        };
        let rounds = limit / measure(round);
        let mut taken = (round.0.saturating_mul(rounds), round.1.saturating_mul(rounds));
        for part in parts {
            let (left, whole) = (limit - measure(taken), measure((part.bytes, part.elements)));
            let more = part.prefix(left.min(whole), measure);
            taken = (taken.0.saturating_add(more.0), taken.1.saturating_add(more.1));
            if left <= whole {
                break;
            }
        }
        taken
    }

    /// Visits the runs of like elements in order, with the length of each.
    pub fn for_each_run(&self, visit: &mut impl FnMut(&'static Predefined, usize)) {
        match &self.form {
            Form::Empty => {}
            Form::Uniform(element) => visit(element, self.elements),
            Form::Cycle(parts) => (0..self.bytes / totals(parts).0)
                .for_each(|_| parts.iter().for_each(|part| part.for_each_run(visit))),
        }
    }
}

fn totals(parts: &[Signature]) -> (usize, usize) {
    parts.iter().fold((0, 0), |(bytes, elements), it| (bytes + it.bytes, elements + it.elements))
}

impl Form {
    fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Uniform(a), Self::Uniform(b)) => a == b,
            (Self::Cycle(a), Self::Cycle(b)) => Rc::ptr_eq(a, b),
            _ => false,
        }
    }
}

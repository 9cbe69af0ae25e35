//! A cluster file's TOML, with the line of each value at hand for errors.

use anyhow::{Error, Result, anyhow};
use std::fmt::Display;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// A value, and where it stands.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    text: &'a str,
    key: &'a str,
    value: &'a Spanned<DeValue<'a>>,
}

pub fn line_at(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
}

/// The values of `keys` in `table`, in any letter case. No other key may be there.
pub fn pick<'a, const N: usize>(
    text: &'a str,
    table: &'a DeTable<'a>,
    keys: [&'static str; N],
) -> Result<[Option<Field<'a>>; N]> {
    let mut fields = [None; N];
    for (key, value) in table {
        let (name, line) = (key.get_ref(), line_at(text, key.span().start));
        let Some(index) = keys.iter().position(|it| it.eq_ignore_ascii_case(name)) else {
            return Err(anyhow!("line {line}: {name:?} is none of {}", keys.join(", ")));
        };
        if fields[index].replace(Field { text, key: keys[index], value }).is_some() {
            return Err(anyhow!("line {line}: {} is written in two ways", keys[index]));
        }
    }
    Ok(fields)
}

impl<'a> Field<'a> {
    pub fn line(self) -> usize {
        line_at(self.text, self.value.span().start)
    }

    pub fn fault(self, problem: impl Display) -> Error {
        anyhow!("line {}: {problem}", self.line())
    }

    pub fn takes(self, what: &str) -> Error {
        self.fault(format_args!("{} takes {what}", self.key))
    }

    pub fn table<const N: usize>(self, keys: [&'static str; N]) -> Result<[Option<Self>; N]> {
        let table = self.value.get_ref().as_table();
        pick(
            self.text,
            table.ok_or_else(|| self.takes(&format!("a table of {}", keys.join(", "))))?,
            keys,
        )
    }

    /// A list's items. Anything else counts as a list of one.
    pub fn items(self) -> Vec<Self> {
        match self.value.get_ref() {
            DeValue::Array(items) => items.iter().map(|value| Self { value, ..self }).collect(),
            _ => vec![self],
        }
    }

    /// The `machines` of this table, of which there must be some.
    pub fn machines(self, machines: Option<Self>) -> Result<Vec<Self>> {
        let items = machines.map(Self::items).filter(|items| !items.is_empty());
        items.ok_or_else(|| self.fault(format_args!("the {} table lists no machines", self.key)))
    }

    pub fn text(self) -> Result<&'a str> {
        let text = self.value.get_ref().as_str().map(str::trim);
        let is_plain =
            |text: &&str| (1..=255).contains(&text.len()) && !text.contains(char::is_control);
        text.filter(is_plain).ok_or_else(|| self.takes("a text in quotes, of 1 to 255 bytes"))
    }

    pub fn switch(self) -> Result<bool> {
        self.value.get_ref().as_bool().ok_or_else(|| self.takes("true or false"))
    }

    pub fn count(self, most: u32) -> Result<u32> {
        let integer = self.value.get_ref().as_integer();
        let count = integer.and_then(|it| u32::from_str_radix(it.as_str(), it.radix()).ok());
        let count = count.filter(|count| (1..=most).contains(count));
        count.ok_or_else(|| self.takes(&format!("a number from 1 to {most}")))
    }
}

//! A CSV file as rows of cells, however a spreadsheet or an editor saved it.

use csv::StringRecord;

use super::number::{self, Mark};
use crate::{Error, MAX_FLOWS};

const MAX_ROWS: usize = 2 * MAX_FLOWS;
const MAX_NAME_BYTES: usize = 256;
/// How far down the separator and the header are looked for.
const HEAD_ROWS: usize = 64;

pub struct Row {
    number: u64,
    cells: StringRecord,
    /// Up to the last cell that is not empty.
    pub width: usize,
}

impl Row {
    pub fn cell(&self, column: usize) -> &str {
        self.cells.get(column).unwrap_or("")
    }

    pub fn cells(&self) -> impl Iterator<Item = &str> + Clone {
        self.cells.iter().take(self.width)
    }

    pub fn error(&self, what: impl Into<String>) -> Error {
        Error::Row { row: self.number, what: what.into() }
    }

    /// The first column with one of `titles`, but for letter case, punctuation and a unit.
    pub fn column(&self, titles: &[&str]) -> Option<usize> {
        let position = |title: &&str| self.cells().position(|cell| plain_title(cell) == *title);
        titles.iter().find_map(position)
    }

    /// A cell that names something. It is safe to print.
    pub fn name(&self, column: usize, what: &str) -> Result<&str, Error> {
        let name = self.cell(column);
        let is_unprintable = |it: char| {
            it.is_control()
                || matches!(it, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
        };
        match name {
            "" => Err(self.error(format!("the {what} is missing"))),
            _ if name.len() > MAX_NAME_BYTES => {
                Err(self.error(format!("the {what} is longer than {MAX_NAME_BYTES} bytes")))
            }
            _ if name.contains(is_unprintable) => {
                Err(self.error(format!("the {what} {name:?} has a control character")))
            }
            _ => Ok(name),
        }
    }

    /// Refuses cells past the `columns` that the table has.
    pub fn check_width(&self, columns: usize) -> Result<(), Error> {
        if self.width <= columns {
            return Ok(());
        }
        let advice = "a number with a comma in it needs quotes";
        Err(self
            .error(format!("it has {} cells where {columns} are expected; {advice}", self.width)))
    }
}

pub fn plain_title(cell: &str) -> String {
    let title = cell.split(['(', '[']).next().unwrap_or(cell);
    title.chars().filter(|it| it.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// The rows that are neither empty nor comments.
pub struct Table {
    pub rows: Vec<Row>,
    separator: u8,
}

fn records(text: &str, separator: u8) -> impl Iterator<Item = StringRecord> {
    let mut builder = csv::ReaderBuilder::new();
    builder.has_headers(false).flexible(true).trim(csv::Trim::All).delimiter(separator);
    // Reading valid text of any width from memory cannot fail.
    builder.from_reader(text.as_bytes()).into_records().flatten()
}

/// The one that splits the most of the first rows. Commas lose ties, as they may be decimal ones.
fn separator(text: &str) -> Option<u8> {
    let split_rows = |&separator: &u8| {
        records(text, separator).take(HEAD_ROWS).filter(|record| record.len() > 1).count()
    };
    b",|;\t".iter().copied().max_by_key(split_rows).filter(|best| split_rows(best) > 0)
}

impl Table {
    pub fn read(text: &str) -> Result<Self, Error> {
        if text.starts_with("PK\x03\x04") {
            return Err(Error::Input("it is a workbook: save it as CSV".into()));
        }
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        // Names that differ only in what could not be decoded would pass for one.
        if let Some((row, _)) = (1..).zip(text.lines()).find(|(_, it)| it.contains('\u{fffd}')) {
            return Err(Error::Row {
                row,
                what: "it is not UTF-8: save the file as CSV UTF-8".into(),
            });
        }
        let is_remark = |line: &str| line.starts_with("# ") || line.starts_with("sep=");
        let lines = text.lines().map(|line| if is_remark(line) { "" } else { line });
        let text = lines.collect::<Vec<_>>().join("\n");
        let (text, separator) = match separator(&text) {
            Some(separator) => (text, separator),
            None => {
                let tabbed = |line: &str| line.split_whitespace().collect::<Vec<_>>().join("\t");
                (text.lines().map(tabbed).collect::<Vec<_>>().join("\n"), b'\t')
            }
        };
        let mut rows = Vec::new();
        for cells in records(&text, separator) {
            // A record's position is before the empty lines that precede it.
            let (line, byte) =
                cells.position().map_or((0, 0), |at| (at.line(), at.byte() as usize));
            let empty_lines = text.as_bytes()[byte..].iter().take_while(|&&it| it == b'\n').count();
            let last = (0..cells.len()).rfind(|&column| !cells[column].is_empty());
            let number = line + empty_lines as u64;
            rows.extend(last.map(|last| Row { number, cells, width: last + 1 }));
            Error::check_count("rows", rows.len(), MAX_ROWS)?;
        }
        Ok(Self { rows, separator })
    }

    /// The first row that `is_header` accepts, and the rows below it. Only titles may come before.
    pub fn under(&self, is_header: impl Fn(&Row) -> bool) -> Option<(&Row, &[Row])> {
        let is_title = |row: &Row| row.width < 3 || !row.cells().any(number::is_number);
        let mut head = self.rows.iter().take(HEAD_ROWS);
        let at = head.position(|row| is_header(row) || !is_title(row))?;
        is_header(&self.rows[at]).then(|| (&self.rows[at], &self.rows[at + 1..]))
    }

    /// A reader for `cells`, which learns from them whether the file's decimal mark is a comma.
    pub fn numbers<'a>(&self, cells: impl Iterator<Item = &'a str>) -> Numbers {
        Numbers { mark: cells.filter_map(number::evident_mark).next(), separator: self.separator }
    }
}

pub struct Numbers {
    mark: Option<Mark>,
    separator: u8,
}

impl Numbers {
    /// The number in a cell, of either sign, unless the cell is empty.
    pub fn signed(&self, row: &Row, column: usize, what: &str) -> Result<Option<f64>, Error> {
        let cell = row.cell(column);
        if cell.is_empty() {
            return Ok(None);
        }
        // A spreadsheet separates cells with semicolons where its decimal mark is the comma.
        let mark = self.mark.or(match self.separator {
            b';' => cell.contains(',').then_some(Mark::Comma),
            b',' => Some(Mark::Point),
            _ => cell.contains('.').then_some(Mark::Point),
        });
        let shown: String = cell.chars().take(40).collect();
        number::read(cell, mark)
            .map(Some)
            .map_err(|why| row.error(format!("the {what} {shown:?} {why}")))
    }

    /// The same for a number that may not be negative.
    pub fn amount(&self, row: &Row, column: usize, what: &str) -> Result<Option<f64>, Error> {
        match self.signed(row, column, what)? {
            Some(value) if value < 0.0 => Err(row.error(format!("the {what} {value} is negative"))),
            value => Ok(value.map(f64::abs)),
        }
    }

    pub fn required(&self, row: &Row, column: usize, what: &str) -> Result<f64, Error> {
        self.amount(row, column, what)?.ok_or_else(|| row.error(format!("the {what} is missing")))
    }
}

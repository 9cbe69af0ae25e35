//! Reads the table of functions, whose notation is at the head of `table/supported.txt`.

pub const HANDLES: [&str; 11] = [
    "Comm",
    "Datatype",
    "Errhandler",
    "File",
    "Group",
    "Info",
    "Message",
    "Op",
    "Request",
    "Session",
    "Win",
];

#[derive(Clone)]
pub struct Parameter {
    pub is_const: bool,
    /// The type, less `const`, pointers and "MPI_".
    pub base: String,
    pub pointers: usize,
    /// It may end in array bounds.
    pub name: String,
    /// It reaches the implementation together with the one before.
    pub is_joined: bool,
}

/// The three ways to call a collective.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Blocking,
    Immediate,
    Persistent,
}

/// One exported function.
#[derive(Clone)]
pub struct Function {
    pub name: String,
    pub area: String,
    /// The `@` line that it stands under.
    pub access: String,
    pub parameters: Vec<Parameter>,
    pub is_variadic: bool,
    pub result: Parameter,
    pub form: Option<Form>,
    pub implementation: String,
}

impl Function {
    pub fn is_supported(&self) -> bool {
        !matches!(&*self.access, "unsupported" | "declined")
    }
}

fn parameter(text: &str, is_large: bool, is_joined: bool) -> Parameter {
    let (kind, name) = text.trim_matches(['{', '}']).rsplit_once(' ').expect(text);
    let bases = kind.trim_start_matches("const ").trim_end_matches('*');
    let (small, large) = bases.split_once('|').unwrap_or((bases, bases));
    Parameter {
        is_const: kind.starts_with("const "),
        base: if is_large { large } else { small }.into(),
        pointers: kind.matches('*').count(),
        name: name.into(),
        is_joined,
    }
}

fn parameters(list: &str, is_large: bool) -> Vec<Parameter> {
    let mut is_open = false;
    let each = |text: &str| {
        let parameter = parameter(text, is_large, is_open);
        is_open = (is_open || text.starts_with('{')) && !text.ends_with('}');
        parameter
    };
    list.split(", ").filter(|text| !matches!(*text, "" | "...")).map(each).collect()
}

/// Every function that a row stands for.
fn expand(row: &str, area: &str, access: &str) -> Vec<Function> {
    let (row, implementation) = row.split_once(" = ").map_or((row, None), |(a, b)| (a, Some(b)));
    let (row, result) = row.split_once(" -> ").unwrap_or((row, "int"));
    let (name, list) = row.trim_end_matches(')').split_once('(').expect(row);
    let stem = name.trim_end_matches('+');
    let forms = match name.ends_with('+') {
        false => vec![(stem.into(), None, "")],
        true => vec![
            (stem.into(), Some(Form::Blocking), ""),
            (format!("I{}", stem.to_lowercase()), Some(Form::Immediate), ", Request* request"),
            (format!("{stem}_init"), Some(Form::Persistent), ", Info info, Request* request"),
        ],
    };
    let widths: &[bool] = if list.contains('|') { &[false, true] } else { &[false] };
    let prefix = if stem.starts_with("MPIX_") { "" } else { "MPI_" };
    let mut functions = Vec::new();
    for (name, form, more) in forms {
        functions.extend(widths.iter().map(|&is_large| Function {
            name: format!("{prefix}{name}{}", if is_large { "_c" } else { "" }),
            area: area.into(),
            access: access.into(),
            parameters: parameters(&format!("{list}{more}"), is_large),
            is_variadic: list.ends_with("..."),
            result: parameter(&format!("{result} result"), false, false),
            form,
            implementation: implementation.map_or_else(|| stem.to_lowercase(), Into::into),
        }));
    }
    functions
}

pub fn parse(table: &str) -> Vec<Function> {
    let (mut area, mut access, mut functions) = ("", "", Vec::new());
    for line in table.lines() {
        if let Some(title) = line.strip_prefix("## ") {
            area = title;
        } else if let Some(word) = line.strip_prefix('@') {
            access = word;
        } else if !line.is_empty() && !line.starts_with('#') {
            functions.extend(expand(line, area, access));
        }
    }
    functions
}

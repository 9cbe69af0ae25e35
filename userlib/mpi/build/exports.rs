//! The exported symbols: each converts its arguments and calls the implementation through `entry`.

use crate::table::{Form, Function, HANDLES, Parameter};

fn rust_type(parameter: &Parameter) -> String {
    let pointers = parameter.pointers + usize::from(parameter.name.ends_with(']'));
    let base = match &*parameter.base {
        "int" | "T_cb_safety" => "c_int".into(),
        "char" => "c_char".into(),
        "double" => "f64".into(),
        "Aint" => "isize".into(),
        "Count" | "Offset" => "i64".into(),
        "Status" => "abi::Status".into(),
        "User_function" | "User_function_c" => {
            return format!(
                "Option<abi::{}>",
                parameter.base.replace("_f", "F").replace("_c", "C")
            );
        }
        handle if HANDLES.contains(&handle) => format!("abi::{handle}"),
        _ if pointers == 0 => "usize".into(),
        _ => "c_void".into(),
    };
    if parameter.is_const { "*const " } else { "*mut " }.repeat(pointers) + &base
}

/// Whose handler hears of an error.
fn scope(function: &Function) -> String {
    let find = |base| function.parameters.iter().position(|it| it.base == base && it.pointers == 0);
    match (find("Comm"), find("Errhandler")) {
        _ if function.access == "declined" => "Scope::Handler(dialect::errors_return())".into(),
        (Some(at), _) => format!("Scope::Comm(a{at})"),
        _ if let Some(at) = find("Win") => format!("Scope::Window(a{at})"),
        (None, Some(at)) => format!("Scope::Handler(a{at})"),
        (None, None) => "Scope::Comm(abi::COMM_NULL)".into(),
    }
}

/// The implementation's arguments.
fn arguments(function: &Function) -> String {
    let all = function.parameters.len();
    let (own, form) = match function.form {
        None => (all, String::new()),
        Some(Form::Blocking) => (all, "Form::Blocking".into()),
        Some(Form::Immediate) => (all - 1, format!("Form::Immediate(arg(a{})?)", all - 1)),
        Some(Form::Persistent) => {
            (all - 2, format!("Form::persistent(arg(a{})?, arg(a{})?)", all - 2, all - 1))
        }
    };
    let places: Vec<_> = (0..own).collect();
    let groups = places.chunk_by(|_, &next| function.parameters[next].is_joined).map(|group| {
        let names: Vec<_> = group.iter().map(|at| format!("a{at}")).collect();
        format!("arg(({}))?, ", names.join(", "))
    });
    groups.collect::<String>() + &form
}

pub fn to_rust(function: &Function) -> String {
    let Function { name, implementation, area, .. } = function;
    let numbered = || function.parameters.iter().enumerate();
    let declared: String =
        numbered().map(|(at, it)| format!("a{at}: {}, ", rust_type(it))).collect();
    let passed: String = numbered().map(|(at, _)| format!("a{at}, ")).collect();
    let signature = format!("({declared}) -> {}", rust_type(&function.result));
    let (scope, arguments) = (scope(function), arguments(function));
    let body = match &*function.access {
        "direct" => format!("calls::{implementation}({passed})"),
        _ if !function.is_supported() => format!("entry::refuse({name:?}, {scope}, {area:?})"),
        access => format!(
            "entry::enter({name:?}, Access::{}{}, {scope}, #[inline(always)] move || unsafe {{ calls::{implementation}({arguments}) }})",
            access[..1].to_uppercase(),
            &access[1..],
        ),
    };
    // Neither name calls the other, so a profiler that takes the first sees each call once.
    format!(
        "const _: () = {{
    #[inline(never)]
    unsafe extern \"C\" fn call{signature} {{ {body} }}
    #[unsafe(no_mangle)]
    unsafe extern \"C\" fn {name}{signature} {{ unsafe {{ call({passed}) }} }}
    #[unsafe(no_mangle)]
    unsafe extern \"C\" fn P{name}{signature} {{ unsafe {{ call({passed}) }} }}
}};
"
    )
}

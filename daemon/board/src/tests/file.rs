use super::*;
use crate::file::parse;

#[track_caller]
fn assert_refused(text: &str, message: &str) {
    let error = parse(text, "test").unwrap_err().to_string();
    assert!(error.starts_with(message), "{error}");
}

#[test]
fn counts_expand_and_dependencies_name_all_copies_or_one() {
    let subtasks = [
        "name = 'a', count = 2, work = '1M 30s'",
        "name = 'b', count = 2, after = ['a.{index}'], work = 0.5, ranks = 4",
        "name = 'c', after = ['b']",
    ];
    let task = task("deadline = '1.5h'", &subtasks);
    let rows: Vec<_> =
        task.subtasks.iter().map(|it| (&*it.name, &*it.command[1], &*it.after)).collect();
    let expected: [(_, _, &[u32]); 5] = [
        ("a.0", "0", &[]),
        ("a.1", "1", &[]),
        ("b.0", "0", &[0]),
        ("b.1", "1", &[1]),
        ("c", "{index}", &[2, 3]),
    ];
    assert_eq!(rows, expected);
    assert_eq!(
        (task.work(), task.price, task.deadline),
        (seconds(185), 185.0, Some(seconds(5400)))
    );
}

#[test]
fn the_sample_reads_the_same_as_windows_saves_it() {
    let sample = include_str!("../../samples/primes.toml");
    let saved = format!("\u{feff}{}", sample.replace('\n', "\r\n"));
    assert_eq!(parse(&saved, "primes").unwrap(), parse(sample, "primes").unwrap());
}

#[test]
fn a_flawed_graph_names_its_line_and_its_subtasks() {
    let (a, b) = ("name = 'a', work = 40", "name = 'b', work = 30, after = ['a']");
    let cycle = [a, "name = 'x', after = ['a', 'y']", "name = 'y', after = ['x']"];
    assert_refused(&text("", &cycle), "line 3: a cycle of dependencies: x -> y -> x");
    assert_refused(&text("", &[b]), "line 2: no subtask is named \"a\"");
    assert_refused(&text("", &[a, b, a]), "line 4: two subtasks are named \"a\"");
    let hopeless = "line 5: the deadline of 1m is hopeless: a -> b takes 1m 10s with any number";
    assert_refused(&text("deadline = 60", &[a, b]), hopeless);
    task("deadline = 70", &[a, b]);
}

#[test]
fn a_bad_value_names_its_line_and_the_rule() {
    for (fields, message) in [
        ("work = 'soon'", "soon is no length of time"),
        ("work = -1", "-1 is no length of time"),
        ("work = 0", "a time is above zero"),
        ("timeout = '2y'", "a time is above zero and at most a year"),
        ("ranks = 0", "a subtask has 1 to 4096 ranks"),
        ("count = 0", "invalid value"),
        ("count = 4000000000", "a task has at most 100000 subtasks"),
        ("afer = []", "unknown field `afer`"),
        ("after = ['caf\u{fffd}']", "this is not UTF-8"),
    ] {
        let text = text("", &["name = 'a'", &format!("name = 'b', {fields}")]);
        assert_refused(&text, &format!("line 3: {message}"));
    }
    let dense = ["name = 'a', count = 50000", "name = 'b', count = 50000, after = ['a']"];
    assert_refused(&text("", &dense), "line 3: a task has at most 2000000 dependencies");
    assert_refused(&text("price = nan", &["name = 'a'"]), "line 4: a price is a number");
    assert_refused(&text("env.'A=B' = ''", &["name = 'a'"]), "line 4: a variable needs a name");
    assert_refused("", "line 1: it has no [[subtask]]");
    let command = |value| format!("[[subtask]]\nname = 'a'\ncommand = {value}");
    assert_refused(&command("'ls -l'"), "line 3: a command is a list of arguments");
    assert_refused(&command("['sleep', 1]"), "line 3: put the argument 1 in quotes");
    assert_refused(&command("[]"), "line 1: the command names no program");
}

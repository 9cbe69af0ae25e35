//! The task file, which people write in TOML. Every error names its line.

use crate::task::{Flaw, Part, Setting, Subtask, Task, check_size};
use serde::Deserialize;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::time::Duration;
use toml::{Spanned, Value};

/// The longest task file.
const MOST_BYTES: usize = 32 << 20;
/// In the arguments of a subtask with a `count`, this stands for the copy's number.
const INDEX_MARK: &str = "{index}";

/// What is wrong with a task file.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct Error {
    line: usize,
    cause: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TaskText {
    name: Option<Spanned<String>>,
    price: Option<Spanned<f64>>,
    deadline: Option<Spanned<Seconds>>,
    directory: Option<Spanned<String>>,
    #[serde(default)]
    env: BTreeMap<Spanned<String>, String>,
    #[serde(default)]
    subtask: Vec<Spanned<SubtaskText>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SubtaskText {
    name: Spanned<String>,
    command: Arguments,
    work: Option<Seconds>,
    #[serde(default)]
    after: Vec<Spanned<String>>,
    count: Option<std::num::NonZero<u32>>,
    ranks: Option<u32>,
    timeout: Option<Seconds>,
    #[serde(default)]
    backup: bool,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
struct Seconds(Duration);

/// A time such as `90`, `1.5s` or `2h 30m`. A bare number is seconds.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    let time = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        // To the parser `M` is months, where people mean minutes.
        Err(_) => humantime::parse_duration(&text.to_lowercase()).ok(),
    };
    time.ok_or_else(|| format!("{text} is no length of time: write seconds, or as in \"2h 30m\""))
}

impl TryFrom<Value> for Seconds {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        parse_time(&value.as_str().map_or_else(|| value.to_string(), String::from)).map(Self)
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct Arguments(Vec<String>);

impl TryFrom<Value> for Arguments {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let Value::Array(words) = value else {
            return Err("a command is a list of arguments, as in [\"gzip\", \"-9\", \"data\"]; \
                for shell text write [\"sh\", \"-c\", \"TEXT\"]"
                .into());
        };
        let text = |word| match word {
            Value::String(word) => Ok(word),
            other => Err(format!("put the argument {other} in quotes")),
        };
        words.into_iter().map(text).collect::<Result<_, _>>().map(Self)
    }
}

/// A fault, and its offset in the text.
type Fault = (usize, String);

impl SubtaskText {
    fn copies(&self) -> usize {
        self.count.map_or(1, |count| count.get() as usize)
    }

    fn copy(&self, number: usize, after: Vec<u32>) -> Subtask {
        let (mut name, mut command) = (self.name.get_ref().clone(), self.command.0.clone());
        if self.count.is_some() {
            name = format!("{name}.{number}");
            command.iter_mut().for_each(|it| *it = it.replace(INDEX_MARK, &number.to_string()));
        }
        let work = self.work.map_or(Duration::from_secs(1), |work| work.0);
        let timeout = self.timeout.map(|timeout| timeout.0);
        Subtask { name, command, work, after, ranks: self.ranks, timeout, backup: self.backup }
    }
}

impl TaskText {
    /// For each name, the places in the task that it stands for.
    fn places(&self) -> Result<HashMap<String, Range<u32>>, Fault> {
        let (mut places, mut count) = (HashMap::new(), 0);
        for text in self.subtask.iter().map(Spanned::get_ref) {
            let (name, at) = (text.name.get_ref(), text.name.span().start);
            check_size(count + text.copies(), 0, 0).map_err(|flaw| (at, flaw.cause))?;
            let all = count as u32..(count + text.copies()) as u32;
            let copies = all.clone().filter(|_| text.count.is_some()).enumerate();
            let copies =
                copies.map(|(number, place)| (format!("{name}.{number}"), place..place + 1));
            for (name, range) in copies.chain([(name.clone(), all)]) {
                if places.insert(name.clone(), range).is_some() {
                    return Err((at, format!("two subtasks are named {name:?}")));
                }
            }
            count += text.copies();
        }
        Ok(places)
    }

    /// The subtasks, and the offset of the text that each comes from.
    fn subtasks(&self) -> Result<(Vec<Subtask>, Vec<usize>), Fault> {
        let places = self.places()?;
        let (mut subtasks, mut offsets, mut dependencies, mut bytes) = (vec![], vec![], 0, 0);
        for text in &self.subtask {
            let (at, text) = (text.span().start, text.get_ref());
            for number in 0..text.copies() {
                let mut after = Vec::new();
                for name in &text.after {
                    let wanted = name.get_ref().replace(INDEX_MARK, &number.to_string());
                    let unknown = || (name.span().start, format!("no subtask is named {wanted:?}"));
                    let range = places.get(&wanted).ok_or_else(unknown)?;
                    dependencies += range.len();
                    check_size(0, dependencies, 0).map_err(|flaw| (at, flaw.cause))?;
                    after.extend(range.clone());
                }
                let subtask = text.copy(number, after);
                bytes += subtask.text_bytes();
                check_size(0, 0, bytes).map_err(|flaw| (at, flaw.cause))?;
                subtasks.push(subtask);
                offsets.push(at);
            }
        }
        Ok((subtasks, offsets))
    }

    fn task(&self, default_name: &str) -> Result<Task, Fault> {
        fn start<T>(value: Option<&Spanned<T>>) -> Option<usize> {
            value.map(|value| value.span().start)
        }
        let (subtasks, offsets) = self.subtasks()?;
        let variables =
            self.env.iter().map(|(name, value)| (name.get_ref().clone(), value.clone()));
        let mut task = Task {
            name: self.name.as_ref().map_or(default_name, |name| name.get_ref()).into(),
            price: 0.0,
            deadline: self.deadline.as_ref().map(|deadline| deadline.get_ref().0),
            setting: Setting {
                directory: self.directory.clone().map(Spanned::into_inner),
                environment: variables.collect(),
            },
            subtasks,
        };
        task.price = self.price.as_ref().map_or(task.work().as_secs_f64(), |it| *it.get_ref());
        let locate = |Flaw { part, cause }| {
            let offset = match part {
                Part::Whole => None,
                Part::Name => start(self.name.as_ref()),
                Part::Price => start(self.price.as_ref()),
                Part::Deadline => start(self.deadline.as_ref()),
                Part::Setting => start(self.env.keys().next().or(self.directory.as_ref())),
                Part::Subtask(index) => Some(offsets[index as usize]),
            };
            (offset.unwrap_or(0), cause)
        };
        task.check().map_err(locate)?;
        Ok(task)
    }
}

/// The task in a file's text, checked as a board will check it.
pub fn parse(text: &str, default_name: &str) -> Result<Task, Error> {
    if text.len() > MOST_BYTES {
        return Err(Error {
            line: 1,
            cause: format!("a task file has at most {MOST_BYTES} bytes"),
        });
    }
    let read = || {
        // What a decoder has replaced must not reach a command.
        if let Some(at) = text.find(char::REPLACEMENT_CHARACTER) {
            return Err((at, "this is not UTF-8: save the file in that encoding".into()));
        }
        let fault = |it: toml::de::Error| (it.span().map_or(0, |it| it.start), it.message().into());
        toml::from_str::<TaskText>(text).map_err(fault)?.task(default_name)
    };
    read().map_err(|(offset, cause)| Error {
        line: text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1,
        cause,
    })
}

//! What decodes into a program's own types: letters, and a checkpoint's file.

use crate::*;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use unisono::checkpoint::Registry;
use unisono::mailbox::{Bytes, decode, decode_into};
use unisono_uapi::checkpoint::{self, Form, MAGIC, Part, Preamble, Saved, VERSION};
use unisono_uapi::mailbox::{Head, ticket_tag};
use zerocopy::IntoBytes;

/// Much of what serde has, and a way to nest it.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
enum Value {
    #[default]
    Nothing,
    Numbers(u8, i32, u64, i128, bool, char),
    Text(String, Bytes),
    Maybe(Option<Box<Value>>),
    List(Vec<Value>),
    Map(BTreeMap<u16, Value>),
}

fn value() -> Value {
    let leaves =
        vec![Value::Numbers(1, -2, 3, 4, true, 'é'), Value::Text("a".into(), Bytes(vec![5]))];
    Value::Maybe(Some(Value::Map([(6, Value::List(leaves))].into()).into()))
}

pub const LETTERS: Target = Target {
    name: "letters",
    run: |input| {
        let Some((_, body)) = Head::split(input) else { return false };
        let _ = decode::<(&str, &[u8], f64)>(PEER.rank, body);
        let (mut place, found) = (vec![value()], decode::<Vec<Value>>(PEER.rank, body).ok());
        let refilled = decode_into(PEER.rank, body, &mut place).ok().map(|()| place);
        // Only nesting near the limit, where the two use the stack differently, may set them apart.
        assert!(found == refilled || body.len() > 100);
        found.is_some()
    },
    seeds: || {
        let letter = |head: Head| {
            let mut bytes = vec![0; head.bytes()];
            head.put(&mut bytes);
            [bytes, join_values([vec![value()]])].concat()
        };
        [Head::Post, Head::Request(ticket_tag(1)), Head::Reply].map(letter).into()
    },
};

#[derive(Default)]
struct State(Value, Vec<u32>, [u16; 2]);

/// Each piece is a section, and gets its checksum, which no search would find.
fn read_checkpoint(input: &[u8]) -> bool {
    let (mut file, mut sum) = (Vec::new(), crc32fast::Hasher::new());
    for section in pieces(input) {
        sum.update(section);
        file.extend([section, &sum.clone().finalize().to_le_bytes()].concat());
    }
    let registry = Registry::<State>::new()
        .value("value", |state| &mut state.0)
        .vec("vec", |state| &mut state.1)
        .slice("slice", |state| &mut state.2);
    as_file(&file, |path| registry.read_file(path, &mut State::default()).is_ok())
}

fn sections() -> Vec<Vec<u8>> {
    let parts = [
        ("value", Form::Value, join_values([value()])),
        ("vec", Form::Elements(4), vec![1; 12]),
        ("slice", Form::Elements(2), vec![2; 4]),
    ];
    let part = |(name, form, bytes): &(&str, Form, Vec<u8>)| Part {
        name: name.to_string(),
        form: *form,
        bytes: bytes.len() as u64,
    };
    let (identity, listed) = ("job".into(), parts.iter().map(part).collect());
    let head = checkpoint::Head {
        number: 1,
        launch: 1,
        size: 2,
        rank: 0,
        is_big_endian: false,
        identity,
        parts: listed,
    };
    let head = join_values([head]);
    let preamble =
        Preamble { magic: MAGIC, version: VERSION.into(), head_bytes: (head.len() as u32).into() };
    let saved = Saved { source: 1.into(), context: 0.into(), tag: 7.into(), bytes: 2.into() };
    let messages = [&1u64.to_le_bytes(), saved.as_bytes(), b"hi"].concat();
    let bodies = parts.into_iter().map(|(.., bytes)| bytes);
    [[preamble.as_bytes(), &head].concat()].into_iter().chain(bodies).chain([messages]).collect()
}

pub const CHECKPOINT: Target =
    Target { name: "checkpoint", run: read_checkpoint, seeds: || vec![sections().join(SEPARATOR)] };

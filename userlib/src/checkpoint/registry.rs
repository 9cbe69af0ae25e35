//! The parts of a rank's state, and how each becomes bytes and comes back.

use super::fault::Cause;
use super::file::Reader;
use crate::Plain;
use serde::{Serialize, de::DeserializeOwned};
use std::borrow::Cow;
use std::path::Path;
use unisono_uapi::checkpoint::{Form, Part};
use zerocopy::IntoBytes;

/// The bytes of a part, unless the state itself holds them.
type Encoded = Option<Vec<u8>>;

/// One part of a state `S`.
trait Access<S> {
    fn form(&self) -> Form;
    fn save<'s>(&self, state: &'s mut S) -> Result<Cow<'s, [u8]>, String>;
    /// Reads the part's section.
    fn load(&self, state: &mut S, part: &Part, reader: &mut Reader) -> Result<(), Cause>;
}

struct Value<S, T>(fn(&mut S) -> &mut T);
struct Growing<S, T>(fn(&mut S) -> &mut Vec<T>);
struct Fixed<S, T>(fn(&mut S) -> &mut [T]);

impl<S, T: Serialize + DeserializeOwned> Access<S> for Value<S, T> {
    fn form(&self) -> Form {
        Form::Value
    }

    fn save<'s>(&self, state: &'s mut S) -> Result<Cow<'s, [u8]>, String> {
        // Postcard writes some types that it cannot read, and a restart would be too late to say so.
        let bytes = postcard::to_stdvec(self.0(state)).map_err(|error| error.to_string())?;
        match postcard::take_from_bytes::<T>(&bytes) {
            Ok((_, [])) => Ok(bytes.into()),
            _ => Err(
                "postcard cannot read it back, as with `untagged`, `tag` or `skip_serializing_if`"
                    .into(),
            ),
        }
    }

    fn load(&self, state: &mut S, part: &Part, reader: &mut Reader) -> Result<(), Cause> {
        let bytes = reader.vector(part.bytes)?;
        reader.end_section()?;
        let Ok((value, [])) = postcard::take_from_bytes(&bytes) else {
            return Err(reader.misfit(format_args!("its part {:?} is of another type", part.name)));
        };
        *self.0(state) = value;
        Ok(())
    }
}

impl<S, T: Plain> Access<S> for Growing<S, T> {
    fn form(&self) -> Form {
        Form::Elements(size_of::<T>() as u64)
    }

    fn save<'s>(&self, state: &'s mut S) -> Result<Cow<'s, [u8]>, String> {
        Ok(self.0(state).as_bytes().into())
    }

    fn load(&self, state: &mut S, part: &Part, reader: &mut Reader) -> Result<(), Cause> {
        const { assert!(size_of::<T>() > 0, "elements must have a size") };
        let (vector, len) = (self.0(state), reader.expect(part.bytes)? / size_of::<T>());
        if vector.len() != len {
            *vector = Vec::new();
            *vector = reader.zeroed(len)?;
        }
        reader.fill(vector.as_mut_bytes()).and_then(|()| reader.end_section())
    }
}

impl<S, T: Plain> Access<S> for Fixed<S, T> {
    fn form(&self) -> Form {
        Form::Elements(size_of::<T>() as u64)
    }

    fn save<'s>(&self, state: &'s mut S) -> Result<Cow<'s, [u8]>, String> {
        Ok(self.0(state).as_mut_bytes()[..].into())
    }

    fn load(
        &self,
        state: &mut S,
        Part { name, bytes, .. }: &Part,
        reader: &mut Reader,
    ) -> Result<(), Cause> {
        let room = self.0(state).as_mut_bytes();
        if room.len() as u64 != *bytes {
            let now = room.len();
            return Err(
                reader.misfit(format_args!("its part {name:?} has {bytes} bytes, not {now}"))
            );
        }
        reader.fill(room).and_then(|()| reader.end_section())
    }
}

/// Says which parts of a rank's state `S` its checkpoints hold. Each has a name, and a function
/// that finds it in the state. Ranks may differ in their parts.
#[must_use = "nothing happens until `open`"]
pub struct Registry<S> {
    parts: Vec<(String, Box<dyn Access<S> + Send>)>,
    pub(super) identity: String,
}

impl<S: 'static> Registry<S> {
    /// A registry with no parts.
    pub fn new() -> Self {
        let mut words = std::env::args_os();
        let program = words.next().and_then(|path| Some(Path::new(&path).file_name()?.to_owned()));
        let words: Vec<_> =
            program.into_iter().chain(words).map(|it| it.display().to_string()).collect();
        Self { parts: Vec::new(), identity: words.join(" ") }
    }

    /// Names the job, in place of its command line. It resumes only from checkpoints of that name.
    pub fn identity(self, identity: impl Into<String>) -> Self {
        Self { identity: identity.into(), ..self }
    }

    /// Adds a value that serde writes and reads with postcard. Each checkpoint checks that it can.
    pub fn value<T>(self, name: impl Into<String>, part: fn(&mut S) -> &mut T) -> Self
    where
        T: Serialize + DeserializeOwned + 'static,
    {
        self.with(name.into(), Value(part))
    }

    /// Adds a vector, which is written with no copy. It gets its old length back.
    pub fn vec<T: Plain>(self, name: impl Into<String>, part: fn(&mut S) -> &mut Vec<T>) -> Self {
        self.with(name.into(), Growing(part))
    }

    /// Adds a slice, which is written with no copy. It must have the same length in every run.
    pub fn slice<T: Plain>(self, name: impl Into<String>, part: fn(&mut S) -> &mut [T]) -> Self {
        self.with(name.into(), Fixed(part))
    }

    fn with(mut self, name: String, access: impl Access<S> + Send + 'static) -> Self {
        self.parts.push((name, Box::new(access)));
        self
    }
}

impl<S> Registry<S> {
    pub(super) fn check(&self) -> Result<(), Cause> {
        let mut names = foldhash::HashSet::default();
        match self.parts.iter().find(|(name, _)| !names.insert(name)) {
            Some((name, _)) => {
                Err(Cause::BadPart { name: name.clone(), why: "it is registered twice".into() })
            }
            None => Ok(()),
        }
    }

    /// Lists the parts, with the bytes of those that had to be encoded.
    pub(super) fn survey(&self, state: &mut S) -> Result<(Vec<Part>, Vec<Encoded>), Cause> {
        let describe = |(name, access): &(String, Box<dyn Access<S> + Send>)| {
            let bad = |why| Cause::BadPart { name: name.clone(), why };
            let bytes = access.save(state).map_err(bad)?;
            let part = Part { name: name.clone(), form: access.form(), bytes: bytes.len() as u64 };
            Ok((part, matches!(bytes, Cow::Owned(_)).then(|| bytes.into_owned())))
        };
        self.parts.iter().map(describe).collect()
    }

    /// The bytes of a part that needs no encoding.
    pub(super) fn bytes<'s>(&self, index: usize, state: &'s mut S) -> Cow<'s, [u8]> {
        self.parts[index].1.save(state).unwrap_or_default()
    }

    /// Reads the sections of `parts`, which may have been registered in another order.
    pub(super) fn load(
        &self,
        state: &mut S,
        parts: &[Part],
        reader: &mut Reader,
    ) -> Result<(), Cause> {
        let mut unloaded: foldhash::HashMap<_, _> =
            self.parts.iter().map(|(name, it)| (name, it)).collect();
        for part @ Part { name, form, .. } in parts {
            match unloaded.remove(name) {
                Some(access) if access.form() == *form => access.load(state, part, reader)?,
                Some(_) => {
                    return Err(reader.misfit(format_args!("its part {name:?} is of another type")));
                }
                None => {
                    return Err(reader.misfit(format_args!("its part {name:?} is not registered")));
                }
            }
        }
        let lacking = unloaded.into_keys().min();
        lacking.map_or(Ok(()), |name| Err(reader.misfit(format_args!("it has no part {name:?}"))))
    }
}

impl<S: 'static> Default for Registry<S> {
    fn default() -> Self {
        Self::new()
    }
}

impl<S> std::fmt::Debug for Registry<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.parts.iter().map(|(name, _)| name)).finish()
    }
}

//! Writing and reading one file, in the layout of [`unisono_uapi::checkpoint`].

use super::fault::{Cause, text};
use crate::matching::Key;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use unisono_uapi::Context;
use unisono_uapi::checkpoint::{Head, MAGIC, Preamble, Saved, VERSION};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// So much is summed and copied at a time, while it is in cache.
const PIECE_BYTES: usize = 256 << 10;
/// After so much the disk is set to work, so that it writes while the rest is copied.
const WRITEBACK_BYTES: usize = 4 << 20;

/// The messages that a file holds, oldest first.
pub type Messages = Vec<(Key, Vec<u8>)>;

pub struct Writer<'a> {
    file: BufWriter<&'a File>,
    sum: crc32fast::Hasher,
    since_writeback: usize,
}

impl<'a> Writer<'a> {
    pub fn begin(file: &'a File, head: &Head) -> io::Result<Self> {
        let file = BufWriter::with_capacity(PIECE_BYTES / 4, file);
        let mut writer = Self { file, sum: Default::default(), since_writeback: 0 };
        let head = postcard::to_stdvec(head).map_err(io::Error::other)?;
        let head_bytes = u32::try_from(head.len()).map_err(io::Error::other)?.into();
        writer.put(Preamble { magic: MAGIC, version: VERSION.into(), head_bytes }.as_bytes())?;
        writer.section(&head).map(|()| writer)
    }

    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        for piece in bytes.chunks(PIECE_BYTES) {
            self.sum.update(piece);
            self.file.write_all(piece)?;
            self.since_writeback += piece.len();
            if self.since_writeback >= WRITEBACK_BYTES {
                self.since_writeback = 0;
                let file = self.file.get_ref().as_raw_fd();
                // SAFETY: it takes numbers. It is only a hint, and `fsync` reports any failure.
                unsafe { libc::sync_file_range(file, 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
            }
        }
        Ok(())
    }

    /// Writes `bytes`, and ends a section.
    pub fn section(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.put(bytes)?;
        // A CRC that took itself in would forget all that came before.
        self.file.write_all(&self.sum.clone().finalize().to_le_bytes())
    }

    pub fn end(mut self, messages: &[(Key, &[u8])]) -> io::Result<()> {
        self.put(&(messages.len() as u64).to_le_bytes())?;
        for (Key { peer, context, tag }, payload) in messages {
            let (source, bytes) = (peer.0.into(), (payload.len() as u64).into());
            self.put(
                Saved { source, context: context.0.into(), tag: tag.0.into(), bytes }.as_bytes(),
            )?;
            self.put(payload)?;
        }
        self.section(&[])?;
        self.file.flush()
    }
}

/// Believes no length that the file is too short for.
pub struct Reader {
    path: PathBuf,
    file: BufReader<File>,
    sum: crc32fast::Hasher,
    left: u64,
}

impl Reader {
    pub fn open(path: &Path) -> Result<(Self, Head), Cause> {
        let open = || File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)));
        let (left, file) = open().map_err(|error| failure(path, error))?;
        let file = BufReader::with_capacity(PIECE_BYTES / 4, file);
        let mut reader = Self { path: path.into(), file, sum: Default::default(), left };
        let Preamble { magic, version, head_bytes } = reader.get()?;
        if magic != MAGIC {
            return Err(reader.damage("it does not start like a checkpoint"));
        }
        let head = reader.vector(head_bytes.get().into())?;
        reader.end_section()?;
        if version.get() != VERSION {
            let why = format!("it has format {version}, and this release reads up to {VERSION}");
            return Err(reader.misfit(why));
        }
        let head =
            postcard::from_bytes(&head).map_err(|_| reader.damage("its head is malformed"))?;
        Ok((reader, head))
    }

    pub fn damage(&self, why: impl ToString) -> Cause {
        Cause::Damaged { path: text(&self.path), why: why.to_string() }
    }

    pub fn misfit(&self, why: impl ToString) -> Cause {
        Cause::Misfit { path: text(&self.path), why: why.to_string() }
    }

    /// `bytes`, if the file has so many more.
    pub fn expect(&self, bytes: u64) -> Result<usize, Cause> {
        let bytes = usize::try_from(bytes).ok().filter(|_| bytes <= self.left);
        bytes.ok_or_else(|| self.damage("it is cut short"))
    }

    pub fn fill(&mut self, room: &mut [u8]) -> Result<(), Cause> {
        self.left -= self.expect(room.len() as u64)? as u64;
        for piece in room.chunks_mut(PIECE_BYTES) {
            self.file.read_exact(piece).map_err(|error| failure(&self.path, error))?;
            self.sum.update(piece);
        }
        Ok(())
    }

    pub fn vector(&mut self, bytes: u64) -> Result<Vec<u8>, Cause> {
        let mut vector = self.zeroed(self.expect(bytes)?)?;
        self.fill(&mut vector).map(|()| vector)
    }

    pub fn zeroed<T: FromBytes>(&self, len: usize) -> Result<Vec<T>, Cause> {
        T::new_vec_zeroed(len).map_err(|_| self.misfit("there is not enough memory to load it"))
    }

    fn get<T: FromBytes + IntoBytes + Immutable>(&mut self) -> Result<T, Cause> {
        let mut value = T::new_zeroed();
        self.fill(value.as_mut_bytes()).map(|()| value)
    }

    pub fn end_section(&mut self) -> Result<(), Cause> {
        let before = self.sum.clone();
        let stored = u32::from_le_bytes(self.get()?);
        self.sum = before;
        match stored == self.sum.clone().finalize() {
            true => Ok(()),
            false => Err(self.damage("its checksum is wrong")),
        }
    }

    /// The messages that end the file of a job of `size` ranks.
    pub fn end(mut self, size: u32) -> Result<Messages, Cause> {
        let mut messages = Vec::new();
        for _ in 0..u64::from_le_bytes(self.get()?) {
            let Saved { source, context, tag, bytes } = self.get()?;
            let key = Key {
                peer: source.get().into(),
                context: context.get().into(),
                tag: tag.get().into(),
            };
            if key.peer.0 >= size || key.context >= Context::FIRST_RESERVED {
                return Err(self.damage("it holds a message that no rank can have sent"));
            }
            messages.push((key, self.vector(bytes.get())?));
        }
        self.end_section()?;
        if self.left == 0 { Ok(messages) } else { Err(self.damage("it goes on after its end")) }
    }
}

/// A file that is lost, or that the disk cannot read, is damaged. One that is barred is not.
fn failure(path: &Path, error: io::Error) -> Cause {
    match error.raw_os_error() {
        Some(libc::ENOENT) => Cause::Damaged { path: text(path), why: "it is missing".into() },
        None | Some(libc::EIO | libc::EBADMSG | libc::EUCLEAN) => {
            Cause::Damaged { path: text(path), why: error.to_string() }
        }
        Some(_) => super::fault::at(path)(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use unisono_uapi::checkpoint::{Form, Part};

    fn read(path: &Path, bytes: &[u8]) -> Result<usize, Cause> {
        std::fs::write(path, bytes).unwrap();
        let (mut reader, head) = Reader::open(path)?;
        for part in &head.parts {
            reader.vector(part.bytes).and_then(|_| reader.end_section())?;
        }
        reader.end(head.size).map(|messages| messages.len())
    }

    #[test]
    fn a_section_of_another_file_is_damage() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let [own, other] = [0, 1].map(|rank| {
            let parts = vec![Part { name: "a".into(), form: Form::Elements(1), bytes: 1 }];
            let identity = String::new();
            let head =
                Head { number: 1, launch: 1, size: 2, rank, is_big_endian: false, identity, parts };
            let created = File::create(&file).unwrap();
            let mut writer = Writer::begin(&created, &head).unwrap();
            writer.section(&[rank as u8]).and_then(|()| writer.end(&[])).unwrap();
            std::fs::read(&file).unwrap()
        });
        assert_eq!(read(file.path(), &own), Ok(0));
        let body = size_of::<Preamble>() + usize::from(own[12]) + 4;
        let spliced = [&own[..body], &other[body..]].concat();
        assert!(matches!(read(file.path(), &spliced), Err(Cause::Damaged { .. })));
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_damage() {
        let whole = include_bytes!("../../tests/api/version-1.checkpoint");
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(read(file.path(), whole), Ok(1));
        let flip = |bit: usize| {
            [&whole[..bit / 8], &[whole[bit / 8] ^ 1 << (bit % 8)], &whole[bit / 8 + 1..]].concat()
        };
        let cuts = (0..whole.len()).map(|len| whole[..len].to_vec());
        for bytes in (0..8 * whole.len()).map(flip).chain(cuts).chain([[&whole[..], &[0]].concat()])
        {
            assert!(matches!(read(file.path(), &bytes), Err(Cause::Damaged { .. })), "{bytes:?}");
        }
    }
}

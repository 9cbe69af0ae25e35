//! Buffered sends. The attached buffer sets how much may be in flight; the copies are the library's.

use crate::args::Address;
use crate::buffer::{Buffer, memory_of};
use crate::error::Result;
use crate::state::mpi;
use crate::work::Work;
use crate::{abi, threads};
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use unisono::raw::{Mode, Transfer, Watch};
use unisono::{Label, Rank};

struct Copy {
    number: u64,
    transfer: Transfer,
    bytes: Vec<u8>,
}

#[derive(Default)]
pub struct SendBuffer {
    attached: Cell<Option<(Address, usize)>>,
    in_flight: RefCell<Vec<Copy>>,
    bytes_in_flight: Cell<usize>,
    sent: Cell<u64>,
}

impl SendBuffer {
    pub fn is_attached(&self) -> bool {
        self.attached.get().is_some()
    }

    pub fn attach(&self, address: Address, size: i64) -> Result {
        ensure!(!self.is_attached(), ERR_BUFFER, "a buffer is attached already");
        let is_automatic = address.0.addr() == abi::BUFFER_AUTOMATIC;
        ensure!(is_automatic || size >= 0, ERR_ARG, "the size {size} is negative");
        ensure!(size == 0 || !address.0.is_null(), ERR_BUFFER, "the buffer is null");
        self.attached.set(Some((address, if is_automatic { 0 } else { size as usize })));
        Ok(())
    }

    /// Waits for the messages in flight, and gives the buffer back.
    pub fn detach(self: &Rc<Self>) -> Result<(Address, usize)> {
        self.flush().complete()?;
        Ok(self.attached.take().unwrap_or((Address(std::ptr::null_mut()), 0)))
    }

    /// Ends when the messages sent so far have left.
    pub fn flush(self: &Rc<Self>) -> Work {
        Work::Flush(self.clone(), self.sent.get())
    }

    pub fn has_sent(&self, count: u64, watch: &Watch<'_>) -> bool {
        let in_flight = self.in_flight.borrow();
        in_flight.iter().take_while(|it| it.number < count).all(|it| watch.is_done(&it.transfer))
    }

    /// Frees the copies that have left. Reports one that could not be delivered.
    pub fn sweep(&self) -> Result {
        let (raw, mut in_flight) = (mpi().raw(), self.in_flight.borrow_mut());
        let is_done = |copy: &mut Copy| raw.look(|watch| watch.is_done(&copy.transfer));
        in_flight.extract_if(.., is_done).try_for_each(|copy| {
            self.bytes_in_flight.update(|bytes| bytes - copy.bytes.len());
            Ok(raw.finish(copy.transfer).map(drop)?)
        })
    }

    pub fn send(&self, buffer: &Buffer, to: Rank, label: Label) -> Result {
        let Some((address, size)) = self.attached.get() else {
            fail!(ERR_BUFFER, "no buffer is attached for buffered sends");
        };
        let room = if address.0.addr() == abi::BUFFER_AUTOMATIC { usize::MAX } else { size };
        let (len, left) = (buffer.bytes, || room.saturating_sub(self.bytes_in_flight.get()));
        // Sweeping only when the list would grow keeps a long one from costing its square.
        let is_full = self.in_flight.borrow().len() == self.in_flight.borrow().capacity();
        if is_full || len > left() {
            threads::poll(|_| false);
            self.sweep()?;
        }
        ensure!(
            len <= left(),
            ERR_BUFFER,
            "the attached buffer has {} of {len} bytes free",
            left()
        );
        let mut bytes = buffer.pack()?;
        // SAFETY: the copy is kept until its transfer is done.
        let sent =
            unsafe { mpi().raw().start_send(to, label, memory_of(&mut bytes), Mode::Standard) };
        if let Some(transfer) = sent? {
            self.bytes_in_flight.update(|bytes| bytes + len);
            let number = self.sent.replace(self.sent.get() + 1);
            self.in_flight.borrow_mut().push(Copy { number, transfer, bytes });
        }
        Ok(())
    }
}

//! The messages of mailboxes.

//! The operations of each open scope, as a list through the table of all.

use super::Core;
use super::op::{NO_OP, OpId};

impl Core {
    /// Opens a scope, and returns its depth.
    pub fn open_scope(&mut self) -> u32 {
        self.scopes.push(NO_OP);
        self.scopes.len() as u32
    }

    #[inline(always)]
    pub fn add_to_scope(&mut self, id: OpId, scope: u32) {
        let older = std::mem::replace(&mut self.scopes[scope as usize - 1], id);
        let op = self.op(id);
        (op.scope, op.older) = (scope, older);
        if older != NO_OP {
            self.op(older).newer = id;
        }
    }

    #[inline(always)]
    pub(super) fn remove_from_scope(&mut self, id: OpId) {
        let op = self.op(id);
        let (scope, older, newer) = (op.scope, op.older, op.newer);
        match newer {
            NO_OP => self.scopes[scope as usize - 1] = older,
            newer => self.op(newer).older = older,
        }
        if older != NO_OP {
            self.op(older).newer = newer;
        }
    }

    /// The operations of a scope that have not been collected, the newest first.
    pub fn ops_of_scope(&self, scope: u32) -> impl Iterator<Item = OpId> {
        let listed = |id: OpId| (id != NO_OP).then_some(id);
        let older = move |&id: &OpId| listed(self.ops[id as usize].older);
        std::iter::successors(listed(self.scopes[scope as usize - 1]), older)
    }

    /// Closes the innermost scope, whose operations have all been collected.
    pub fn close_scope(&mut self) {
        let left = self.scopes.pop();
        debug_assert_eq!(left, Some(NO_OP));
    }
}

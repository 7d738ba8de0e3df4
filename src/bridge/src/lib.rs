//! The C interface to the crates that tokenize, render templates, match grammars and download models. cbindgen makes
//! exports.h from it.
//!
//! Every entry point is unsafe for the same reason: its pointers must be valid.
#![allow(clippy::missing_safety_doc)]

mod grammar;
mod hub;
mod python_json;
mod template;
mod tokenizer;

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// An array that the caller owns.
#[repr(C)]
pub struct View<T> {
    data: *const T,
    size: usize,
}

impl<T> View<T> {
    fn of(items: &[T]) -> Self {
        Self { data: items.as_ptr(), size: items.len() }
    }

    fn items(&self) -> &[T] {
        // An empty view's pointer may be null, which a slice's may not.
        if self.size == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.data, self.size) } }
    }
}

impl View<u8> {
    fn text(&self) -> Result<&str> {
        Ok(std::str::from_utf8(self.items())?)
    }
}

/// Where a call's answer goes. A function that takes one calls `write` once: with its answer if it returns true, else
/// with the reason. The caller copies it, so no memory changes hands.
#[repr(C)]
pub struct Reply {
    context: *mut c_void,
    write: extern "C" fn(context: *mut c_void, bytes: View<u8>),
}

impl Reply {
    /// Writes what `work` returns and says true, or writes why it failed and says false.
    fn with<T: AsRef<[u8]>>(self, work: impl FnOnce() -> Result<T>) -> bool {
        let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err("the library panicked".into()));
        match &outcome {
            Ok(answer) => (self.write)(self.context, View::of(answer.as_ref())),
            Err(error) => (self.write)(self.context, View::of(error.to_string().as_bytes())),
        }
        outcome.is_ok()
    }
}

//! See [`unisono_fuzz::TARGETS`].
#![no_main]
unisono_fuzz::program!();

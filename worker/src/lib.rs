//! One cluster: stage, submit, observe, collect.

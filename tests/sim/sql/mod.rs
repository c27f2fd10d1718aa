//! SQL on simulated clusters.

//! SQL queries, and their answers.

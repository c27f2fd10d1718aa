//! `query` and `POST /v1/query`.

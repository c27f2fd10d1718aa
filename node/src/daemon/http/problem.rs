//! Errors as HTTP shows them.

use axum::{
    Extension, Json,
    http::{
        StatusCode,
        header::{ACCEPT_ENCODING, WWW_AUTHENTICATE},
    },
    response::{IntoResponse, Response},
};
use kruh_proto::{Error, ErrorKind};
use serde_json::{Value, json};

#[derive(Clone)]
pub struct Problem {
    status: StatusCode,
    message: String,
    step: Option<usize>,
}

impl Problem {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), step: None }
    }

    pub fn to_json(&self) -> Value {
        let code = match self.status {
            StatusCode::NOT_FOUND => "not_found",
            StatusCode::PRECONDITION_FAILED => "condition_failed",
            StatusCode::SERVICE_UNAVAILABLE => "unavailable",
            StatusCode::GATEWAY_TIMEOUT => "outcome_unknown",
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => "not_allowed",
            _ => "invalid",
        };
        let mut problem = json!({"error": {"code": code, "message": self.message}});
        if let Some(step) = self.step {
            problem["error"]["step"] = step.into();
        }
        problem
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            ErrorKind::ConditionFailed => StatusCode::PRECONDITION_FAILED,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::OutcomeUnknown => StatusCode::GATEWAY_TIMEOUT,
            ErrorKind::Denied => StatusCode::FORBIDDEN,
            _ => StatusCode::BAD_REQUEST,
        };
        Self { step: error.step(), ..Self::new(status, error) }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let challenge =
            (self.status == StatusCode::UNAUTHORIZED).then_some([(WWW_AUTHENTICATE, "Bearer")]);
        let codings = (self.status == StatusCode::UNSUPPORTED_MEDIA_TYPE)
            .then_some([(ACCEPT_ENCODING, "identity")]);
        let body = Json(self.to_json());
        // The extension lets a layer show the problem in another form.
        (self.status, challenge, codings, Extension(self), body).into_response()
    }
}

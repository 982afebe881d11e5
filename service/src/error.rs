//! Either a refusal, worded for the caller, or a fault of ours, which goes to the log.

use reqwest::StatusCode;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", .0.message)]
    Refused(Refusal),
    #[error("{0:#}")]
    Internal(anyhow::Error),
}

#[derive(Debug)]
pub struct Refusal {
    pub kind: RefusalKind,
    /// Stable, for programs.
    pub code: &'static str,
    /// The cause and the remedy, for people.
    pub message: String,
    pub param: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalKind {
    Invalid,
    Unauthenticated,
    Forbidden,
    NotFound,
    Conflict,
    TooLarge,
    /// A quota is used up.
    Exhausted,
    /// Too much at once. Worth trying again after this long.
    Throttled(std::time::Duration),
    /// Worth trying again shortly.
    Unavailable,
    /// Something that we depend on failed, and trying again will not help.
    Upstream,
}

impl RefusalKind {
    pub fn status(self) -> StatusCode {
        match self {
            Self::Invalid => StatusCode::BAD_REQUEST,
            Self::Unauthenticated => StatusCode::UNAUTHORIZED,
            Self::Forbidden => StatusCode::FORBIDDEN,
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::Conflict => StatusCode::CONFLICT,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Exhausted | Self::Throttled(_) => StatusCode::TOO_MANY_REQUESTS,
            Self::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Self::Upstream => StatusCode::BAD_GATEWAY,
        }
    }
}

impl Error {
    pub fn refused(kind: RefusalKind, code: &'static str, message: impl Into<String>) -> Self {
        Self::Refused(Refusal { kind, code, message: message.into(), param: None })
    }

    pub fn invalid(code: &'static str, message: impl Into<String>) -> Self {
        Self::refused(RefusalKind::Invalid, code, message)
    }

    pub fn invalid_value(param: &str, problem: impl std::fmt::Display) -> Self {
        Self::invalid("invalid_value", format!("Invalid `{param}`: {problem}.")).about(param)
    }

    pub fn not_found(code: &'static str, message: impl Into<String>) -> Self {
        Self::refused(RefusalKind::NotFound, code, message)
    }

    pub fn conflict(code: &'static str, message: impl Into<String>) -> Self {
        Self::refused(RefusalKind::Conflict, code, message)
    }

    pub fn unavailable(code: &'static str, message: impl Into<String>) -> Self {
        Self::refused(RefusalKind::Unavailable, code, message)
    }

    /// Names the request field at fault.
    pub fn about(mut self, param: &str) -> Self {
        if let Self::Refused(refusal) = &mut self {
            refusal.param = Some(param.to_owned());
        }
        self
    }
}

/// Turns the violation of a named constraint into the refusal that it stands for.
pub(crate) fn on_constraint(name: &str, refusal: Error) -> impl FnOnce(sqlx::Error) -> Error {
    move |error| match error.as_database_error().and_then(|e| e.constraint()) {
        Some(violated) if violated == name => refusal,
        _ => error.into(),
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let constraint = error.as_database_error().and_then(|e| e.constraint());
        let names_project = constraint.is_some_and(|name| name.ends_with("_project_id_fkey"));
        // PostgreSQL's text and jsonb cannot hold NUL. Catching that here covers every field there is.
        match error.as_database_error().and_then(|e| e.code()).as_deref() {
            Some("22021" | "22P05") => {
                Self::invalid("invalid_value", "The request contains a NUL character; remove it.")
            }
            Some("23503") if names_project => {
                Self::not_found("project_not_found", "The project has been deleted.")
            }
            _ => Self::Internal(error.into()),
        }
    }
}

macro_rules! internal {
    ($($source:ty),*) => {$(
        impl From<$source> for Error {
            fn from(error: $source) -> Self {
                Self::Internal(error.into())
            }
        }
    )*};
}
internal!(anyhow::Error, std::io::Error, object_store::Error, serde_json::Error, tokio::task::JoinError);

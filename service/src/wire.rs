//! The conventions that every resource shares: ids, times and list pages.

use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{Error, Result};

/// Ids sort by age, so an id is its own paging cursor, even after its row is deleted.
pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{:014x}{:010x}", Utc::now().timestamp_micros(), rand::random::<u64>() >> 24)
}

/// Unix seconds.
#[derive(Clone, Copy, Debug, sqlx::Type, Serialize, ToSchema)]
#[sqlx(transparent)]
#[schema(value_type = i64)]
pub struct Timestamp(#[serde(with = "chrono::serde::ts_seconds")] pub DateTime<Utc>);

impl Timestamp {
    pub fn now() -> Self {
        Self(Utc::now())
    }

    pub(crate) fn seconds(self) -> f64 {
        self.0.timestamp_micros() as f64 / 1e6
    }

    /// A node's clock may be wrong, and must not make what it reports unstorable.
    pub(crate) fn reported(seconds: f64) -> Self {
        let (now, claimed) = (Utc::now(), DateTime::from_timestamp_micros((seconds * 1e6) as i64));
        Self(claimed.filter(|&time| time <= now && now - time < TimeDelta::days(365)).unwrap_or(now))
    }
}

/// Declares the type of a resource's constant `object` field.
macro_rules! object_tag {
    ($name:ident = $tag:tt) => {
        #[derive(Clone, Copy, Debug, Default, serde::Serialize, utoipa::ToSchema)]
        pub enum $name {
            #[default]
            #[serde(rename = $tag)]
            Tag,
        }
    };
}
pub(crate) use object_tag;

#[derive(Debug, Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct PageQuery {
    /// The id of the last item of the page before.
    pub after: Option<String>,
    /// At most 10,000.
    pub limit: Option<u32>,
}

impl PageQuery {
    /// One more than the page holds: the extra row shows that there is more.
    pub(crate) fn rows(&self, default_limit: u32) -> Result<i64> {
        match self.limit.unwrap_or(default_limit) {
            limit @ 1..=10_000 => Ok(i64::from(limit) + 1),
            other => Err(Error::invalid_value("limit", format!("use 1 to 10000, not {other}"))),
        }
    }
}

object_tag!(ListTag = "list");

#[derive(Debug, Serialize, ToSchema)]
pub struct Page<T> {
    #[schema(inline)]
    pub object: ListTag,
    pub data: Vec<T>,
    pub has_more: bool,
    pub first_id: Option<String>,
    pub last_id: Option<String>,
}

impl<T> Page<T> {
    /// `data` was fetched with a limit of `rows`, from [`PageQuery::rows`].
    pub(crate) fn new(mut data: Vec<T>, rows: i64, id: impl Fn(&T) -> String) -> Self {
        let has_more = data.len() as i64 >= rows;
        data.truncate(rows as usize - 1);
        Self {
            object: ListTag::Tag,
            has_more,
            first_id: data.first().map(&id),
            last_id: data.last().map(&id),
            data,
        }
    }

    pub(crate) fn whole(data: Vec<T>, id: impl Fn(&T) -> String) -> Self {
        Self::new(data, i64::MAX, id)
    }
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Deleted {
    pub id: String,
    pub object: &'static str,
    pub deleted: bool,
}

impl Deleted {
    pub(crate) fn new(object: &'static str, id: &str) -> Self {
        Self { id: id.to_owned(), object, deleted: true }
    }
}

/// For a field where `null` clears a value, and leaving it out keeps that.
pub(crate) fn nullable<'de, D: serde::Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Option<Option<T>>, D::Error> {
    Option::deserialize(input).map(Some)
}

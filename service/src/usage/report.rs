//! Usage, summed over whatever it is not grouped by.

use chrono::{Datelike, NaiveDate, Utc};
use serde::{Deserialize, Serialize};
use sqlx::FromRow;
use utoipa::{IntoParams, ToSchema};

use crate::{
    Error, Result, Service,
    access::Caller,
    wire::{Page, PageQuery, object_tag},
};

const DIMENSIONS: [&str; 5] = ["day", "project", "user", "cluster", "model"];
const MOST_DAYS: i64 = 3660;
const MOST_CSV_ROWS: i64 = 200_000;

object_tag!(UsageTag = "usage");

/// Of `day`, the project, the user, `cluster` and `model`, those that were not grouped by are null.
#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct Usage {
    /// The paging cursor.
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: UsageTag,
    /// Such as 2026-01-31, in UTC.
    pub day: Option<String>,
    pub project_id: Option<String>,
    pub project: Option<String>,
    pub user_id: Option<String>,
    /// The user's email address.
    pub user: Option<String>,
    pub cluster: Option<String>,
    /// The model that was called.
    pub model: Option<String>,
    pub gpu_hours: f64,
    /// Of the GPU-hours that have a price. Null if none has.
    pub cost: Option<f64>,
    pub trained_tokens: i64,
    pub requests: i64,
    pub input_tokens: i64,
    pub output_tokens: i64,
    pub images: i64,
    /// Held at the end of the last day, or now.
    pub stored_bytes: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Json,
    Csv,
}

#[derive(Debug, Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct UsageQuery {
    /// Any of day, project, user, cluster and model, set apart by commas. `day` unless given; empty for one total.
    pub group_by: Option<String>,
    /// By id or name.
    pub project: Option<String>,
    /// By id or email address.
    pub user: Option<String>,
    /// By id or name.
    pub cluster: Option<String>,
    pub model: Option<String>,
    /// Such as 2026-01-01, in UTC. The first of `end_date`'s month unless given.
    pub start_date: Option<String>,
    /// Included. Today unless given.
    pub end_date: Option<String>,
    /// CSV has every row, and no pages.
    #[param(inline)]
    pub format: Option<Format>,
}

impl UsageQuery {
    fn grouping(&self) -> Result<Vec<&str>> {
        let names = self
            .group_by
            .as_deref()
            .unwrap_or("day")
            .split(',')
            .map(str::trim)
            .filter(|name| !name.is_empty());
        let unknown = |name| {
            Error::invalid_value("group_by", format!("use any of {}, not {name}", DIMENSIONS.join(", ")))
        };
        names.map(|name| if DIMENSIONS.contains(&name) { Ok(name) } else { Err(unknown(name)) }).collect()
    }

    fn days(&self) -> Result<(NaiveDate, NaiveDate)> {
        let read = |param, text: &Option<String>, default| match text {
            None => Ok(default),
            Some(text) => (text.parse().ok())
                .filter(|date: &NaiveDate| (1970..=9999).contains(&date.year()))
                .ok_or_else(|| Error::invalid_value(param, "give a date such as 2026-01-31")),
        };
        let last = read("end_date", &self.end_date, Utc::now().date_naive())?;
        let first = read("start_date", &self.start_date, last.with_day(1).unwrap_or(last))?;
        if !(0..MOST_DAYS).contains(&(last - first).num_days()) {
            return Err(Error::invalid_value("start_date", "give a day in the ten years up to `end_date`"));
        }
        Ok((first, last))
    }
}

impl Service {
    pub async fn list_usage(
        &self,
        caller: &Caller,
        query: &UsageQuery,
        page: &PageQuery,
    ) -> Result<Page<Usage>> {
        let rows = page.rows(1000)?;
        let usage = self.usage(caller, query, page.after.as_deref(), rows).await?;
        Ok(Page::new(usage, rows, |row| row.id.clone()))
    }

    pub async fn usage_as_csv(&self, caller: &Caller, query: &UsageQuery) -> Result<Vec<u8>> {
        let usage = self.usage(caller, query, None, MOST_CSV_ROWS + 1).await?;
        if usage.len() as i64 > MOST_CSV_ROWS {
            let message =
                format!("That is more than {MOST_CSV_ROWS} rows. Ask for fewer days, or group by less.");
            return Err(Error::invalid("too_many_rows", message));
        }
        Ok(super::csv::write(&usage)?)
    }

    /// An instance admin sees every project.
    async fn usage(
        &self,
        caller: &Caller,
        query: &UsageQuery,
        after: Option<&str>,
        rows: i64,
    ) -> Result<Vec<Usage>> {
        let (first, last) = query.days()?;
        Ok(sqlx::query_as(
            "WITH seen AS (
                 SELECT * FROM (SELECT id, name FROM projects UNION ALL SELECT id, name FROM deleted_projects) p
                 WHERE coalesce(id = $1, true) AND coalesce($2 IN (id, name), true)
             ), entries AS (
                 SELECT project_id, day, user_id, cluster_id, model, gpu_hours, trained_tokens, requests, input_tokens,
                        output_tokens, images, 0 AS stored_bytes
                 FROM usage
                 UNION ALL
                 SELECT project_id, day, user_id, cluster_id, NULL, gpu_hours, 0, 0, 0, 0, 0, 0
                 FROM gpu_days($6::date::timestamp AT TIME ZONE 'UTC') WHERE $1::text IS NULL OR project_id = $1
                 UNION ALL
                 SELECT seen.id, d.day, NULL, NULL, NULL, 0, 0, 0, 0, 0, 0, bytes
                 FROM seen, least($7::date, today()) AS last_day,
                      LATERAL (SELECT last_day - back AS day
                               FROM generate_series(0, CASE WHEN 'day' = ANY($8) THEN last_day - $6 ELSE 0 END) AS back) d,
                      LATERAL (SELECT CASE WHEN d.day = today() THEN stored_bytes(seen.id) ELSE (
                          SELECT bytes FROM storage_levels l WHERE project_id = seen.id AND l.day <= d.day ORDER BY l.day DESC LIMIT 1
                      ) END AS bytes OFFSET 0) level
                 WHERE bytes > 0
             ), groups AS (
                 SELECT CASE WHEN 'day' = ANY($8) THEN to_char(day, 'YYYY-MM-DD') END AS day,
                        CASE WHEN 'project' = ANY($8) THEN seen.id END AS project_id,
                        CASE WHEN 'project' = ANY($8) THEN seen.name END AS project,
                        CASE WHEN 'user' = ANY($8) THEN user_id END AS user_id,
                        CASE WHEN 'user' = ANY($8) THEN email END AS user,
                        CASE WHEN 'cluster' = ANY($8) THEN c.name END AS cluster,
                        CASE WHEN 'model' = ANY($8) THEN model END AS model,
                        sum(gpu_hours) AS gpu_hours,
                        sum(gpu_hours * gpu_price(cluster_id, day)) FILTER (WHERE gpu_hours > 0) AS cost,
                        sum(trained_tokens)::bigint AS trained_tokens, sum(requests)::bigint AS requests,
                        sum(input_tokens)::bigint AS input_tokens, sum(output_tokens)::bigint AS output_tokens,
                        sum(images)::bigint AS images, sum(stored_bytes)::bigint AS stored_bytes
                 FROM entries JOIN seen ON seen.id = project_id
                      LEFT JOIN users u ON u.id = user_id LEFT JOIN clusters c ON c.id = cluster_id
                 WHERE day BETWEEN $6 AND $7 AND ($3::text IS NULL OR user_id = $3 OR email = lower($3))
                     AND ($4::text IS NULL OR $4 IN (c.id, c.name)) AND ($5::text IS NULL OR model = $5)
                 GROUP BY 1, 2, 3, 4, 5, 6, 7
             )
             SELECT * FROM (SELECT concat(day, '/', project_id, '/', user_id, '/', cluster, '/', model) AS id, * FROM groups) g
             WHERE coalesce(id COLLATE \"C\" > $9, true) ORDER BY id COLLATE \"C\" LIMIT $10",
        )
        .persistent(false)
        .bind(Some(&caller.project_id).filter(|_| !caller.instance_admin))
        .bind(&query.project)
        .bind(&query.user)
        .bind(&query.cluster)
        .bind(&query.model)
        .bind(first)
        .bind(last)
        .bind(query.grouping()?)
        .bind(after)
        .bind(rows)
        .fetch_all(self.db())
        .await?)
    }
}

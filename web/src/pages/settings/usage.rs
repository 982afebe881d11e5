//! Usage over some days: totals, a table, and the query from which a script draws the charts.

use askama::Template;
use axum::{extract::Query, response::Response};
use chrono::{Datelike, Days, NaiveDate, Utc};
use serde::Deserialize;
use tunery_service::{
    Error, Refusal,
    usage::{Usage, UsageQuery},
    wire::Page,
};

use super::{Side, Subject, address, filled, first};
use crate::{
    failure::Result,
    filters,
    frame::{Frame, render},
    reader::Reader,
};

const ROWS_SHOWN: u32 = 400;

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Breakdown {
    #[default]
    Day,
    User,
    Cluster,
    Model,
    /// Over all projects, for an instance admin.
    Project,
}

impl Breakdown {
    fn name(self) -> &'static str {
        match self {
            Self::Day => "day",
            Self::User => "user",
            Self::Cluster => "cluster",
            Self::Model => "model",
            Self::Project => "project",
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Choices {
    start_date: String,
    end_date: String,
    by: Breakdown,
}

#[derive(Template)]
#[template(path = "settings/usage.html")]
struct Report {
    frame: Frame,
    side: Side,
    choices: Choices,
    project: Option<String>,
    /// Or what is wrong with a date.
    figures: Result<Figures, Refusal>,
}

struct Figures {
    total: Option<Usage>,
    rows: Page<Usage>,
}

impl Report {
    fn breakdowns(&self) -> Vec<(&'static str, bool)> {
        let all = [Breakdown::Day, Breakdown::User, Breakdown::Cluster, Breakdown::Model, Breakdown::Project];
        let offered = all.into_iter().filter(|by| self.frame.is_admin || *by != Breakdown::Project);
        offered.map(|by| (by.name(), by == self.choices.by)).collect()
    }

    fn periods(&self) -> [(&'static str, String, bool); 3] {
        let today = Utc::now().date_naive();
        let end_of_last_month = start_of_month(today) - Days::new(1);
        [
            ("This month", start_of_month(today), today),
            ("Last month", start_of_month(end_of_last_month), end_of_last_month),
            ("Last 90 days", today - Days::new(89), today),
        ]
        .map(|(name, start, end)| {
            let (start, end) = (start.to_string(), end.to_string());
            let query = [("start_date", &*start), ("end_date", &end), ("by", self.choices.by.name())];
            let is_shown = start == self.choices.start_date && end == self.choices.end_date;
            (name, address("/settings/usage", &query), is_shown)
        })
    }

    /// The API's address for the same, day by day.
    fn daily(&self) -> String {
        let Choices { start_date, end_date, by } = &self.choices;
        let group_by = if *by == Breakdown::Day { "day".into() } else { format!("day,{}", by.name()) };
        let project = self.project.as_deref().unwrap_or_default();
        let query = [
            ("group_by", &*group_by),
            ("project", project),
            ("start_date", start_date),
            ("end_date", end_date),
        ];
        address("/v1/usage", &query)
    }

    fn csv(&self) -> String {
        self.frame.in_project(format!("{}format=csv", self.daily()))
    }

    fn problem_with(&self, field: &str) -> Option<&str> {
        let refusal = self.figures.as_ref().err().filter(|refusal| refusal.param.as_deref() == Some(field));
        refusal.map(|refusal| refusal.message.as_str())
    }

    fn label(row: &Usage) -> Option<&str> {
        [&row.day, &row.user, &row.cluster, &row.model, &row.project].into_iter().find_map(Option::as_deref)
    }
}

fn start_of_month(day: NaiveDate) -> NaiveDate {
    day - Days::new(day.day0().into())
}

pub async fn show(reader: Reader, Query(mut choices): Query<Choices>) -> Result<Response> {
    let (frame, side) = Subject::Usage.open(&reader)?;
    let today = Utc::now().date_naive();
    choices.end_date = filled(&choices.end_date).unwrap_or_else(|| today.to_string());
    let end: NaiveDate = choices.end_date.parse().unwrap_or(today);
    choices.start_date = filled(&choices.start_date).unwrap_or_else(|| start_of_month(end).to_string());
    let project = (choices.by != Breakdown::Project).then(|| reader.project.id.clone());
    let figures = match figures(&reader, &choices, project.as_deref()).await {
        Err(Error::Refused(refusal))
            if matches!(refusal.param.as_deref(), Some("start_date" | "end_date")) =>
        {
            Err(refusal)
        }
        found => Ok(found?),
    };
    render(Report { frame, side, choices, project, figures })
}

async fn figures(reader: &Reader, choices: &Choices, project: Option<&str>) -> Result<Figures, Error> {
    let query = |group_by: &str| UsageQuery {
        group_by: Some(group_by.into()),
        project: project.map(str::to_owned),
        start_date: Some(choices.start_date.clone()),
        end_date: Some(choices.end_date.clone()),
        ..UsageQuery::default()
    };
    let Reader { service, caller, .. } = reader;
    let list = async |group_by, rows| service.list_usage(caller, &query(group_by), &first(rows)).await;
    let (mut total, mut rows) = tokio::try_join!(list("", 1), list(choices.by.name(), ROWS_SHOWN))?;
    // Storage alone gives a row for each day, and one for no user or cluster.
    let is_active = |row: &Usage| row.gpu_hours > 0.0 || row.trained_tokens > 0 || row.requests > 0;
    rows.data.retain(|row| is_active(row) || choices.by == Breakdown::Project);
    match choices.by {
        Breakdown::Day => rows.data.reverse(),
        _ => rows.data.sort_by(|a, b| b.gpu_hours.total_cmp(&a.gpu_hours).then(b.requests.cmp(&a.requests))),
    }
    Ok(Figures { total: total.data.pop(), rows })
}

use axum::{
    extract::State,
    http::header,
    response::{IntoResponse, Response},
};
use serde::Deserialize;
use tunery_service::{
    Service,
    audit::{AuditEvent, AuditFilter},
    usage::{Format, Usage, UsageQuery},
    wire::{Deleted, Page, PageQuery},
};
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use crate::{
    error::Result,
    extract::{InstanceAdmin, Json, Owner, Path, Query, Viewer},
};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_audit_events)).routes(routes!(usage)).routes(routes!(delete_project))
}

/// List who changed what, newest first: in the project, or for an instance admin everywhere.
#[utoipa::path(get, path = "/v1/audit_events", params(AuditFilter, PageQuery), responses((status = OK, body = Page<AuditEvent>)))]
async fn list_audit_events(
    State(service): State<Service>,
    caller: Owner,
    Query(filter): Query<AuditFilter>,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<AuditEvent>>> {
    Ok(Json(service.database.list_audit_events(&caller, &filter, &page).await?))
}

/// Sum GPU-hours, tokens and stored bytes: of the project, or for an instance admin of all.
#[utoipa::path(get, path = "/v1/usage", params(UsageQuery, PageQuery),
    responses((status = OK, content((Page<Usage> = "application/json"), (String = "text/csv")))))]
async fn usage(
    State(service): State<Service>,
    caller: Viewer,
    Query(query): Query<UsageQuery>,
    Query(page): Query<PageQuery>,
) -> Result<Response> {
    if query.format != Some(Format::Csv) {
        return Ok(Json(service.list_usage(&caller, &query, &page).await?).into_response());
    }
    let headers = [
        (header::CONTENT_TYPE, "text/csv; charset=utf-8"),
        (header::CONTENT_DISPOSITION, "attachment; filename=usage.csv"),
    ];
    Ok((headers, service.usage_as_csv(&caller, &query).await?).into_response())
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Confirmation {
    /// The project's name.
    confirm: Option<String>,
}

/// Delete a project and all that it holds. `deleted` is false while its jobs and replicas are still stopping.
#[utoipa::path(delete, path = "/v1/projects/{id}", params(Confirmation), responses((status = OK, body = Deleted)))]
async fn delete_project(
    State(service): State<Service>,
    admin: InstanceAdmin,
    Path(id): Path<String>,
    Query(query): Query<Confirmation>,
) -> Result<Json<Deleted>> {
    Ok(Json(service.delete_project(&admin, &id, query.confirm.as_deref()).await?))
}

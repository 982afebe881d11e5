use axum::extract::State;
use tunery_service::{
    Service,
    audit::{AuditEvent, AuditFilter},
    wire::{Page, PageQuery},
};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    error::Result,
    extract::{Json, Owner, Query},
};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_audit_events))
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

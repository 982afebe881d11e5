use axum::extract::{DefaultBodyLimit, State};
use tunery_service::{
    Error, Service,
    files::uploads::{NewUpload, Upload, UploadCompletion, UploadPart},
};
use utoipa::ToSchema;
use utoipa_axum::{router::UtoipaMethodRouterExt, routes};

use super::Routes;
use crate::{
    error::Result,
    extract::{Json, Member, Path},
    transfer::{self, Form},
};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(create))
        .routes(routes!(retrieve))
        .routes(routes!(add_part).layer(DefaultBodyLimit::disable()))
        .routes(routes!(complete))
        .routes(routes!(cancel))
}

/// Begin an upload in parts.
#[utoipa::path(post, path = "/v1/uploads", responses((status = OK, body = Upload)))]
async fn create(
    State(service): State<Service>,
    caller: Member,
    Json(new): Json<NewUpload>,
) -> Result<Json<Upload>> {
    Ok(Json(service.create_upload(&caller, new).await?))
}

/// Retrieve an upload, with fresh URLs if it is direct.
#[utoipa::path(get, path = "/v1/uploads/{id}", responses((status = OK, body = Upload)))]
async fn retrieve(
    State(service): State<Service>,
    caller: Member,
    Path(id): Path<String>,
) -> Result<Json<Upload>> {
    Ok(Json(service.get_upload(&caller, &id).await?))
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "describes the form, which is read as a stream")]
struct PartForm {
    #[schema(format = Binary)]
    data: String,
}

/// Add a part. Parts may be sent in parallel, in any order, and again.
#[utoipa::path(post, path = "/v1/uploads/{id}/parts",
    request_body(content = PartForm, content_type = "multipart/form-data"), responses((status = OK, body = UploadPart)))]
async fn add_part(
    State(service): State<Service>,
    caller: Member,
    Path(id): Path<String>,
    mut form: Form,
) -> Result<Json<UploadPart>> {
    let data = form.next().await?.filter(|field| field.name() == Some("data"));
    let data =
        data.ok_or_else(|| Error::invalid_value("data", "send the part's bytes as the form's only field"))?;
    Ok(Json(service.add_upload_part(&caller, &id, transfer::chunks(data)).await?))
}

/// Join the parts into a file.
#[utoipa::path(post, path = "/v1/uploads/{id}/complete", responses((status = OK, body = Upload)))]
async fn complete(
    State(service): State<Service>,
    caller: Member,
    Path(id): Path<String>,
    Json(completion): Json<UploadCompletion>,
) -> Result<Json<Upload>> {
    Ok(Json(service.complete_upload(&caller, &id, completion).await?))
}

/// Cancel an upload and discard its parts.
#[utoipa::path(post, path = "/v1/uploads/{id}/cancel", responses((status = OK, body = Upload)))]
async fn cancel(
    State(service): State<Service>,
    caller: Member,
    Path(id): Path<String>,
) -> Result<Json<Upload>> {
    Ok(Json(service.cancel_upload(&caller, &id).await?))
}

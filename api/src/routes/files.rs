use axum::{
    body::Body,
    extract::{DefaultBodyLimit, State},
    http::header,
    response::{IntoResponse, Response},
};
use serde::Deserialize;
use tunery_service::{
    Error, Service,
    datasets::Mapping,
    files::{
        File, FileFilter, FileInfo, Purpose,
        imports::NewImport,
        records::{FileReport, Record},
    },
    wire::{Deleted, Page, PageQuery},
};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::UtoipaMethodRouterExt, routes};

use super::Routes;
use crate::{
    error::Result,
    extract::{Json, Member, Path, Query, Viewer},
    transfer::{self, Binary, Form},
};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(create, list).layer(DefaultBodyLimit::disable()))
        .routes(routes!(import))
        .routes(routes!(retrieve, delete))
        .routes(routes!(content))
        .routes(routes!(report))
        .routes(routes!(records))
        .routes(routes!(image))
        .routes(routes!(map))
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "describes the form, which is read as a stream")]
struct FileForm {
    #[schema(format = Binary)]
    file: String,
    purpose: Purpose,
    #[schema(rename = "expires_after[seconds]")]
    expires_after_seconds: Option<u32>,
}

/// Upload a file. A dataset is read at once; a large one is `uploaded` until that is done.
#[utoipa::path(post, path = "/v1/files", request_body(content = FileForm, content_type = "multipart/form-data"),
    responses((status = OK, body = File)))]
async fn create(State(service): State<Service>, caller: Member, mut form: Form) -> Result<Json<File>> {
    let (mut file, mut purpose, mut expires_after_seconds) = (None, None, None);
    while let Some(field) = form.next().await? {
        let name = field.name().unwrap_or_default().to_owned();
        let invalid = |problem| Error::invalid_value(&name, problem);
        match name.as_str() {
            "file" if file.is_none() => {
                let filename =
                    field.file_name().filter(|name| !name.is_empty()).unwrap_or("upload").to_owned();
                file = Some((filename, service.receive_file(&caller, transfer::chunks(field)).await?));
            }
            "purpose" => {
                let parsed = serde_json::from_value(transfer::text(field).await?.into());
                purpose = Some(parsed.map_err(|_| invalid("use `fine-tune` for a dataset, or `user_data`"))?);
            }
            "expires_after[seconds]" => {
                let parsed = transfer::text(field).await?.parse();
                expires_after_seconds = Some(parsed.map_err(|_| invalid("give a whole number of seconds"))?);
            }
            "expires_after[anchor]" => {
                if transfer::text(field).await? != "created_at" {
                    return Err(invalid("use `created_at`").into());
                }
            }
            _ => return Err(invalid("the form takes one `file`, `purpose` and `expires_after`").into()),
        }
    }
    let (filename, blob) =
        file.ok_or_else(|| Error::invalid_value("file", "the form has no such field; add it"))?;
    let purpose =
        purpose.ok_or_else(|| Error::invalid_value("purpose", "it is required; use `fine-tune`"))?;
    Ok(Json(
        service.create_file(&caller, &FileInfo { filename, purpose, expires_after_seconds }, &blob).await?,
    ))
}

/// Have the service fetch a file from a URL, a bucket prefix or a Hugging Face dataset.
#[utoipa::path(post, path = "/v1/files/imports", responses((status = OK, body = File)))]
async fn import(
    State(service): State<Service>,
    caller: Member,
    Json(new): Json<NewImport>,
) -> Result<Json<File>> {
    Ok(Json(service.import_file(&caller, new).await?))
}

/// List files.
#[utoipa::path(get, path = "/v1/files", params(FileFilter, PageQuery), responses((status = OK, body = Page<File>)))]
async fn list(
    State(service): State<Service>,
    caller: Viewer,
    Query(filter): Query<FileFilter>,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<File>>> {
    Ok(Json(service.list_files(&caller, &filter, &page).await?))
}

/// Retrieve a file.
#[utoipa::path(get, path = "/v1/files/{id}", responses((status = OK, body = File)))]
async fn retrieve(
    State(service): State<Service>,
    caller: Viewer,
    Path(id): Path<String>,
) -> Result<Json<File>> {
    Ok(Json(service.get_file(&caller, &id).await?))
}

/// Delete a file that no live job needs.
#[utoipa::path(delete, path = "/v1/files/{id}", responses((status = OK, body = Deleted)))]
async fn delete(
    State(service): State<Service>,
    caller: Member,
    Path(id): Path<String>,
) -> Result<Json<Deleted>> {
    Ok(Json(service.delete_file(&caller, &id).await?))
}

/// Download a file, exactly as it was uploaded.
#[utoipa::path(get, path = "/v1/files/{id}/content",
    responses((status = OK, body = Binary, content_type = "application/octet-stream")))]
async fn content(State(service): State<Service>, caller: Viewer, Path(id): Path<String>) -> Result<Binary> {
    Ok(Binary(service.open_file(&caller, &id).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ReportQuery {
    /// Also count this file's records that appear in the reported one.
    validation_file: Option<String>,
}

/// What a dataset was understood as, and what is wrong with it.
#[utoipa::path(get, path = "/v1/files/{id}/report", params(ReportQuery), responses((status = OK, body = FileReport)))]
async fn report(
    State(service): State<Service>,
    caller: Viewer,
    Path(id): Path<String>,
    Query(query): Query<ReportQuery>,
) -> Result<Json<FileReport>> {
    Ok(Json(service.file_report(&caller, &id, query.validation_file.as_deref()).await?))
}

/// List the records that a job would train on, in canonical form. Page with `after` set to `last_id`.
#[utoipa::path(get, path = "/v1/files/{id}/records", params(PageQuery), responses((status = OK, body = Page<Record>)))]
async fn records(
    State(service): State<Service>,
    caller: Viewer,
    Path(id): Path<String>,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<Record>>> {
    Ok(Json(service.list_records(&caller, &id, &page).await?))
}

/// Download the picture of a record, as a JPEG, PNG, WebP, GIF, BMP or TIFF file.
#[utoipa::path(get, path = "/v1/files/{id}/images/{image_hash}",
    responses((status = OK, body = Binary, content_type = "image/*")))]
async fn image(
    State(service): State<Service>,
    caller: Viewer,
    Path((id, image_hash)): Path<(String, String)>,
) -> Result<Response> {
    let image = service.open_image(&caller, &id, &image_hash).await?;
    // A file can be both a sound picture and a page, so no browser may take it for the second.
    let headers = [
        (header::CONTENT_TYPE, image.media_type),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CONTENT_SECURITY_POLICY, "default-src 'none'; style-src 'unsafe-inline'; sandbox"),
        (header::CACHE_CONTROL, "private, max-age=3600, immutable"),
    ];
    let length = [(header::CONTENT_LENGTH, image.bytes.to_string())];
    Ok((headers, length, Body::from_stream(image.body)).into_response())
}

/// Make a new file over the same bytes, read as the mapping says.
#[utoipa::path(post, path = "/v1/files/{id}/mapping", responses((status = OK, body = File)))]
async fn map(
    State(service): State<Service>,
    caller: Member,
    Path(id): Path<String>,
    Json(mapping): Json<Mapping>,
) -> Result<Json<File>> {
    Ok(Json(service.map_file(&caller, &id, &mapping).await?))
}

use axum::extract::State;
use serde::Deserialize;
use tunery_service::{
    Service,
    models::{
        Model,
        aliases::{AliasMove, ModelAlias, NewAlias, Rollback},
        import::NewAdapter,
        profile::WeightsFile,
    },
    wire::{Deleted, Page},
};
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::Routes;
use crate::{
    error::Result,
    extract::{self, Json, Member, Path, Query, RawBody, Viewer},
    transfer::Binary,
};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list, import))
        .routes(routes!(retrieve, delete))
        .routes(routes!(list_files))
        .routes(routes!(download_file))
        .routes(routes!(list_aliases, create_alias))
        .routes(routes!(retrieve_alias, move_alias, delete_alias))
        .routes(routes!(roll_back))
}

/// List the project's tuned models and aliases, and the base models that it has used.
#[utoipa::path(get, path = "/v1/models", responses((status = OK, body = Page<Model>)))]
async fn list(State(service): State<Service>, caller: Viewer) -> Result<Json<Page<Model>>> {
    Ok(Json(service.list_models(&caller).await?))
}

/// Import a peft LoRA adapter.
#[utoipa::path(post, path = "/v1/models", responses((status = OK, body = Model)))]
async fn import(
    State(service): State<Service>,
    caller: Member,
    Json(new): Json<NewAdapter>,
) -> Result<Json<Model>> {
    Ok(Json(service.import_adapter(&caller, new).await?))
}

/// Retrieve a model.
#[utoipa::path(get, path = "/v1/models/{*model}", params(("model" = String, Path)), responses((status = OK, body = Model)))]
async fn retrieve(State(service): State<Service>, caller: Viewer, name: Path<String>) -> Result<Json<Model>> {
    Ok(Json(service.get_model(&caller, &name.0).await?))
}

/// Delete a tuned model, with its weights and its job's checkpoints.
#[utoipa::path(delete, path = "/v1/models/{*model}", params(("model" = String, Path)), responses((status = OK, body = Deleted)))]
async fn delete(State(service): State<Service>, caller: Member, name: Path<String>) -> Result<Json<Deleted>> {
    Ok(Json(service.delete_model(&caller, &name.0).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct OfModel {
    /// A tuned or imported model, a checkpoint or an alias. It may hold slashes, so it is not in the path.
    model: String,
}

/// List the files of a tuned or imported model.
#[utoipa::path(get, path = "/v1/model_files", params(OfModel), responses((status = OK, body = Page<WeightsFile>)))]
async fn list_files(
    State(service): State<Service>,
    caller: Viewer,
    Query(of): Query<OfModel>,
) -> Result<Json<Page<WeightsFile>>> {
    Ok(Json(service.list_model_files(&caller, &of.model).await?))
}

/// Download one of a model's files.
#[utoipa::path(get, path = "/v1/model_files/{*path}", params(("path" = String, Path), OfModel),
    responses((status = OK, body = Binary, content_type = "application/octet-stream")))]
async fn download_file(
    State(service): State<Service>,
    caller: Viewer,
    Path(path): Path<String>,
    Query(of): Query<OfModel>,
) -> Result<Binary> {
    Ok(Binary(service.open_model_file(&caller, &of.model, &path).await?))
}

/// List the aliases.
#[utoipa::path(get, path = "/v1/model_aliases", responses((status = OK, body = Page<ModelAlias>)))]
async fn list_aliases(State(service): State<Service>, caller: Viewer) -> Result<Json<Page<ModelAlias>>> {
    Ok(Json(service.list_aliases(&caller).await?))
}

/// Point a name at a model. An alias that exists is moved.
#[utoipa::path(post, path = "/v1/model_aliases", responses((status = OK, body = ModelAlias)))]
async fn create_alias(
    State(service): State<Service>,
    caller: Member,
    Json(new): Json<NewAlias>,
) -> Result<Json<ModelAlias>> {
    Ok(Json(service.point_alias(&caller, &new).await?))
}

/// Retrieve an alias.
#[utoipa::path(get, path = "/v1/model_aliases/{name}", responses((status = OK, body = ModelAlias)))]
async fn retrieve_alias(
    State(service): State<Service>,
    caller: Viewer,
    Path(name): Path<String>,
) -> Result<Json<ModelAlias>> {
    Ok(Json(service.get_alias(&caller, &name).await?))
}

/// Point an alias at another model.
#[utoipa::path(post, path = "/v1/model_aliases/{name}", responses((status = OK, body = ModelAlias)))]
async fn move_alias(
    State(service): State<Service>,
    caller: Member,
    Path(name): Path<String>,
    Json(to): Json<AliasMove>,
) -> Result<Json<ModelAlias>> {
    Ok(Json(service.move_alias(&caller, &name, to).await?))
}

/// Delete an alias. Its models stay.
#[utoipa::path(delete, path = "/v1/model_aliases/{name}", responses((status = OK, body = Deleted)))]
async fn delete_alias(
    State(service): State<Service>,
    caller: Member,
    Path(name): Path<String>,
) -> Result<Json<Deleted>> {
    Ok(Json(service.delete_alias(&caller, &name).await?))
}

/// Point an alias back at the model before.
#[utoipa::path(post, path = "/v1/model_aliases/{name}/rollback", request_body = Option<Rollback>, responses((status = OK, body = ModelAlias)))]
async fn roll_back(
    State(service): State<Service>,
    caller: Member,
    Path(name): Path<String>,
    RawBody(body): RawBody,
) -> Result<Json<ModelAlias>> {
    let rollback = if body.is_empty() { Rollback::default() } else { extract::parse(&body)? };
    Ok(Json(service.roll_back_alias(&caller, &name, &rollback).await?))
}

//! The OpenAPI document, generated from the handlers.

use utoipa::{
    OpenApi, ToSchema,
    openapi::{
        self, Content, Ref, ResponseBuilder, SecurityRequirement,
        security::{ApiKey, ApiKeyValue, Http, HttpAuthScheme, SecurityScheme},
    },
};

use crate::{error::ErrorBody, routes};

/// One event of a stream.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes what the routes send")]
pub struct ServerSentEvent {
    #[schema(nullable = false)]
    event: Option<String>,
    #[schema(nullable = false)]
    id: Option<String>,
    data: String,
}

#[derive(OpenApi)]
#[openapi(
    info(title = "Tunery", description = "Fine-tuning on your own Slurm cluster, through OpenAI's API."),
    components(schemas(ErrorBody))
)]
struct Base;

pub fn document() -> openapi::OpenApi {
    let mut document = Base::openapi().merge_from(routes::all().into_openapi());
    let components = document.components.get_or_insert_default();
    let bearer = |what| {
        SecurityScheme::Http(Http::builder().scheme(HttpAuthScheme::Bearer).description(Some(what)).build())
    };
    let cookie = ApiKeyValue::with_description(
        "tunery_access",
        "A browser's session. With HTTPS, its name begins `__Host-`.",
    );
    components.add_security_schemes_from_iter([
        (
            "bearer",
            bearer(
                "An API key, or a session's access token. The header `OpenAI-Project` chooses the project.",
            ),
        ),
        ("cookie", SecurityScheme::ApiKey(ApiKey::Cookie(cookie))),
        ("cluster_token", bearer("A cluster's token, for its worker.")),
    ]);
    let needs = |scheme| SecurityRequirement::new(scheme, [""; 0]);

    // What every operation shares is added here, once.
    let error = Content::new(Some(Ref::from_schema_name("ErrorBody")));
    let failure = ResponseBuilder::new().description("An error").content("application/json", error).build();
    for (path, mut item) in std::mem::take(&mut document.paths.paths) {
        let tag = path.split('/').find(|segment| !matches!(*segment, "" | "v1")).unwrap_or_default();
        // One handler can take both POST and PATCH, and ids must differ.
        let patch = item.patch.iter_mut().map(|operation| (operation, ".patch"));
        let others = [&mut item.get, &mut item.put, &mut item.post, &mut item.delete].into_iter().flatten();
        for (operation, suffix) in others.map(|operation| (operation, "")).chain(patch) {
            operation.tags = Some(vec![tag.to_owned()]);
            operation.operation_id =
                operation.operation_id.take().map(|handler| format!("{tag}.{handler}{suffix}"));
            operation.responses.responses.insert("default".into(), failure.clone().into());
            // A handler that needs no credentials says so itself.
            operation.security.get_or_insert_with(|| match path.split('/').nth(1) {
                Some("v1") => vec![needs("bearer"), needs("cookie")],
                Some("worker") => vec![needs("cluster_token")],
                _ => vec![SecurityRequirement::default()],
            });
        }
        // axum spells a parameter that may hold slashes `{*name}`; OpenAPI has no such form.
        document.paths.paths.insert(path.replace("{*", "{"), item);
    }
    document
}

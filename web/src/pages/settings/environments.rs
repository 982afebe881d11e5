//! Environments: their versions, their builds, and the form that defines one.

use askama::Template;
use axum::{
    extract::{Path, Query},
    response::Response,
};
use serde::Deserialize;
use tunery_service::{
    access::Role,
    environments::{Environment, EnvironmentBuild, EnvironmentFilter},
    wire::{Page, PageQuery},
};

use super::{Side, Subject, first};
use crate::{
    failure::Result,
    filters,
    frame::{Frame, render},
    reader::Reader,
};

const VERSIONS_SHOWN: u32 = 20;

/// A way to define an environment.
struct Kind {
    /// The API's.
    field: &'static str,
    name: &'static str,
    hint: &'static str,
    example: &'static str,
}

const KINDS: [Kind; 5] = [
    Kind {
        field: "extra_packages",
        name: "Extra packages",
        hint: "One on each line, added to the built-in runtime. The quickest to build.",
        example: "sentence-transformers",
    },
    Kind {
        field: "requirements",
        name: "requirements.txt",
        hint: "Your own versions of everything. Local paths are refused.",
        example: "timm>=1.0",
    },
    Kind {
        field: "pyproject",
        name: "pyproject.toml",
        hint: "Its dependencies are installed, and the project itself is not.",
        example: "[project]",
    },
    Kind {
        field: "conda",
        name: "environment.yml",
        hint: "For compilers, CUDA tools and other programs. The cluster needs no conda.",
        example: "dependencies: [python=3.12]",
    },
    Kind {
        field: "image",
        name: "Container image",
        hint: "Or an absolute path on the cluster. The cluster must run containers.",
        example: "docker://registry/name:tag",
    },
];

/// An environment's definition, whichever kind it is.
struct Source {
    kind: &'static Kind,
    text: String,
    python: String,
}

impl Source {
    fn of(environment: &Environment) -> Self {
        let definition = &environment.definition;
        let in_order_of_kinds = [
            definition.extra_packages.as_ref().map(|packages| packages.join("\n")),
            definition.requirements.clone(),
            definition.pyproject.clone(),
            definition.conda.clone(),
            definition.image.clone(),
        ];
        let given = KINDS.iter().zip(in_order_of_kinds).find_map(|(kind, text)| Some((kind, text?)));
        let python = definition.python.clone().unwrap_or_default();
        given.map_or_else(Self::blank, |(kind, text)| Self { kind, text, python })
    }

    fn blank() -> Self {
        Self { kind: &KINDS[0], text: String::new(), python: String::new() }
    }
}

#[derive(Template)]
#[template(path = "settings/environments.html")]
struct Environments {
    frame: Frame,
    side: Side,
    environments: Page<Environment>,
    is_first: bool,
}

pub async fn list(reader: Reader, Query(page): Query<PageQuery>) -> Result<Response> {
    let (frame, side) = Subject::Environments.open(&reader)?;
    let environments =
        reader.service.list_environments(&reader.caller, &EnvironmentFilter::default(), &page).await?;
    render(Environments { frame, side, environments, is_first: page.after.is_none() })
}

#[derive(Template)]
#[template(path = "settings/environment.html")]
struct Version {
    frame: Frame,
    side: Side,
    environment: Environment,
    source: Source,
    builds: Vec<EnvironmentBuild>,
    versions: Page<Environment>,
}

pub async fn show(reader: Reader, Path(reference): Path<String>) -> Result<Response> {
    let (frame, side) = Subject::Environments.open(&reader)?;
    let Reader { service, caller, .. } = &reader;
    let environment = service.get_environment(caller, &reference).await?;
    let same_name = EnvironmentFilter { name: Some(environment.name.clone()) };
    let versions = service.list_environments(caller, &same_name, &first(VERSIONS_SHOWN)).await?;
    let builds = service.list_builds(caller, &environment.id).await?.data;
    let frame = Frame { title: format!("{}@{}", environment.name, environment.version), ..frame };
    render(Version { frame, side, source: Source::of(&environment), environment, builds, versions })
}

#[derive(Deserialize)]
pub struct Beginning {
    /// The version that the next one starts from.
    from: Option<String>,
}

#[derive(Template)]
#[template(path = "settings/environment_form.html")]
struct Definition {
    frame: Frame,
    side: Side,
    name: String,
    source: Source,
}

pub async fn define(reader: Reader, Query(beginning): Query<Beginning>) -> Result<Response> {
    let (frame, side) = Subject::Environments.open(&reader)?;
    reader.caller.require(Role::Member)?;
    let (title, source, name) = match beginning.from {
        Some(reference) => {
            let earlier = reader.service.get_environment(&reader.caller, &reference).await?;
            (format!("New version of {}", earlier.name), Source::of(&earlier), earlier.name)
        }
        None => ("New environment".into(), Source::blank(), String::new()),
    };
    render(Definition { frame: Frame { title, ..frame }, side, name, source })
}

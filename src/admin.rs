//! `tuneryd admin`: what an operator does straight on the database. Only the result goes to standard output.

use anyhow::Context;
use clap::{Args, Subcommand};
use tunery_service::access::{DEFAULT_PROJECT, Grant, Role};

use crate::cli::DatabaseOptions;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    database: DatabaseOptions,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Create a project, and print its id.
    CreateProject { name: String },
    /// Create an API key, and print it.
    CreateKey {
        name: String,
        #[arg(long, default_value = DEFAULT_PROJECT)]
        project: String,
        /// viewer, member or owner.
        #[arg(long, default_value = "member", value_parser = role)]
        role: Role,
        /// Make it an owner that can also create projects and their keys.
        #[arg(long, conflicts_with = "role")]
        instance_admin: bool,
    },
    /// Register a cluster, and print the token for its worker.
    AddCluster {
        name: String,
        /// A project that may use it. Repeat for more.
        #[arg(long = "project", default_value = DEFAULT_PROJECT)]
        projects: Vec<String>,
        /// Send jobs here unless they name another cluster.
        #[arg(long)]
        default: bool,
    },
    /// Let a project use a cluster.
    GrantCluster { cluster: String, project: String },
}

fn role(text: &str) -> Result<Role, serde_json::Error> {
    serde_json::from_value(text.into())
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let database = options.database.open().await?;
    let project_id = async |name: &str| {
        let found = database.find_project(name).await;
        found
            .map(|project| project.id)
            .context("the first start of `tuneryd serve` creates the project `default`")
    };
    match options.action {
        Action::CreateProject { name } => {
            project_id(DEFAULT_PROJECT).await?;
            println!("{}", database.create_project(&name).await?.id);
        }
        Action::CreateKey { name, project, role, instance_admin } => {
            let grant = Grant { role: if instance_admin { Role::Owner } else { role }, instance_admin };
            let key = database.create_key(&project_id(&project).await?, &name, grant).await?;
            println!("{}", key.value.context("a new key has a value")?.expose());
        }
        Action::AddCluster { name, projects, default } => {
            let mut ids = Vec::new();
            for project in &projects {
                ids.push(project_id(project).await?);
            }
            println!("{}", database.add_cluster(&name, &ids).await?.expose());
            if default {
                database.make_default_cluster(&name).await?;
            }
        }
        Action::GrantCluster { cluster, project } => {
            database.grant_cluster(&cluster, &project_id(&project).await?).await?
        }
    }
    Ok(())
}

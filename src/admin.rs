//! `tuneryd admin`: what an operator does straight on the database. Only the result goes to standard output.

use anyhow::Context;
use clap::{Args, Subcommand};
use tunery_protocol::{secret::Secret, site::Priority};
use tunery_service::{
    Database,
    access::DEFAULT_PROJECT,
    audit::Actor,
    clusters::{ClusterChanges, NewCluster},
    quotas::QuotaChanges,
};

use crate::{
    admin_access::{self, AccessAction},
    backup::{self, BackupAction},
    cli::{DatabaseOptions, require_long},
    console,
};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    database: DatabaseOptions,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Manage(Action),
    #[command(flatten)]
    Backup(Box<BackupAction>),
}

#[derive(Subcommand)]
enum Action {
    /// Create a project, and print its id.
    CreateProject { name: String },
    #[command(flatten)]
    Access(AccessAction),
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
    /// Register a cluster for the project `default`, with a token that you chose. Repeating it changes nothing.
    EnsureCluster {
        name: String,
        /// 32 or more random characters.
        #[arg(long, env = "TUNERY_CLUSTER_TOKEN", hide_env_values = true)]
        token: Secret,
        /// Send jobs here unless they name another cluster.
        #[arg(long)]
        default: bool,
    },
    /// Let a project use a cluster.
    GrantCluster {
        cluster: String,
        project: String,
        /// If it allows own code: agree that its projects can read one another's data.
        #[arg(long)]
        yes: bool,
    },
    /// Let a cluster's projects run their own code on it. Without --yes, only shows who they are.
    AllowOwnCode {
        cluster: String,
        /// Agree that they can read one another's data, and the worker's token.
        #[arg(long)]
        yes: bool,
        /// Refuse new command jobs again.
        #[arg(long, conflicts_with = "yes")]
        off: bool,
    },
    /// Take that back. The project's jobs that are already there run to their end.
    RevokeCluster { cluster: String, project: String },
    /// Stop new submissions to a cluster, or allow them again. No job fails.
    Maintenance {
        cluster: String,
        /// Shown to the jobs that wait.
        #[arg(required_unless_present = "end")]
        reason: Option<String>,
        #[arg(long, conflicts_with = "reason")]
        end: bool,
    },
    /// Use a node again that failed a health check.
    ReadmitNode { cluster: String, node: String },
    /// End the attempts of a cluster whose worker and work folder are gone for good.
    AbandonWork { cluster: String },
    /// Set a project's limits, and print them. `none` lifts one.
    SetLimits {
        project: String,
        /// low, normal, high or urgent.
        #[arg(long, value_parser = name_of::<Priority>)]
        max_priority: Option<Priority>,
        #[arg(long, value_parser = limit::<u32>)]
        max_gpus: Option<Limit<u32>>,
        #[arg(long, value_parser = limit::<f64>)]
        gpu_hours_per_month: Option<Limit<f64>>,
        #[arg(long, value_parser = limit::<u64>)]
        max_stored_bytes: Option<Limit<u64>>,
        /// For each of its keys. `none` goes back to the service's setting.
        #[arg(long, value_parser = limit::<u32>)]
        requests_per_minute: Option<Limit<u32>>,
        /// The same for calls to models.
        #[arg(long, value_parser = limit::<u32>)]
        model_requests_per_minute: Option<Limit<u32>>,
    },
}

#[derive(Clone)]
struct Limit<T>(Option<T>);

fn limit<T: std::str::FromStr>(text: &str) -> Result<Limit<T>, &'static str> {
    (text != "none").then(|| text.parse()).transpose().map(Limit).map_err(|_| "give a number, or `none`")
}

pub fn name_of<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, serde_json::Error> {
    serde_json::from_value(text.into())
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    match options.command {
        Command::Manage(action) => manage(options.database.open().await?, action).await,
        Command::Backup(action) => backup::run(&options.database, *action).await,
    }
}

async fn manage(database: Database, action: Action) -> anyhow::Result<()> {
    let project_id = async |name: &str| {
        let found = database.find_project(name).await;
        found
            .map(|project| project.id)
            .context("the first start of `tuneryd serve` creates the project `default`")
    };
    match action {
        Action::CreateProject { name } => {
            project_id(DEFAULT_PROJECT).await?;
            console::print(database.create_project(Actor::Operator, &name).await?.id)?;
        }
        Action::Access(action) => admin_access::run(&database, action).await?,
        Action::AddCluster { name, projects, default } => {
            project_id(DEFAULT_PROJECT).await?;
            let cluster = database
                .add_cluster(
                    Actor::Operator,
                    NewCluster { name, projects: Some(projects), is_default: default },
                )
                .await?;
            console::print(cluster.token.context("a new cluster has a token")?.expose())?;
        }
        Action::EnsureCluster { name, token, default } => {
            require_long("TUNERY_CLUSTER_TOKEN", Some(&token))?;
            project_id(DEFAULT_PROJECT).await?;
            database.ensure_cluster(NewCluster { name, projects: None, is_default: default }, token).await?;
        }
        Action::GrantCluster { cluster, project, yes } => {
            let granted = database.view_cluster(None, &cluster).await?.projects;
            let shared_by = granted.filter(|_| yes).map(|names| [names, vec![project.clone()]].concat());
            database
                .change_cluster(
                    Actor::Operator,
                    &cluster,
                    ClusterChanges { grant: vec![project], shared_by, ..Default::default() },
                )
                .await?;
        }
        Action::AllowOwnCode { cluster, yes, off } => {
            let shared_by = database.view_cluster(None, &cluster).await?.projects.filter(|_| yes);
            database
                .change_cluster(
                    Actor::Operator,
                    &cluster,
                    ClusterChanges { allow_own_code: Some(!off), shared_by, ..Default::default() },
                )
                .await?;
        }
        Action::RevokeCluster { cluster, project } => {
            database
                .change_cluster(
                    Actor::Operator,
                    &cluster,
                    ClusterChanges { revoke: vec![project], ..Default::default() },
                )
                .await?;
        }
        Action::Maintenance { cluster, reason, .. } => {
            database
                .change_cluster(
                    Actor::Operator,
                    &cluster,
                    ClusterChanges { maintenance: Some(reason), ..Default::default() },
                )
                .await?;
        }
        Action::ReadmitNode { cluster, node } => {
            database
                .change_cluster(
                    Actor::Operator,
                    &cluster,
                    ClusterChanges { readmit_nodes: vec![node], ..Default::default() },
                )
                .await?;
        }
        Action::AbandonWork { cluster } => _ = database.abandon_work(Actor::Operator, &cluster).await?,
        Action::SetLimits {
            project,
            max_priority,
            max_gpus,
            gpu_hours_per_month,
            max_stored_bytes,
            requests_per_minute,
            model_requests_per_minute,
        } => {
            let changes = QuotaChanges {
                max_priority,
                max_gpus: max_gpus.map(|limit| limit.0),
                gpu_hours_per_month: gpu_hours_per_month.map(|limit| limit.0),
                max_stored_bytes: max_stored_bytes.map(|limit| limit.0),
                requests_per_minute: requests_per_minute.map(|limit| limit.0),
                model_requests_per_minute: model_requests_per_minute.map(|limit| limit.0),
            };
            console::print(serde_json::to_string(
                &database.change_quota(Actor::Operator, &project, &changes).await?.quota,
            )?)?;
        }
    }
    Ok(())
}

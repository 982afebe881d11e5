//! Clusters: their load, their nodes and their queue, and how to attach one.

mod nodes;

use askama::Template;
use axum::{
    extract::{Path, Query},
    response::Response,
    routing::get,
};
use serde::Deserialize;
use tunery_service::{
    attempts::AttemptState,
    clusters::{ClusterStatus, ClusterView, LinedUp},
    wire::PageQuery,
};

use self::nodes::{SeenNode, Standing};
use super::Routes;
use crate::{
    failure::Result,
    filters,
    frame::{Frame, Section, render},
    reader::Reader,
};

const NODES_PER_PAGE: usize = 48;
const WORK_SHOWN: u32 = 50;
const PROJECTS_OFFERED: u32 = 1000;

pub fn routes() -> Routes {
    Routes::new().route("/clusters", get(list)).route("/clusters/{id}", get(show))
}

#[derive(Template)]
#[template(path = "clusters/list.html")]
struct List {
    frame: Frame,
    clusters: Vec<ClusterView>,
    profile: String,
}

async fn list(reader: Reader) -> Result<Response> {
    render(List {
        frame: reader.frame(Section::Clusters, "Clusters"),
        clusters: reader.service.database.list_clusters(&reader.caller).await?.data,
        profile: sample_profile(&reader),
    })
}

/// An instance admin is also shown the clusters that the present project may not use.
fn is_out_of_reach(cluster: &ClusterView, frame: &Frame) -> bool {
    cluster.projects.as_ref().is_some_and(|granted| !granted.contains(&frame.project.name))
}

fn sample_profile(reader: &Reader) -> String {
    let url = reader.service.settings.access.public_url.as_str().trim_end_matches('/');
    format!(
        r#"url = "{url}"
token_file = "/home/me/.tunery-token"
work_dir = "/scratch/me/tunery"
cache_dir = "/scratch/me/tunery-cache"

[slurm]
partition = "a100"
account = "my-lab"
time_limit_minutes = 240"#
    )
}

#[derive(Deserialize)]
struct NodeFilter {
    state: Option<Standing>,
    /// How many of the matching nodes to pass over.
    #[serde(default)]
    from: usize,
}

#[derive(Template)]
#[template(path = "clusters/cluster.html")]
struct Cluster<'a> {
    frame: Frame,
    cluster: &'a ClusterView,
    nodes: Vec<SeenNode<'a>>,
    filter: NodeFilter,
    work: Vec<LinedUp>,
    /// For an instance admin: the projects that do not have it yet.
    grantable: Vec<String>,
    profile: String,
}

impl Cluster<'_> {
    fn is_silent(&self) -> bool {
        matches!(self.cluster.status, ClusterStatus::Offline)
    }

    fn in_maintenance(&self) -> bool {
        matches!(self.cluster.status, ClusterStatus::Maintenance)
    }

    /// The states that some node is in, and how many are.
    fn tally(&self) -> Vec<(Standing, usize)> {
        let count = |standing| self.nodes.iter().filter(|seen| seen.standing == standing).count();
        Standing::ALL
            .into_iter()
            .map(|standing| (standing, count(standing)))
            .filter(|(_, n)| *n > 0)
            .collect()
    }

    fn matching(&self) -> impl Iterator<Item = &SeenNode<'_>> {
        self.nodes.iter().filter(|seen| self.filter.state.is_none_or(|wanted| seen.standing == wanted))
    }

    fn shown(&self) -> Vec<&SeenNode<'_>> {
        self.matching().skip(self.filter.from).take(NODES_PER_PAGE).collect()
    }

    /// The addresses of the pages of nodes before and after this one.
    fn neighbours(&self) -> (Option<String>, Option<String>) {
        let NodeFilter { state, from } = self.filter;
        let state = state.map(|state| format!("state={}&", state.key())).unwrap_or_default();
        let address = |from: usize| format!("?{state}from={from}#nodes");
        let next = from.saturating_add(NODES_PER_PAGE);
        (
            (from > 0).then(|| address(from.saturating_sub(NODES_PER_PAGE))),
            (next < self.matching().count()).then(|| address(next)),
        )
    }

    /// Nodes that share a reason, as a whole rack may, are named together. The commonest reason comes first.
    fn reasons(&self) -> Vec<(&str, Vec<&str>)> {
        let mut by_reason = std::collections::BTreeMap::<_, Vec<_>>::new();
        for SeenNode { node, .. } in &self.nodes {
            if let Some(reason) = &node.reason {
                by_reason.entry(reason.as_str()).or_default().push(node.name.as_str());
            }
        }
        let mut reasons: Vec<_> = by_reason.into_iter().collect();
        reasons.sort_by_key(|(_, names)| std::cmp::Reverse(names.len()));
        reasons
    }

    fn stage(work: &LinedUp) -> &'static str {
        if matches!(work.state, AttemptState::Running | AttemptState::Collecting) {
            "running"
        } else {
            "queued"
        }
    }
}

async fn show(reader: Reader, Path(id): Path<String>, Query(filter): Query<NodeFilter>) -> Result<Response> {
    let (database, caller) = (&reader.service.database, &reader.caller);
    let cluster = database.view_cluster(Some(caller), &id).await?;
    let mut grantable = Vec::new();
    if let Some(granted) = cluster.projects.as_ref().filter(|_| !cluster.is_embedded) {
        let all =
            database.list_projects(caller, &PageQuery { after: None, limit: Some(PROJECTS_OFFERED) }).await?;
        grantable
            .extend(all.data.into_iter().map(|project| project.name).filter(|name| !granted.contains(name)));
        grantable.sort();
    }
    render(Cluster {
        frame: reader.frame(Section::Clusters, &cluster.name),
        nodes: nodes::survey(&cluster),
        work: database.lineup(caller, &cluster.id, WORK_SHOWN).await?,
        cluster: &cluster,
        filter,
        grantable,
        profile: sample_profile(&reader),
    })
}

//! A cluster's nodes, sorted by what a person would want to know: can a job have them, and if not, why.

use serde::Deserialize;
use tunery_protocol::site::Node;
use tunery_service::clusters::{ClusterView, ExcludedNode};

/// Slurm has some thirty words for a node's state. These are the differences that matter to a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    Free,
    Mixed,
    Busy,
    Asleep,
    Drained,
    Down,
    Unhealthy,
}

impl Standing {
    pub const ALL: [Self; 7] =
        [Self::Free, Self::Mixed, Self::Busy, Self::Asleep, Self::Drained, Self::Down, Self::Unhealthy];

    fn of(node: &Node) -> Self {
        let begins = |words: &[&str]| words.iter().any(|word| node.state.starts_with(word));
        match node.state.as_str() {
            _ if begins(&["down", "fail", "inval", "not_responding", "unknown"]) => Self::Down,
            "off" | "starting" => Self::Asleep,
            "allocated" | "completing" => Self::Busy,
            "idle" | "mixed" | "planned" | "up" => match node.free_gpus {
                0 if node.gpus > 0 => Self::Busy,
                free if free < node.gpus || node.state == "mixed" => Self::Mixed,
                _ => Self::Free,
            },
            // Also reserved, in maintenance, and any word that a newer Slurm brings: no job gets those.
            _ => Self::Drained,
        }
    }

    /// Its class in the style sheet, and its name in a link.
    pub fn key(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Free => "Free",
            Self::Mixed => "Partly used",
            Self::Busy => "Busy",
            Self::Asleep => "Off or booting",
            Self::Drained => "Drained or reserved",
            Self::Down => "Down",
            Self::Unhealthy => "Failed a health check",
        }
    }

    /// Whether GPUs that are not free are at work, and not just out of reach.
    pub fn is_in_service(self) -> bool {
        !matches!(self, Self::Drained | Self::Down | Self::Unhealthy)
    }
}

pub struct SeenNode<'a> {
    pub node: &'a Node,
    pub standing: Standing,
}

impl SeenNode<'_> {
    pub fn free_gpus(&self) -> u32 {
        if self.standing.is_in_service() { self.node.free_gpus.min(self.node.gpus) } else { 0 }
    }

    pub fn busy_gpus(&self) -> u32 {
        if self.standing.is_in_service() { self.node.gpus - self.free_gpus() } else { 0 }
    }
}

/// `g2` comes before `g10`.
pub fn survey(cluster: &ClusterView) -> Vec<SeenNode<'_>> {
    let failed =
        |node: &Node| cluster.excluded_nodes.iter().any(|ExcludedNode { name, .. }| *name == node.name);
    let standing = |node| if failed(node) { Standing::Unhealthy } else { Standing::of(node) };
    let mut nodes: Vec<_> =
        cluster.nodes.iter().map(|node| SeenNode { node, standing: standing(node) }).collect();
    nodes.sort_by_key(|&SeenNode { node, .. }| {
        (node.name.trim_end_matches(|c: char| c.is_ascii_digit()), node.name.len(), &node.name)
    });
    nodes
}

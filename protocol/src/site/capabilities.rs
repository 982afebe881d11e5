//! What a cluster's profile allows, and fitting a request to that.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Priority, Resources, SlurmWord};
use crate::content::RelativePath;

/// What the cluster's profile allows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Capabilities {
    pub default_gpus_per_node: u32,
    pub max_nodes: Option<u32>,
    pub max_gpus_per_node: Option<u32>,
    pub capacity: Capacity,
    /// Whether attempts use the same GPUs, with no scheduler to keep them apart.
    pub shares_gpus: bool,
    /// Whether only the newest, best and pinned checkpoints leave the cluster.
    pub rations_uploads: bool,
    /// Where jobs may go. If there are none, jobs may name any partition.
    pub shapes: Vec<Shape>,
    pub readable_folders: Vec<String>,
    /// Whether a command may bring a container image.
    pub runs_images: bool,
    /// The largest adapter that its engine for language models takes, if there is a limit.
    pub max_lora_rank: Option<u32>,
}

/// How much Tunery may hold at once. With neither limit, the cluster's own scheduler decides.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Capacity {
    pub jobs: Option<u32>,
    pub gpus: Option<u32>,
    /// How long a job trains before a higher priority may suspend it.
    pub min_run_seconds: u32,
}

/// A partition that the profile offers, and the most that a job may ask of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Shape {
    pub partition: SlurmWord,
    pub gpu_type: Option<SlurmWord>,
    pub gpus_per_node: u32,
    pub cpus_per_node: Option<u32>,
    pub memory_gb: Option<u32>,
    pub max_nodes: Option<u32>,
    pub max_time_minutes: Option<u32>,
    /// If any are listed, it is kept for them.
    pub priorities: Vec<Priority>,
}

/// Why a request can never run: the field of `compute` at fault, and the problem.
#[derive(Debug, PartialEq)]
pub struct Misfit {
    pub field: &'static str,
    pub problem: String,
}

fn within(place: &str, limits: &[(&'static str, Option<u32>, Option<u32>)]) -> Result<(), Misfit> {
    for &(field, asked, most) in limits {
        if let Some((asked, most)) = asked.zip(most).filter(|(asked, most)| asked > most) {
            return Err(Misfit { field, problem: format!("{place} allows at most {most}, not {asked}") });
        }
    }
    Ok(())
}

impl Capabilities {
    /// By the name alone. Only the worker can see where links lead.
    pub fn lists(&self, path: &str) -> bool {
        let is_plain =
            path.strip_prefix('/').is_some_and(|rest| RelativePath::try_from(rest.to_owned()).is_ok());
        is_plain && self.readable_folders.iter().any(|root| std::path::Path::new(path).starts_with(root))
    }

    /// Fills in the number of GPUs, and gives the index of the shape that the request goes to.
    pub fn fit(&self, asked: &mut Resources, priority: Priority) -> Result<Option<usize>, Misfit> {
        let named = self.shapes.iter().find(|shape| Some(&shape.partition) == asked.partition.as_ref());
        let default = self.default_gpus_per_node.min(named.map_or(u32::MAX, |shape| shape.gpus_per_node));
        let gpus = *asked.gpus_per_node.get_or_insert(default);
        let limits = [
            ("nodes", Some(asked.nodes), self.max_nodes),
            ("gpus_per_node", Some(gpus), self.max_gpus_per_node),
        ];
        within("the cluster", &limits)?;
        within("over all nodes, the cluster", &[("gpus_per_node", Some(asked.gpus()), self.capacity.gpus)])?;
        if self.shapes.is_empty() {
            return Ok(None);
        }

        let mut offered: Vec<_> = self.shapes.iter().enumerate().collect();
        let mut narrow =
            |field, what: &str, name: fn(&Shape) -> Option<&SlurmWord>, keep: &dyn Fn(&Shape) -> bool| {
                let mut names: Vec<_> =
                    offered.iter().filter_map(|(_, shape)| Some(name(shape)?.as_str())).collect();
                offered.retain(|(_, shape)| keep(shape));
                names.sort_unstable();
                names.dedup();
                let problem = format!(
                    "the cluster offers these {what}: {}",
                    if names.is_empty() { "none".into() } else { names.join(", ") }
                );
                if offered.is_empty() { Err(Misfit { field, problem }) } else { Ok(()) }
            };
        narrow(
            "priority",
            "partitions, all for other priorities",
            |shape| Some(&shape.partition),
            &|shape| shape.priorities.is_empty() || shape.priorities.contains(&priority),
        )?;
        narrow("partition", "partitions at this priority", |shape| Some(&shape.partition), &|shape| {
            asked.partition.as_ref().is_none_or(|name| *name == shape.partition)
        })?;
        narrow("gpu_type", "GPU types here", |shape| shape.gpu_type.as_ref(), &|shape| {
            asked.gpu_type.is_none() || asked.gpu_type == shape.gpu_type
        })?;
        // CPU work stays off GPU nodes, and a priority goes where it is expected. Otherwise the first one wins.
        offered
            .sort_by_key(|(_, shape)| ((shape.gpus_per_node > 0) != (gpus > 0), shape.priorities.is_empty()));
        let mut verdicts = offered.iter().map(|&(index, shape)| shape.holds(asked).map(|()| Some(index)));
        let first = verdicts.next().expect("an empty list was refused");
        first.or_else(|misfit| verdicts.find(Result::is_ok).unwrap_or(Err(misfit)))
    }
}

impl Shape {
    fn holds(&self, asked: &Resources) -> Result<(), Misfit> {
        let limits = [
            ("gpus_per_node", asked.gpus_per_node, Some(self.gpus_per_node)),
            ("nodes", Some(asked.nodes), self.max_nodes),
            ("cpus_per_node", asked.cpus_per_node, self.cpus_per_node),
            ("memory_gb", asked.memory_gb, self.memory_gb),
            ("time_limit_minutes", asked.time_limit_minutes, self.max_time_minutes),
        ];
        within(&format!("the partition {}", self.partition), &limits)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn place(asked: serde_json::Value, priority: Priority) -> Result<String, Misfit> {
        let shape = |partition, gpu_type: Option<&str>, gpus, priorities: &[&str]| json!({"partition": partition, "gpu_type": gpu_type, "gpus_per_node": gpus, "priorities": priorities});
        let shapes = [
            shape("l4", Some("l4"), 2, &[]),
            shape("a100", Some("a100"), 8, &[]),
            shape("now", Some("a100"), 8, &["urgent"]),
            shape("cpu", None, 0, &[]),
        ];
        let site = json!({"default_gpus_per_node": 1, "shapes": shapes, "capacity": {"gpus": 16}});
        let site: Capabilities = serde_json::from_value(site).unwrap();
        let index = site.fit(&mut serde_json::from_value(asked).unwrap(), priority)?;
        Ok(site.shapes[index.unwrap()].partition.to_string())
    }

    #[test]
    fn a_request_goes_to_the_first_shape_that_suits_it() {
        for (asked, priority, partition) in [
            (json!({"nodes": 1}), Priority::Normal, "l4"),
            (json!({"nodes": 1, "gpus_per_node": 4}), Priority::Normal, "a100"),
            (json!({"nodes": 1, "gpu_type": "a100"}), Priority::Normal, "a100"),
            (json!({"nodes": 1}), Priority::Urgent, "now"),
            (json!({"nodes": 1, "gpus_per_node": 0}), Priority::Urgent, "cpu"),
            (json!({"nodes": 1, "partition": "cpu"}), Priority::Low, "cpu"),
        ] {
            assert_eq!(place(asked.clone(), priority).as_deref(), Ok(partition), "{asked}");
        }
    }

    #[test]
    fn a_misfit_names_its_field_and_what_there_is() {
        for (asked, field, hint) in [
            (json!({"nodes": 1, "partition": "now"}), "partition", "a100, cpu, l4"),
            (json!({"nodes": 1, "gpu_type": "h100"}), "gpu_type", "a100, l4"),
            (json!({"nodes": 1, "gpus_per_node": 4, "gpu_type": "l4"}), "gpus_per_node", "at most 2"),
            (json!({"nodes": 3, "gpus_per_node": 8}), "gpus_per_node", "at most 16, not 24"),
        ] {
            let misfit = place(asked, Priority::High).unwrap_err();
            assert!(misfit.field == field && misfit.problem.contains(hint), "{misfit:?}");
        }
    }
}

//! From a profile and a request to the script.

use serde_json::json;
use tunery_protocol::site::Priority;

use super::{nodes, placement, script};
use crate::{
    Profile,
    backend::{Launch, Requester},
};

const SINFO: &str = "c1|c1|cpu*|up|1-infinite|infinite|2|idle|(null)|gpu:0|none\n\
                     g1|g1.lab|a100|up|1-infinite|infinite|96|idle|gpu:a100:8|gpu:0|none\n\
                     f1|login|fake|up|1-infinite|infinite|64|idle|gpu:8|gpu:0|none\n";

fn render(profile: &str, asked: serde_json::Value) -> String {
    let (profile, listing) = (Profile::parse(profile).unwrap(), nodes::parse(SINFO));
    let capabilities = placement::capabilities(&profile, &listing, Some("login.lab"));
    let (asked, priority) = (serde_json::from_value(asked).unwrap(), Priority::High);
    let word = |text: &str| text.to_owned().try_into().ok();
    let launch = Launch {
        job_name: "tunery-a".into(),
        requester: Requester {
            owner_id: word("ftjob-1"),
            project: word("vision"),
            key_id: word("key-1"),
            priority,
        },
        placement: placement::place(&profile, &capabilities, &listing.inventory, asked, priority).unwrap(),
        supervisor: vec!["/env/python".into(), "/work/my runs/a".into()],
        image: None,
        shared_folders: vec!["/work".into()],
    };
    script::render(&profile, "/opt/slurm/bin", &launch, &[word("g9").unwrap()])
}

#[track_caller]
fn assert_has(script: &str, parts: &[&str]) {
    for part in parts {
        assert!(script.contains(part), "no {part:?} in\n{script}");
    }
}

#[test]
fn jobs_get_a_gpu_by_default_only_where_the_partition_has_real_ones() {
    let script = |profile| render(profile, json!({"nodes": 1}));
    assert!(!script("").contains("gres") && script("").contains("--cpus-per-task=2\n"));
    assert_has(&script("slurm.partition = 'a100'"), &["--gres=gpu:1\n", "--cpus-per-task=4\n"]);
    assert!(!script("slurm.partition = 'fake'").contains("gres"));
}

#[test]
fn each_way_to_ask_for_gpus_and_memory_gives_one_flag() {
    let asked =
        json!({"nodes": 1, "gpus_per_node": 2, "gpu_type": "a100", "cpus_per_node": 8, "memory_gb": 16});
    for (gpu_flag, memory_flag, expected) in [
        ("gres", "mem", &["--gres=gpu:a100:2", "--mem=16G"][..]),
        ("untyped-gres", "mem-per-cpu", &["--gres=gpu:2", "--mem-per-cpu=2048M"]),
        ("gpus-per-node", "mem-per-gpu", &["--gpus-per-node=a100:2", "--mem-per-gpu=8192M"]),
        ("gpus", "none", &["--gpus=a100:2"]),
        ("none", "none", &[]),
    ] {
        let script = render(
            &format!("[slurm]\ngpu_flag = '{gpu_flag}'\nmemory_flag = '{memory_flag}'"),
            asked.clone(),
        );
        let flags = script.lines().filter_map(|line| line.strip_prefix("#SBATCH "));
        let flags: Vec<_> =
            flags.filter(|flag| flag.starts_with("--g") || flag.starts_with("--mem")).collect();
        assert_eq!(flags, expected);
    }
}

#[test]
fn the_shipped_profiles_give_the_scripts_that_their_sites_expect() {
    let asked = |gpus| json!({"nodes": 2, "gpus_per_node": gpus});
    let azure = render(include_str!("../../../../deploy/profiles/azure-cyclecloud-ndv4.toml"), asked(8));
    assert_has(
        &azure,
        &["--partition=ndv4\n", "--gpus-per-node=8\n", "--cpus-per-task=96\n", "--exclusive\n"],
    );
    assert_has(
        &azure,
        &["--exclude=g9\n", "--container-image=", "--container-mounts=", "/work:/work,", "--mpi=none"],
    );
    assert_has(&azure, &[" /env/python '/work/my runs/a'\n"]);

    let google = render(include_str!("../../../../deploy/profiles/google-cloud-g2.toml"), asked(1));
    assert_has(&google, &["--partition=g2\n", "--gres=gpu:1\n", "--comment=ftjob-1:vision:key-1\n"]);

    let university = include_str!("../../../../deploy/profiles/university.toml");
    assert_has(
        &render(university, asked(2)),
        &["--account=vision-lab\n", "--qos=high\n", "--gres=gpu:a100:2\n"],
    );
    assert_has(&render(university, asked(0)), &["--partition=cpu\n"]);
}

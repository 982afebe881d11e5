//! Users' environments: where each lies in the cache, and what building one is given.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use tunery_protocol::{
    command::EnvironmentDefinition,
    content::Sha256,
    run_folder::{Spec, Task},
};

use crate::{
    backend::Placement,
    cache::{self, Notes},
    profile::TorchBuild,
    python::{self, Environment, Python},
    site::Site,
};

/// How the worker itself reaches packages and images. A build inherits these, and nothing else of the worker's.
const INHERITED: [&str; 12] = [
    "UV_",
    "PIP_",
    "CONDA_OVERRIDE_",
    "APPTAINER_",
    "ENROOT_",
    "SSL_CERT_",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
];

impl Site {
    pub fn environment_dir(&self, definition: &EnvironmentDefinition) -> PathBuf {
        let runtime =
            definition.extra_packages.as_ref().map(|_| (python::LOCK, format!("{:?}", self.profile.python)));
        let container = definition
            .image
            .as_ref()
            .and(self.profile.slurm.container.as_ref())
            .map(|container| container.runtime);
        // By the profile alone: what Slurm reports may not be known yet, and the folder must not change.
        let conda = definition
            .conda
            .as_ref()
            .map(|_| (format!("{:?}", self.profile.python.torch), self.profile.pretend_gpus));
        let identity = Sha256::of_json(&(definition, runtime, container, conda));
        self.cache.path("envs").join(format!("own-{}", identity.short()))
    }

    pub async fn has_environment(&self, definition: &EnvironmentDefinition) -> anyhow::Result<bool> {
        let folder = self.environment_dir(definition);
        cache::mark_used(&folder).await;
        // This may be a link to what the site has since upgraded or removed.
        let entry = folder.join(if definition.image.is_some() { "image" } else { "bin/python" });
        if cache::is_complete(&folder).await? && !tokio::fs::try_exists(entry).await? {
            cache::forget(&folder).await;
        }
        Ok(!cache::forget_if_purged(&folder).await?)
    }

    /// The Python that a command's supervisor runs on.
    pub async fn python_for_command(
        &self,
        definition: Option<&EnvironmentDefinition>,
        notes: Notes<'_>,
    ) -> anyhow::Result<Python> {
        match definition.filter(|definition| definition.image.is_some()) {
            Some(definition) => Ok(Python {
                image: Some(self.environment_dir(definition).join("image")),
                ..Python::ready_made(&self.cache, Path::new("python3")).await?
            }),
            None => self.python(&*self.cluster(), notes).await,
        }
    }

    pub async fn build_spec(
        &self,
        definition: &EnvironmentDefinition,
        placement: &Placement,
        notes: Notes<'_>,
    ) -> anyhow::Result<(Python, Spec)> {
        _ = self.cluster().survey().wait_for(|survey| survey.capabilities.is_some()).await;
        let container = self.profile.slurm.container.as_ref();
        if let Some(path) = definition.image.as_ref().filter(|image| image.starts_with('/')) {
            self.require_listed(path).await?;
        }
        // A runtime that lies in the site's image cannot be reached from here.
        let runtime_python =
            if definition.image.is_some() || container.is_some_and(|container| container.python.is_some()) {
                None
            } else {
                Some(Environment::Runtime(&self.profile.python).build(&self.cache, notes).await?.executable)
            };
        let task = Task::Build {
            definition: definition.clone(),
            folder: self.environment_dir(definition),
            uv: python::install_uv(&self.cache, notes).await?,
            conda_cache: self.cache.path("conda"),
            runtime_python,
            container_runtime: container.map(|container| container.runtime),
        };
        let builder = Environment::CondaInstaller.build(&self.cache, notes).await?;
        let mut spec = self.spec(&*self.beside, &builder, placement, task)?;
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        let mut env: BTreeMap<_, _> = variables
            .filter(|(name, _)| INHERITED.iter().any(|start| name.to_uppercase().starts_with(start)))
            .collect();
        // A login node has no GPU, and would be given conda's builds for CPUs.
        env.extend(self.cuda_version().map(|version| ("CONDA_OVERRIDE_CUDA".into(), version.into())));
        env.extend(
            python::uv_settings(&self.cache).await?.into_iter().map(|(name, value)| (name.into(), value)),
        );
        env.append(&mut spec.env);
        Ok((builder, Spec { env, ..spec }))
    }

    /// What the cluster's GPUs run, if it has real ones.
    fn cuda_version(&self) -> Option<&'static str> {
        let survey = self.cluster().survey();
        let has_gpus =
            !self.profile.pretend_gpus && survey.borrow().inventory.nodes.iter().any(|node| node.gpus > 0);
        match self.profile.python.torch {
            TorchBuild::Cuda13 if has_gpus => Some("13.0"),
            TorchBuild::Cuda12 if has_gpus => Some("12.6"),
            _ => None,
        }
    }
}
